"""Array operations that treat array and Dict observations alike. The first axis is the row."""

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from sb3_pg.jit import jit_without_allocation

Observations = np.ndarray | dict[str, np.ndarray]
Rows = slice | np.ndarray
Arrays = TypeVar("Arrays", bound=Observations)
#: ``array.astype(np.float32, order="C", copy=False)``. A2C calls it often, and keywords would double its time.
cast_to_float32 = methodcaller("astype", np.float32, "C", "unsafe", True, False)


def apply(function: Callable[[np.ndarray], object], observations: Observations) -> Any:
    if isinstance(observations, dict):
        return {key: function(array) for key, array in observations.items()}
    return function(observations)


def get_arrays(observations: Observations) -> list[np.ndarray]:
    return list(observations.values()) if isinstance(observations, dict) else [observations]


def count_row_entries(observations: Observations) -> int:
    return sum(array[0].size for array in get_arrays(observations))


def count_rows(observations: Observations) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def take(observations: Arrays, rows: Rows | int) -> Arrays:
    if isinstance(observations, dict):
        return {key: take(array, rows) for key, array in observations.items()}  # type: ignore[return-value]
    # NumPy's ``take`` is several times as fast as an index, on short rows.
    if isinstance(rows, np.ndarray) and rows.dtype.kind == "i":
        return observations.take(rows, 0)  # type: ignore[return-value]
    return observations[rows]  # type: ignore[return-value]


def put(observations: Observations, rows: Rows, values: Observations) -> None:
    if isinstance(observations, dict):
        for key, array in observations.items():
            array[rows] = values[key]
    else:
        observations[rows] = values


def concatenate(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], dict):
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return np.concatenate(parts)


def cast_to_space(observations: Any, space: spaces.Space) -> Any:
    """Copy one observation, or many, into rows with the dtype and shape that the space declares."""
    # A ``Dict`` has no dtype. Its abstract base class makes ``isinstance`` as slow as the copy.
    if space.dtype is None and isinstance(space, spaces.Dict):
        return {key: cast_to_space(observations[key], subspace) for key, subspace in space.items()}
    return np.array(observations, dtype=space.dtype, order="C").reshape(-1, *(space.shape or ()))


def stack(items: Sequence, space: spaces.Space) -> Any:
    """``cast_to_space`` for a list of single observations."""
    if space.dtype is None and isinstance(space, spaces.Dict):
        return {key: stack([item[key] for item in items], subspace) for key, subspace in space.items()}
    try:
        return cast_to_space(items, space)
    except ValueError:  # An env may return a scalar in one step and a one-element array in another.
        return np.concatenate([cast_to_space(item, space) for item in items])


def get_row_byte_count(space: spaces.Space) -> int:
    if isinstance(space, spaces.Dict):
        return sum(get_row_byte_count(subspace) for subspace in space.values())
    return int(np.prod(space.shape or ())) * np.dtype(space.dtype).itemsize


def create_flattener(space: spaces.Space) -> Callable[..., np.ndarray]:
    """Returns a function that makes each row a float32 vector, with categories one-hot, as in SB3."""
    if isinstance(space, (spaces.Dict, spaces.Discrete, spaces.MultiDiscrete)):
        return _Encoder(space)
    if len(space.shape or ()) == 1:
        return cast_to_float32
    return _flatten_rows


def _flatten_rows(rows: np.ndarray) -> np.ndarray:
    return cast_to_float32(rows).reshape(len(rows), -1)


class _Encoder:
    """Writes each entry of an observation into its columns of one array, which is faster than concatenating."""

    def __init__(self, space: spaces.Space) -> None:
        self._is_dict = isinstance(space, spaces.Dict)
        self._width = 0
        #: For each entry: its key, its space, its columns, and its category counts unless it is a plain array.
        self._entries: list[tuple[str, spaces.Space, slice, np.ndarray | None]] = []
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else [("", space)]:
            counts = None
            if isinstance(subspace, (spaces.Discrete, spaces.MultiDiscrete)):
                counts = np.array([subspace.n] if isinstance(subspace, spaces.Discrete) else subspace.nvec, np.int64)
            start = self._width
            self._width += spaces.flatdim(subspace)
            self._entries.append((key, subspace, slice(start, self._width), counts))

    def __call__(self, observations: Any) -> np.ndarray:
        arrays = observations if self._is_dict else {"": observations}
        row_count = len(arrays[self._entries[0][0]])
        features = np.zeros((row_count, self._width), np.float32)
        for key, subspace, columns, counts in self._entries:
            array = arrays[key]
            if counts is not None:
                if not _set_ones(array.astype(np.int64, copy=False).ravel(), counts, columns.start, features):
                    raise ValueError(f"An observation lies outside the observation space {subspace}.")
            elif array.size == row_count * (columns.stop - columns.start):
                features[:, columns] = array if array.ndim == 2 else array.reshape(row_count, -1)
            else:
                raise ValueError(f"Observation {key!r} has shape {array.shape[1:]}, but its space is {subspace}.")
        return features


@jit_without_allocation
def _set_ones(categories: np.ndarray, counts: np.ndarray, first_column: int, features: np.ndarray) -> bool:
    if len(categories) != len(features) * len(counts):
        return False
    for row in range(len(features)):
        offset = first_column
        for column in range(len(counts)):
            category = categories[row * len(counts) + column]
            if not 0 <= category < counts[column]:
                return False
            features[row, offset + category] = 1
            offset += counts[column]
    return True
