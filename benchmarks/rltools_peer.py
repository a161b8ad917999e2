"""Prints the CPU seconds that RLtools' PPO needs to reach a return on Gymnasium's Pendulum, for each seed.

Usage: python rltools_peer.py THRESHOLD EVALUATION_SEED_COUNT SEED...

It runs in an environment with ``rltools[mkl]`` and ``gymnasium``. Compilation and evaluations are not timed.
"""

import math
import sys
import time
from itertools import count
from typing import Any

import gymnasium as gym
import numpy as np
from rltools import PPO

#: Tuned for Pendulum. RLtools' defaults collect 64 envs × 64 steps and take 10 epochs of 64 rows.
SETTINGS = {
    "GAMMA": 0.9,
    "N_ENVIRONMENTS": 4,
    "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024,
    "N_EPOCHS": 2,
    "BATCH_SIZE": 256,
    "INITIAL_ACTION_STD": 2.0,
    "ACTION_ENTROPY_COEFFICIENT": 0.0,
    "TOTAL_STEP_LIMIT": 200_000,
}
_env_seeds = count()


class ScaleAction(gym.ActionWrapper):
    """RLtools acts in [−1, 1]. ``RescaleAction`` would cost it more time for each step."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def action(self, action: Any) -> np.ndarray:
        return np.multiply(action, 2.0)


def create_env() -> gym.Env:
    env = ScaleAction(gym.make("Pendulum-v1"))
    env.reset(seed=next(_env_seeds))
    return env


def evaluate_state(state: Any, episode_count: int) -> float:
    env = ScaleAction(gym.make("Pendulum-v1"))
    total_reward = 0.0
    for seed in range(episode_count):
        observation, _ = env.reset(seed=seed)
        is_truncated = False
        while not is_truncated:
            observation, reward, _, is_truncated, _ = env.step(state.action(observation))
            total_reward += float(reward)
    return total_reward / episode_count


def measure_seconds(algorithm: Any, seed: int, threshold: float, episode_count: int) -> float:
    state = algorithm.State(seed)
    seconds = 0.0
    is_finished = False
    while not is_finished:
        start = time.process_time()
        is_finished = state.step()
        seconds += time.process_time() - start
        if evaluate_state(state, episode_count) >= threshold:
            return seconds
    return math.inf


if __name__ == "__main__":
    threshold, episode_count, *seeds = map(int, sys.argv[1:])
    algorithm = PPO(create_env, enable_evaluation=False, **SETTINGS)
    for seed in seeds:
        print("seconds", measure_seconds(algorithm, seed, threshold, episode_count), flush=True)
