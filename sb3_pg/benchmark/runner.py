"""One benchmark from start to end: plan the runs, train those that are missing, and collect the results."""

from collections.abc import Mapping, Sequence
from contextlib import closing

import loky
import pandas as pd
from tqdm import tqdm

from sb3_pg.benchmark import storage
from sb3_pg.benchmark.candidates import Candidate
from sb3_pg.benchmark.options import BenchmarkOptions
from sb3_pg.benchmark.plan import PlanEntry, create_plan, validate_plan
from sb3_pg.benchmark.report import CURVE_COLUMNS, RUN_COLUMNS, BenchmarkReport
from sb3_pg.benchmark.workers import train_in_process, train_on_workers
from sb3_pg.zoo.scripts import exit_on_termination_signal


def run_candidates(candidates: Sequence[Candidate], options: BenchmarkOptions) -> BenchmarkReport:
    plan = create_plan(candidates, options)
    results = storage.read_results(options.output_directory)
    validate_plan(plan, results, uses_workers=options.n_jobs != 0)
    with exit_on_termination_signal():
        errors = _train_missing_runs(plan, results, options)
    return _create_report(plan, storage.read_results(options.output_directory), errors, options)


def _train_missing_runs(
    plan: Sequence[PlanEntry], results: Mapping[str, storage.Result], options: BenchmarkOptions
) -> dict[str, str]:
    """Returns the error messages of the failed runs, by key."""
    # Candidates with equal settings share their runs, which are stored with the first of them.
    candidates = {run.key: entry.candidate for entry in reversed(plan) for run in entry.runs}
    missing_runs = {run.key: run for entry in plan for run in entry.runs if run.key not in results}.values()
    print(f"{len(candidates) - len(missing_runs)} of {len(candidates)} runs are already finished.")
    if options.n_jobs == 0:
        outcomes = train_in_process(missing_runs, options.output_directory)
    else:
        outcomes = train_on_workers(missing_runs, options.output_directory, options.n_jobs or loky.cpu_count())
    errors = {}
    with closing(outcomes):
        for run, directory, error in tqdm(outcomes, total=len(missing_runs), unit="run", disable=not missing_runs):
            candidate = candidates[run.key]
            if error is None:
                storage.commit_run(directory, options.output_directory / candidate.directory, run.algo, run.env_spec.id)
            else:
                errors[run.key] = f"{error} (see {directory / storage.LOG_FILE})"
                tqdm.write(f"Failed: {_describe_failure(candidate, run.env_spec.id, run.seed, errors[run.key])}")
    return errors


def _create_report(
    plan: Sequence[PlanEntry],
    results: Mapping[str, storage.Result],
    errors: Mapping[str, str],
    options: BenchmarkOptions,
) -> BenchmarkReport:
    run_rows = []
    curve_rows = []
    failures = []
    for entry in plan:
        candidate = entry.candidate
        if entry.error:
            failures += [_describe_failure(candidate, entry.env_id, seed, entry.error) for seed in options.seeds]
        for run in entry.runs:
            if run.key not in results:
                error = errors.get(run.key, f"its {storage.RESULT_FILE} cannot be read")
                failures.append(_describe_failure(candidate, entry.env_id, run.seed, error))
                continue
            result = results[run.key]
            identity = {"label": candidate.label, "env_id": entry.env_id, "seed": run.seed}
            run_rows.append(result | identity | {"algo": candidate.algo, "config": entry.config_name})
            points = [point for point in result["curve"] if point["steps"] < result["steps"]]
            curve_rows += [point | identity for point in (*points, result)]
    runs = pd.DataFrame(run_rows, columns=RUN_COLUMNS)
    score_ranges = {env_id: bounds for env_id, bounds in options.score_ranges.items() if env_id in set(runs["env_id"])}
    return BenchmarkReport(runs, pd.DataFrame(curve_rows, columns=CURVE_COLUMNS), failures, score_ranges)


def _describe_failure(candidate: Candidate, env_id: str, seed: int, error: str) -> str:
    return f"{candidate.label} on {env_id}, seed {seed}: {error}"
