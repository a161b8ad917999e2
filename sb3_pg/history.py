"""A record of every training episode."""

from array import array
from collections.abc import Sequence

import numpy as np


class History:
    """One entry for each training episode, in the order in which they ended."""

    def __init__(self) -> None:
        self._returns = array("d")
        self._lengths = array("I")
        self._timesteps = array("q")

    def __len__(self) -> int:
        return len(self._returns)

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards, undiscounted and in the env's own units."""
        return np.array(self._returns, np.float64)

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return np.array(self._lengths, np.int64)

    @property
    def timesteps(self) -> np.ndarray:
        """The model's ``num_timesteps`` when each episode ended."""
        return np.array(self._timesteps, np.int64)

    def add(self, episode_returns: Sequence[float], episode_lengths: Sequence[int], timestep: int) -> None:
        self._returns.extend(episode_returns)
        self._lengths.extend(episode_lengths)
        self._timesteps.extend([timestep] * len(episode_lengths))

    def truncate(self, episode_count: int) -> None:
        for column in (self._returns, self._lengths, self._timesteps):
            del column[episode_count:]

    def state_dict(self) -> dict[str, array]:
        return {"returns": self._returns[:], "lengths": self._lengths[:], "timesteps": self._timesteps[:]}

    def load_state_dict(self, state: dict[str, array]) -> None:
        self._returns = state["returns"][:]
        self._lengths = state["lengths"][:]
        self._timesteps = state["timesteps"][:]
