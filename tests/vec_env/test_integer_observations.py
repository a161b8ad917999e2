"""``VecNormalize`` turns the observations of an integer ``Box`` into floats, which must stay floats."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, VecExtractDictObs, VecFrameStack, VecMonitor, VecNormalize

from sb3_pg import A2C, REINFORCE
from tests.helpers import HookCallback
from tests.vec_envs import CustomVecWrapper

#: With a mean of 5 and a standard deviation of 4, for t = 0, 1, 2 and 3.
NORMALIZED = [-1.25, -1.0, -0.75, -0.5]


class IntegerEnv(gym.Env):
    """Observes t, and is truncated after three steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, dtype, uses_dict):
        box = spaces.Box(0, 9, (1,), dtype)
        self.dtype = dtype
        self.observation_space = spaces.Dict(normalized=box, raw=box) if uses_dict else box

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.get_observation(), {}

    def step(self, action):
        self.t += 1
        return self.get_observation(), 1.0, False, self.t == 3, {}

    def get_observation(self):
        obs = np.array([self.t], self.dtype)
        return {"normalized": obs, "raw": obs} if isinstance(self.observation_space, spaces.Dict) else obs


def create_normalized_env(dtype, uses_dict):
    container = DummyVecEnv([lambda: IntegerEnv(dtype, uses_dict)])
    env = VecNormalize(container, training=False, epsilon=0.0, norm_obs_keys=["normalized"] if uses_dict else None)
    statistics = env.obs_rms["normalized"] if uses_dict else env.obs_rms
    statistics.mean[:] = 5
    statistics.var[:] = 16
    return env


def get_normalized_values(obs):
    """Those of the newest frame."""
    return (obs["normalized"] if isinstance(obs, dict) else obs)[:, -1].tolist()


#: Whether the env has a Dict space, and the wrappers outside VecNormalize.
WRAPPER_STACKS = {
    "none": (False, lambda env: env),
    "monitor": (False, VecMonitor),
    "custom": (False, CustomVecWrapper),
    "frame stack": (False, lambda env: VecFrameStack(env, 2)),
    "dict": (True, lambda env: env),
    "dict frame stack": (True, lambda env: VecFrameStack(env, 2)),
    "extract": (True, lambda env: VecExtractDictObs(env, "normalized")),
}


@pytest.mark.parametrize(("uses_dict", "wrap"), WRAPPER_STACKS.values(), ids=WRAPPER_STACKS)
@pytest.mark.parametrize("n_workers", [None, 0])
def test_batch_holds_normalized_floats(uses_dict, wrap, n_workers):
    env = wrap(create_normalized_env(np.uint8, uses_dict))
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    batch = REINFORCE(policy, env, n_episodes=2, n_workers=n_workers).learn(1).rollout_buffer.batch
    assert get_normalized_values(batch.observations) == NORMALIZED[:3] * 2
    assert get_normalized_values(batch.last_observations) == NORMALIZED[3:] * 2
    if policy == "MultiInputPolicy":
        assert batch.observations["raw"].dtype == np.uint8
        assert_array_equal(batch.observations["raw"][:, -1], [0, 1, 2] * 2)


def test_a2c_keeps_floats_across_calls_of_learn():
    def record_observations(_):
        values.extend(get_normalized_values(model.rollout_buffer.batch.observations))

    values = []
    model = A2C("MlpPolicy", create_normalized_env(np.int64, uses_dict=False))
    for _ in range(2):
        model.learn(2, HookCallback(on_rollout_end=record_observations), reset_num_timesteps=False)
    assert values == [*NORMALIZED[:3], NORMALIZED[0]]
