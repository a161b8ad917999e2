"""Time to a threshold return, start-up, memory, the command line and the diagnostics."""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from stable_baselines3.common.callbacks import StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.timing import (
    measure_cpu_seconds,
    measure_interleaved,
    measure_ratios,
    measure_step_rate,
    print_header,
    print_row,
)
from sb3_pg import REINFORCE, REINFORCEBaseline
from sb3_pg.benchmark.timing import TimedEvalCallback
from sb3_pg.diagnostics import gradient_variance
from sb3_pg.zoo import scripts
from sb3_pg.zoo.manager import Manager

Result = TypeVar("Result")


def run_in_zoo(arguments: str, learn: Callable[[Any, Any], Result]) -> Result:
    """Set a run up with ``sb3-pg train``, and return ``learn(manager, model)``, which replaces its training."""
    results = []

    class MeasuringManager(Manager):
        def learn(self, model: Any) -> None:
            results.append(learn(self, model))

    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        scripts.train([*arguments.split(), "-f", directory], MeasuringManager)
    return results[0]


def measure_time_to_threshold(args: Namespace) -> None:
    def measure_seconds(threshold: float, manager: Any, model: Any) -> float:
        env = manager.create_envs(10, eval_env=True)
        stop = StopTrainingOnRewardThreshold(threshold)
        evaluation = TimedEvalCallback(env, stop, n_eval_episodes=10, eval_freq=2048 // model.n_envs, verbose=0)
        model.learn(manager.n_timesteps, evaluation)
        return evaluation.clock.get_times()["cpu_seconds"] if evaluation.best_mean_reward >= threshold else float("inf")

    print_header("CPU seconds to the threshold, median of 5 seeds", "`ppo`", "`reinforce_baseline`")
    for env, threshold in (("CartPole-v1", 475), ("Pendulum-v1", -200)):
        flags = f"--env {env} --verbose 0 --eval-freq -1 --device cpu"
        rounds = [
            [
                run_in_zoo(f"--algo {algo} --seed {seed} {flags}", partial(measure_seconds, threshold))
                for algo in ("ppo", "reinforce_baseline")
            ]
            for seed in range(301, 306)
        ]
        ppo_seconds, baseline_seconds = map(statistics.median, zip(*rounds, strict=True))
        print_row(
            f"{env}, {threshold}",
            f"{ppo_seconds:.1f}",
            f"{baseline_seconds:.2f} ({ppo_seconds / baseline_seconds:.1f}× sooner)",
        )


def measure_startup(args: Namespace) -> None:
    def measure_seconds(module: str, name: str, cache_directory: str) -> float:
        code = f"import time, {module}; {module}.{name}('MlpPolicy', 'CartPole-v1').learn(1000)"
        command = [sys.executable, "-c", f"{code}; print(time.process_time())"]
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)

    def measure_round(name: str) -> tuple[float, float, float]:
        with tempfile.TemporaryDirectory() as directory:
            cold = measure_seconds("sb3_pg", name, directory)
            reference = measure_seconds("stable_baselines3", "A2C", directory)
            warm = measure_seconds("sb3_pg", name, directory)
        return reference, warm / reference, (cold - warm) / reference

    print_header("Import and `learn(1000)`", "SB3's A2C, CPU seconds", "With a warm cache", "Compilation alone")
    for name in ("REINFORCEBaseline", "A2C"):
        rounds = [measure_round(name) for _ in range(args.repeats)]
        reference, warm, compilation = map(statistics.median, zip(*rounds, strict=True))
        print_row(f"`{name}`", f"{reference:.1f}", f"{warm:.2f}×", f"{compilation:.2f}×")


def measure_memory(args: Namespace) -> None:
    def measure_peak_megabytes(total_timesteps: int, n_steps: int) -> float:
        model = REINFORCEBaseline("MlpPolicy", "Pendulum-v1", n_steps=n_steps).learn(1)
        tracemalloc.start()
        model.learn(total_timesteps)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes / 1e6

    def measure_seconds(n_steps: int) -> float:
        return n_steps / measure_step_rate(REINFORCEBaseline("MlpPolicy", "Pendulum-v1", n_steps=n_steps), 1)

    def print_comparison(label: str, results: list[float]) -> None:
        small, large = results
        print_row(label, f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}")

    step_counts = (10_000, 100_000)
    print_header("Pendulum", "Small", "Ten times that", "Ratio")
    run_peaks = [measure_peak_megabytes(count, 2000) for count in step_counts]
    print_comparison("Peak MB, runs of 10,000 steps, batches of 2,000", run_peaks)
    batch_peaks = [measure_peak_megabytes(1, count) for count in step_counts]
    print_comparison("Peak MB, one batch of 10,000 steps", batch_peaks)
    batch_seconds = measure_interleaved([partial(measure_seconds, count) for count in step_counts], args.repeats)
    print_comparison("Seconds, one batch of 10,000 steps", batch_seconds)


def measure_command_line(args: Namespace) -> None:
    def measure_command_rate(manager: Any, model: Any) -> float:
        seconds = measure_cpu_seconds(partial(Manager.learn, manager, model))
        return model.num_timesteps / seconds

    def measure_python_rate(manager: Any, model: Any) -> float:
        """The same settings and wrappers, with no printing, log files or evaluation."""
        model.verbose = 0
        model.set_env(manager.create_envs(model.n_envs, no_log=True))
        seconds = measure_cpu_seconds(partial(model.learn, manager.n_timesteps))
        return model.num_timesteps / seconds

    print_header("Steps per CPU second", "Python", "`sb3-pg train --eval-freq -1`", "`sb3-pg train`")
    for algo, step_count in (("reinforce_baseline", 60_000), ("a2c_td", 30_000)):
        flags = f"--algo {algo} --env CartPole-v1 --seed 0 -n {step_count}"
        run_in_zoo(f"{flags} -n 1000", measure_python_rate)  # Loads the compiled code.
        cases = [
            (flags, measure_python_rate),
            (f"{flags} --eval-freq -1", measure_command_rate),
            (flags, measure_command_rate),
        ]
        measurements = [partial(run_in_zoo, *case) for case in cases]
        print_row(f"`{algo}` on CartPole-v1", *measure_ratios(measurements, args.repeats))


def measure_diagnostics(args: Namespace) -> None:
    print_header("256 CartPole episodes, in seconds", "Training on them", "`gradient_variance`")
    for algorithm, steps in ((REINFORCEBaseline, 0), (REINFORCE, 20_000), (REINFORCEBaseline, 20_000)):
        model = algorithm("MlpPolicy", "CartPole-v1", seed=0).learn(steps)
        clone = algorithm("MlpPolicy", make_vec_env("CartPole-v1"), 0.0, n_episodes=256)
        clone.set_parameters(model.get_parameters())
        functions = [partial(clone.learn, 1), partial(gradient_variance, model, 256)]
        measurements = [partial(measure_cpu_seconds, function) for function in functions]
        training_seconds, variance_seconds = measure_interleaved(measurements, args.repeats)
        print_row(
            f"`{algorithm.__name__}` after {steps:,} steps",
            f"{training_seconds:.2f}",
            f"{variance_seconds:.2f} ({variance_seconds / training_seconds:.1f}×)",
        )
