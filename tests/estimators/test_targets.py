"""Targets and gradients with known values, through the algorithms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import BanditEnv, BranchingEnv, ScriptedEnv
from tests.helpers import (
    SMALL_NETWORK_KWARGS,
    TABULAR_KWARGS,
    HookCallback,
    fill_layer,
    get_actor_weights,
    get_critic_weights,
    get_weights,
    set_uniform_policy,
)


def test_reinforce_return_ends_at_truncation(backend):
    env = ScriptedEnv([([1, 1], "truncated"), ([100], "terminated")])
    buffer = REINFORCE("MlpPolicy", env, gamma=1, n_episodes=2, backend=backend).learn(1).rollout_buffer
    assert_array_equal(buffer.returns, [2, 1, 100])
    assert_array_equal(buffer.rewards, [1, 1, 100])
    assert_array_equal(buffer.episode_starts, [1, 0, 1])
    assert_array_equal(buffer.truncated, [0, 1, 0])
    assert_array_equal(buffer.terminated, [0, 0, 1])


@pytest.mark.parametrize(("ending", "expected_target"), [("truncated", 5.5), ("terminated", 1), ("both", 1)])
@pytest.mark.parametrize("algorithm", [A2C, REINFORCEBaseline])
def test_only_truncation_bootstraps(algorithm, ending, expected_target, backend):
    model = algorithm("MlpPolicy", ScriptedEnv([([1], ending)]), gamma=0.9, backend=backend)
    fill_layer(model.policy.value_net, bias=5)
    assert_allclose(model.learn(1).rollout_buffer.returns, expected_target)
    assert_array_equal(model.rollout_buffer.rewards, 1)


@pytest.mark.parametrize("kwargs", [{"bootstrap_truncated": False}, {"baseline": "mean"}])
def test_no_bootstrap_when_disabled_or_without_critic(kwargs):
    model = REINFORCEBaseline("MlpPolicy", ScriptedEnv([([1], "truncated")]), **kwargs)
    fill_layer(model.policy.value_net, bias=5)
    assert_array_equal(model.learn(1).rollout_buffer.returns, 1)


def test_logit_gradient_matches_closed_form(backend):
    for seed in range(20):
        env = ScriptedEnv([([2, 1], "terminated")])
        model = REINFORCE.textbook("MlpPolicy", env, learning_rate=1, gamma=1, n_episodes=1, seed=seed, backend=backend)
        set_uniform_policy(model).learn(1)
        if env.recorded_episodes[0]["actions"] == [0, 1]:
            assert_allclose(model.policy.action_net.bias.detach(), [1, -1])
            return
    pytest.fail("No seed sampled the actions 0, 1.")


def test_sampling_with_16_envs_has_no_length_bias(backend):
    env = make_vec_env(BranchingEnv, 16)
    model = REINFORCE.textbook(
        "MlpPolicy", env, gamma=1, n_episodes=16, policy_kwargs=TABULAR_KWARGS, backend=backend, seed=0
    )
    model.lr_schedule = lambda _: 1.0
    lengths = []
    gradients = []
    for _ in range(100):
        set_uniform_policy(model).learn(1, reset_num_timesteps=False)
        lengths += model.rollout_buffer.batch.lengths.tolist()
        gradients.append(model.policy.action_net.weight[1, 0].item())
    assert len(lengths) == 1600
    assert lengths.count(10) / len(lengths) == pytest.approx(0.5, abs=0.04)
    assert np.mean(gradients) == pytest.approx(0.25, abs=0.02)


def test_reinforce_neither_reads_nor_trains_value_head(backend):
    def create_model():
        return REINFORCE("MlpPolicy", "CartPole-v1", seed=0, backend=backend, policy_kwargs=SMALL_NETWORK_KWARGS)

    expected_actor_weights = get_actor_weights(create_model().learn(100))
    for value in (0.0, 1e6, np.nan):
        model = create_model()
        fill_layer(model.policy.value_net, value, value)
        before = get_critic_weights(model)
        assert_array_equal(get_actor_weights(model.learn(100)), expected_actor_weights)
        assert_array_equal(get_critic_weights(model), before)


@pytest.mark.parametrize("normalize_advantage", [True, "scale"])
@pytest.mark.parametrize("rewards", [(1, 1), (0, 0)])
@pytest.mark.parametrize("sample_count", [1, 4])
def test_normalizing_one_sample_or_equal_returns_stays_finite(algorithm, normalize_advantage, rewards, sample_count):
    kwargs = {"n_steps" if algorithm is A2C else "n_episodes": sample_count, "policy_kwargs": SMALL_NETWORK_KWARGS}
    model = algorithm("MlpPolicy", BanditEnv(rewards), normalize_advantage=normalize_advantage, **kwargs).learn(12)
    assert np.isfinite(get_weights(model)).all()


def test_default_advantage_scaling_preserves_gradient_of_single_episode_batches():
    # Dividing each batch by its own RMS would make the rewards 10 and 11 both 1, and the mean gradient 0.
    model = REINFORCE("MlpPolicy", BanditEnv(), 0.0, n_episodes=1, policy_kwargs=TABULAR_KWARGS, seed=0)
    recorded = []

    def record_gradient(_):
        if (gradient := model.policy.action_net.bias.grad) is not None:
            recorded.append(gradient[1].item())

    set_uniform_policy(model).learn(3000, HookCallback(record_gradient))
    gradients = np.array(recorded)
    assert -gradients.mean() == pytest.approx(0.25 / 10.5, abs=0.02)
    assert -gradients[gradients < 0].mean() / gradients[gradients >= 0].mean() == pytest.approx(1.1, abs=0.01)
