"""Serialises the single envs and the wrappers of a VecEnv, so that another process can rebuild them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import cloudpickle
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)

from sb3_pg import sb3_internals
from sb3_pg.library_code import is_unmodified
from sb3_pg.parallel.snapshot import EnvSnapshot
from sb3_pg.vec_env import GymVecEnv
from sb3_pg.vec_env.single_envs import find_single_envs

# These wrappers change neither observations nor rewards, so copies omit them.
_PASSIVE_VEC_ENV_WRAPPERS = (VecMonitor, VecCheckNan, VecVideoRecorder)
_PASSIVE_VECTOR_WRAPPERS = (RecordEpisodeStatistics, DictInfoToList)


class EnvSource:
    """Takes snapshots of the single envs of ``container``.

    :param advice: Appended to the error message if the envs cannot be copied.
    """

    def __init__(self, container: VecEnv, advice: str) -> None:
        owner = container.env if isinstance(container, GymVecEnv) else container
        while isinstance(owner, VectorWrapper) and type(owner) in _PASSIVE_VECTOR_WRAPPERS:
            owner = owner.env
        envs = find_single_envs(container)
        if envs is None or envs.owner is not owner or not is_unmodified(owner, "reset", *sb3_internals.STEP_METHODS):
            raise ValueError(f"A {type(owner).__name__} cannot be split into single envs to copy. {advice}")
        self.envs = envs
        self._advice = advice
        self._factories = getattr(owner, "env_fns", None) or [getattr(container, "env_factory", None)] * envs.count

    def take_snapshot(self, env_index: int) -> EnvSnapshot:
        try:
            return self.envs.apply(env_index, partial(EnvSnapshot.from_env, factory=self._factories[env_index]))
        except Exception as error:
            location = "" if self.envs.local_envs else f" in the {type(self.envs.owner).__name__}"
            raise ValueError(f"The env{location} cannot be pickled ({error}). {self._advice}") from error

    def take_snapshots(self) -> list[EnvSnapshot]:
        return [self.take_snapshot(env_index) for env_index in range(self.envs.count)]


def pickle_wrappers(wrappers: Sequence[VecEnv], advice: str) -> bytes:
    """Pickle functions that apply copies of ``wrappers`` to a VecEnv of one env, innermost first."""
    copied_wrappers = [wrapper for wrapper in reversed(wrappers) if type(wrapper) not in _PASSIVE_VEC_ENV_WRAPPERS]
    try:
        return cloudpickle.dumps([_create_wrapper_factory(wrapper) for wrapper in copied_wrappers])
    except Exception as error:
        raise ValueError(f"The VecEnv's wrappers cannot be copied ({error}). {advice}") from error


def _create_wrapper_factory(wrapper: VecEnv) -> Callable[[VecEnv], VecEnv]:
    if type(wrapper) is VecFrameStack:
        stack = wrapper.stacked_obs
        return partial(VecFrameStack, n_stack=stack.n_stack, channels_order=sb3_internals.get_channels_order(stack))
    if wrapper.num_envs > 1 and sb3_internals.is_custom_wrapper(wrapper) and not isinstance(wrapper, VecNormalize):
        raise TypeError(f"{type(wrapper).__name__} may hold state for {wrapper.num_envs} envs, and a copy has one")
    cls = type(cast(VecEnvWrapper, wrapper))
    return partial(sb3_internals.clone_wrapper, cls, sb3_internals.get_wrapper_attributes(wrapper))
