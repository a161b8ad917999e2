"""Learning curves: the mean of several runs, with its confidence interval."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_pg import validation
from sb3_pg.diagnostics.episode_sources import EpisodeSeries, EpisodeSource, read_episodes
from sb3_pg.diagnostics.intervals import compute_confidence_interval
from sb3_pg.diagnostics.plotting import format_ticks, has_label, wrap_label
from sb3_pg.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The number of points in a curve against steps.
STEP_POINT_COUNT = 200

Runs = EpisodeSource | Sequence[EpisodeSource]


def plot_history(
    runs: Runs | Mapping[str, Runs], x: str = "episodes", *, window: int = 1, ax: "Axes | None" = None
) -> "Axes":
    """Draw each label's mean return over its runs, with Student's 95% interval of that mean.

    :param runs: A run, a list of runs, or a mapping from labels to either. A run is a model of this package or of
        SB3, a ``History``, or a directory of Monitor files.
    :param x: ``"episodes"`` or ``"steps"``. A curve ends where its shortest run does.
    :param window: Each return is averaged with those before it, up to this many in all.
    :param ax: Matplotlib axes to draw on, instead of a new figure.
    :return: The axes. ``axes.figure.savefig("curves.pdf")`` saves the figure.
    """
    validation.validate_choice("x", x, ("episodes", "steps"))
    validation.validate_count("window", window)
    runs_by_label = {str(label): each for label, each in runs.items()} if isinstance(runs, Mapping) else {"": runs}
    curves = {label: _resample_runs(_read_runs(label, each), x, window) for label, each in runs_by_label.items()}
    axes = ax or import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    for label, (positions, returns) in curves.items():
        draw_curve(axes, positions, returns, label)
    axes.set(xlabel="Episode" if x == "episodes" else "Env steps", ylabel="Return")
    axes.grid(alpha=0.25)
    format_ticks(axes.xaxis)
    if any(curves):
        lines = list(filter(has_label, axes.lines))
        for text in axes.legend(lines, [wrap_label(str(line.get_label())) for line in lines]).get_texts():
            text.set_parse_math(False)
    return axes


def draw_curve(axes: "Axes", positions: np.ndarray, runs: np.ndarray, label: str, **line_style: Any) -> None:
    """Draw the mean of ``runs``, which has one row for each run, and shade its whole 95% interval."""
    mean, margin = compute_confidence_interval(runs)
    (line,) = axes.plot(positions, mean, label=label, linewidth=1.5, **line_style)
    if len(runs) > 1:
        axes.fill_between(positions, mean - margin, mean + margin, color=line.get_color(), alpha=0.15, linewidth=0)


def _read_runs(label: str, runs: Runs) -> list[EpisodeSeries]:
    sources = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    subject = f"the runs of {label!r}" if label else "these runs"
    try:
        series = [read_episodes(source) for source in sources]
    except ValueError as error:
        raise ValueError(f"plot_history cannot read {subject}: {error}") from error
    if not series or not all(len(each.returns) for each in series):
        raise ValueError(
            f"plot_history needs runs that have finished an episode, unlike {subject}. "
            "SB3's models record episodes only in an env with a Monitor."
        )
    return series


def _resample_runs(series: list[EpisodeSeries], x: str, window: int) -> tuple[np.ndarray, np.ndarray]:
    """The common positions on the x axis, and one row of returns for each run."""
    returns = [_compute_moving_average(each.returns, window) for each in series]
    if x == "episodes":
        episode_count = min(map(len, returns))
        return np.arange(1, episode_count + 1), np.array([each[:episode_count] for each in returns])
    timesteps = [each.timesteps for each in series]
    positions = np.linspace(min(each[0] for each in timesteps), min(each[-1] for each in timesteps), STEP_POINT_COUNT)
    return positions, np.array([np.interp(positions, *pair) for pair in zip(timesteps, returns, strict=True)])


def _compute_moving_average(values: np.ndarray, window: int) -> np.ndarray:
    if window == 1:
        return values
    sums = np.concatenate([[0], values.cumsum()])
    ends = np.arange(1, len(values) + 1)
    return (sums[ends] - sums[np.maximum(ends - window, 0)]) / np.minimum(ends, window)
