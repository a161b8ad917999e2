"""Shared fixtures. The package is imported lazily, because pytest-xdist's controller loads this file too."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", MPLBACKEND="Agg")
# Torch reads these when it is imported.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Imports create many long-lived objects, which the default threshold would traverse every few tests.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(params=["REINFORCE", "REINFORCEBaseline", "A2C"])
def algorithm(request):
    import sb3_pg

    return getattr(sb3_pg, request.param)


@pytest.fixture(params=["REINFORCE", "REINFORCEBaseline"])
def episodic_algorithm(request):
    import sb3_pg

    return getattr(sb3_pg, request.param)


@pytest.fixture(params=["auto", "torch"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def seed_global_generators():
    """A model without a seed draws one from torch's generator, so it would depend on the tests before it."""
    import numpy as np
    import torch

    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))
