"""The statistics over envs and seeds."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

from sb3_pg.benchmark import (
    compute_aggregates,
    compute_improvement_interval,
    compute_improvement_probability,
    compute_performance_profiles,
)

#: Small integers, so that ties are common.
SCORES = arrays(float, st.tuples(st.integers(2, 6), st.just(3)), elements=st.integers(-5, 5), fill=st.nothing())


def test_interquartile_mean_ignores_an_outlier():
    aggregates = compute_aggregates({"a": [[1, 2], [3, 4], [5, 6], [7, 1000]]})
    assert list(aggregates.columns) == ["iqm", "iqm_low", "iqm_high"]
    assert aggregates.loc["a", "iqm"] == 4.5


def test_bootstrap_resamples_seeds_within_each_env():
    # Resampling the six runs together would give an interval of positive width.
    assert compute_aggregates({"a": [[0, 10]] * 3}).loc["a"].tolist() == [5, 5, 5]
    # Each seed has the same IQM, so resampling whole seeds would give an interval of width 0.
    assert compute_aggregates({"a": [[0, 1], [1, 0]]}).loc["a"].tolist() == [0.5, 0, 1]


def test_interval_has_the_95_percent_level():
    # A resample holds Binomial(40, 0.5) ones, whose quantiles are 14 and 26. Ten are trimmed from each end.
    scores = np.repeat([0, 1], 20)[:, None]
    assert_allclose(compute_aggregates({"a": scores}).loc["a"], [0.5, 0.2, 0.8])


def test_one_seed_has_no_interval():
    assert_allclose(compute_aggregates({"a": [[1, 3]]}).loc["a"], [2, np.nan, np.nan])
    assert np.isnan(compute_improvement_interval([[1]], [[0], [2]])).all()


@given(SCORES, st.integers(1, 9), st.integers(-9, 9))
def test_aggregates_follow_their_definition_and_an_affine_map(scores, scale, shift):
    aggregates = compute_aggregates({"raw": scores, "mapped": scale * scores + shift}, n_resamples=50)
    trimmed_count = scores.size // 4
    middle = np.sort(scores, axis=None)[trimmed_count : scores.size - trimmed_count]
    assert aggregates.loc["raw", "iqm"] == pytest.approx(middle.mean())
    assert_allclose(aggregates.loc["mapped"], scale * aggregates.loc["raw"] + shift, atol=1e-9)


def test_tie_counts_as_half_an_improvement():
    assert compute_improvement_probability([[1], [3]], [[1], [2]]) == 0.625
    assert compute_improvement_probability([[1, 100]], [[0, 200], [0, 300]]) == 0.5


@given(SCORES, SCORES)
def test_improvement_probability_is_the_mean_mann_whitney_statistic(x, y):
    expected = scipy.stats.mannwhitneyu(x, y, method="asymptotic").statistic.mean() / (len(x) * len(y))
    assert compute_improvement_probability(x, y) == pytest.approx(expected)
    assert compute_improvement_probability(y, x) == pytest.approx(1 - expected)


def test_improvement_interval_matches_known_value():
    # x always wins on the first env. On the second, a resample of x wins none, half or all of its comparisons.
    assert compute_improvement_interval([[5, 0], [6, 2]], [[1, 1], [2, 1]]) == (0.5, 1)


def test_profile_counts_the_runs_strictly_above_each_threshold():
    profile = compute_performance_profiles({"a": [[0, 2], [1, 2]]}, [-1, 0, 1, 2])
    assert profile["fraction"].tolist() == [1, 0.75, 0.5, 0]
    assert profile["fraction_low"].tolist() == [1, 0.5, 0.5, 0]
    assert profile["fraction_high"].tolist() == [1, 1, 0.5, 0]


@given(SCORES)
def test_area_under_a_profile_is_the_mean_score(scores):
    profile = compute_performance_profiles({"a": scores}, np.arange(-5, 5), n_resamples=20)
    assert profile["fraction"].sum() - 5 == pytest.approx(scores.mean())


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([1, 2], r"'b' must have the shape \(seeds, envs\), got \(2,\)"),
        ([[1], [2, 3]], "'b' must be numbers"),
        ([[np.nan]], "'b' contain NaN"),
        ([[1, 2]], "same number of envs"),
    ],
)
def test_invalid_scores_are_rejected(scores, message):
    with pytest.raises(ValueError, match=message):
        compute_aggregates({"a": [[1]], "b": scores})
