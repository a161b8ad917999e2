"""A benchmark's figures. A candidate's index in ``labels`` gives it the same style in all of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sb3_pg.benchmark.interpolation import interpolate_scores
from sb3_pg.diagnostics.curves import draw_curve
from sb3_pg.diagnostics.plotting import create_figure, create_panels, format_ticks, get_line_style, wrap_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINT_COUNT = 60
#: The smallest CPU time on the logarithmic axis. A coarse clock can read 0.
_MIN_SECONDS = 1e-3


def plot_curves(curves: pd.DataFrame, column: str, labels: Sequence[str], paths: Sequence[Path]) -> None:
    """One panel for each env, against the column ``"steps"`` or ``"cpu_seconds"``."""
    is_time = column == "cpu_seconds"
    curves_by_env = dict(list(curves.groupby("env_id", sort=False)))
    x_label = "CPU time of training (s)" if is_time else "Env steps"
    with create_panels(list(curves_by_env), paths, x_label, "Score (mean and 95% interval)") as panels:
        for panel, env_curves in zip(panels, curves_by_env.values(), strict=True):
            for label, label_curves in env_curves.groupby("label", sort=False):
                # From where every seed has a score, to where the last seed ends.
                start = max(label_curves.groupby("seed")[column].min().max(), _MIN_SECONDS)
                end = max(label_curves[column].max(), start)
                positions = (np.geomspace if is_time else np.linspace)(start, end, _POINT_COUNT)
                scores = interpolate_scores(label_curves, column, positions)
                draw_curve(panel, positions, scores, label, **get_line_style(labels.index(label)))
            if is_time:
                panel.set_xscale("log")
            else:
                panel.locator_params("x", nbins=5)
            format_ticks(panel.xaxis)


def plot_aggregates(
    aggregates: pd.DataFrame, probabilities: pd.DataFrame, labels: Sequence[str], paths: Sequence[Path]
) -> None:
    """Each candidate's IQM and, beside it, the probability that the first candidate improves on it."""
    row_labels = [wrap_label(label) for label in aggregates.index]
    row_height = 0.12 + 0.17 * max(label.count("\n") + 1 for label in row_labels)
    panel_count = min(len(aggregates), 2)
    with create_figure(3 + 3.2 * panel_count, 0.9 + row_height * len(aggregates), paths) as figure:
        panels = figure.subplots(1, panel_count, sharey=True, squeeze=False)[0]
        colors = [get_line_style(labels.index(label))["color"] for label in aggregates.index]
        for row_index, estimate in enumerate(aggregates.to_numpy()):
            _draw_estimate(panels[0], row_index, estimate, colors[row_index])
        panels[0].set_yticks(range(len(aggregates)), row_labels)
        panels[0].set(xlabel="IQM of normalised scores\n(95% interval)", ylim=(len(aggregates) - 0.5, -0.5))
        if panel_count == 2:
            first_pairs = probabilities[probabilities["x"] == aggregates.index[0]]
            for row_index, estimate in enumerate(first_pairs.drop(columns=["x", "y"]).to_numpy(), 1):
                _draw_estimate(panels[1], row_index, estimate, colors[row_index])
            panels[1].axvline(0.5, color="0.4", linewidth=0.8, linestyle="--")
            panels[1].set(xlabel="P(first candidate > this one)\n(95% interval)", xlim=(-0.03, 1.03))
        for panel in panels:
            panel.grid(alpha=0.25)


def _draw_estimate(panel: "Axes", row_index: int, estimate: np.ndarray, color: str) -> None:
    value, low, high = estimate
    panel.plot([low, high], [row_index, row_index], "|-", color=color, linewidth=2, markersize=8)
    panel.plot(value, row_index, "o", color=color)


def plot_profiles(profiles: pd.DataFrame, labels: Sequence[str], paths: Sequence[Path]) -> None:
    y_label = "Fraction of runs above τ"
    with create_panels(["Performance profiles (95% bands)"], paths, "Normalised score τ", y_label) as (panel,):
        for label, profile in profiles.groupby("label", sort=False):
            style = get_line_style(labels.index(label))
            panel.plot(profile["threshold"], profile["fraction"], label=label, linewidth=1.5, **style)
            interval = (profile["fraction_low"], profile["fraction_high"])
            panel.fill_between(profile["threshold"], *interval, color=style["color"], alpha=0.15, linewidth=0)
