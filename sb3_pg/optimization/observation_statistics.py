"""The running mean and scale of each entry of the observation, robust to outliers and to sparse entries.

- The smallest and the largest value are left out, and any other counts as at most ``WINSOR_LIMIT`` scales from the
  mean. So a faulty reading does not change the scale.
- The scale is the standard deviation. That of a sparse entry falls towards 0, so the scale is at least a fixed fraction
  of the size of its rare values: the RMS deviation per row in which the entry differs from its most common value.
"""

import math
from dataclasses import dataclass

import numpy as np

from sb3_pg.jit import jit_without_allocation
from sb3_pg.optimization.state import StateDict

WINSOR_LIMIT = 10.0
#: A sparse entry's rare values are scaled to at most this size, however rare they are.
MAX_SPARSE_VALUE = 4
#: A scale below this fraction of the mean is float32's rounding error, so the entry is constant.
MIN_RELATIVE_SCALE = 1e-7
MIN_SCALE = 1e-30
# The columns of ``moments``, which has a row for each entry.
COUNT, MEAN, SQUARES, LOWEST, HIGHEST, MODE, MODE_VOTES, NON_MODE_COUNT, HAS_FRACTION = range(9)


@dataclass
class ObservationStatistics:
    moments: np.ndarray | None = None
    row_count: int = 0
    #: ``row_count`` when the policy's scaling last followed the statistics.
    applied_row_count: int = 0
    #: During the warm-up: the checksum of the weights as this package last left them. See ``ObservationScaler``.
    weights_checksum: int | None = None

    def allocate(self, width: int) -> None:
        self.moments = np.zeros((width, 9))
        self.moments[:, LOWEST] = np.inf
        self.moments[:, HIGHEST] = -np.inf
        self.row_count = 0
        self.applied_row_count = 0

    def compute_mean_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale of an entry that has been constant is 0."""
        assert self.moments is not None
        mean = self.moments[:, MEAN]
        counts = np.minimum(self.moments[:, COUNT], MAX_SPARSE_VALUE**2 * self.moments[:, NON_MODE_COUNT])
        scale = np.sqrt(self.moments[:, SQUARES] / np.maximum(counts, 1))
        return mean, np.where(scale > MIN_RELATIVE_SCALE * abs(mean) + MIN_SCALE, scale, 0)

    def state_dict(self) -> StateDict:
        return vars(self) | {"moments": None if self.moments is None else self.moments.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)


@jit_without_allocation
def add_rows(rows: np.ndarray, moments: np.ndarray) -> None:
    """Welford's update of ``moments``, which has a row for each column of ``rows``."""
    for row in range(len(rows)):
        for column in range(len(moments)):
            entry = moments[column]
            value = np.float64(rows[row, column])
            if value != math.floor(value):
                entry[HAS_FRACTION] = 1
            # A new extreme replaces the old one, which is counted instead.
            if value < entry[LOWEST]:
                value, entry[LOWEST] = entry[LOWEST], value
            if entry[HIGHEST] < value < math.inf:
                value, entry[HIGHEST] = entry[HIGHEST], value
            if not math.isfinite(value):
                continue

            deviation = value - entry[MEAN]
            max_square = WINSOR_LIMIT * WINSOR_LIMIT * entry[SQUARES]
            if 0 < max_square < deviation * deviation * entry[NON_MODE_COUNT]:
                deviation = math.copysign(math.sqrt(max_square / entry[NON_MODE_COUNT]), deviation)
            entry[COUNT] += 1
            step = deviation / entry[COUNT]
            entry[MEAN] += step
            entry[SQUARES] += deviation * (deviation - step)

            # Boyer and Moore's majority vote finds the most common value.
            if value != entry[MODE] and entry[COUNT] > 1:
                entry[NON_MODE_COUNT] += 1
            if entry[MODE_VOTES] == 0:
                entry[MODE] = value
            entry[MODE_VOTES] += 1 if value == entry[MODE] else -1


@jit_without_allocation
def has_outliers(rows: np.ndarray, other_rows: np.ndarray, moments: np.ndarray, limit: float) -> bool:
    """Whether any value is more than ``limit`` scales from the mean of an entry that has varied."""
    result = False
    for row in range(len(rows) + len(other_rows)):
        for column in range(len(moments)):
            value = rows[row, column] if row < len(rows) else other_rows[row - len(rows), column]
            deviation = value - moments[column, MEAN]
            result |= deviation * deviation * moments[column, NON_MODE_COUNT] > limit * limit * moments[column, SQUARES]
    return result
