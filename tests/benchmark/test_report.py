"""``BenchmarkReport``: its statistics, tables and figures."""

import csv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sb3_pg.benchmark import BenchmarkReport, figures

SPECIAL_LABEL = "=a|b$^$\n<i>"


def create_report(scores, failures=()):
    """``scores`` maps (label, env_id) to one score for each seed. The nth label takes n + 1 CPU seconds."""
    labels = list(dict.fromkeys(label for label, _ in scores))
    runs = pd.DataFrame(
        {"label": label, "env_id": env_id, "seed": seed, "score": score, "cpu_seconds": labels.index(label) + 2.0}
        for (label, env_id), values in scores.items()
        for seed, score in enumerate(values)
    ).assign(steps=10, seconds=9.0, algo="ppo", config="defaults")
    curves = pd.concat([runs.assign(score=0, steps=5, cpu_seconds=1.0), runs], ignore_index=True)
    return BenchmarkReport(runs, curves, list(failures))


def test_summary_has_a_t_interval_and_the_score_at_equal_cpu_time():
    report = create_report({("fast", "E"): [10, 20], ("slow", "E"): [1, 2, 3]})
    assert "| E | fast | 2 | 15 ± 63.5 | 10 | 2.0 | 15 at 2.0 s | defaults |" in report.to_markdown()
    assert "| E | slow | 3 | 2 ± 2.48 | 10 | 3.0 | 1 at 2.0 s | defaults |" in report.to_markdown()


def test_score_is_undefined_before_first_evaluation():
    report = create_report({("fast", "E"): [1], ("slow", "E"): [2]})
    report.curves.loc[report.curves["label"] == "slow", "cpu_seconds"] = [2.5, 3]
    assert "| E | slow | 1 | 2 | 10 | 3.0 | n/a at 2.0 s |" in report.to_markdown()


def test_scores_are_normalised_for_each_env():
    scores = {("a", "Z"): [-100, -50], ("b", "Z"): [0, -100], ("a", "Tied"): [7, 7], ("b", "Tied"): [7, 7]}
    report = create_report(scores)
    assert_allclose(report.normalized_scores["a"], [[0, 1], [0.5, 1]])
    assert report.aggregates["iqm"].to_dict() == {"a": 0.75, "b": 1}
    assert report.improvement_probabilities.iloc[0].tolist()[:3] == ["a", "b", 0.4375]
    assert "| Z | -100 | 0 | lowest and highest run |" in report.to_markdown()
    rescaled = report.with_score_ranges({"Z": (-80, -60)})
    assert_allclose(rescaled.normalized_scores["a"], [[-1, 1], [1.5, 1]])
    assert "| Z | -80 | -60 | given |" in rescaled.to_markdown()


@pytest.mark.parametrize("score_ranges", [{"E": (1, 1)}, {"E": 5}, {"E": (0, np.inf)}, {"Other": (0, 1)}])
def test_invalid_score_range_is_rejected(score_ranges):
    with pytest.raises(ValueError, match=next(iter(score_ranges))):
        create_report({("a", "E"): [1]}).with_score_ranges(score_ranges)


def test_aggregates_exclude_candidate_with_missing_run():
    report = create_report({("complete", "E"): [1, 2], ("partial", "E"): [100]}, ["partial on E, seed 1: NaN"])
    assert list(report.aggregates.index) == ["complete"]
    assert list(report.summary["label"]) == ["complete", "partial"]
    assert "The statistics over envs omit partial" in report.to_markdown()


def test_labels_are_escaped_in_every_file():
    create_report({(SPECIAL_LABEL, "E"): [1, 2], ("_b", "E"): [2, 4]}).save("out", ["svg"])
    assert r"| E | =a\|b\$^\$ \<i\> | 2 |" in Path("out/results.md").read_text(encoding="utf-8")
    for name in ("results", "runs", "curves", "aggregates", "improvement"):
        with open(f"out/{name}.csv", newline="", encoding="utf-8") as file:
            assert f"'{SPECIAL_LABEL}" in next(csv.DictReader(file)).values()
    for name in ("curves_steps", "curves_time", "aggregates", "profiles"):
        assert {"=a|b$^$ <i>", "_b"} <= set(ElementTree.parse(f"out/{name}.svg").getroot().itertext())


def test_pdf_figure_embeds_truetype_fonts():
    report = create_report({("a", "E"): [1, 2]})
    figures.plot_aggregates(report.aggregates, report.improvement_probabilities, ["a"], [Path("figure.pdf")])
    content = Path("figure.pdf").read_bytes()
    assert content.startswith(b"%PDF")
    assert b"/FontFile2" in content
