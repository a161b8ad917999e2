"""Fast paths that step all or some of the envs of a ``DummyVecEnv``, a ``SubprocVecEnv`` or a ``GymVecEnv``."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from itertools import repeat
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_pg import sb3_internals
from sb3_pg.data import observations
from sb3_pg.library_code import is_unmodified
from sb3_pg.sb3_internals import DUMMY_VEC_ENV_METHODS, STEP_METHODS
from sb3_pg.vec_env.finite import are_all_finite, check_finite
from sb3_pg.vec_env.gym_vec_env import GymVecEnv

#: Observations, rewards, dones and infos.
StepResult = tuple[Any, np.ndarray, np.ndarray, Sequence[dict]]
#: Takes the actions and the indices of the envs to step (``None`` for all). Returns one row for each of those envs.
StepFunction = Callable[[np.ndarray, np.ndarray | None], StepResult]
_IMMUTABLE_TYPES = (int, float, str, np.number, np.bool_)


class StepPath(Protocol):
    """One way to step a VecEnv."""

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None) -> StepResult:
        """A ``StepFunction`` whose result is validated as by ``validate_step_result``."""

    def get_raw_rewards(self, env_indices: np.ndarray) -> np.ndarray:
        """The last step's rewards as float64, before normalisation. ``env_indices`` are the envs that stepped."""


def create_container_path(container: VecEnv) -> StepPath | None:
    """The fast path for ``container``, or ``None`` if its step runs user code."""
    if not is_unmodified(container, *STEP_METHODS):
        return None
    if type(container) is DummyVecEnv and is_unmodified(container, *DUMMY_VEC_ENV_METHODS):
        return DummyPath(container)
    if type(container) is SubprocVecEnv:
        return SubprocPath(container)
    if type(container) is GymVecEnv:
        return GymPath(container)
    return None


def validate_step_result(result: StepResult, observation_space: spaces.Space) -> StepResult:
    """Copy the arrays into their declared dtypes and shapes, and raise ``NonFiniteError`` unless they are finite."""
    obs = observations.cast_to_space(result[0], observation_space)
    rewards = np.array(result[1], np.float32).reshape(-1)
    dones = np.array(result[2], bool).reshape(-1)
    check_finite(obs, rewards)
    return obs, rewards, dones, result[3]


class DummyPath:
    """``DummyVecEnv.step`` without its deep copies, which take longer than a simple env's step."""

    def __init__(self, container: DummyVecEnv) -> None:
        self._container = container
        self._raw_rewards = np.zeros(container.num_envs)
        #: ``None`` for a ``Dict`` space.
        self._obs_buffer = container.buf_obs.get(None)  # type: ignore[call-overload]
        #: A flat view for ``are_all_finite``, if that supports the dtype.
        self._flat_obs = None
        if self._obs_buffer is not None and self._obs_buffer.dtype.char in "fd":
            self._flat_obs = self._obs_buffer.ravel()
        elif self._obs_buffer is not None and self._obs_buffer.dtype.kind in "iub":
            self._flat_obs = np.zeros(0, np.float32)  # Integers are always finite.
        #: The same for the floating-point entries of a ``Dict`` space, or ``None`` if one has an unsupported dtype.
        self._flat_entries: list[np.ndarray] | None = None
        buffers = container.buf_obs.values()
        if all(array.dtype.char in "fd" or array.dtype.kind in "iub" for array in buffers):
            self._flat_entries = [array.ravel() for array in buffers if array.dtype.kind == "f"]

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None) -> StepResult:
        container = self._container
        obs_buffer = self._obs_buffer
        raw_rewards = self._raw_rewards
        rewards = container.buf_rews
        dones = container.buf_dones
        infos = container.buf_infos
        container.actions = actions
        if env_indices is None:
            actions_by_env: np.ndarray | dict = actions
            indexed_envs: Iterable[tuple[int, gym.Env]] = enumerate(container.envs)
        else:
            actions_by_env = dict(zip(env_indices.tolist(), actions, strict=True))
            indexed_envs = [(index, container.envs[index]) for index in actions_by_env]

        for index, env in indexed_envs:
            obs, reward, terminated, truncated, info = env.step(actions_by_env[index])
            rewards[index] = reward
            raw_rewards[index] = reward
            if info:  # Envs reuse their dicts and arrays, even across the reset below.
                info = dict(info)
                for key, item in info.items():
                    if not isinstance(item, _IMMUTABLE_TYPES):
                        info[key] = _copy(item)
                info["TimeLimit.truncated"] = False
            else:
                info = {"TimeLimit.truncated": False}
            infos[index] = info
            if terminated or truncated:
                dones[index] = True
                info["TimeLimit.truncated"] = not terminated
                info["terminal_observation"] = _copy(obs)
                obs, container.reset_infos[index] = env.reset()
            else:
                dones[index] = False
            if obs_buffer is None:
                for key, array in container.buf_obs.items():
                    array[index] = obs[key]
            else:
                obs_buffer[index] = obs

        if env_indices is not None:
            obs = observations.take(container.buf_obs if obs_buffer is None else obs_buffer, env_indices)
            result = obs, rewards[env_indices], dones[env_indices], [infos[index] for index in actions_by_env]
            if obs_buffer is None:
                return validate_step_result(result, container.observation_space)
            check_finite(obs, result[1])
            return result
        if obs_buffer is None:
            return self._copy_dict_result()
        if self._flat_obs is None or not are_all_finite(self._flat_obs, rewards):
            check_finite(obs_buffer, rewards)
        return obs_buffer.copy(), rewards.copy(), dones.copy(), infos.copy()

    def _copy_dict_result(self) -> StepResult:
        container = self._container
        rewards = container.buf_rews.copy()
        obs = {key: array.copy() for key, array in container.buf_obs.items()}
        is_finite = self._flat_entries is not None
        for values in self._flat_entries or [rewards]:
            is_finite = is_finite and are_all_finite(values, rewards)
        if not is_finite:
            check_finite(obs, rewards)
        return obs, rewards, container.buf_dones.copy(), container.buf_infos.copy()

    def get_raw_rewards(self, env_indices: np.ndarray) -> np.ndarray:
        raw_rewards = self._raw_rewards
        return raw_rewards if len(env_indices) == len(raw_rewards) else raw_rewards[env_indices]


class SubprocPath:
    def __init__(self, container: SubprocVecEnv) -> None:
        self._container = container
        self._last_rewards = np.zeros(container.num_envs)

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None) -> StepResult:
        result: StepResult
        if env_indices is None:
            result = self._container.step(actions)
        else:
            result = sb3_internals.step_subprocess_subset(self._container, actions, env_indices)
        self._last_rewards = result[1]
        return validate_step_result(result, self._container.observation_space)

    def get_raw_rewards(self, env_indices: np.ndarray) -> np.ndarray:
        return np.asarray(self._last_rewards, np.float64).reshape(-1)


class GymPath:
    def __init__(self, container: GymVecEnv) -> None:
        self._container = container

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None) -> StepResult:
        container = self._container
        result = container.step(actions) if env_indices is None else container.step_subset(actions, env_indices)
        check_finite(result[0], result[1])  # type: ignore[arg-type]
        return result

    def get_raw_rewards(self, env_indices: np.ndarray) -> np.ndarray:
        return np.asarray(self._container.last_rewards, np.float64).reshape(-1)


def _copy(value: Any) -> Any:
    """``deepcopy``, with fast paths for the usual types of infos and observations."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if type(value) is dict and all(map(isinstance, value.values(), repeat(_IMMUTABLE_TYPES))):
        return value.copy()
    if isinstance(value, _IMMUTABLE_TYPES):
        return value
    return deepcopy(value)
