"""Confidence intervals for a mean."""

import numpy as np
import scipy
from numpy.typing import ArrayLike


def compute_confidence_interval(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and the half-width of Student's 95% interval, which is NaN for one sample."""
    array = np.asarray(samples, np.float64)
    mean = array.mean(axis=0)
    if len(array) < 2:
        return mean, mean * np.nan
    standard_error = array.std(axis=0, ddof=1) / np.sqrt(len(array))
    return mean, scipy.special.stdtrit(len(array) - 1, 0.975) * standard_error
