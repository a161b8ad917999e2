"""``group_size`` and the greedy baseline."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import VecMonitor

from sb3_pg import REINFORCE, REINFORCEBaseline
from sb3_pg.diagnostics import gradient_variance
from tests.envs import BranchingEnv, MaskedEnv
from tests.helpers import TABULAR_KWARGS, HookCallback, fill_layer, get_weights
from tests.vec_envs import create_subproc_env

pytestmark = pytest.mark.filterwarnings("ignore:The policy's weights were made for raw observations")


class RandomOffsetEnv(gym.Env):
    """One step that pays the action plus 100 times an offset that ``reset`` draws."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, observes_offset=True):
        self.observes_offset = observes_offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = int(self.np_random.integers(1000))
        return np.float32([self.offset * self.observes_offset]), {}

    def step(self, action):
        return np.float32([0]), 100 * self.offset + int(action), True, False, {}


#: From an env factory to the model's arguments.
COLLECTORS = {
    "one env": lambda create_env: {"env": create_env()},
    "three envs": lambda create_env: {"env": make_vec_env(create_env, 3)},
    "more envs than episodes": lambda create_env: {"env": make_vec_env(create_env, 11)},
    "gymnasium": lambda create_env: {"env": SyncVectorEnv([create_env] * 3)},
    "workers": lambda create_env: {"env": create_env(), "n_workers": 0},
}
with_each_collector = pytest.mark.parametrize("get_arguments", COLLECTORS.values(), ids=COLLECTORS)


def create_frozen_model(logits, gamma=1, **arguments):
    model = REINFORCEBaseline(
        "MlpPolicy", learning_rate=0.0, policy_kwargs=TABULAR_KWARGS, gamma=gamma, seed=0, **arguments
    )
    fill_layer(model.policy.action_net, bias=logits)
    return model


@with_each_collector
@pytest.mark.parametrize(
    ("baseline", "expected"), [("leave_one_out", [-1, 1 / 3, 1 / 3, 1 / 3]), ("greedy", [-1, 0, 0, 0])]
)
def test_advantages_do_not_depend_on_shared_offset(baseline, expected, get_arguments):
    def record_groups(_):
        buffer = model.rollout_buffer
        columns = (array.reshape(2, 4) for array in (buffer.observations, buffer.actions, buffer.advantages))
        groups.extend(zip(*columns, strict=True))

    groups = []
    model = create_frozen_model([0, 1], baseline=baseline, group_size=4, n_episodes=8, **get_arguments(RandomOffsetEnv))
    model.learn(total_episodes=48, callback=HookCallback(on_rollout_end=record_groups))
    assert all(len(set(offsets)) == 1 for offsets, _, _ in groups)
    assert len({offsets[0] for offsets, _, _ in groups}) > 9
    # The groups whose actions are 0, 1, 1 and 1.
    sorted_advantages = [advantages[actions.argsort()] for _, actions, advantages in groups if actions.sum() == 3]
    assert sorted_advantages
    assert_allclose(sorted_advantages, [expected] * len(sorted_advantages), atol=0.01)
    assert len(model.history) == len(model.ep_info_buffer) == 48
    assert model.num_timesteps == 48 + 12 * (baseline == "greedy")


@with_each_collector
@pytest.mark.parametrize("prefers_long", [False, True])
def test_greedy_baseline_is_return_to_go_of_greedy_episode(prefers_long, get_arguments):
    logits = [0, 0.1 if prefers_long else -0.1]
    model = create_frozen_model(logits, gamma=0.5, baseline="greedy", n_episodes=8, **get_arguments(BranchingEnv))
    batch = model.learn(1).rollout_buffer.batch
    assert set(batch.lengths) == {1, 10}
    assert_allclose(model.rollout_buffer.values, prefers_long * 0.5 ** (9 - batch.time_steps))
    assert model.num_timesteps == len(batch) + 8 * (10 if prefers_long else 1)


def test_greedy_baseline_is_zero_after_greedy_episode_ends():
    env = gym.wrappers.TransformReward(BranchingEnv(), lambda _: 3.0)
    buffer = create_frozen_model([0.1, 0], env=env, baseline="greedy", n_episodes=8).learn(1).rollout_buffer
    assert len(buffer.values) > 8
    assert_array_equal(buffer.values, 3 * buffer.episode_starts)


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize(("container_class", "n_workers"), [(None, None), (create_subproc_env, None), (None, 0)])
def test_monitors_exclude_greedy_episodes(container_class, n_workers):
    container = make_vec_env(RandomOffsetEnv, 2, monitor_dir="single", vec_env_cls=container_class)
    with closing(VecMonitor(container, "vector/all")) as env:
        model = create_frozen_model([0, 1], env=env, baseline="greedy", group_size=2, n_episodes=4, n_workers=n_workers)
        returns = sorted(model.learn(total_episodes=8).history.returns)
        assert sorted(np.concatenate(env.env_method("get_episode_rewards"))) == returns
    assert sorted(load_results("single").r) == returns
    assert sorted(load_results("vector").r) == returns


@pytest.mark.parametrize("baseline", ["leave_one_out", "greedy"])
def test_groups_respect_masks_and_give_the_same_weights_on_any_workers(baseline):
    def train(env, **worker_arguments):
        model = REINFORCEBaseline("MaskableMlpPolicy", env, baseline=baseline, group_size=3, seed=0, **worker_arguments)
        return get_weights(model.learn(total_episodes=60))  # The env raises on a masked action.

    assert np.isfinite(train(make_vec_env(MaskedEnv, 2))).all()
    with ThreadPoolExecutor(3) as executor:
        assert_array_equal(train(MaskedEnv(), executor=executor), train(MaskedEnv(), n_workers=0))


class SeedIgnoringEnv(RandomOffsetEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(4), "big"))


@with_each_collector
@pytest.mark.parametrize("observes_offset", [True, False])
@pytest.mark.parametrize("arguments", [{"group_size": 4}, {"baseline": "greedy"}], ids=str)
def test_env_that_ignores_its_seed_is_rejected(arguments, observes_offset, get_arguments):
    env_arguments = get_arguments(lambda: SeedIgnoringEnv(observes_offset))
    model = create_frozen_model([0, 1], n_episodes=8, **arguments, **env_arguments)
    with pytest.raises(ValueError, match="ignores its seed"):
        model.learn(100)
    assert model.num_timesteps == 0


def test_episode_counts_must_be_multiples_of_group_size():
    with pytest.raises(ValueError, match="n_episodes must be a multiple of group_size=4"):
        REINFORCE("MlpPolicy", RandomOffsetEnv(), group_size=4, n_episodes=6)
    with pytest.raises(ValueError, match="total_episodes must be a multiple of group_size=4"):
        REINFORCE("MlpPolicy", RandomOffsetEnv(), group_size=4).learn(total_episodes=6)


def test_groups_require_seedable_env():
    with pytest.raises(ValueError, match="cannot be seeded per episode"):
        REINFORCE("MlpPolicy", gym.make_vec("CartPole-v1", 2), group_size=2).learn(1)
    with pytest.raises(ValueError, match="cannot be seeded per episode"):
        REINFORCEBaseline("MlpPolicy", Monitor(RandomOffsetEnv(), allow_early_resets=False), baseline="greedy").learn(1)


def test_gradient_variance_shows_the_gain_of_groups():
    model = create_frozen_model([0, 1], env=RandomOffsetEnv(observes_offset=False))
    ungrouped = gradient_variance(model, 64)
    grouped = gradient_variance(model, 64, group_size=4)
    assert "greedy" not in ungrouped
    assert max(grouped["greedy"].variance, grouped["leave_one_out"].variance) < 1
    assert min(ungrouped["leave_one_out"].variance, grouped["value"].variance) > 1e6
