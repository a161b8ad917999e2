"""Detects NaN and infinity in observations and rewards."""

import math

import numpy as np

from sb3_pg.data import observations
from sb3_pg.data.observations import Observations
from sb3_pg.jit import jit_without_allocation

_EMPTY = np.zeros(0, np.float32)


class NonFiniteError(ValueError):
    def __init__(self, env_index: int, description: str) -> None:
        super().__init__(env_index, description)
        self.env_index = env_index
        self.description = description


def check_finite(obs: Observations, rewards: np.ndarray = _EMPTY, env_index: int | None = None) -> None:
    """Raise for the first row that is not finite. With ``env_index``, ``obs`` is one observation of that env."""
    for array in observations.get_arrays(obs):
        if array.dtype.char in "fd":
            floats = array.ravel()
        elif array.dtype.kind == "f":  # Numba supports neither float16 nor longdouble.
            floats = array.astype(np.float64).ravel()
        else:
            floats = _EMPTY
        if are_all_finite(floats, rewards):
            continue
        invalid_rows = np.flatnonzero(~np.isfinite(rewards))
        if len(invalid_rows):
            raise NonFiniteError(int(invalid_rows[0]), f"a reward of {rewards[invalid_rows[0]]}")
        position = tuple(np.argwhere(~np.isfinite(array))[0])
        description = f"an observation that holds {array[position]}"
        raise NonFiniteError(int(position[0]) if env_index is None else env_index, description)


@jit_without_allocation
def are_all_finite(values: np.ndarray, rewards: np.ndarray) -> bool:
    is_finite = True
    for i in range(len(values)):
        is_finite &= math.isfinite(values[i])
    for i in range(len(rewards)):
        is_finite &= math.isfinite(rewards[i])
    return is_finite
