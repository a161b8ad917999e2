import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sb3_pg.optimization.observation_statistics import ObservationStatistics, add_rows


def compute_statistics(*batches):
    statistics = ObservationStatistics()
    statistics.allocate(1)
    for batch in batches:
        add_rows(np.float64(batch).reshape(-1, 1), statistics.moments)
    mean, scale = statistics.compute_mean_and_scale()
    return mean[0], scale[0]


def test_extremes_are_excluded():
    assert compute_statistics([3, -1000, 1, 5, 1000]) == pytest.approx((3, (8 / 3) ** 0.5))


def test_constant_has_scale_zero():
    assert compute_statistics([9.8] * 50) == pytest.approx((9.8, 0))


@pytest.mark.parametrize(("period", "expected"), [(2, 7 / 2), (5, 7 * 0.4), (200, 7 / 4), (2000, 7 / 4)])
def test_scale_of_sparse_entry_is_at_least_a_quarter_of_its_rare_value(period, expected):
    _, scale = compute_statistics(([0] * (period - 1) + [7]) * 10)
    assert scale == pytest.approx(expected, rel=0.05)


@given(seed=st.integers(0, 100), split=st.integers(0, 100), gain=st.floats(1e-6, 1e6), shift=st.floats(-100, 100))
def test_statistics_follow_units_and_ignore_batch_boundaries(seed, split, gain, shift):
    values = np.random.default_rng(seed).normal(size=100)
    mean, scale = compute_statistics(values)
    transformed = (values + shift) * gain
    actual = compute_statistics(transformed[:split], transformed[split:])
    assert_allclose(actual, [(mean + shift) * gain, scale * gain], rtol=1e-6)


@given(index=st.integers(0, 999), outlier=st.floats(-1e30, 1e30))
def test_one_outlier_barely_changes_statistics(index, outlier):
    values = np.random.default_rng(0).normal(size=1000)
    expected = compute_statistics(values)
    values[index] = outlier
    assert_allclose(compute_statistics(values), expected, atol=0.03)
