"""``sb3-pg benchmark``."""

import argparse
import sys
from pathlib import Path

from sb3_pg.zoo import ALGORITHMS, register  # First, because it names the extra that is missing.

# isort: split
from rl_zoo3.utils import ALGOS, StoreDict

from sb3_pg.benchmark.candidates import Candidate, create_implicit_candidates, load_candidates
from sb3_pg.benchmark.options import DEFAULT_SEEDS, FIGURE_FORMATS, BenchmarkOptions
from sb3_pg.benchmark.runner import run_candidates
from sb3_pg.env_ids import import_packages, split_env_id
from sb3_pg.validation import UsageError


def compare_algorithms(argv: list[str]) -> None:
    register()
    args = _create_parser().parse_args(argv)
    for index, text in enumerate(args.envs):
        packages, args.envs[index] = split_env_id(text)
        args.gym_packages += packages
    import_packages(args.gym_packages)
    report = run_candidates(_get_candidates(args), _get_options(args))
    report_directory = args.output or args.log_folder
    if not report.runs.empty:
        report.save(report_directory, args.figure_formats)
        print(report)
        print(f"Wrote results.md, the CSV files and the figures to {report_directory}")
    if report.failures:
        run_count = len(report.failures) + len(report.runs)
        sys.exit(f"{len(report.failures)} of {run_count} runs failed:\n" + "\n".join(report.failures))


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sb3-pg benchmark", description="Compare algorithms over envs and seeds.")
    add = parser.add_argument
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--candidates", type=Path, help="a YAML file that maps labels to {algo, hyperparameters}")
    selection.add_argument("--algos", "--algo", nargs="+", choices=list(ALGOS), metavar="ALGO", help="Zoo ids")
    add("--envs", "--env", nargs="+", required=True, metavar="ENV")
    add("--seeds", nargs="+", type=int, default=DEFAULT_SEEDS, help="the seeds themselves (default: 1 to 5)")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("-n", "--n-timesteps", type=lambda text: int(float(text)), help="instead of the configs'")
    steps.add_argument("--equal-steps", action="store_true", help="give every candidate the first one's steps")
    add("-j", "--jobs", "--n-jobs", type=int, help="worker processes (default: one a core; 0 trains in this process)")
    add("--eval-episodes", type=int, default=20, help="episodes that score each final model")
    add("-f", "--log-folder", type=Path, default=Path("logs/benchmark"))
    add("-o", "--output", type=Path, help="directory for the tables and figures (default: --log-folder)")
    add("-conf", "--conf-file", type=Path, help="a YAML config for each of --algos, instead of its own")
    add("-params", "--hyperparams", nargs="+", action=StoreDict, default={}, help="for those of --algos that take them")
    add("--gym-packages", nargs="+", default=[], help="modules that register envs")
    add(
        "--score-range",
        nargs=3,
        action="append",
        default=[],
        metavar=("ENV", "LOW", "HIGH"),
        help="the scores that are normalised to 0 and 1 (default: the env's lowest and highest run)",
    )
    add("--figure-formats", nargs="*", choices=FIGURE_FORMATS, default=FIGURE_FORMATS, help="default: all three")
    add("--device", default="auto", help="the torch device of every run")
    return parser


def _get_candidates(args: argparse.Namespace) -> list[Candidate]:
    if args.candidates is None:
        return create_implicit_candidates(args.algos or list(ALGORITHMS), args.hyperparams, args.conf_file)
    if args.hyperparams or args.conf_file:
        raise UsageError(f"--hyperparams and --conf-file apply to --algos. Put the settings in {args.candidates}.")
    return load_candidates(args.candidates)


def _get_options(args: argparse.Namespace) -> BenchmarkOptions:
    try:
        return BenchmarkOptions(
            env_ids=args.envs,
            seeds=args.seeds,
            total_timesteps=args.n_timesteps or None,
            output_directory=args.log_folder,
            n_jobs=args.jobs,
            n_eval_episodes=args.eval_episodes,
            score_ranges={env_id: (float(low), float(high)) for env_id, low, high in args.score_range},
            figure_formats=args.figure_formats,
            device=args.device,
            equal_steps=args.equal_steps,
            gym_packages=args.gym_packages,
        )
    except ValueError as error:
        raise UsageError(str(error)) from error
