"""Envs, VecEnv wrappers and assertions for the tests of vector envs and rollouts."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.testing import assert_array_equal
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnvWrapper


class CounterEnv(gym.Env):
    """Observes (env index, episode index, t, episode length), pays t, and cycles through ``lengths``."""

    observation_space = spaces.Box(0, np.inf, (4,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, env_index=0, lengths=(3,)):
        self.env_index = env_index
        self.lengths = lengths
        self.episode = -1
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.t = 0
        self.length = self.lengths[(self.episode + self.env_index) % len(self.lengths)]
        return self.get_observation(), {}

    def step(self, action):
        self.t += 1
        self.steps += 1
        return self.get_observation(), self.t, False, self.t == self.length, {}

    def get_observation(self):
        return np.array([self.env_index, self.episode, self.t, self.length], np.float32)


def create_counter_factories(n_envs, lengths=(3,)):
    return [partial(CounterEnv, env_index, lengths) for env_index in range(n_envs)]


def assert_whole_episodes(batch):
    """For a batch of ``CounterEnv``."""
    episodes = np.split(batch.observations, batch.lengths.cumsum()[:-1])
    for episode, last_observation in zip(episodes, batch.last_observations, strict=True):
        env_index, episode_index, _, length = episode[0]
        expected = [[env_index, episode_index, t, length] for t in range(int(length) + 1)]
        assert_array_equal([*episode, last_observation], expected)
    assert_array_equal(batch.rewards, batch.observations[:, 2] + 1)


class IndexedEnv(gym.Env):
    """Observes (env index, t), pays the env index plus the action, and is truncated after env index + 2 steps.

    :param uses_dict: Whether to add an image to the observation.
    :param first_step_value: Replaces t in the observation after the first step.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, env_index=0, uses_dict=False, first_step_value=1):
        self.env_index = env_index
        self.uses_dict = uses_dict
        self.first_step_value = first_step_value
        self.reset_info = {}
        vector_space = spaces.Box(-np.inf, np.inf, (2,))
        image_space = spaces.Box(0, 255, (5, 5, 1), np.uint8)
        self.observation_space = spaces.Dict(x=vector_space, image=image_space) if uses_dict else vector_space

    def reset(self, *, seed=None, options=None):
        self.t = (options or {}).get("t", 0)
        return self.get_observation(), self.reset_info

    def step(self, action):
        self.t += 1
        return self.get_observation(), self.env_index + int(action), False, self.t == self.env_index + 2, {"t": self.t}

    def get_observation(self):
        vector = np.float32([self.env_index, self.first_step_value if self.t == 1 else self.t])
        if not self.uses_dict:
            return vector
        return {"x": vector, "image": np.full((5, 5, 1), 10 * self.env_index + self.t, np.uint8)}


def create_indexed_factories(env_indices=(0, 1, 2), **env_kwargs):
    return [partial(IndexedEnv, env_index, **env_kwargs) for env_index in env_indices]


class CustomVecWrapper(VecEnvWrapper):
    """Changes nothing, but counts as user code, which disables the fast paths and pausing."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


def create_subproc_env(factories):
    """Forking is much faster than the default start method."""
    return SubprocVecEnv(factories, start_method="fork")
