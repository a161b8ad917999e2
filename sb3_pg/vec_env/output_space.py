"""``VecNormalize`` returns floats for an integer ``Box``, but still declares the integer dtype."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecExtractDictObs, VecFrameStack, VecNormalize

from sb3_pg import sb3_internals


def get_output_space(layers: Sequence[VecEnv]) -> spaces.Space:
    """The observation space of the wrapper chain ``layers``, with the dtypes that its observations really have."""
    space = layers[0].observation_space
    if not any(isinstance(layer, VecNormalize) for layer in layers):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _get_output_subspace(layers, key, subspace)) for key, subspace in space.items()])
    return _get_output_subspace(layers, None, space)


def _get_output_subspace(layers: Sequence[VecEnv], key: str | None, space: spaces.Space) -> spaces.Space:
    # VecNormalize does declare floats for an image that it normalises.
    is_integer_box = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "iub" and not is_image_space(space)
    if is_integer_box and _may_be_normalized(layers, key):
        return spaces.Box(-np.inf, np.inf, space.shape, np.float32)
    return space


def _may_be_normalized(layers: Sequence[VecEnv], key: str | None) -> bool:
    for layer in layers:
        if isinstance(layer, VecExtractDictObs):
            key = layer.key
        if isinstance(layer, VecNormalize) and layer.norm_obs:
            space = layer.observation_space
            # A custom wrapper may have renamed or merged the keys.
            is_known_key = isinstance(space, spaces.Dict) and key in space.spaces
            if not is_known_key or key in (layer.norm_obs_keys or ()):
                return True
    return False


def promote_frame_stacks(layers: Sequence[VecEnv]) -> None:
    """Make each ``VecFrameStack`` in the wrapper chain ``layers`` store normalised observations as floats."""
    for index, layer in enumerate(layers):
        if isinstance(layer, VecFrameStack):
            sb3_internals.promote_frame_stack(layer.stacked_obs, get_output_space(layers[index:]))
