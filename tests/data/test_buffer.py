"""The update uses what user code writes to ``model.rollout_buffer``, to the weights and to the hyperparameters."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import ScriptedEnv
from tests.helpers import (
    SMALL_NETWORK_KWARGS,
    HookCallback,
    fill_layer,
    get_actor_weights,
    get_critic_weights,
    get_weights,
)

parametrize_in_place = pytest.mark.parametrize("in_place", [True, False])


def create_edit_callback(name, transform, in_place, recompute=False):
    """A callback that applies ``transform`` to the buffer's array ``name`` after each rollout."""

    def edit_buffer(callback):
        buffer = callback.model.rollout_buffer
        edited = transform(getattr(buffer, name))
        if in_place:
            getattr(buffer, name)[:] = edited
        else:  # A float64 column, which is what arithmetic on SB3's own buffer gives.
            setattr(buffer, name, edited.astype(np.float64)[:, None])
        if recompute:
            buffer.compute_returns_and_advantage(last_values=callback.locals["values"], dones=callback.locals["dones"])

    return HookCallback(on_rollout_end=edit_buffer)


@parametrize_in_place
@pytest.mark.parametrize("n_envs", [1, 3])
def test_reward_shaping_in_buffer_matches_shaping_in_env(algorithm, in_place, n_envs):
    def shape_reward(reward):
        return 3 - reward

    def train_weights(env_transform, callback):
        def create_env():
            return gym.wrappers.TransformReward(ScriptedEnv([([1, 2, 4], "truncated")]), env_transform)

        model = algorithm(
            "MlpPolicy", make_vec_env(create_env, n_envs), n_steps=4, seed=0, policy_kwargs=SMALL_NETWORK_KWARGS
        )
        return get_weights(model.learn(24, callback))

    callback = create_edit_callback("rewards", shape_reward, in_place, recompute=True)
    assert_array_equal(train_weights(float, callback), train_weights(shape_reward, None))


@parametrize_in_place
@pytest.mark.parametrize(("algorithm", "expected"), [(REINFORCEBaseline, [-5.25, -4.5, -5]), (A2C, [-3, -2, -5])])
def test_edited_values_become_the_baseline(algorithm, expected, in_place):
    callback = create_edit_callback("values", lambda values: np.full_like(values, 8), in_place, recompute=True)
    model = algorithm("MlpPolicy", ScriptedEnv(), gamma=0.5, n_steps=3).learn(1, callback)
    assert_array_equal(model.rollout_buffer.advantages, expected)


@parametrize_in_place
def test_edited_values_override_a_non_critic_baseline(in_place):
    env = ScriptedEnv([([3.0], "terminated")])
    buffer = REINFORCEBaseline("MlpPolicy", env, baseline="leave_one_out", n_episodes=2).learn(1).rollout_buffer
    buffer.rewards[:] = [3, 5]
    buffer.compute_returns_and_advantage(None, None)
    assert buffer.advantages.tolist() == [-2, 2]
    if in_place:
        buffer.values[:] = 1
    else:
        buffer.values = np.ones(2)
    buffer.compute_returns_and_advantage(None, None)
    assert buffer.advantages.tolist() == [2, 4]


@parametrize_in_place
@pytest.mark.parametrize("kwargs", [{}, {"baseline": "mean"}, {"batch_size": 2}], ids=str)
def test_edited_advantages_affect_only_actor_and_edited_returns_only_critic(in_place, kwargs, backend):
    def compute_steps(callback):
        model = REINFORCEBaseline.textbook("MlpPolicy", ScriptedEnv(), seed=0, backend=backend, **kwargs)
        actor_before = get_actor_weights(model)
        critic_before = get_critic_weights(model)
        model.learn(1, callback)
        return get_actor_weights(model) - actor_before, get_critic_weights(model) - critic_before

    actor_step, critic_step = compute_steps(None)
    edited_actor_step, edited_critic_step = compute_steps(create_edit_callback("advantages", np.negative, in_place))
    assert edited_actor_step @ actor_step / (actor_step @ actor_step) == pytest.approx(-1, abs=0.05)
    assert_array_equal(edited_critic_step, critic_step)
    if not kwargs:
        callback = create_edit_callback("returns", lambda returns: returns + 5, in_place)
        edited_actor_step, edited_critic_step = compute_steps(callback)
        assert_array_equal(edited_actor_step, actor_step)
        assert edited_critic_step[-1] - critic_step[-1] == pytest.approx(1e-3 * 5 * 3, rel=1e-3)


@pytest.mark.parametrize("advantages", [np.zeros(2), np.full(3, np.nan)])
def test_invalid_edit_raises_with_array_name(advantages):
    def set_advantages(callback):
        callback.model.rollout_buffer.advantages = advantages

    with pytest.raises(ValueError, match=r"rollout_buffer\.advantages"):
        REINFORCE("MlpPolicy", ScriptedEnv(), n_episodes=1).learn(1, HookCallback(on_rollout_end=set_advantages))


@pytest.mark.parametrize("timing", ["before", "between", "during"])
def test_load_state_dict_with_assign_matches_copy(algorithm, timing, backend):
    def train_state(assign):
        def reload_weights(*_):
            state = {key: value.clone() for key, value in model.policy.state_dict().items()}
            model.policy.load_state_dict(state, assign=assign)

        policy_kwargs = {"net_arch": [4]}
        model = algorithm("MlpPolicy", ScriptedEnv(), n_steps=6, seed=0, backend=backend, policy_kwargs=policy_kwargs)
        model.learn(0 if timing == "before" else 12)
        if timing != "during":
            reload_weights()
        callback = HookCallback(on_rollout_end=reload_weights if timing == "during" else None)
        model.learn(12, callback, reset_num_timesteps=False)
        return np.concatenate([value.numpy().ravel() for value in model.policy.state_dict().values()])

    assert_allclose(train_state(assign=True), train_state(assign=False), atol=1e-4)


def test_hyperparameters_set_in_callback_apply_to_current_batch():
    def set_hyperparameters(callback):
        callback.model.gamma = 0.5
        callback.model.learning_rate = 0.0

    model = REINFORCE.textbook("MlpPolicy", ScriptedEnv(), n_episodes=1)
    before = get_weights(model)
    model.learn(1, HookCallback(set_hyperparameters))
    assert_array_equal(model.rollout_buffer.returns, [2.75, 3.5, 3])
    assert_array_equal(get_weights(model), before)


def test_critic_weights_set_in_callback_apply_to_current_batch():
    model = A2C("MlpPolicy", ScriptedEnv(), gamma=0.5)
    model.learn(1, HookCallback(lambda _: fill_layer(model.policy.value_net, bias=4)))
    assert model.rollout_buffer.returns == 3
    assert model.rollout_buffer.advantages == -1
