"""Figure layout and styles, shared by the benchmark and the diagnostics."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_pg.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

#: Characters per line of a title or a legend entry.
LABEL_WIDTH = 36
_LINE_STYLES = ("-", "--", "-.", ":")
_RC_PARAMS = {
    "text.parse_math": False,  # A label with a $ stays text.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # Publishers reject the default Type 3 fonts.
    "svg.fonttype": "none",
}


@contextmanager
def create_figure(width: float, height: float, paths: Iterable[str | Path]) -> Iterator["Figure"]:
    """Yield a figure of this size in inches, then save it to each path. It needs no display."""
    with import_extra("matplotlib", "plot").rc_context(_RC_PARAMS):
        figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(width, height), layout="constrained")
        yield figure
        for path in paths:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=150)
            figure.set_layout_engine("none")  # The other formats reuse the layout.


@contextmanager
def create_panels(
    titles: Sequence[str], paths: Iterable[str | Path], x_label: str, y_label: str
) -> Iterator[list["Axes"]]:
    """Yield one ``Axes`` for each title, then add one legend for all of them and save the figure."""
    column_count = 2 if len(titles) == 4 else min(3, len(titles))
    row_count = math.ceil(len(titles) / column_count)
    with create_figure(max(4.2 * column_count, 6.5), 3.1 * row_count + 0.4, paths) as figure:
        panels = []
        for index, title in enumerate(titles):
            panel = figure.add_subplot(row_count, column_count, index + 1, title=wrap_label(title), xlabel=x_label)
            if index % column_count == 0:
                panel.set_ylabel(y_label)
            panel.grid(alpha=0.25)
            panels.append(panel)
        yield panels
        _add_legend(figure)


def _add_legend(figure: "Figure") -> None:
    """Put the legend below the panels, and make the figure taller by its height."""
    lines = {str(line.get_label()): line for panel in figure.axes for line in panel.lines if has_label(line)}
    if not lines:
        return
    labels = [wrap_label(label) for label in lines]
    for column_count in range(min(len(labels), 6), 0, -1):
        legend = figure.legend(
            list(lines.values()), labels, loc="outside lower center", ncols=column_count, frameon=False, handlelength=3
        )
        extent = legend.get_window_extent()
        if column_count == 1 or extent.width < 0.95 * figure.bbox.width:
            figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)
            return
        legend.remove()


def has_label(line: Any) -> bool:
    """Whether the caller named this line. Matplotlib's own test would also hide a label such as ``_v2``."""
    return not str(line.get_label()).startswith(("_child", "_nolegend_"))


def wrap_label(label: str) -> str:
    return textwrap.fill(remove_control_characters(label), LABEL_WIDTH)


def remove_control_characters(text: str) -> str:
    """Replace them with spaces: they would end a Markdown row, and are invalid in SVG."""
    return "".join(character if character.isprintable() else " " for character in text)


def get_line_style(index: int) -> dict[str, Any]:
    """A colour and a dash pattern, so that series also differ in greyscale."""
    return {"color": f"C{index}", "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)]}


def format_ticks(axis: "Axis") -> None:
    """Label an axis 0.1, 20, 500k, 1M."""
    ticker = import_extra("matplotlib.ticker", "plot")
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "log" and high < 100 * low:  # Powers of ten alone might leave one tick, or none.
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    format_with_prefix = ticker.EngFormatter(sep="")
    axis.set_major_formatter(lambda value, _: format_with_prefix(value) if abs(value) >= 1 else f"{value:g}")
    axis.set_minor_formatter(ticker.NullFormatter())
