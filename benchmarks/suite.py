"""Scores ``Algorithm(policy, env, seed=seed).learn(total_timesteps)``: ``python -m benchmarks.suite``.

Each run's result is kept in the output directory, so an interrupted command resumes. The score is 0 for a random
policy and 1 for the task's reference.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

import sb3_pg
from benchmarks.ablations import ABLATIONS
from benchmarks.tasks import ALL_TASKS, SUITE, make_env
from benchmarks.timing import print_header, print_row

ALGORITHMS = ("REINFORCEBaseline", "A2C", "REINFORCE")
SOLVED_SCORE = 0.9
FAILED_SCORE = 0.5
EVALUATION_SEED = 2**20


class Run(NamedTuple):
    algorithm: str
    task_name: str
    seed: int
    ablation: str | None = None


def train_and_evaluate(run: Run) -> dict[str, float]:
    task = ALL_TASKS[run.task_name]
    start_time = time.process_time()
    model = getattr(sb3_pg, run.algorithm)(task.policy, task.create_training_env(), seed=run.seed)
    if task.initial_mean is not None:
        torch.nn.init.constant_(model.policy.action_net.bias, task.initial_mean)
    if run.ablation is not None:
        ABLATIONS[run.ablation](model)
    model.learn(task.total_timesteps)
    cpu_seconds = time.process_time() - start_time
    env = make_vec_env(partial(make_env, task.env_id), 10, seed=EVALUATION_SEED)
    mean_return, _ = evaluate_policy(model, env, task.n_eval_episodes, use_masking="Maskable" in task.policy)
    return {"mean_return": float(mean_return), "cpu_seconds": cpu_seconds, "gamma": model.gamma}


def get_result(output_directory: Path, run: Run) -> dict[str, float]:
    path = output_directory / ("_".join(map(str, run)).replace("/", "_") + ".json")
    if not path.exists():
        partial_path = path.with_suffix(".partial")
        partial_path.write_text(json.dumps(train_and_evaluate(run)))
        partial_path.replace(path)
    return json.loads(path.read_text())


def format_return(value: float) -> str:
    text = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 0.01 else "0"
    return text.replace("-", "−")


def print_table(results: dict[Run, dict[str, float]]) -> None:
    print_header("Task", "Return of each seed", "Score", "CPU seconds")
    task_scores = []
    for task_name in dict.fromkeys(run.task_name for run in results):
        task_results = [result for run, result in results.items() if run.task_name == task_name]
        returns = [result["mean_return"] for result in task_results]
        scores = [ALL_TASKS[task_name].compute_score(each) for each in returns]
        cpu_seconds = mean(result["cpu_seconds"] for result in task_results)
        print_row(task_name, "; ".join(map(format_return, returns)), f"{mean(scores):.2f}", f"{cpu_seconds:.0f}")
        task_scores.append(scores)
    solved_count = sum(mean(scores) >= SOLVED_SCORE for scores in task_scores)
    failed_count = sum(score < FAILED_SCORE for scores in task_scores for score in scores)
    print(f"\n{solved_count} of {len(task_scores)} tasks solved; {failed_count} of {len(results)} runs below 0.5")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--tasks", nargs="+", choices=ALL_TASKS, default=list(SUITE), metavar="TASK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[331, 332, 333])
    parser.add_argument("--ablation", choices=ABLATIONS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--output-directory", type=Path, default=Path("logs/suite"))
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(args.jobs) as pool:
        for algorithm in args.algorithms:
            runs = [Run(algorithm, name, seed, args.ablation) for name, seed in product(args.tasks, args.seeds)]
            results = pool.map(partial(get_result, args.output_directory), runs)
            print(f"\n## {algorithm}\n")
            print_table(dict(zip(runs, results, strict=True)))


if __name__ == "__main__":
    main()
