"""What the ordinary constructors add to the textbook step, on literal values."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCE, LinearDecay, REINFORCEBaseline, UpdateDecay
from sb3_pg.estimators import formulas
from sb3_pg.optimization.advantage_scale import AdvantageScale
from sb3_pg.optimization.kl_constraint import choose_sample_count
from sb3_pg.optimization.reward_outliers import RewardOutliers
from sb3_pg.optimization.sample_weights import compute_sample_weights
from sb3_pg.optimization.updater import UpdateConfig
from tests.envs import ScriptedEnv
from tests.helpers import (
    SMALL_NETWORK_KWARGS,
    TABULAR_KWARGS,
    HookCallback,
    fill_layer,
    get_critic_weights,
    get_weights,
    set_uniform_policy,
)


def create_one_step_env(*rewards):
    return ScriptedEnv([([reward], "terminated") for reward in rewards], observation_space=spaces.Discrete(1))


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (REINFORCEBaseline, np.divide([-2, -1, 3], 7**0.5)),
        (A2C, np.divide([-2, -1, 3], 7**0.5)),
        (REINFORCE, np.divide([1, 2, 6], (41 / 3) ** 0.5)),  # Centering would be a baseline.
    ],
)
def test_normalize_advantage_steps_along_the_standardized_advantages(algorithm, expected, backend):
    env = create_one_step_env(1, 2, 6)
    size = {"n_steps" if algorithm is A2C else "n_episodes": 3}
    settings = {"normalize_advantage": True, "policy_kwargs": TABULAR_KWARGS, "backend": backend, "seed": 1}
    model = set_uniform_policy(algorithm.textbook("MlpPolicy", env, 1.0, **settings, **size)).learn(1)
    scores = np.array([episode["actions"][0] - 0.5 for episode in env.recorded_episodes[:3]])
    assert abs(scores @ expected) > 0.1
    assert model.policy.action_net.bias[1].item() == pytest.approx(scores @ expected / 3, rel=1e-4)


def compute_scaled_weights(advantages, running_rms, episode_count=1, largest_rewards=(0.0, 0.0)):
    """The weights, followed by the size that the batch adds to the running RMS."""
    advantages = np.float32(advantages)
    components = AdvantageScale(running_rms), RewardOutliers(largest_rewards)
    sample_weights = compute_sample_weights(advantages, None, advantages, episode_count, "scale", *components)
    return [*sample_weights.apply(advantages), sample_weights.advantage_size]


def test_advantage_scale_is_rms_of_earlier_batches():
    assert compute_scaled_weights([3, -3, 3, -3], 0.0, episode_count=2) == [0.25, -0.25, 0.25, -0.25, 6]
    assert compute_scaled_weights([6, -6, 6, -6], 6.0, episode_count=2) == [0.5, -0.5, 0.5, -0.5, 12]


@pytest.mark.parametrize(("n_steps", "n_updates", "expected"), [(500, 1, 60), (500, 99, 20), (2, 9999, 10.1)])
def test_running_rms_starts_as_mean_and_then_decays_exponentially(n_steps, n_updates, expected):
    scale = AdvantageScale(running_rms=10)
    scale.update(110, n_steps, n_updates)
    assert scale.running_rms == pytest.approx(expected)


def test_outlier_is_limited_to_ten_times_largest_other_reward():
    assert compute_scaled_weights([-1e6], 2.0, largest_rewards=(3.0, 1.0)) == pytest.approx([-15, 30])


@pytest.mark.parametrize("baseline", ["value", "mean"])
def test_learning_is_invariant_to_reward_scale(baseline):
    def train_actor(scale):
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: scale * reward)
        model = REINFORCEBaseline("MlpPolicy", env, baseline=baseline, seed=0).learn(700)
        return model.policy.action_net.weight.detach()

    assert_allclose(train_actor(1024), train_actor(1), atol=1e-4)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_weights_are_independent_of_total_timesteps_per_learn_call(algorithm, n_envs):
    def create_model():
        settings = {} if algorithm is A2C else {"n_episodes": 4}  # The end of a call cuts an automatic batch short.
        return algorithm(
            "MlpPolicy", make_vec_env("CartPole-v1", n_envs), seed=0, policy_kwargs=SMALL_NETWORK_KWARGS, **settings
        )

    resumed = create_model()
    for _ in range(5):
        resumed.learn(60, reset_num_timesteps=False)
    step_count = resumed.num_timesteps
    assert_array_equal(get_weights(resumed), get_weights(create_model().learn(step_count)))
    stop_callback = HookCallback(lambda hook: hook.num_timesteps <= step_count)
    assert_array_equal(get_weights(resumed), get_weights(create_model().learn(10**9, stop_callback)))


def test_update_decay_uses_update_count_and_other_schedules_use_progress():
    def record_rates(_):
        rates.append([model.logger.name_to_value[f"train/{name}"] for name in ("learning_rate", "vf_learning_rate")])

    schedules = {"learning_rate": UpdateDecay(0.06, 2, 1), "vf_learning_rate": LinearDecay(0.4)}
    model = A2C("MlpPolicy", ScriptedEnv(), **schedules)
    rates = []
    record_rates(model.learn(4, HookCallback(record_rates), log_interval=None))
    assert_allclose(rates[1:], [[0.06, 0.4], [0.04, 0.3], [0.03, 0.2], [0.024, 0.1]])
    assert UpdateDecay(0.06, 2)(0.3, 6) == 0.03


@pytest.mark.parametrize(("observation_size", "expected"), [(4, 1024), (4 * 84 * 84, 148), (10**6, 128)])
def test_kl_is_estimated_on_fewer_large_observations(observation_size, expected):
    assert choose_sample_count(observation_size) == expected


def test_approx_kl_matches_known_value():
    old = np.log(np.float32([0.5, 0.5]))
    new = np.log(np.float32([0.25, 0.75]))
    assert formulas.approx_kl(old, new) == pytest.approx(0.143841, rel=1e-4)


@pytest.mark.parametrize(
    ("rows", "size", "expected"), [(100, 50, (8, 50)), (3200, None, (10, 100)), (5, None, (4, 64))]
)
def test_critic_steps_are_limited_to_four_epochs(rows, size, expected):
    config = UpdateConfig(0.0, vf_steps=10, vf_batch_size=size).limit_critic_steps(rows)
    assert (config.vf_steps, config.vf_batch_size) == expected


@pytest.mark.parametrize("normalize_value", [False, True])
@pytest.mark.parametrize("vf_steps", [0, 2])
def test_each_critic_step_reduces_error_by_constant_factor(normalize_value, vf_steps, backend):
    settings = {"vf_learning_rate": 0.25, "vf_steps": vf_steps, "normalize_value": normalize_value, "backend": backend}
    model = REINFORCEBaseline.textbook(
        "MlpPolicy", create_one_step_env(900, 1100), policy_kwargs=TABULAR_KWARGS, **settings
    )
    fill_layer(model.policy.value_net, bias=200)
    assert get_critic_weights(model.learn(1)).sum() == pytest.approx(1000 - 800 / 2 ** (1 + vf_steps))


@pytest.mark.parametrize("normalize_value", [False, True])
def test_sequential_advantages_use_updated_critic_in_reward_units(normalize_value, backend):
    env = ScriptedEnv([([0, 1000], "terminated")], observation_space=spaces.Discrete(1))
    settings = {"normalize_value": normalize_value, "backend": backend, "n_episodes": 1, "batch_size": 1, "gamma": 1}
    model = REINFORCEBaseline.textbook(
        "MlpPolicy", env, 1e-9, vf_learning_rate=0.25, policy_kwargs=TABULAR_KWARGS, **settings
    )
    fill_layer(model.policy.value_net, bias=200)
    bias = set_uniform_policy(model).learn(1).policy.action_net.bias[1].item()
    assert bias == pytest.approx(1e-9 * (np.array(env.recorded_episodes[0]["actions"]) - 0.5) @ [800, 400], rel=1e-3)


def test_normalized_critic_loss_averages_over_steps():
    env = ScriptedEnv([([0, 0, 1000], "terminated")], observation_space=spaces.Discrete(1))
    settings = {"normalize_value": True, "vf_learning_rate": 0.25, "gamma": 1, "policy_kwargs": TABULAR_KWARGS}
    model = REINFORCEBaseline.textbook("MlpPolicy", env, **settings)
    fill_layer(model.policy.value_net)
    assert get_critic_weights(model.learn(1)).sum() == pytest.approx(500)


def test_max_grad_norm_sets_norm_of_sgd_step(algorithm, backend):
    # With some seeds, the actions are balanced and the gradient is 0.
    model = algorithm.textbook(
        "MlpPolicy", create_one_step_env(1e3, 1), 1.0, max_grad_norm=0.01, seed=0, policy_kwargs=TABULAR_KWARGS
    )
    model.backend = backend
    layer = set_uniform_policy(model).learn(1).policy.action_net
    assert_allclose([*layer.weight.detach().abs().ravel(), *layer.bias.detach().abs()], 0.005, rtol=1e-3)


def test_running_baseline_decays_at_its_rate():
    model = REINFORCEBaseline("MlpPolicy", create_one_step_env(17, 34), baseline="mean", n_episodes=1).learn(3)
    assert model.rollout_buffer.values == pytest.approx(27)
    model = REINFORCEBaseline("MlpPolicy", create_one_step_env(17, 34), baseline="linear", n_episodes=1).learn(3)
    assert model.rollout_buffer.values == pytest.approx(27, rel=1e-4)


def test_a2c_td_error_scale_is_bounded_below_by_fraction_of_values():
    """v = 100 is exact for endless rewards of 1 at γ = 0.99, so every TD error is 0."""
    env = ScriptedEnv([([1.0] * 50, "truncated")], observation_space=spaces.Discrete(1))
    model = A2C("MlpPolicy", env, gamma=0.99, vf_learning_rate=0.0, policy_kwargs=TABULAR_KWARGS)
    fill_layer(model.policy.value_net, bias=100.0)
    assert model.learn(20)._components.advantage_scale.running_rms == pytest.approx(0.3)
