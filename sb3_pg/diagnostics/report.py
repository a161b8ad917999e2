"""The results of ``gradient_variance``, as a table and as figures."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_pg.diagnostics.plotting import create_panels, format_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMN_TITLES: tuple[str, ...] = (
    "Estimator",
    "Variance",
    "95% interval",
    "Signal/noise",
    "Distance from to_go",
    "Its sampling error",
    "Cosine to undiscounted",
)


@dataclass(frozen=True)
class GradientStatistics:
    """What ``gradient_variance`` measured for one estimator."""

    #: The trace of the covariance of one episode's summed, unscaled actor gradient.
    variance: float
    #: A 95% confidence interval for it.
    interval: tuple[float, float]
    #: ‖mean gradient‖² / variance. A batch needs about 1 / this many episodes for signal to match noise.
    signal_to_noise: float
    #: The distance between this estimator's mean gradient and that of ``"to_go"``.
    distance: float
    #: The root-mean-square distance that sampling alone would give. A bias shows as a multiple of it.
    distance_error: float
    #: The cosine of the angle between this estimator's mean gradient and the gradient of the undiscounted return.
    #: Below 0, the discount turns learning away from that return. It is NaN if either mean is lost in noise.
    undiscounted_cosine: float = math.nan


class VarianceReport(dict[str, GradientStatistics]):
    """A dict from each estimator's name to its ``GradientStatistics``. It prints as a Markdown table."""

    def __repr__(self) -> str:
        rows = [COLUMN_TITLES]
        for name, entry in self.items():
            values = entry.signal_to_noise, entry.distance, entry.distance_error, entry.undiscounted_cosine
            numbers = (f"{value:.3g}" for value in values)
            rows.append((name, f"{entry.variance:.3g}", "{:.3g} to {:.3g}".format(*entry.interval), *numbers))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [" | ".join(map(str.ljust, row, widths)) for row in rows]
        lines.insert(1, " | ".join("-" * width for width in widths))
        return "\n".join(f"| {line} |" for line in lines)

    def plot(self, path: str | Path, title: str = "") -> None:
        """Save a figure of each estimator's variance, with its interval. The suffix of ``path`` sets the format."""
        with create_panels([title], [path], "", "Gradient variance, with 95% interval") as (panel,):
            for index, entry in enumerate(self.values()):
                errors = np.abs(np.array(entry.interval)[:, None] - entry.variance)
                panel.errorbar(index, entry.variance, errors, fmt="o", capsize=4, color=f"C{index}")
            panel.set_xticks(range(len(self)), list(self))
            _set_log_scale(panel, [self])


def plot_over_training(runs: Mapping[str, Mapping[int, VarianceReport]], path: str | Path) -> None:
    """One panel for each titled run, from its reports by time step."""
    with create_panels(list(runs), [path], "Env steps", "Gradient variance, with 95% interval") as panels:
        for panel, reports in zip(panels, runs.values(), strict=True):
            for index, name in enumerate(next(iter(reports.values()))):
                entries = [report[name] for report in reports.values()]
                color = f"C{index}"
                panel.plot(list(reports), [entry.variance for entry in entries], "o-", ms=3, color=color, label=name)
                low, high = zip(*(entry.interval for entry in entries), strict=True)
                panel.fill_between(list(reports), low, high, color=color, alpha=0.15, linewidth=0)
            _set_log_scale(panel, reports.values())
            format_ticks(panel.xaxis)


def _set_log_scale(panel: "Axes", reports: Iterable[VarianceReport]) -> None:
    if any(entry.variance > 0 for report in reports for entry in report.values()):
        panel.set_yscale("log")
        format_ticks(panel.yaxis)
