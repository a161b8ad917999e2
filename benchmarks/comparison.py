"""Compares reinforce_baseline with the Zoo's tuned A2C, PPO and TRPO, by steps and by CPU time. It is resumable."""

import argparse
from pathlib import Path

from sb3_pg.benchmark import run_benchmark

CANDIDATES = {
    "REINFORCE with a baseline": {"algo": "reinforce_baseline"},
    "A2C (Zoo)": {"algo": "a2c"},
    "PPO (Zoo)": {"algo": "ppo"},
    "TRPO (Zoo)": {"algo": "trpo"},
}
#: All three peers have an entry for these versions. Each env gets the smallest n_timesteps of those entries, so at
#: least one peer runs exactly as it was tuned.
TIMESTEPS = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 100_000,
    "LunarLander-v3": 200_000,
}
#: From a uniformly random policy's mean return over 100 episodes to Gymnasium's reward threshold. Pendulum has
#: none, so it gets the threshold of the speed benchmark.
SCORE_RANGES = {
    "CartPole-v1": (24, 475),
    "Acrobot-v1": (-497, -100),
    "Pendulum-v1": (-1208, -200),
    "LunarLander-v3": (-192, 200),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.comparison", description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[401, 402, 403])
    parser.add_argument("-n", "--n-timesteps", type=int, help="the steps of every run, for a quick check")
    parser.add_argument("-j", "--jobs", type=int, help="worker processes (default: one a core)")
    parser.add_argument("-o", "--output", type=Path, default=Path("logs/comparison"))
    args = parser.parse_args()
    report = run_benchmark(
        CANDIDATES,
        list(TIMESTEPS),
        seeds=args.seeds,
        total_timesteps=args.n_timesteps or TIMESTEPS,
        output_directory=args.output,
        n_jobs=args.jobs,
        score_ranges=SCORE_RANGES,
        device="cpu",
    )
    print(report)
    print(f"Wrote results.md, the CSV files and the figures to {args.output}")


if __name__ == "__main__":
    main()
