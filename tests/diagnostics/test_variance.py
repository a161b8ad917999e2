import random
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from sb3_pg.diagnostics import GradientVarianceCallback, gradient_variance
from sb3_pg.diagnostics.moments import GradientMoments
from tests.envs import IMAGE_SPACE, BanditEnv, BranchingEnv, MaskedEnv, RecallEnv, ScriptedEnv
from tests.helpers import SMALL_NETWORK_KWARGS, TABULAR_KWARGS, fill_layer, get_weights, set_uniform_policy
from tests.policy_cases import CNN_KWARGS, LSTM_KWARGS, parametrize_algorithm_and_backend
from tests.vec_envs import create_subproc_env

ESTIMATOR_NAMES = ["total", "to_go", "mean", "leave_one_out", "linear", "value", "td"]
MODEL_FACTORIES = {
    "sb3 a2c": lambda: sb3.A2C("MlpPolicy", "CartPole-v1").learn(5),
    "sb3 ppo": lambda: sb3.PPO("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 2)), 2)),
    "maskable ppo": lambda: sb3_contrib.MaskablePPO("MlpPolicy", MaskedEnv()),
    "lstm": lambda: REINFORCE("MlpLstmPolicy", RecallEnv(), policy_kwargs=LSTM_KWARGS),
    "cnn": lambda: REINFORCEBaseline(
        "CnnPolicy", ScriptedEnv(observation_space=IMAGE_SPACE), baseline="mean", policy_kwargs=CNN_KWARGS
    ),
    "gsde": lambda: A2C(
        "MlpPolicy", make_vec_env("Pendulum-v1", env_kwargs={"max_episode_steps": 5}), use_sde=True
    ).learn(10),
    "subprocess": lambda: A2C("MlpPolicy", make_vec_env("CartPole-v1", vec_env_cls=create_subproc_env)),
}


def get_rng_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@given(st.integers(2, 30), st.integers(0, 100))
def test_running_moments_match_numpy(episode_count, seed):
    gradients = np.random.default_rng(seed).normal(1e3, 2, (episode_count, 2, 5))
    moments = GradientMoments(["a", "b"], "a")
    for episode_gradients in gradients:
        moments.add(episode_gradients)
    entry = moments.compute_statistics()["b"]
    difference = gradients[:, 1] - gradients[:, 0]
    assert entry.variance == pytest.approx(gradients[:, 1].var(0, ddof=1).sum())
    assert entry.distance == pytest.approx(np.linalg.norm(difference.mean(0)))
    assert entry.distance_error == pytest.approx(np.sqrt(difference.var(0, ddof=1).sum() / episode_count))


def test_confidence_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(200):
        moments = GradientMoments(["a"], "a")
        for episode_gradients in rng.normal(size=(64, 1, 2)):
            moments.add(episode_gradients)
        low, high = moments.compute_statistics()["a"].interval
        covered_count += low < 2 < high
    assert 180 <= covered_count <= 198


def test_bandit_variances_match_closed_form(backend):
    model = REINFORCEBaseline("MlpPolicy", BanditEnv(), 0.0, policy_kwargs=TABULAR_KWARGS, backend=backend).learn(1)
    set_uniform_policy(model)
    fill_layer(model.policy.value_net, bias=10.5)
    report = gradient_variance(model, n_episodes=150)
    # Each of two logits has a weight and a bias, and each of the four has variance 27.5625.
    assert report["total"].variance == report["to_go"].variance == pytest.approx(4 * 27.5625, rel=0.02)
    assert report["value"].variance == report["td"].variance == 0
    assert report["value"].signal_to_noise == np.inf
    assert all(0 < report[name].variance < 0.01 for name in ("mean", "leave_one_out", "linear"))
    assert all(entry.distance <= 3 * entry.distance_error for entry in report.values())


def test_inaccurate_critic_biases_only_td():
    model = set_uniform_policy(A2C("MlpPolicy", BranchingEnv(), policy_kwargs=TABULAR_KWARGS, gamma=1).learn(1))
    fill_layer(model.policy.value_net, [0.0, -3.0])
    report = gradient_variance(model, n_episodes=400)
    assert report["td"].distance > 5 * report["td"].distance_error
    assert report["value"].distance < 3 * report["value"].distance_error


def test_critic_is_fitted_for_model_without_one():
    model = REINFORCE("MlpPolicy", BanditEnv(), seed=0)
    fill_layer(model.policy.value_net, np.nan)
    report = gradient_variance(model, n_episodes=64)
    assert report["value"].variance < report["to_go"].variance / 100


def test_variances_match_between_backends():
    def compute_variances(backend):
        report = gradient_variance(A2C("MlpPolicy", "CartPole-v1", seed=0, backend=backend).learn(5), 8)
        return [report[name].variance for name in ESTIMATOR_NAMES]

    assert compute_variances("auto") == pytest.approx(compute_variances("torch"), rel=1e-3)


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_any_actor_critic_is_measured_without_side_effects(name):
    model = MODEL_FACTORIES[name]()
    weights = get_weights(model)
    rng_states = get_rng_states()
    report = gradient_variance(model, n_episodes=8)
    assert get_rng_states() == rng_states
    assert_array_equal(get_weights(model), weights)
    assert [line.split()[1] for line in str(report).splitlines()[2:]] == list(report) == ESTIMATOR_NAMES
    assert all(0 <= entry.interval[0] <= entry.variance <= entry.interval[1] < np.inf for entry in report.values())
    assert report["to_go"].variance > 0
    model.get_env().close()


@parametrize_algorithm_and_backend
def test_callback_does_not_affect_training(algorithm, backend):
    def run_training(callback):
        env = VecNormalize(make_vec_env("CartPole-v1", 2, monitor_dir="monitor", env_kwargs={"max_episode_steps": 12}))
        model = algorithm(
            "MlpPolicy",
            env,
            n_steps=20,
            seed=0,
            backend=backend,
            tensorboard_log="tensorboard",
            policy_kwargs=SMALL_NETWORK_KWARGS,
        )
        model.learn(70, callback)
        return get_weights(model), len(Path("monitor/0.monitor.csv").read_text().splitlines())

    callback = GradientVarianceCallback(30, 4)
    expected_weights, expected_line_count = run_training(None)
    weights, line_count = run_training(callback)
    assert_array_equal(weights, expected_weights)
    assert line_count == expected_line_count
    assert len(callback.reports) > 1
    assert b"variance/leave_one_out" in next(Path("tensorboard").glob("*_2/*")).read_bytes()


def test_invalid_arguments_raise():
    A2C("MlpPolicy", "CartPole-v1").save("model")
    for kwargs, message in [({}, "env="), ({"env": "Acrobot-v1"}, "spaces"), ({"n_episodes": 1}, "n_episodes")]:
        with pytest.raises(ValueError, match=message):
            gradient_variance(A2C.load("model"), **kwargs)
    with pytest.raises(ValueError, match="actor-critic"):
        gradient_variance(sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1))
