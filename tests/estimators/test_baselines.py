import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sb3_pg import REINFORCEBaseline
from tests.envs import IMAGE_SPACE, ScriptedEnv
from tests.extensions import PreviousMeanBaseline
from tests.helpers import SMALL_NETWORK_KWARGS, HookCallback, fill_layer, get_critic_weights, get_weights
from tests.policy_cases import CNN_KWARGS, DICT_SPACE


def get_first_feature(observations):
    return observations[:, 0]


def create_one_step_env(*rewards):
    return ScriptedEnv([([reward], "terminated") for reward in rewards])


def test_leave_one_out_subtracts_mean_of_other_episodes():
    model = REINFORCEBaseline("MlpPolicy", create_one_step_env(1, 2, 6), baseline="leave_one_out", n_episodes=3)
    assert_array_equal(model.learn(1).rollout_buffer.advantages, [-3, -1.5, 4.5])


@pytest.mark.parametrize("baseline", ["mean", "linear", PreviousMeanBaseline])
def test_baseline_predicts_before_fit(baseline):
    model = REINFORCEBaseline("MlpPolicy", create_one_step_env(5, 5, 9, 9), baseline=baseline, n_episodes=2)
    predictions = []
    model.learn(4, HookCallback(on_rollout_end=lambda _: predictions.append(model.rollout_buffer.values.tolist())))
    assert_allclose(predictions, [[0, 0], [5, 5]])


def test_linear_baseline_fits_function_of_time_step():
    env = ScriptedEnv([([1.0] * 20, "terminated")])
    model = REINFORCEBaseline("MlpPolicy", env, baseline="linear", gamma=1, n_episodes=4, seed=0).learn(200)
    assert_allclose(model.rollout_buffer.advantages, 0, atol=0.1)


@pytest.mark.parametrize(
    ("policy", "space", "policy_kwargs"), [("CnnPolicy", IMAGE_SPACE, CNN_KWARGS), ("MultiInputPolicy", DICT_SPACE, {})]
)
def test_linear_baseline_accepts_images_and_dicts(policy, space, policy_kwargs):
    env = ScriptedEnv(observation_space=space)
    model = REINFORCEBaseline(policy, env, baseline="linear", n_episodes=4, policy_kwargs=policy_kwargs)
    values = model.learn(20).rollout_buffer.values
    assert 3 <= values.min() <= values.max() <= 6


@pytest.mark.parametrize(
    "baseline",
    [
        "leave_one_out",
        "linear",
        "mean",
        get_first_feature,
        PreviousMeanBaseline,
        "tests.extensions.PreviousMeanBaseline",
    ],
)
def test_baseline_state_is_saved_and_critic_is_unchanged(baseline, backend):
    model = REINFORCEBaseline(
        "MlpPolicy", "CartPole-v1", baseline=baseline, backend=backend, seed=0, policy_kwargs=SMALL_NETWORK_KWARGS
    )
    fill_layer(model.policy.value_net, np.nan)
    before = get_critic_weights(model)
    model.learn(100).save("model")
    loaded = REINFORCEBaseline.load("model", "CartPole-v1")
    for instance in (model, loaded):
        instance.set_random_seed(1)
        instance.learn(1)
    assert model.rollout_buffer.values.any()
    assert_array_equal(loaded.rollout_buffer.values, model.rollout_buffer.values)
    assert_array_equal(get_weights(loaded), get_weights(model))
    assert_array_equal(get_critic_weights(model), before)


@pytest.mark.parametrize(("baseline", "expected"), [("mean", 5), ("linear", 0)])
def test_load_keeps_state_only_for_same_baseline(baseline, expected):
    REINFORCEBaseline("MlpPolicy", create_one_step_env(5), baseline="mean").learn(1).save("model")
    model = REINFORCEBaseline.load("model", create_one_step_env(5), baseline=baseline)
    assert_array_equal(model.learn(1).rollout_buffer.values, expected)


def test_baseline_instance_is_fitted_in_place():
    baseline = PreviousMeanBaseline()
    REINFORCEBaseline("MlpPolicy", create_one_step_env(5), baseline=baseline, n_episodes=1).learn(2)
    assert baseline.calls == ["predict", "fit"] * 2


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"baseline": "leave_one_out", "n_episodes": 1}, "n_episodes to at least 2"),
        ({"baseline": lambda observations: observations}, r"baseline returned shape \(12, 3\)"),
        ({"baseline": lambda observations: 1.0}, r"baseline returned shape \(\)"),
        ({"baseline": lambda observations: observations[:, 0] * np.nan}, "baseline returned NaN"),
        ({"baseline": "no_such.module"}, "cannot be imported"),
        ({"baseline": 3}, "baseline must be"),
    ],
)
def test_invalid_baseline_raises(kwargs, message):
    with pytest.raises(ValueError, match=message):
        REINFORCEBaseline("MlpPolicy", ScriptedEnv(), **{"n_episodes": 4} | kwargs).learn(1)
