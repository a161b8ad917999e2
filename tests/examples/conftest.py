import importlib
from pathlib import Path

import matplotlib.pyplot as plt
import pytest


@pytest.fixture
def import_example(monkeypatch):
    """Imports a script of examples/ by its name."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    yield importlib.import_module
    plt.close("all")
