"""The spaces that SB3's policies support, and the wrapper to suggest for any other."""

import numpy as np
from gymnasium import spaces

_WRAP_ADVICE = "Wrap the env (in a vector env, each env inside it): env = "


def validate_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Reject the spaces on which SB3's policies crash later, or silently send invalid actions."""
    if not is_supported_observation_space(observation_space):
        advice = _get_observation_advice(observation_space)
        raise ValueError(f"SB3's policies cannot read the observation space {observation_space}. {advice}")
    if not isinstance(action_space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        raise ValueError(f"The action space must be Box, Discrete, MultiDiscrete or MultiBinary, not {action_space}.")
    if not is_supported_action_space(action_space):
        is_unbounded = isinstance(action_space, spaces.Box) and not action_space.is_bounded()
        advice = "Give it finite bounds." if is_unbounded else f"{_WRAP_ADVICE}sb3_pg.wrappers.StandardActions(env)"
        raise ValueError(f"SB3's policies cannot produce valid actions for {action_space}. {advice}")


def _get_observation_advice(space: spaces.Space) -> str:
    if can_flatten(space):
        return f"Use MlpPolicy. {_WRAP_ADVICE}gymnasium.wrappers.FlattenObservation(env)"
    if keys := get_flattenable_keys(space):
        return (
            f"Keep the parts that are arrays, and use MlpPolicy. {_WRAP_ADVICE}"
            f"gymnasium.wrappers.FlattenObservation(gymnasium.wrappers.FilterObservation(env, {keys}))"
        )
    return "Write a gymnasium.ObservationWrapper that turns each observation into an array of a fixed size."


def can_flatten(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # A custom space, such as MiniGrid's missions.
        return False


def get_flattenable_keys(space: spaces.Space) -> list[str | int]:
    """The parts of a ``Dict`` or a ``Tuple`` that ``FlattenObservation`` can take."""
    if isinstance(space, spaces.Dict):
        return [key for key, part in space.items() if can_flatten(part)]
    return [key for key, part in enumerate(space) if can_flatten(part)] if isinstance(space, spaces.Tuple) else []


def is_supported_observation_space(space: spaces.Space) -> bool:
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return all(isinstance(part, (spaces.Box, spaces.MultiBinary)) or _is_zero_based_discrete(part) for part in parts)


def is_supported_action_space(space: spaces.Space) -> bool:
    is_continuous = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"
    is_binary = isinstance(space, spaces.MultiBinary) and isinstance(space.n, int)
    return is_continuous or is_binary or _is_zero_based_discrete(space)


def _is_zero_based_discrete(space: spaces.Space) -> bool:
    is_discrete = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete))
    return is_discrete and len(space.shape or ()) <= 1 and not np.any(space.start)  # type: ignore[attr-defined]
