"""Which actions an env allows, and the form in which it gets them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces

from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy


def get_gaussian_size(action_space: spaces.Space) -> int:
    """The number of entries in a continuous action, or 1 for any other action. Several defaults are divided by it."""
    return math.prod(action_space.shape) if isinstance(action_space, spaces.Box) else 1


def create_action_converter(policy: Policy, space: spaces.Space) -> Callable[[np.ndarray], np.ndarray]:
    """From sampled actions to a copy for the env, which may keep or modify it."""
    if not isinstance(space, spaces.Box):
        return np.ndarray.copy
    if policy.squash_output:
        return policy.unscale_action
    # With one env, the extra axis spares NumPy a slow broadcast.
    low = space.low[None]
    high = space.high[None]
    return lambda actions: np.minimum(np.maximum(actions, low), high)


def validate_action_masks(masks: Sequence | np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """One flat row of booleans for each env, from what the envs' ``action_masks()`` returned."""

    def create_error(actual: str) -> ValueError:
        expected = f"a flat array of {sizes.sum()} entries, each True or False"
        return ValueError(f"action_masks() must return {expected}, but returned {actual}.")

    try:
        array = np.asarray(masks)
    except ValueError as error:
        raise create_error("parts of different lengths. Join them with np.concatenate") from error
    if array.shape[1:] != (sum(sizes.tolist()),):
        # A table with one row for each component of the action is the flat array, reshaped.
        is_table = array.shape[1:] == (len(sizes), sizes[0]) and (sizes == sizes[0]).all()
        if array[0].size != sizes.sum() or (array[0].squeeze().ndim > 1 and len(sizes) > 1 and not is_table):
            raise create_error(f"shape {array.shape[1:]}")
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise create_error(str(array[0]))
    return array.reshape(len(array), -1).astype(bool)


def validate_prediction_masks(masks: Sequence | np.ndarray, policy: Policy) -> np.ndarray:
    """The ``action_masks`` argument of ``predict``, which is one env's mask or one for each env."""
    if not introspection.is_maskable(policy):
        raise ValueError('action_masks needs a maskable policy, such as "MaskableMlpPolicy".')
    sizes = introspection.get_mask_sizes(policy)
    is_single = np.ndim(masks[0]) == 0 or (isinstance(masks, np.ndarray) and masks.size == sizes.sum())
    return validate_action_masks([np.ravel(masks)] if is_single else masks, sizes)
