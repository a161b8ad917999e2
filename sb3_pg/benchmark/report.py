"""The results of a benchmark."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_pg.benchmark import figures, statistics, tables
from sb3_pg.benchmark.interpolation import interpolate_scores
from sb3_pg.benchmark.options import FIGURE_FORMATS, ScoreRanges, validate_figure_formats, validate_score_ranges
from sb3_pg.diagnostics.intervals import compute_confidence_interval

CURVE_COLUMNS = ["label", "env_id", "seed", "score", "steps", "cpu_seconds", "seconds"]
RUN_COLUMNS = [*CURVE_COLUMNS, "algo", "config", "directory"]


@dataclass(frozen=True, eq=False, repr=False)
class BenchmarkReport:
    """The runs of a benchmark, and the statistics over them. It prints as the Markdown of ``results.md``."""

    #: One row for each finished run: ``label``, ``env_id``, ``seed``, the final ``score``, ``steps``, ``cpu_seconds``,
    #: the wall time in ``seconds``, ``algo``, the base ``config``, and the ``directory`` within the output directory.
    runs: pd.DataFrame
    #: One row for each evaluation, with the first seven columns of ``runs``.
    curves: pd.DataFrame
    #: One message for each run that failed.
    failures: list[str] = field(default_factory=list)
    #: The score ranges that the user gave.
    score_ranges: ScoreRanges = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_score_ranges(self.score_ranges, self._get_unique("env_id"))

    def with_score_ranges(self, score_ranges: ScoreRanges) -> "BenchmarkReport":
        """A report of the same runs, in which each given (low, high) is normalised to (0, 1) for its env."""
        return replace(self, score_ranges=score_ranges)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each env and label: the mean final score with Student's 95% interval, and the mean costs."""
        rows = []
        for env_id, env_runs in self.runs.groupby("env_id", sort=False):
            # The CPU time in which the fastest candidate finishes each of its runs.
            common_time = env_runs.groupby("label")["cpu_seconds"].max().min()
            for label, runs in env_runs.groupby("label", sort=False):
                score, margin = compute_confidence_interval(runs["score"])
                curves = self.curves[(self.curves["env_id"] == env_id) & (self.curves["label"] == label)]
                row = {
                    "env_id": env_id,
                    "label": label,
                    "seeds": len(runs),
                    "score": score,
                    "score_low": score - margin,
                    "score_high": score + margin,
                    "steps": round(runs["steps"].mean()),
                    "cpu_seconds": runs["cpu_seconds"].mean(),
                    "seconds": runs["seconds"].mean(),
                    "common_cpu_seconds": common_time,
                    "score_at_common_cpu_seconds": interpolate_scores(curves, "cpu_seconds", common_time).mean(),
                    "algo": runs["algo"].iloc[0],
                    "config": runs["config"].iloc[0],
                }
                rows.append(row)
        return pd.DataFrame(rows)

    @cached_property
    def normalization(self) -> pd.DataFrame:
        """For each env, the scores ``low`` and ``high`` that become 0 and 1, and whether the user gave them."""
        rows = []
        for env_id, scores in self.runs.groupby("env_id", sort=False)["score"]:
            low, high = self.score_ranges.get(env_id, (scores.min(), scores.max()))
            rows.append((env_id, low, high, env_id in self.score_ranges))
        return pd.DataFrame(rows, columns=["env_id", "low", "high", "is_given"]).set_index("env_id")

    @cached_property
    def normalized_scores(self) -> dict[str, np.ndarray]:
        """For each label, an array of shape (seeds, envs), with the envs in the order of ``normalization``.

        A label that lacks a run is left out, because its remaining runs would be a biased sample.
        """
        low, high = self.normalization[["low", "high"]].to_numpy(np.float64).T
        scores = {}
        for label, runs in self.runs.groupby("label", sort=False):
            table = runs.pivot(index="seed", columns="env_id", values="score")
            array = table.reindex(index=self._get_unique("seed"), columns=self.normalization.index).to_numpy(np.float64)
            if not np.isnan(array).any():
                # Where all runs tie, each of them has the highest score.
                scores[label] = np.divide(array - low, high - low, out=np.ones_like(array), where=high > low)
        return scores

    @cached_property
    def aggregates(self) -> pd.DataFrame:
        """``compute_aggregates`` of the normalised scores."""
        return statistics.compute_aggregates(self.normalized_scores)

    @cached_property
    def improvement_probabilities(self) -> pd.DataFrame:
        """For each pair of labels ``x`` and ``y``: ``probability``, ``probability_low`` and ``probability_high``."""
        rows = []
        for (label_x, x), (label_y, y) in combinations(self.normalized_scores.items(), 2):
            probability = statistics.compute_improvement_probability(x, y)
            rows.append((label_x, label_y, probability, *statistics.compute_improvement_interval(x, y)))
        return pd.DataFrame(rows, columns=["x", "y", "probability", "probability_low", "probability_high"])

    @cached_property
    def performance_profiles(self) -> pd.DataFrame:
        """``compute_performance_profiles`` of the normalised scores."""
        return statistics.compute_performance_profiles(self.normalized_scores)

    def to_markdown(self) -> str:
        """The tables of ``results.md``."""
        sections = []
        if not self.runs.empty:
            sections.append(tables.format_summary(self.summary))
        if self.normalized_scores:
            sections.append(tables.format_aggregates(self.aggregates, self.normalization))
        if len(self.normalized_scores) > 1:
            sections.append(tables.format_improvement_probabilities(self.improvement_probabilities))
        if self.failures:
            omitted_labels = [label for label in self._get_unique("label") if label not in self.normalized_scores]
            sections.append(tables.format_failures(self.failures, omitted_labels))
        return "\n".join(sections)

    def save(self, directory: str | os.PathLike, figure_formats: Sequence[str] = FIGURE_FORMATS) -> None:
        """Write the tables as Markdown and CSV, and each figure in each of these formats."""
        validate_figure_formats(figure_formats)
        path = Path(directory)
        path.mkdir(parents=True, exist_ok=True)
        (path / "results.md").write_text(self.to_markdown(), encoding="utf-8")
        tables.write_csv(path / "results.csv", self.summary)
        tables.write_csv(path / "runs.csv", self.runs)
        tables.write_csv(path / "curves.csv", self.curves)
        tables.write_csv(path / "aggregates.csv", self.aggregates.reset_index())
        tables.write_csv(path / "improvement.csv", self.improvement_probabilities)

        def get_paths(name: str) -> list[Path]:
            return [path / f"{name}.{suffix}" for suffix in figure_formats]

        labels = self._get_unique("label")
        if figure_formats and labels:
            figures.plot_curves(self.curves, "steps", labels, get_paths("curves_steps"))
            figures.plot_curves(self.curves, "cpu_seconds", labels, get_paths("curves_time"))
        if figure_formats and self.normalized_scores:
            figures.plot_aggregates(self.aggregates, self.improvement_probabilities, labels, get_paths("aggregates"))
            figures.plot_profiles(self.performance_profiles, labels, get_paths("profiles"))
        else:  # An earlier benchmark's figures would contradict the new tables.
            for stale_path in get_paths("aggregates") + get_paths("profiles"):
                stale_path.unlink(missing_ok=True)

    def __repr__(self) -> str:
        return self.to_markdown()

    def _get_unique(self, column: str) -> list:
        return list(dict.fromkeys(self.runs[column]))
