"""The arguments of a benchmark that apply to all of its candidates."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

from sb3_pg import validation

ScoreRanges = Mapping[str, tuple[float, float]]

DEFAULT_SEEDS = (1, 2, 3, 4, 5)
FIGURE_FORMATS = ("png", "pdf", "svg")


@dataclass
class BenchmarkOptions:
    """``run_benchmark`` documents the fields that it has as arguments."""

    env_ids: Sequence[str]
    seeds: Sequence[int]
    total_timesteps: int | Mapping[str, int] | None
    output_directory: Path
    n_jobs: int | None
    n_eval_episodes: int
    score_ranges: ScoreRanges
    figure_formats: Sequence[str]
    device: str
    #: Whether every candidate gets the first candidate's steps.
    equal_steps: bool = False
    #: Modules that each worker process imports.
    gym_packages: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.env_ids = _get_unique_items("env_ids", [self.env_ids] if isinstance(self.env_ids, str) else self.env_ids)
        self.seeds = _get_unique_items("seeds", self.seeds)
        for seed in self.seeds:
            validation.validate_count("Each seed", seed, 0)
        if isinstance(self.total_timesteps, Mapping):
            _validate_env_ids("total_timesteps", self.total_timesteps, self.env_ids)
        for env_id in self.env_ids:
            validation.validate_count("total_timesteps", self.get_timesteps(env_id), optional=True)
        validation.validate_count("n_jobs", self.n_jobs, 0, optional=True)
        validation.validate_count("n_eval_episodes", self.n_eval_episodes)
        validate_score_ranges(self.score_ranges, self.env_ids)
        validate_figure_formats(self.figure_formats)

    def get_timesteps(self, env_id: str) -> int | None:
        steps = self.total_timesteps.get(env_id) if isinstance(self.total_timesteps, Mapping) else self.total_timesteps
        return int(steps) if isinstance(steps, float) and steps.is_integer() else steps


def validate_score_ranges(score_ranges: ScoreRanges, env_ids: Collection[str]) -> None:
    _validate_env_ids("score_ranges", score_ranges, env_ids)
    for env_id, bounds in score_ranges.items():
        is_pair = isinstance(bounds, Collection) and [isinstance(bound, Real) for bound in bounds] == [True, True]
        if not is_pair or not -math.inf < bounds[0] < bounds[1] < math.inf:
            raise ValueError(f"The score range of {env_id} must be (low, high) with low < high, got {bounds!r}.")


def validate_figure_formats(figure_formats: Sequence[str]) -> None:
    if isinstance(figure_formats, str):
        raise ValueError(f"figure_formats must be a list, such as [{figure_formats!r}].")
    for figure_format in figure_formats:
        validation.validate_choice("Each figure format", figure_format, FIGURE_FORMATS)


def _validate_env_ids(name: str, keys: Iterable[str], env_ids: Collection[str]) -> None:
    if unknown := validation.describe_unknown_names(keys, env_ids):
        raise ValueError(f"{name} names {unknown}, which is not among the benchmark's envs.")


def _get_unique_items(name: str, items: Iterable) -> list:
    unique_items = list(dict.fromkeys(items)) if isinstance(items, Iterable) else []
    if not unique_items:
        raise ValueError(f"{name} must be a list with at least one item, got {items!r}.")
    return unique_items
