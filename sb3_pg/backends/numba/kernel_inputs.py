"""Converts arrays to the types that the kernels take. An absent array is empty."""

import numpy as np

EMPTY_VECTOR = np.zeros(0, np.float32)
EMPTY_MASKS = np.zeros((0, 0), bool)


def to_vector(array: np.ndarray | None, row_count: int) -> np.ndarray:
    if array is None:
        return EMPTY_VECTOR
    if len(array) != row_count:
        raise ValueError(f"The batch has {row_count} observations for {len(array)} weights or targets.")
    return np.ascontiguousarray(array, np.float32)


def to_masks(masks: np.ndarray | None, row_count: int, output_size: int) -> np.ndarray:
    if masks is None:
        return EMPTY_MASKS
    if np.shape(masks) != (row_count, output_size):
        masks = np.broadcast_to(masks, (row_count, output_size))
    return np.ascontiguousarray(masks, bool)
