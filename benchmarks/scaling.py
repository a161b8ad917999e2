"""Workers and a Dask cluster, in wall-clock time."""

import time
from argparse import Namespace
from functools import partial
from typing import Any

import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks import envs
from benchmarks.timing import measure_interleaved, measure_step_rate, print_header, print_row
from sb3_pg import REINFORCEBaseline


def _measure_steady_rate(model: Any, step_count: int) -> float:
    """Steps a second from the second batch on, once every worker has started."""
    checkpoints = []
    train = model.train

    def train_and_record_time() -> None:
        train()
        checkpoints.append((model.num_timesteps, time.perf_counter()))

    model.train = train_and_record_time
    model.learn(step_count)
    first_timestep, start_time = checkpoints[0]
    last_timestep, end_time = checkpoints[-1]
    return (last_timestep - first_timestep) / (end_time - start_time)


def _print_comparison(label: str, reference_rate: float, rate: float) -> None:
    print_row(label, f"{reference_rate:,.0f}", f"{rate:,.0f}", f"{rate / reference_rate:.2f}")


def measure_workers(args: Namespace) -> None:
    def measure_rate(env: Any, step_count: int, **settings: Any) -> float:
        return _measure_steady_rate(REINFORCEBaseline("MlpPolicy", env, seed=0, **settings), step_count)

    def measure_sb3_rate() -> float:
        env = make_vec_env("Hopper-v5", 2, vec_env_cls=SubprocVecEnv)
        return measure_step_rate(sb3.A2C("MlpPolicy", env, n_steps=500, device="cpu"), 8000, time.perf_counter)

    print_header("Steps a second, after the first batch", "Reference", "Ours", "Ratio")
    busy_env = partial(envs.FixedCostEnv, cpu_seconds=1e-3)
    measurements = [partial(measure_rate, busy_env, 2400 * count, n_workers=count, n_episodes=8) for count in (1, 2)]
    _print_comparison("1 ms of CPU a step: 2 workers against 1", *measure_interleaved(measurements, args.repeats))

    measurements = [measure_sb3_rate, partial(measure_rate, "Hopper-v5", 60_000, n_workers=2, n_steps=1000)]
    rates = measure_interleaved(measurements, args.repeats)
    _print_comparison("Hopper: 2 workers against SB3's A2C on 2 processes", *rates)

    with _create_cluster() as cluster, cluster.get_client() as client:
        executor = client.get_executor(pure=False)
        sleeping_env = partial(envs.FixedCostEnv, length=200, sleep_seconds=5e-3)
        measurement = partial(measure_rate, sleeping_env, 3 * 64 * 200, executor=executor, n_episodes=64)
        (rate,) = measure_interleaved([measurement], args.repeats)
        _print_comparison("5 ms of sleep a step: 32 Dask threads against the ideal", 32 / 5e-3, rate)


def _create_cluster() -> Any:
    from distributed import LocalCluster

    # The scheduler's HTTP port is opened even without a dashboard, so it is bound to loopback too.
    return LocalCluster(
        n_workers=2,
        threads_per_worker=16,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
