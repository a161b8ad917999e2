"""Comparisons with upper bounds: Rejax, RLtools, the env alone, and a loop written for one task."""

import math
import statistics
import subprocess
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.costs import run_in_zoo
from benchmarks.timing import measure_ratios, measure_step_rate, print_header, print_row
from examples.short_corridor import ShortCorridor
from sb3_pg import A2C, REINFORCE, REINFORCEBaseline

PENDULUM_THRESHOLD = -200
EVALUATION_EPISODE_COUNT = 10
#: These two are those of ``rltools_peer.py``.
EVALUATION_INTERVAL = 4096
MAX_PENDULUM_STEPS = 200_000


def compare_with_rejax(args: Namespace) -> None:
    def measure_rejax_rate() -> float:
        script = Path(__file__).with_name("rejax_peer.py")
        return float(subprocess.run([args.rejax_python, script, "256"], capture_output=True, check=True).stdout)

    def measure_rate(algorithm: Any, n_steps: int) -> float:
        model = algorithm("MlpPolicy", gym.make_vec("CartPole-v1", 256), n_steps=n_steps, seed=0)
        return measure_step_rate(model, 1_000_000)

    if args.rejax_python is None:
        print("This section needs --rejax-python.")
        return
    print_header("256 native vector CartPoles", "Rejax", "`REINFORCE`", "`REINFORCEBaseline`", "`A2C`")
    measurements = [partial(measure_rate, *each) for each in ((REINFORCE, 500), (REINFORCEBaseline, 500), (A2C, 1))]
    for measure in measurements:
        measure()  # Loads the compiled code.
    print_row("Steps per CPU second", *measure_ratios([measure_rejax_rate, *measurements], args.repeats))


def compare_with_rltools(args: Namespace) -> None:
    def measure_rltools_seconds(seed: int) -> float:
        script = Path(__file__).with_name("rltools_peer.py")
        command = [args.rltools_python, script, *map(str, (PENDULUM_THRESHOLD, EVALUATION_EPISODE_COUNT, seed))]
        return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])

    if args.rltools_python is None:
        print("This section needs --rltools-python.")
        return
    REINFORCEBaseline("MlpPolicy", "Pendulum-v1").learn(2000)  # Loads the compiled code.
    rounds = [(measure_rltools_seconds(seed), measure_pendulum_seconds(seed)) for seed in range(1, 6)]
    print_header(f"CPU seconds until Pendulum scores {PENDULUM_THRESHOLD}", "Median", "Each seed")
    for name, seconds in zip(("RLtools' PPO", "`REINFORCEBaseline`"), zip(*rounds, strict=True), strict=True):
        print_row(name, f"{statistics.median(seconds):.2f}", ", ".join(f"{each:.1f}" for each in seconds))


def measure_pendulum_seconds(seed: int) -> float:
    """The CPU time of training with the defaults, with the evaluations of ``rltools_peer.py``."""
    evaluation_env = make_vec_env("Pendulum-v1", EVALUATION_EPISODE_COUNT)
    model = REINFORCEBaseline("MlpPolicy", gym.make("Pendulum-v1"), seed=seed)
    train = model.train
    evaluation_count = 0
    evaluation_seconds = 0.0

    def train_and_evaluate() -> None:
        nonlocal evaluation_count, evaluation_seconds
        train()
        if model.num_timesteps // EVALUATION_INTERVAL > evaluation_count:
            evaluation_count = model.num_timesteps // EVALUATION_INTERVAL
            evaluation_start = time.process_time()
            evaluation_env.seed(0)
            mean_return, _ = evaluate_policy(model, evaluation_env, EVALUATION_EPISODE_COUNT)
            evaluation_seconds += time.process_time() - evaluation_start
            if mean_return >= PENDULUM_THRESHOLD:
                raise StopIteration

    model.train = train_and_evaluate  # A callback would run, and be timed, at every step.
    start = time.process_time()
    try:
        model.learn(MAX_PENDULUM_STEPS)
    except StopIteration:
        return time.process_time() - start - evaluation_seconds
    return math.inf


def compare_with_env(args: Namespace) -> None:
    def measure_env_rate(env_id: str) -> float:
        env = gym.make(env_id)
        env.reset(seed=0)
        actions = [env.action_space.sample() for _ in range(20_000)]
        start = time.process_time()
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        return len(actions) / (time.process_time() - start)

    def measure_rate(algo: str, env_id: str) -> float:
        flags = f"--algo {algo} --env {env_id} --seed 0 -n 50000 --verbose 0 --eval-freq -1"
        return run_in_zoo(flags, lambda manager, model: measure_step_rate(model, manager.n_timesteps))

    algos = "reinforce", "reinforce_baseline", "a2c_td"
    print_header("The Zoo's config for", "The env alone, acting at random", *(f"`{algo}`" for algo in algos))
    for env_id in ("LunarLander-v3", "Hopper-v5"):
        measurements = [partial(measure_env_rate, env_id), *(partial(measure_rate, algo, env_id) for algo in algos)]
        print_row(env_id, *measure_ratios(measurements, args.repeats))


def compare_with_numpy(args: Namespace) -> None:
    def measure_numpy_rate(has_baseline: bool) -> float:
        env = ShortCorridor()
        rng = np.random.default_rng(0)
        logits = np.zeros(2)
        value = 0.0
        step_count = 0
        start = time.process_time()
        for _ in range(1000):
            env.reset()
            actions = []
            is_terminated = False
            exponentials = np.exp(logits)
            while not is_terminated:
                actions.append(int(rng.random() * exponentials.sum() > exponentials[0]))
                is_terminated = env.step(actions[-1])[2]
            for t, action in enumerate(actions):
                error = t - len(actions) - value
                exponentials = np.exp(logits)
                value += 2**-6 * error * has_baseline
                gradient = -exponentials / exponentials.sum()
                gradient[action] += 1
                logits += 2**-13 * error * gradient
            step_count += len(actions)
        return step_count / (time.process_time() - start)

    def measure_rate(algorithm: Any, has_bias: bool) -> float:
        settings = {"gamma": 1.0, "n_episodes": 1, "batch_size": 1, "policy_kwargs": {"net_arch": []}, "seed": 0}
        model = algorithm.textbook("MlpPolicy", ShortCorridor(), 2**-13, **settings)
        if not has_bias:
            model.policy.action_net.bias = None
            model.policy.value_net.bias = None
        return measure_step_rate(model, 12_000)

    print_header("The short corridor, step by step", "A NumPy loop", "With a bias", "Without")
    for algorithm in (REINFORCE, REINFORCEBaseline):
        measurements = [
            partial(measure_numpy_rate, algorithm.has_baseline),
            *(partial(measure_rate, algorithm, has_bias) for has_bias in (True, False)),
        ]
        measurements[1]()  # Loads the compiled code.
        print_row(f"`{algorithm.__name__}`", *measure_ratios(measurements, args.repeats))
