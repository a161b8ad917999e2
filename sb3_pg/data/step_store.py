"""Stores vector steps in order, and returns the rows that belong to a batch."""

from collections.abc import Sequence

import numpy as np

from sb3_pg.data import observations
from sb3_pg.data.observations import Observations

#: This many small arrays are concatenated, since each one's overhead exceeds its data.
_CHUNK_STEPS = 1024
_MAX_CONCATENATED_BYTES = 2**25


class StepStore:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: The observations, actions, rewards and masks of each step, or of a chunk of steps.
        self._parts: list[Sequence] = []
        self.pos = 0

    def add(
        self,
        obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: object,
        log_prob: object,
        action_masks: np.ndarray | None = None,
    ) -> None:
        """The arguments are those of SB3's buffers, with one row for each env that stepped."""
        self._parts.append((obs, action, reward, action_masks))
        self.pos += 1
        if not self.pos % _CHUNK_STEPS and _count_bytes(obs) * _CHUNK_STEPS < _MAX_CONCATENATED_BYTES:
            self._parts[-_CHUNK_STEPS:] = [_gather_columns(self._parts[-_CHUNK_STEPS:], None)]

    def pop_rows(self, rows: np.ndarray | None) -> Sequence:
        """Observations, actions, rewards and masks at these rows of all that was added; ``None`` takes all."""
        if rows is None and self.pos == 1:
            return self._parts.pop()
        columns = _gather_columns(self._parts, rows)
        self._parts.clear()
        return columns


def _gather_columns(parts: list[Sequence], rows: np.ndarray | None) -> list:
    return [None if column[0] is None else _gather_rows(column, rows) for column in zip(*parts, strict=True)]


def _count_bytes(part: Observations) -> int:
    return sum(array.nbytes for array in observations.get_arrays(part))


def _gather_rows(parts: Sequence, rows: np.ndarray | None) -> Observations:
    if rows is None:
        return observations.concatenate(parts)
    if _count_bytes(parts[0]) * len(parts) < _MAX_CONCATENATED_BYTES:
        return observations.take(observations.concatenate(parts), rows)
    # Concatenating a large batch before reordering it would make a third copy.
    ends = np.cumsum([observations.count_rows(part) for part in parts])
    destinations = np.full(ends[-1], -1)
    destinations[rows] = np.arange(len(rows))
    result = observations.apply(lambda array: np.empty((len(rows), *array.shape[1:]), array.dtype), parts[0])
    for part, indices in zip(parts, np.split(destinations, ends[:-1]), strict=True):
        observations.put(result, indices[indices >= 0], observations.take(part, indices >= 0))
    return result
