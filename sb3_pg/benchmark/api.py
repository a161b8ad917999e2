"""``run_benchmark``."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sb3_pg.benchmark.options import DEFAULT_SEEDS, FIGURE_FORMATS, BenchmarkOptions, ScoreRanges
from sb3_pg.benchmark.report import BenchmarkReport
from sb3_pg.extras import import_extra


def run_benchmark(
    candidates: Mapping[str, Mapping[str, Any]] | str | os.PathLike,
    env_ids: Sequence[str],
    *,
    seeds: Sequence[int] = DEFAULT_SEEDS,
    total_timesteps: int | Mapping[str, int] | None = None,
    output_directory: str | os.PathLike = "logs/benchmark",
    n_jobs: int | None = None,
    n_eval_episodes: int = 20,
    score_ranges: ScoreRanges | None = None,
    figure_formats: Sequence[str] = FIGURE_FORMATS,
    device: str = "auto",
) -> BenchmarkReport:
    """Train every candidate on every env and seed through RL Zoo, and write the tables and figures.

    An invalid candidate raises ``ValueError`` before any run starts. A run that fails later gives a warning and an
    entry in the report's ``failures``, and the other runs continue.

    :param candidates: A mapping from each label to ``{"algo": zoo_id, **hyperparameters}``, or the path of a YAML
        file with such a mapping. The hyperparameters override the algorithm's Zoo config for the env.
    :param env_ids: Ids in Gymnasium's registry.
    :param seeds: The seeds themselves, not their number.
    :param total_timesteps: The steps of every run, or a mapping from env ids to steps. By default each run takes its
        config's ``n_timesteps``.
    :param output_directory: Holds the runs, tables and figures. Finished runs in it are not trained again.
    :param n_jobs: The number of worker processes, by default one for each core. 0 trains in this process.
    :param n_eval_episodes: The number of episodes that score each final model.
    :param score_ranges: For any env, the scores (low, high) that are normalised to 0 and 1. The default is the lowest
        and the highest score of any run on that env.
    :param figure_formats: Any of ``"png"``, ``"pdf"`` and ``"svg"``.
    :param device: The torch device of every run.
    """
    # Importing the Zoo replaces Gymnasium's TimeLimit, which a user of the statistics alone does not expect.
    import_extra("rl_zoo3", "zoo")
    from sb3_pg.benchmark.candidates import load_candidates
    from sb3_pg.benchmark.runner import run_candidates

    options = BenchmarkOptions(
        env_ids=env_ids,
        seeds=seeds,
        total_timesteps=total_timesteps,
        output_directory=Path(output_directory),
        n_jobs=n_jobs,
        n_eval_episodes=n_eval_episodes,
        score_ranges=score_ranges or {},
        figure_formats=figure_formats,
        device=device,
    )
    report = run_candidates(load_candidates(candidates), options)
    report.save(output_directory, figure_formats)
    if report.failures:
        warnings.warn("These runs failed:\n" + "\n".join(report.failures), RuntimeWarning, stacklevel=2)
    return report
