"""Statistics over envs and seeds, as in Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice"."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

#: Resamples in memory at a time.
_BATCH_SIZE = 250


def compute_aggregates(scores: Mapping[str, ArrayLike], *, n_resamples: int = 10_000, seed: int = 0) -> pd.DataFrame:
    """The interquartile mean (IQM) of each label's scores, with a 95% stratified bootstrap interval.

    :param scores: For each label, an array of shape (seeds, envs). Normalise the envs to one scale first.
    :param n_resamples: The number of bootstrap resamples. Each one draws the seeds of every env separately.
    :param seed: Seeds the resampling.
    :return: A DataFrame indexed by label, with the columns ``iqm``, ``iqm_low`` and ``iqm_high``. The interval is NaN
        for a label with one seed.
    """
    rows = []
    for array in _validate_labelled_scores(scores).values():
        rows.append((_compute_iqm(*array.T), *_bootstrap_interval(list(array.T), _compute_iqm, n_resamples, seed)))
    index = pd.Index(list(scores), name="label")
    return pd.DataFrame(rows, index, ["iqm", "iqm_low", "iqm_high"], dtype=float)


def compute_improvement_probability(scores_x: ArrayLike, scores_y: ArrayLike) -> float:
    """The probability that a run of x scores above a run of y, averaged over envs. A tie counts as half.

    :param scores_x: An array of shape (seeds, envs). The result does not depend on the scale of an env.
    :param scores_y: The same for y, with the envs in the same order. The number of seeds may differ.
    """
    return float(_compute_improvement(*_get_paired_strata(scores_x, scores_y)))


def compute_improvement_interval(
    scores_x: ArrayLike, scores_y: ArrayLike, *, n_resamples: int = 2000, seed: int = 0
) -> tuple[float, float]:
    """A 95% stratified bootstrap interval for ``compute_improvement_probability``. It is NaN for one seed."""
    low, high = _bootstrap_interval(_get_paired_strata(scores_x, scores_y), _compute_improvement, n_resamples, seed)
    return float(low), float(high)


def compute_performance_profiles(
    scores: Mapping[str, ArrayLike], thresholds: ArrayLike | None = None, *, n_resamples: int = 2000, seed: int = 0
) -> pd.DataFrame:
    """The fraction of each label's runs that score above each threshold, with a 95% stratified bootstrap interval.

    :param scores: For each label, an array of shape (seeds, envs). Normalise the envs to one scale first.
    :param thresholds: By default, 101 values that span all the scores.
    :param n_resamples: The number of bootstrap resamples.
    :param seed: Seeds the resampling.
    :return: A DataFrame with the columns ``label``, ``threshold``, ``fraction``, ``fraction_low`` and
        ``fraction_high``.
    """
    arrays = _validate_labelled_scores(scores)
    if thresholds is None:
        values = [value for array in arrays.values() for value in array.flat]
        thresholds = np.linspace(min(values, default=0), max(values, default=0), 101)
    threshold_array = np.asarray(thresholds, np.float64).reshape(-1)
    compute_fractions = partial(_compute_fractions_above, threshold_array)
    rows = []
    for label, array in arrays.items():
        interval = _bootstrap_interval(list(array.T), compute_fractions, n_resamples, seed)
        rows += [(label, *row) for row in zip(threshold_array, compute_fractions(*array.T), *interval, strict=True)]
    return pd.DataFrame(rows, columns=["label", "threshold", "fraction", "fraction_low", "fraction_high"])


# Each statistic takes one array for each stratum, with the seeds on the last axis, as SciPy's bootstrap passes them.


def _compute_iqm(*strata: np.ndarray, axis: int = -1) -> np.ndarray:
    return scipy.stats.trim_mean(np.concatenate(strata, axis), 0.25, axis=axis)


def _compute_improvement(*strata: np.ndarray, axis: int = -1) -> np.ndarray:
    """``strata`` holds the envs of x, then those of y."""
    env_count = len(strata) // 2
    probabilities = [
        (np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) + 1) / 2
        for x, y in zip(strata[:env_count], strata[env_count:], strict=True)
    ]
    return np.mean(probabilities, axis=0)


def _compute_fractions_above(thresholds: np.ndarray, *strata: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.less.outer(thresholds, np.concatenate(strata, axis)).mean(axis)


def _bootstrap_interval(
    strata: Sequence[np.ndarray], statistic: Callable[..., np.ndarray], n_resamples: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """SciPy resamples each sample independently, so one sample for each env makes the bootstrap stratified."""
    if min(map(len, strata)) < 2:
        undefined = statistic(*strata) * np.nan
        return undefined, undefined
    # SciPy 1.15 renamed this argument.
    rng_argument = "rng" if "rng" in inspect.signature(scipy.stats.bootstrap).parameters else "random_state"
    result = scipy.stats.bootstrap(
        strata,
        statistic,
        n_resamples=n_resamples,
        batch=_BATCH_SIZE,
        vectorized=True,
        method="percentile",
        **{rng_argument: np.random.default_rng(seed)},
    )
    return result.confidence_interval.low, result.confidence_interval.high


def _get_paired_strata(scores_x: ArrayLike, scores_y: ArrayLike) -> list[np.ndarray]:
    x, y = _validate_labelled_scores({"scores_x": scores_x, "scores_y": scores_y}).values()
    return [*x.T, *y.T]


def _validate_labelled_scores(scores: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    if not isinstance(scores, Mapping):
        raise TypeError(f"scores must map labels to arrays of shape (seeds, envs), got {type(scores).__name__}.")
    arrays = {}
    for label, values in scores.items():
        try:
            array = np.asarray(values, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The scores of {label!r} must be numbers of shape (seeds, envs): {error}") from error
        if array.ndim != 2 or array.size == 0:
            raise ValueError(f"The scores of {label!r} must have the shape (seeds, envs), got {array.shape}.")
        if not np.isfinite(array).all():
            raise ValueError(f"The scores of {label!r} contain NaN or infinity.")
        arrays[label] = array
    env_counts = {label: array.shape[1] for label, array in arrays.items()}
    if len(set(env_counts.values())) > 1:
        raise ValueError(f"All scores must have the same number of envs (columns), got {env_counts}.")
    return arrays
