"""Access to the single envs inside a VecEnv, in this process or in subprocesses."""

from collections.abc import Callable
from typing import TypeVar

import cloudpickle
import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_pg import sb3_internals
from sb3_pg.library_code import is_unmodified
from sb3_pg.vec_env.gym_vec_env import GymVecEnv

Result = TypeVar("Result")


def get_env_chain(env: gym.Env) -> list[gym.Env]:
    """The unwrapped env, then its wrappers from the inside out."""
    layers = [env]
    while isinstance(env, gym.Wrapper):
        env = env.env
        layers.append(env)
    return layers[::-1]


class SingleEnvs:
    """The envs that ``owner`` steps."""

    def __init__(self, owner: DummyVecEnv | SubprocVecEnv | SyncVectorEnv | AsyncVectorEnv) -> None:
        self.owner = owner
        self.count = owner.num_envs
        #: Empty if the envs are in subprocesses.
        self.local_envs: list[gym.Env] = list(owner.envs) if isinstance(owner, (DummyVecEnv, SyncVectorEnv)) else []
        self._last_function: Callable | None = None
        self._pickled_function = b""

    def apply(self, env_index: int, function: Callable[[gym.Env], Result]) -> Result:
        """Return ``function(env)``, evaluated in the process that has the env."""
        if isinstance(self.owner, (DummyVecEnv, SyncVectorEnv)):
            return function(self.local_envs[env_index])
        if function is not self._last_function:
            self._pickled_function = cloudpickle.dumps(function)
            self._last_function = function
        return sb3_internals.apply_in_subprocess(self.owner, env_index, self._pickled_function)

    def apply_to_all(self, function: Callable[[gym.Env], Result]) -> list[Result]:
        return [self.apply(env_index, function) for env_index in range(self.count)]


def find_single_envs(container: VecEnv) -> SingleEnvs | None:
    """``None`` if ``container`` has no single envs, like EnvPool, or no known way to reach them."""
    owner = container.env.unwrapped if isinstance(container, GymVecEnv) else container
    if isinstance(owner, (DummyVecEnv, SyncVectorEnv)):
        return SingleEnvs(owner)
    if isinstance(owner, (SubprocVecEnv, AsyncVectorEnv)) and is_unmodified(owner, "env_method", "call"):
        return SingleEnvs(owner)
    return None
