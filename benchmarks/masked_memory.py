"""Prints the table in docs/masks.md: a task that needs both action masks and memory."""

import statistics
import warnings

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.timing import print_header, print_row
from sb3_pg import A2C, REINFORCE, REINFORCEBaseline

POLICIES = ("MlpPolicy", "MaskableMlpPolicy", "MlpLstmPolicy", "MaskableMlpLstmPolicy")
SEEDS = range(3)
TOTAL_TIMESTEPS = 50_000
ENV_COUNT = 16
EPISODE_COUNT = 1_000


class MaskedRecallEnv(gym.Env):
    """The first observation shows a target, 0 or 1. The third action earns 1 if its parity is that target.

    At each step, only one random pair of the 8 actions is valid, and only the mask shows which. An invalid action
    ends the episode. So the best mean return is 1 with masks and memory, 1/2 with masks alone, 1/64 with memory
    alone, and 1/128 with neither.
    """

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.target = int(self.np_random.integers(2))
        self.valid_pair = int(self.np_random.integers(4))
        self.step_count = 0
        return np.array([2 * self.target - 1, 0], np.float32), {}

    def action_masks(self) -> np.ndarray:
        return np.arange(8) // 2 == self.valid_pair

    def step(self, action: int) -> tuple:
        is_valid = bool(self.action_masks()[action])
        self.step_count += 1
        self.valid_pair = int(self.np_random.integers(4))
        is_last_step = self.step_count == 3
        reward = float(is_valid and is_last_step and action % 2 == self.target)
        observation = np.array([0, self.step_count == 2], np.float32)
        return observation, reward, is_last_step or not is_valid, False, {}


def measure_return(algorithm: type, policy: str, seed: int) -> float:
    """The mean return of the last training episodes."""
    policy_kwargs = {"lstm_hidden_size": 32} if "Lstm" in policy else {}
    kwargs = {"n_steps": 3} if algorithm is A2C else {}  # A2C's gradients flow back through n_steps steps.
    env = make_vec_env(MaskedRecallEnv, ENV_COUNT)
    model = algorithm(policy, env, policy_kwargs=policy_kwargs, seed=seed, **kwargs).learn(TOTAL_TIMESTEPS)
    return float(np.mean(model.history.returns[-EPISODE_COUNT:]))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The env has action_masks")
    print_header("Policy", "`REINFORCE`", "`REINFORCEBaseline`", "`A2C`")
    for name in POLICIES:
        cells = []
        for cls in (REINFORCE, REINFORCEBaseline, A2C):
            returns = [measure_return(cls, name, seed) for seed in SEEDS]
            cells.append(f"{statistics.mean(returns):.2f} ({min(returns):.2f} to {max(returns):.2f})")
        print_row(f"`{name}`", *cells)
