"""While exploration is wide, a bonus for actions that lead to unusual observations.

Independent noise in each action rarely moves far from the start. An observation's novelty is its RMS distance from
the mean of earlier ones, in standard deviations. For a one-hot observation, that grows with 1 / √visit frequency.
The bonus is added to the actor's weights only, so returns and the critic stay in the env's rewards.
"""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import create_flattener
from sb3_pg.estimators import formulas
from sb3_pg.jit import jit_without_allocation
from sb3_pg.optimization.state import StateDict

#: The bonus's RMS at an exploration rate of 1, where normalized advantages have an RMS of about 1.
BONUS_SIZE = 0.5
#: An action is credited with later changes of novelty, at this discount.
BONUS_DISCOUNT = 0.9
MAX_NOVELTY = 5.0
#: The bonus's mean square is an average over about this many steps.
WINDOW_STEPS = 1000
#: Distances between larger observations, such as images, say little and take long to compute.
MAX_OBSERVATION_SIZE = 4096


@dataclass(slots=True)
class NoveltyMeasurement:
    """What one batch gives. ``Novelty.update`` takes it once the policy's update has succeeded."""

    features: np.ndarray
    bonuses: np.ndarray
    mean_square: float


class Novelty:
    def __init__(self, observation_space: spaces.Space) -> None:
        self._flatten = create_flattener(observation_space)
        size = spaces.flatdim(observation_space)
        self.is_supported = size <= MAX_OBSERVATION_SIZE
        self.count = 0
        #: The mean and the variance of each entry of the flattened observations.
        self.moments = np.zeros((2, size if self.is_supported else 0))
        self.mean_square = 0.0

    def measure(self, batch: Batch) -> NoveltyMeasurement:
        features = self._flatten(batch.observations)
        last_features = self._flatten(batch.last_observations)
        changes = compute_changes(features, last_features, batch.lengths, batch.terminated, self.moments, self.count)
        bonuses = formulas.returns_to_go(changes, batch.lengths, BONUS_DISCOUNT, np.zeros(len(batch.lengths), "f"))
        weight = min(len(bonuses) / min(self.count + 1, WINDOW_STEPS), 1)
        mean_square = self.mean_square + weight * (formulas.compute_rms(bonuses) ** 2 - self.mean_square)
        if mean_square:
            formulas.multiply_and_add(bonuses, BONUS_SIZE / math.sqrt(mean_square), None, bonuses)
        return NoveltyMeasurement(features, bonuses, mean_square)

    def update(self, measurement: NoveltyMeasurement) -> None:
        self.moments = add_rows(self.moments, self.count, measurement.features)
        self.count += len(measurement.features)
        self.mean_square = measurement.mean_square

    def state_dict(self) -> StateDict:
        return {"count": self.count, "moments": self.moments, "mean_square": self.mean_square}

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)


def compute_changes(
    features: np.ndarray,
    last_features: np.ndarray,
    lengths: np.ndarray,
    terminated: np.ndarray,
    moments: np.ndarray,
    count: int,
) -> np.ndarray:
    """novelty(sₜ₊₁) − novelty(sₜ) for each step. It is 0 until some entry has varied."""
    changes = np.zeros(len(features), np.float32)
    _write_changes(features, last_features, lengths, terminated, moments, count, np.empty(moments.shape[1]), changes)
    return changes


@jit_without_allocation
def _write_changes(
    features: np.ndarray,
    last_features: np.ndarray,
    lengths: np.ndarray,
    terminated: np.ndarray,
    moments: np.ndarray,
    count: int,
    precisions: np.ndarray,
    changes: np.ndarray,
) -> None:
    size = moments.shape[1]
    varying_count = 0
    for column in range(size):
        varying_count += moments[1, column] > 0
        # A change in an entry that has been constant counts as the first in ``count`` rows.
        precisions[column] = 1 / moments[1, column] if moments[1, column] > 0 else count
    if not varying_count:
        return
    start = 0
    for segment in range(len(lengths)):
        length = lengths[segment]
        previous = 0.0
        for step in range(length + 1):
            row = features[start + step] if step < length else last_features[segment]
            total = 0.0
            for column in range(size):
                total += (row[column] - moments[0, column]) ** 2 * precisions[column]
            novelty = min(math.sqrt(total / varying_count), MAX_NOVELTY)
            if step == length and terminated[segment]:
                novelty = previous  # No action is taken in a terminal state, so it would always seem new.
            if step:
                changes[start + step - 1] = novelty - previous
            previous = novelty
        start += length


def add_rows(moments: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
    """Welford's update of ``moments``, which are those of ``count`` earlier rows. It returns a new array."""
    result = moments.copy()
    _update_moments(result, count, rows)
    return result


@jit_without_allocation
def _update_moments(moments: np.ndarray, count: int, rows: np.ndarray) -> None:
    for index in range(len(rows)):
        weight = 1 / (count + index + 1)
        for column in range(rows.shape[1]):
            deviation = rows[index, column] - moments[0, column]
            moments[0, column] += weight * deviation
            moments[1, column] = (1 - weight) * (moments[1, column] + weight * deviation * deviation)
