"""Random inputs, on which each export is compared with the policy before its file is written."""

import copy

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg.data.observations import Observations
from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.observation_scaling import WHOLE_OBSERVATION, get_scaling, get_subspaces

PROBE_COUNT = 32
#: Outputs may differ by this fraction of their magnitude, for rounding.
TOLERANCE = 1e-3
#: A larger bound gives no hint of the size of real observations.
MAX_INFORMATIVE_BOUND = 1e4


def join_subspaces(values: dict, space: spaces.Space) -> Observations:
    """The inverse of ``get_subspaces``, for observations."""
    return values if isinstance(space, spaces.Dict) else values[WHOLE_OBSERVATION]


def sample_observations(policy: Policy, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """By key. Scaled entries follow the statistics that the policy was trained with."""
    result = {key: _sample_space(space, rng) for key, space in get_subspaces(policy.observation_space).items()}
    affine = get_scaling(policy.features_extractor)
    if affine is None:
        return result
    for key, (start, stop) in policy.features_extractor.scaled_columns.items():
        shift, gain, _ = affine[:, start:stop].numpy().reshape(3, *result[key].shape[1:])
        has_statistics = (gain != 0) & ((gain != 1) | (shift != 0))
        typical_values = shift + rng.normal(size=result[key].shape) / np.where(has_statistics, gain, 1)
        space = get_subspaces(policy.observation_space)[key]
        assert isinstance(space, spaces.Box)
        np.copyto(result[key], typical_values.clip(space.low, space.high), "unsafe", where=has_statistics)
    return result


def _sample_space(space: spaces.Space, rng: np.random.Generator) -> np.ndarray:
    if isinstance(space, spaces.Box) and not is_image_space(space):
        low = space.low.astype(np.float64)
        high = space.high.astype(np.float64)
        is_bounded = np.maximum(abs(low), abs(high)) <= MAX_INFORMATIVE_BOUND
        fractions = rng.random((PROBE_COUNT, *space.shape))
        bounded = np.where(is_bounded, low, 0) * (1 - fractions) + np.where(is_bounded, high, 0) * fractions
        unbounded = rng.normal(size=fractions.shape).clip(low, high)
        return np.where(is_bounded, bounded, unbounded).astype(space.dtype)
    space = copy.deepcopy(space)  # Its generator is shared with the env's space.
    space.seed(int(rng.integers(2**31)))
    return np.stack([space.sample() for _ in range(PROBE_COUNT)])


def sample_action_masks(policy: Policy, rng: np.random.Generator) -> np.ndarray:
    """Each allows at least one value for each component of the action."""
    scores = [rng.random((PROBE_COUNT, size)) for size in introspection.get_mask_sizes(policy)]
    return np.concatenate([each >= np.median(each, axis=1, keepdims=True) for each in scores], axis=1)


def sample_lstm_state(policy: Policy, rng: np.random.Generator) -> np.ndarray:
    layer_count, _, hidden_size = policy.lstm_hidden_state_shape
    return rng.uniform(-1, 1, (layer_count, PROBE_COUNT, hidden_size)).astype(np.float32)


def find_mismatches(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Which entries differ by more than rounding explains."""
    if actual.shape != expected.shape:
        return np.ones(expected.shape, bool)
    if expected.dtype.kind != "f":
        return actual != expected
    return ~(abs(actual - expected) <= TOLERANCE * max(1, abs(expected).max()))
