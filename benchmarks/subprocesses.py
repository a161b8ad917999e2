"""The throughput of slow envs in a ``SubprocVecEnv``, with the defaults: ``python -m benchmarks.subprocesses``."""

import time

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.timing import measure_step_rate, print_header, print_row
from sb3_pg import REINFORCEBaseline

STEP_SECONDS = 0.02
STEPS_PER_ENV = 1000


def delay_reward(reward: float) -> float:
    time.sleep(STEP_SECONDS)
    return reward


def make_slow_env() -> gym.Env:
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), delay_reward)


def measure_throughput(env_count: int) -> float:
    env = make_vec_env(make_slow_env, env_count, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    model = REINFORCEBaseline("MlpPolicy", env, seed=301)
    return measure_step_rate(model, STEPS_PER_ENV * env_count, time.perf_counter)


if __name__ == "__main__":
    REINFORCEBaseline("MlpPolicy", make_vec_env("CartPole-v1", 8)).learn(2000)  # Loads the kernels.
    print_header("Envs", "Steps a second")
    for count in (1, 8):
        print_row(str(count), f"{measure_throughput(count):.0f}")
