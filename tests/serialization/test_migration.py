"""Files that released versions saved still load, and train as they did."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

import sb3_pg
from sb3_pg import LinearDecay, REINFORCEBaseline
from tests.saved_models import HalfwayMean

MODELS_DIRECTORY = Path(__file__).parents[1] / "saved_models"
FORMAT_1_DIRECTORY = MODELS_DIRECTORY / "format_1"
EXPECTED_FORMAT_1_STATES = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())
EXPECTED_UPDATES = {
    f"{path.parent.name}/{name}": expected
    for path in sorted(MODELS_DIRECTORY.glob("*/next_update.json"))
    for name, expected in json.loads(path.read_text()).items()
}


def get_algorithm(file_name):
    return getattr(sb3_pg, Path(file_name).name.split("-")[0])


@torch.no_grad()
def compute_policy_outputs(model):
    """The action probabilities, or the Gaussian's mean and standard deviation, for a fixed observation."""
    obs = torch.tensor([[0.1, -0.2, 0.05, 0.3]])[:, : model.observation_space.shape[0]]
    distribution = model.policy.get_distribution(obs).distribution
    if hasattr(distribution, "probs"):
        return distribution.probs[0]
    return torch.cat([distribution.mean[0], distribution.stddev[0]])


@pytest.mark.parametrize("name", EXPECTED_FORMAT_1_STATES)
def test_format_1_restores_policy_optimizer_and_baseline(name):
    expected = EXPECTED_FORMAT_1_STATES[name]
    model = get_algorithm(name).load(FORMAT_1_DIRECTORY / name, "CartPole-v1")
    assert_allclose(compute_policy_outputs(model), expected["probs"], atol=1e-6)
    assert model.num_timesteps == expected["num_timesteps"]
    assert [float(state["step"]) for state in model.policy.optimizer.state.values()] == expected["optimizer_steps"]
    model.learn(1, reset_num_timesteps=False)
    assert_allclose(model.rollout_buffer.values[0], expected["next_baseline"], rtol=1e-4)


@pytest.mark.parametrize("name", EXPECTED_UPDATES)
def test_released_file_reproduces_outputs_and_next_update(name):
    expected = EXPECTED_UPDATES[name]
    algorithm = get_algorithm(name)
    with pytest.warns(UserWarning, match="VecNormalize") if "VecNormalize" in name else nullcontext():
        algorithm.load(MODELS_DIRECTORY / name).save("migrated")
        model = algorithm.load("migrated", expected["env"])
    assert_allclose(compute_policy_outputs(model), expected["outputs"], atol=1e-6)
    assert [model.num_timesteps, model._n_updates] == expected["counts"]
    assert model.learn(1, reset_num_timesteps=False).num_timesteps == expected["next_timesteps"]
    assert_allclose(model.rollout_buffer.values[0], expected["next_baseline"], rtol=1e-4)
    assert_allclose(compute_policy_outputs(model), expected["next_outputs"], atol=2e-5)


def test_format_1_restores_schedules():
    model = REINFORCEBaseline.load(FORMAT_1_DIRECTORY / "REINFORCEBaseline-schedules")
    assert model.learning_rate == LinearDecay(0.02)
    assert model.vf_learning_rate == LinearDecay(0.03)
    assert model.target_kl == LinearDecay(0.001)


def test_format_1_restores_custom_baseline():
    baseline = REINFORCEBaseline.load(FORMAT_1_DIRECTORY / "REINFORCEBaseline-own").baseline
    assert isinstance(baseline, HalfwayMean)
    assert baseline.value > 5
