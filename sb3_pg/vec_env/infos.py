"""Converts a Gymnasium vector env's infos to SB3's format: one dict for each env."""

from collections.abc import Sequence
from typing import Any

import numpy as np

#: A dict of arrays, or the list that ``DictInfoToList`` returns.
VectorInfo = dict | list[dict]


class LazyInfos(Sequence):
    """Builds each env's dict on first access, since most are never read."""

    def __init__(self, vector_info: VectorInfo, n_envs: int) -> None:
        self._vector_info = vector_info
        self._n_envs = n_envs
        self.cache: dict[int, dict] = {}

    def __len__(self) -> int:
        return self._n_envs

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and index in self.cache:
            return self.cache[index]
        index = range(self._n_envs)[index]
        if isinstance(index, range):
            return [self[env_index] for env_index in index]
        if index not in self.cache:
            self.cache[index] = get_env_info(self._vector_info, index, self._n_envs) | {"TimeLimit.truncated": False}
        return self.cache[index]

    def __setitem__(self, index: int, info: dict) -> None:
        self.cache[range(self._n_envs)[index]] = info


def get_env_info(vector_info: VectorInfo, env_index: int, n_envs: int) -> dict:
    """A new dict with one env's entries."""
    if not isinstance(vector_info, dict):
        return dict(vector_info[env_index])
    info = {}
    for key, value in vector_info.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in vector_info
        if is_mask or (f"_{key}" in vector_info and not vector_info[f"_{key}"][env_index]):
            continue
        if isinstance(value, dict):
            info[key] = get_env_info(value, env_index, n_envs)
        elif isinstance(value, np.ndarray) and value.shape[:1] == (n_envs,):
            info[key] = value[env_index]
        else:
            info[key] = value
    return info


def get_info_column(vector_info: VectorInfo, key: str) -> np.ndarray:
    """Every env's value for ``key``."""
    return np.asarray(vector_info[key] if isinstance(vector_info, dict) else [info[key] for info in vector_info])
