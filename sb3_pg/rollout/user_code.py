"""Where user code runs during ``learn``.

That code may modify the policy, so the backend is validated after it. That costs as much as a step of a simple
env, and is skipped where only library code has run.
"""

from collections.abc import Iterable, Iterator

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_pg.library_code import is_library_object
from sb3_pg.vec_env import GymVecEnv
from sb3_pg.vec_env.conversion import get_wrapper_chain


def iterate_callbacks(callback: BaseCallback) -> Iterator[BaseCallback]:
    """A callback and those inside it."""
    yield callback
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    if isinstance(callback, CallbackList):
        children += callback.callbacks
    for child in children:
        if isinstance(child, BaseCallback):
            yield from iterate_callbacks(child)


def overrides_event(callback: BaseCallback, event: str) -> bool:
    """Whether this callback's own ``on_<event>`` is user code."""
    return not all(is_library_object(getattr(callback, name)) for name in (f"on_{event}", f"_on_{event}"))


def is_in_callback(callback: BaseCallback, event: str) -> bool:
    """Whether ``on_<event>`` leads to user code. A function that a callback holds is called on each step."""
    return any(
        overrides_event(each, event) or (event == "step" and not is_library_object(each))
        for each in iterate_callbacks(callback)
    )


def is_in_settings(settings: Iterable[object]) -> bool:
    return not all(isinstance(each, (str, int, float, type(None))) or is_library_object(each) for each in settings)


def is_in_env(env: VecEnv) -> bool:
    """Whether stepping ``env`` runs user code in this process."""
    *wrappers, container = get_wrapper_chain(env)
    return not all(map(is_library_object, [*wrappers, *_iterate_local_envs(container)]))


def _iterate_local_envs(env: object) -> Iterator[object]:
    yield env
    if isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper, GymVecEnv)):
        yield from _iterate_local_envs(env.env)
    elif isinstance(env, (DummyVecEnv, gym.vector.SyncVectorEnv)):
        for single_env in env.envs:
            yield from _iterate_local_envs(single_env)
