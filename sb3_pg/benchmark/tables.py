"""A benchmark's tables as Markdown and CSV. Labels stay text in both."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from sb3_pg.diagnostics.plotting import remove_control_characters

#: A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def format_summary(summary: pd.DataFrame) -> str:
    header = ["Env", "Candidate", "Seeds", "Final score ± 95%", "Steps", "CPU time (s)", "Score at equal CPU time"]
    rows = []
    for row in summary.itertuples():
        margin = f" ± {_format_score(row.score_high - row.score)}" if row.seeds > 1 else ""
        cells = [
            escape_markdown(row.env_id),
            escape_markdown(row.label),
            str(row.seeds),
            _format_score(row.score) + margin,
            f"{row.steps:,}",
            f"{row.cpu_seconds:,.1f}",
            f"{_format_score(row.score_at_common_cpu_seconds)} at {row.common_cpu_seconds:,.1f} s",
            escape_markdown(row.config),
        ]
        rows.append(cells)
    return _format_table([*header, "Base config"], "<<>>>>><", rows)


def format_aggregates(aggregates: pd.DataFrame, normalization: pd.DataFrame) -> str:
    aggregate_rows = [
        [escape_markdown(label), f"{iqm:.3f}", _format_interval(low, high)]
        for label, iqm, low, high in aggregates.itertuples()
    ]
    range_rows = [
        [escape_markdown(env_id), f"{low:,.6g}", f"{high:,.6g}", "given" if is_given else "lowest and highest run"]
        for env_id, low, high, is_given in normalization.itertuples()
    ]
    return "\n".join(
        [
            "The interquartile mean (IQM) is over all envs and seeds, with a stratified bootstrap interval.\n",
            _format_table(["Candidate", "IQM of normalised scores", "95% interval"], "<>>", aggregate_rows),
            "A normalised score is (score − low) / (high − low), or 1 where all runs on an env tie.\n",
            _format_table(["Env", "Low", "High", "Source"], "<>><", range_rows),
        ]
    )


def format_improvement_probabilities(probabilities: pd.DataFrame) -> str:
    rows = [
        [escape_markdown(x), escape_markdown(y), f"{probability:.3f}", _format_interval(low, high)]
        for x, y, probability, low, high in probabilities.itertuples(index=False)
    ]
    introduction = "This is the probability that a run of X scores above a run of Y, averaged over envs.\n\n"
    return introduction + _format_table(["X", "Y", "Probability of improvement", "95% interval"], "<<>>", rows)


def format_failures(failures: Sequence[str], omitted_labels: Sequence[str]) -> str:
    lines = [f"Failed: {escape_markdown(failure)}\n" for failure in failures]
    lines += [
        f"The statistics over envs omit {escape_markdown(label)}, which lacks runs.\n" for label in omitted_labels
    ]
    return "\n".join(lines)


def escape_markdown(text: str) -> str:
    # An underscore inside a word has no meaning in Markdown.
    return re.sub(r"[\\|`*<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", remove_control_characters(text))


def write_csv(path: Path, table: pd.DataFrame) -> None:
    def escape_formula(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value

    table.apply(lambda column: column.map(escape_formula)).to_csv(path, index=False, encoding="utf-8")


def _format_table(header: Sequence[str], alignments: str, rows: Iterable[Sequence[str]]) -> str:
    """``alignments`` has ``<`` or ``>`` for each column."""
    separators = ["---" if alignment == "<" else "--:" for alignment in alignments]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, separators, *rows))


def _format_score(score: float) -> str:
    if math.isnan(score):
        return "n/a"
    return f"{score:,.0f}" if abs(score) >= 100 else f"{score:.3g}"


def _format_interval(low: float, high: float) -> str:
    return "n/a" if math.isnan(low) else f"{low:.3f} to {high:.3f}"
