"""Envs that cost a known amount, so that what is measured is the algorithm."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker


class FixedCostEnv(gym.Env):
    """Episodes of equal length, whose steps busy-wait or sleep."""

    action_space = spaces.Discrete(2)

    def __init__(self, space: Any = None, length: int = 100, cpu_seconds: float = 0, sleep_seconds: float = 0) -> None:
        self.observation_space = space or spaces.Box(-1, 1, (4,))
        self.observation = self.observation_space.sample()
        self.length = length
        self.cpu_seconds = cpu_seconds
        self.sleep_seconds = sleep_seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.step_index = 0
        return self.observation, {}

    def step(self, action: Any) -> Any:
        self.step_index += 1
        if self.cpu_seconds:
            deadline = time.thread_time() + self.cpu_seconds
            while time.thread_time() < deadline:
                pass
        if self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        return self.observation, float(action), self.step_index == self.length, False, {}


def create_image_env(shape: tuple[int, ...] = (4, 36, 36)) -> gym.Env:
    return FixedCostEnv(spaces.Box(0, 255, shape, np.uint8))


def create_dict_cartpole() -> gym.Env:
    half = spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda obs: {"cart": obs[:2], "pole": obs[2:]}, spaces.Dict(cart=half, pole=half)
    )


def create_masked_cartpole() -> gym.Env:
    return ActionMasker(gym.make("CartPole-v1"), lambda env: np.ones(2, bool))
