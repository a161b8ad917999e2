"""Converts the ``env`` argument to a VecEnv, and inspects the layers of a VecEnv."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_pg import sb3_internals
from sb3_pg.library_code import is_unmodified
from sb3_pg.vec_env.gym_vec_env import GymVecEnv
from sb3_pg.vec_env.output_space import promote_frame_stacks
from sb3_pg.vec_env.spaces import validate_spaces

#: An id, a function that makes an env, an env, a VecEnv, a Gymnasium vector env or an EnvPool.
EnvLike: TypeAlias = str | Callable[[], gym.Env] | gym.Env | VecEnv | VectorEnv
#: How long ``ignore_sigint_in_subprocesses`` waits on exit for a subprocess that is still busy.
REPLY_TIMEOUT_SECONDS = 5.0


def get_wrapper_chain(env: VecEnv) -> list[VecEnv]:
    """The wrappers from the outside in, then the container: the innermost VecEnv."""
    layers = [env]
    while isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
        env = env.venv
        layers.append(env)
    return layers


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """Convert an ``EnvLike`` to a VecEnv with SB3's default wrappers."""
    factory = None
    if isinstance(env, str):
        env = maybe_make_env(env, verbose)
        # The spec, because a worker's registry may not have the id.
        factory = partial(gym.make, env.spec)
    elif isinstance(env, type) or (callable(env) and not hasattr(env, "step")):
        factory = env
        env = factory()
    if not hasattr(env, "step") or not hasattr(env, "action_space"):
        raise ValueError(f"env must be an env, a vector env, an env id or a function that makes an env; got {env!r}.")

    is_single_env = not isinstance(env, (VecEnv, VectorEnv))
    if isinstance(env, VectorEnv):
        env = GymVecEnv(env)
    elif isinstance(env, VecEnv):
        env = _replace_supersuit_adapter(env)
    if isinstance(env.action_space, gym.Space):  # SB3 converts old Gym envs, and their spaces.
        validate_spaces(env.observation_space, env.action_space)
    vec_env = sb3_internals.wrap_env(env, verbose, monitor_wrapper)
    promote_frame_stacks(get_wrapper_chain(vec_env))
    if factory is not None and is_single_env:
        vec_env.unwrapped.env_factory = factory  # type: ignore[attr-defined]
    return vec_env


def _replace_supersuit_adapter(env: VecEnv) -> VecEnv:
    """SuperSuit's adapter to SB3 takes no seed and reports a truncation as a termination, unlike ``GymVecEnv``."""
    *wrappers, container = get_wrapper_chain(env)
    if type(container).__name__ != "SB3VecEnvWrapper" or not isinstance(container, VecEnvWrapper):
        return env
    replacement = GymVecEnv(container.venv)  # type: ignore[arg-type]
    if not wrappers:
        return replacement
    wrappers[-1].venv = replacement  # type: ignore[attr-defined]
    return env


def get_monitored_step_counts(env: VecEnv) -> list[int] | None:
    """Each Monitor's step count, which reveals external steps. ``None`` if some env has no Monitor."""
    container = get_wrapper_chain(env)[-1]
    if isinstance(container, GymVecEnv):
        return [container.total_steps]
    if isinstance(container, (DummyVecEnv, SubprocVecEnv)) and all(env.env_is_wrapped(Monitor)):
        return env.get_attr("total_steps")
    return None


def uses_subprocesses(env: VecEnv) -> bool:
    """Whether a ``SubprocVecEnv`` or an ``AsyncVectorEnv`` runs the envs."""
    return _find_subprocess_container(env) is not None


@contextmanager
def ignore_sigint_in_subprocesses(env: VecEnv) -> Iterator[None]:
    """Keep ``env``'s subprocesses alive when a terminal sends SIGINT to the whole process group.

    Outstanding replies are discarded on entry and on exit, so the pipes are usable after an interrupted call.
    """
    container = _find_subprocess_container(env)
    # A subclass that overrides these methods may use another protocol.
    if container is None or not is_unmodified(container, "get_attr", "call_async"):
        yield
        return
    with sb3_internals.ignore_sigint_in_workers(container, REPLY_TIMEOUT_SECONDS):
        yield


def _find_subprocess_container(env: VecEnv) -> SubprocVecEnv | AsyncVectorEnv | None:
    container: object = get_wrapper_chain(env)[-1]
    if isinstance(container, GymVecEnv):
        container = container.env.unwrapped
    return container if isinstance(container, (SubprocVecEnv, AsyncVectorEnv)) else None
