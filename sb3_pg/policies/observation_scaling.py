"""``scale_observations``: an affine map that is a part of the policy, in front of its features extractor.

The extractor keeps its class. It gains a forward pre-hook and the buffer ``obs_affine``, which has a column for
each scaled entry of the observation. ``optimization/observation_scaler.py`` chooses that buffer's values.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_pg.data.observations import Observations, create_flattener
from sb3_pg.jit import jit, jit_inline

#: The name of the buffer, which is a key in saved files.
AFFINE_BUFFER = "obs_affine"
#: Its rows. The network sees clip((x − shift) · gain, ±limit).
SHIFT, GAIN, LIMIT = range(3)
#: The key in ``scaled_columns`` of an observation that is not a ``Dict``.
WHOLE_OBSERVATION = ""


class ScaledExtractor(BaseFeaturesExtractor):
    """Builds ``extractor_class`` with observation scaling in front. This is what ``model.policy_kwargs`` names."""

    def __new__(  # type: ignore[misc]
        cls, observation_space: spaces.Space, extractor_class: type, extractor_kwargs: dict, has_own_code: bool
    ) -> nn.Module:
        return add_scaling(extractor_class(observation_space, **extractor_kwargs), observation_space, has_own_code)


def create_identity_affine(width: int) -> np.ndarray:
    """The values of ``obs_affine`` that leave each of ``width`` columns unchanged."""
    affine = np.empty((3, width), np.float32)
    affine[SHIFT] = 0
    affine[GAIN] = 1
    affine[LIMIT] = np.inf
    return affine


def get_subspaces(space: spaces.Space) -> dict[str, spaces.Space]:
    """By key. An observation that is not a ``Dict`` has the one key ``WHOLE_OBSERVATION``."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {WHOLE_OBSERVATION: space}


def find_scaled_columns(space: spaces.Space, has_own_code: bool) -> dict[str, tuple[int, int]]:
    """The range of columns of each ``Box`` that is scaled. Custom code may treat any 3-D ``Box`` as an image."""
    columns = {}
    width = 0
    for key, subspace in get_subspaces(space).items():
        if not isinstance(subspace, spaces.Box) or is_image_space(subspace):
            continue
        if not (has_own_code and len(subspace.shape) == 3):
            columns[key] = width, width + math.prod(subspace.shape)
            width += math.prod(subspace.shape)
    return columns


def add_scaling(extractor: nn.Module, space: spaces.Space, has_own_code: bool) -> nn.Module:
    """``has_own_code`` says that the extractor or the policy class is the user's."""
    columns = find_scaled_columns(space, has_own_code)
    width = sum(stop - start for start, stop in columns.values())
    vars(extractor).update(scaled_columns=columns, has_own_code=has_own_code)
    extractor.register_buffer(AFFINE_BUFFER, torch.tensor(create_identity_affine(width)))
    extractor._register_load_state_dict_pre_hook(_drop_format_2_moments)  # noqa: SLF001 (public from torch 2.5)
    if columns:
        extractor.register_forward_pre_hook(scale_dict if isinstance(space, spaces.Dict) else scale_tensor)
    return extractor


def _drop_format_2_moments(state_dict: dict, prefix: str, *_: Any) -> None:
    """Weights from that format, in PPO's files too, hold the running statistics beside the map."""
    state_dict.pop(f"{prefix}obs_moments", None)


# TorchScript compiles these three. It infers the type of a hook's module, and rejects an annotation there.


def _apply_affine(obs: Tensor, affine: Tensor) -> Tensor:
    shift, gain, limit = affine.unbind()
    scaled = (obs.reshape(-1, shift.numel()) - shift) * gain
    return torch.minimum(torch.maximum(scaled, -limit), limit).view_as(obs)


def scale_tensor(extractor, inputs: tuple[Tensor]) -> tuple[Tensor]:  # type: ignore[no-untyped-def]
    return (_apply_affine(inputs[0], extractor.obs_affine),)


def scale_dict(extractor, inputs: tuple[dict[str, Tensor]]) -> tuple[dict[str, Tensor]]:  # type: ignore[no-untyped-def]
    obs = inputs[0].copy()
    for key, (start, stop) in extractor.scaled_columns.items():
        obs[key] = _apply_affine(obs[key], extractor.obs_affine[:, start:stop])
    return (obs,)


def has_scaling(policy: nn.Module) -> bool:
    return hasattr(policy.features_extractor, AFFINE_BUFFER)


def get_scaling(extractor: nn.Module) -> Tensor | None:
    """The extractor's ``obs_affine``, if a hook applies it."""
    hooks = vars(extractor)["_forward_pre_hooks"].values()
    return extractor.get_buffer(AFFINE_BUFFER) if scale_tensor in hooks or scale_dict in hooks else None


@jit_inline
def scale_value(value: float, shift: float, gain: float, limit: float) -> float:
    """The hooks' affine map and clipping for one number, as the kernels call it."""
    result = (value - shift) * gain
    return limit if result > limit else -limit if result < -limit else result


def create_scaled_flattener(space: spaces.Space, affine: Tensor | None) -> Callable[[Observations], np.ndarray]:
    """Flattens observations, and scales the columns that come from a ``Box``."""
    flatten = create_flattener(space)
    if affine is None:
        return flatten
    subspaces = get_subspaces(space).values()
    is_box = [isinstance(subspace, spaces.Box) for subspace in subspaces]
    columns = np.flatnonzero(np.repeat(is_box, list(map(spaces.flatdim, subspaces))))
    table = affine.numpy()

    def flatten_and_scale(obs: Observations) -> np.ndarray:
        rows = flatten(obs) if isinstance(obs, dict) else flatten(obs).copy()  # An array may come back uncopied.
        _scale_columns(rows, columns, table)
        return rows

    return flatten_and_scale


@jit
def _scale_columns(rows: np.ndarray, columns: np.ndarray, affine: np.ndarray) -> None:
    if rows.shape[1] <= columns[-1]:  # The caller reports the wrong shape.
        return
    for row in range(len(rows)):
        for i in range(len(columns)):
            value = rows[row, columns[i]]
            rows[row, columns[i]] = scale_value(value, affine[SHIFT, i], affine[GAIN, i], affine[LIMIT, i])
