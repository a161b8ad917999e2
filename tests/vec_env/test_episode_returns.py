"""``history`` holds each episode's raw return at full precision."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformReward
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_pg import A2C, REINFORCE
from tests.helpers import SMALL_NETWORK_KWARGS
from tests.vec_envs import CounterEnv, CustomVecWrapper, create_subproc_env

#: Their sum is lost both by rounding to 6 decimals and in float32.
REWARDS = (1.0, 1e-8 / 3, 0.1)


class FixedRewardsEnv(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, rewards=REWARDS):
        self.rewards = rewards

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0]), self.rewards[self.t - 1], self.t == len(self.rewards), False, {}


def create_scaled_env(allow_early_resets=True):
    """Only the Monitor sees the raw rewards."""
    return TransformReward(Monitor(FixedRewardsEnv(), allow_early_resets=allow_early_resets), lambda reward: 9 * reward)


ENVS = {
    "single env": FixedRewardsEnv,
    "dummy": lambda: DummyVecEnv([FixedRewardsEnv] * 2),
    "dummy monitor": lambda: DummyVecEnv([create_scaled_env] * 2),
    "strict monitor": lambda: DummyVecEnv([partial(create_scaled_env, allow_early_resets=False)]),
    "custom wrapper": lambda: CustomVecWrapper(DummyVecEnv([create_scaled_env])),
    "subproc": lambda: create_subproc_env([FixedRewardsEnv] * 2),
    "subproc monitor": lambda: create_subproc_env([create_scaled_env] * 2),
    "vec monitor": lambda: VecNormalize(VecMonitor(DummyVecEnv([FixedRewardsEnv] * 2))),
    "vec monitor outside": lambda: VecMonitor(VecNormalize(DummyVecEnv([FixedRewardsEnv] * 2))),
    "sync": lambda: SyncVectorEnv([FixedRewardsEnv] * 2),
    "async monitor": lambda: AsyncVectorEnv([create_scaled_env] * 2, context="fork"),
    **{
        f"sync monitor {mode.name}": partial(SyncVectorEnv, [create_scaled_env] * 2, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("create_env", ENVS.values(), ids=ENVS)
@pytest.mark.parametrize("n_workers", [None, 0])
def test_history_holds_raw_returns_at_full_precision(create_env, n_workers):
    with closing(create_env()) as env:
        model = REINFORCE("MlpPolicy", env, n_episodes=3, n_workers=n_workers, policy_kwargs=SMALL_NETWORK_KWARGS)
        history = model.learn(total_episodes=6).history
    assert_allclose(history.returns, [sum(REWARDS)] * 6, rtol=1e-14)


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["raw", "normalised"])
def test_vec_monitor_under_custom_wrapper_does_not_lose_small_rewards(wrap):
    rewards = (2.0**30, 1.0, 1.0)
    env = CustomVecWrapper(VecMonitor(wrap(DummyVecEnv([partial(FixedRewardsEnv, rewards)]))))
    assert A2C("MlpPolicy", env).learn(6).history.returns.tolist() == [sum(rewards)] * 2


@pytest.mark.parametrize("n_workers", [None, 0])
def test_episode_truncated_outside_monitor_has_its_return(n_workers):
    env = make_vec_env(partial(CounterEnv, lengths=(2, 9)), wrapper_class=partial(TimeLimit, max_episode_steps=4))
    history = REINFORCE("MlpPolicy", VecNormalize(env), n_workers=n_workers).learn(total_episodes=4).history
    assert set(zip(history.lengths, history.returns, strict=True)) == {(2, 3), (4, 10)}
