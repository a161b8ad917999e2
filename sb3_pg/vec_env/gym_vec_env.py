"""Gymnasium vector envs and EnvPool as SB3 VecEnvs."""

import re
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_pg import sb3_internals
from sb3_pg.data import observations
from sb3_pg.data.observations import Observations
from sb3_pg.vec_env.atari import AtariGameTracker, is_ale
from sb3_pg.vec_env.episode_recorder import EpisodeRecorder
from sb3_pg.vec_env.infos import LazyInfos, VectorInfo, get_env_info, get_info_column

_NO_ENVS = np.zeros(0, np.int64)
_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")


@dataclass(slots=True)
class CallCounter:
    """Counts the steps and resets of a vector env, through all the ``GymVecEnv`` objects that wrap it."""

    count: int = 0


_call_counters: WeakKeyDictionary[VectorEnv, CallCounter] = WeakKeyDictionary()


class GymVecEnv(VecEnv):
    """A Gymnasium ``VectorEnv`` or an EnvPool, with episode statistics as ``Monitor`` gives them.

    The algorithms apply this themselves. Use it directly to put ``VecNormalize`` and the like on top.

    An env whose episode ends is reset in the same step wherever that is possible. Otherwise (``delays_resets``),
    its next step is the reset, and that step is excluded from every batch.

    :param env: The vector env. It may take and return torch tensors.
    :param filename: Where to write a ``monitor.csv``, if anywhere.
    :param info_keywords: Keys of an episode's last info to add to its record and to the file, as in ``Monitor``.
    """

    def __init__(self, env: VectorEnv, filename: str | None = None, info_keywords: Sequence[str] = ()) -> None:
        base: Any = env.unwrapped
        self._is_envpool = hasattr(base, "all_env_ids")
        if (self._is_envpool and base.is_async) or (is_ale(env) and base.batch_size != env.num_envs):
            raise ValueError("The asynchronous mode of EnvPool and ALE is not supported. Leave batch_size out.")
        self._atari = None
        if is_ale(env) or (self._is_envpool and "episodic_life" in base.config):
            self._atari = AtariGameTracker(env)
            env = self._atari.env
            base = env.unwrapped
        self.env: Any = env

        # SuperSuit's vector envs have only the spaces of one env, and reset as SB3's do.
        self._is_supersuit = not hasattr(env, "single_action_space")
        self._autoreset_mode = AutoresetMode.SAME_STEP if self._is_supersuit else _get_autoreset_mode(env)
        # Vector wrappers and native vector envs may ignore ``reset_mask`` and reset every env.
        self._supports_reset_mask = env is base and (self._is_envpool or type(env) in (SyncVectorEnv, AsyncVectorEnv))
        self.delays_resets = self._autoreset_mode is AutoresetMode.NEXT_STEP and not self._supports_reset_mask
        self.seeds_each_env = not self._is_envpool and (
            isinstance(base, (SyncVectorEnv, AsyncVectorEnv)) or is_ale(env) or env.num_envs == 1
        )
        if self._is_supersuit:
            super().__init__(env.num_envs, env.observation_space, env.action_space)
        else:
            super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

        #: The envs whose next step is a reset.
        self.resetting_envs = _NO_ENVS
        #: The last step's rewards before their cast to float32.
        self.last_rewards = np.zeros(self.num_envs)
        self.call_counter = _call_counters.setdefault(base, CallCounter())
        #: Set if the vector env returns tensors.
        self._device: torch.device | None = None

        #: Whether wrappers of the single envs add ``info["episode"]``, in which case this class does not.
        self.envs_record_episodes = any(self._find_wrapper(Monitor)) or any(
            self._find_wrapper(gym.wrappers.RecordEpisodeStatistics)
        )
        self._recorder = EpisodeRecorder(self.num_envs, self.envs_record_episodes, self._atari)
        self.info_keywords = tuple(info_keywords)
        self.total_steps = 0
        self.t_start = time.time()
        self.results_writer = None
        if filename is not None:
            header: dict = {"t_start": self.t_start, "env_id": str(getattr(env.spec, "id", None))}
            self.results_writer = ResultsWriter(filename, header, self.info_keywords)

    @property
    def can_pause(self) -> bool:
        """Whether ``step_subset`` is supported."""
        can_step_subset = self._is_envpool or type(self.env) is SyncVectorEnv
        return self._supports_reset_mask and can_step_subset and "step" not in vars(self.env)

    @cached_property
    def allow_early_resets(self) -> bool:
        """False if an episode is one life of a game, or a ``Monitor`` in a subprocess forbids early resets."""
        base = self.env.unwrapped
        if isinstance(base, AsyncVectorEnv):
            has_strict_monitor = self.has_attr("allow_early_resets") and not all(self.get_attr("allow_early_resets"))
            has_episodic_life = any(base.call("has_wrapper_attr", "was_real_done"))
            return not (has_strict_monitor or has_episodic_life)
        return not (self._atari and self._atari.ends_on_life_loss)

    def reset(self) -> Observations:
        seeds = self._seeds
        options = self._options
        self._reset_seeds()
        self._reset_options()
        if all(data_equivalence(env_options, options[0], exact=True) for env_options in options):
            obs, vector_info = self.env.reset(seed=self._convert_seeds(seeds), options=options[0] or None)
            first_array = observations.get_arrays(obs)[0]
            self._device = first_array.device if isinstance(first_array, torch.Tensor) else None
            self.reset_infos = LazyInfos(self._to_numpy(vector_info), self.num_envs)  # type: ignore[assignment]
        else:
            obs = self._reset_with_individual_options(seeds, options)
        self._recorder.reset()
        self.resetting_envs = _NO_ENVS
        self.call_counter.count += 1
        return observations.cast_to_space(self._to_numpy(obs), self.observation_space)

    def _convert_seeds(self, seeds: list) -> int | list | np.ndarray | None:
        """The ``seed`` argument for the vector env's ``reset``."""
        if seeds[0] is None or self._is_envpool:  # EnvPool's seeds are fixed at construction.
            return None
        if self._atari:  # ALE's seeds are signed 32-bit integers.
            return np.array([seed % 2**31 for seed in seeds])
        are_consecutive = seeds == list(range(seeds[0], seeds[0] + self.num_envs))
        return seeds[0] if are_consecutive else seeds

    def _reset_with_individual_options(self, seeds: list, options: list[dict]) -> Observations:
        if not self._supports_reset_mask or self._is_envpool:
            raise ValueError(
                "This vector env takes the same reset options for all its envs. For options that differ, use a "
                "SyncVectorEnv or an AsyncVectorEnv with no vector wrapper, or make_vec_env."
            )
        if not self.call_counter.count:
            self.env.reset()  # Gymnasium cannot reset one env before it has reset all.
        self.reset_infos = []
        for env_index, env_options in enumerate(options):
            mask = np.arange(self.num_envs) == env_index
            obs, vector_info = sb3_internals.reset_masked_envs(self.env, mask, seeds, env_options)
            self.reset_infos.append(get_env_info(vector_info, env_index, self.num_envs))
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        actions = self._actions.astype(self.action_space.dtype, copy=False)
        if self._device is None:
            result = self.env.step(actions)
        else:
            result = self._to_numpy(self.env.step(self._to_env_array(actions)))
        return self._finish_step(result, actions, None)

    def step_subset(self, actions: np.ndarray, env_indices: np.ndarray) -> VecEnvStepReturn:
        """Step only these envs, if ``can_pause``. The actions and the results have one row for each of them."""
        actions = actions.astype(self.action_space.dtype, copy=False)
        if self._is_envpool:
            return self._finish_step(self.env.step(actions, env_indices), actions, env_indices)
        single_envs = self.env.envs
        steps = [single_envs[index].step(action) for index, action in zip(env_indices.tolist(), actions, strict=True)]
        obs, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        result = self._stack_observations(obs), np.ravel(rewards), terminated, truncated, deepcopy(list(infos))
        return self._finish_step(result, actions, env_indices)

    def _finish_step(self, result: tuple, actions: np.ndarray, env_indices: np.ndarray | None) -> VecEnvStepReturn:
        """Convert Gymnasium's step result to SB3's, and reset the envs whose episodes have ended."""
        obs, rewards, terminated, truncated, vector_info = result
        obs = observations.cast_to_space(obs, self.observation_space)
        dones = np.logical_or(terminated, truncated)
        infos = LazyInfos(vector_info, len(dones))

        recorder = self._recorder
        scores = self._atari.record_step(rewards, vector_info) if self._atari else rewards
        if env_indices is None:
            recorder.returns += scores
            recorder.lengths += 1
        else:
            recorder.returns[env_indices] += scores
            recorder.lengths[env_indices] += 1
        if len(self.resetting_envs):
            recorder.discard_reset_steps(self.resetting_envs)
            self.resetting_envs = _NO_ENVS
        self.total_steps += 1
        self.call_counter.count += 1
        self.last_rewards = np.clip(rewards, -1, 1) if self._atari and self._atari.clips_rewards else rewards
        rewards = np.array(self.last_rewards, np.float32)

        rows = dones.nonzero()[0]
        if len(rows):
            # ``step_subset`` bypasses the vector env's autoreset.
            were_reset = self._autoreset_mode is AutoresetMode.SAME_STEP and env_indices is None
            ended_envs = rows if env_indices is None else env_indices[rows]
            terminated = np.asarray(terminated)[rows].tolist()
            final_infos = self._create_final_infos(rows, terminated, None if were_reset else obs, vector_info, infos)
            recorder.record_episodes(ended_envs, terminated, final_infos, round(time.time() - self.t_start, 6))
            if self.info_keywords or self.results_writer is not None:
                self._write_records(final_infos)
            if not were_reset:
                first_obs = self._autoreset(ended_envs, actions[rows], is_subset_step=env_indices is not None)
                if first_obs is not None:
                    observations.put(obs, rows, first_obs)
        return obs, rewards, dones, infos  # type: ignore[return-value]

    def _create_final_infos(
        self,
        rows: np.ndarray,
        terminated: list[bool],
        obs: Observations | None,
        vector_info: VectorInfo,
        infos: LazyInfos,
    ) -> list[dict]:
        """Set and return the last info of each episode. ``obs`` is ``None`` if the envs have been reset already."""
        terminal_obs = None if obs is None else observations.take(obs, rows)
        final_infos = []
        for index, row in enumerate(rows.tolist()):
            info = get_env_info(vector_info, row, len(infos)) if vector_info else {}
            if terminal_obs is None:
                info = self._extract_final_info(info)
            elif isinstance(terminal_obs, dict):
                info["terminal_observation"] = observations.take(terminal_obs, index)
            else:
                info["terminal_observation"] = terminal_obs[index]
            info["TimeLimit.truncated"] = not terminated[index]
            infos.cache[row] = info
            final_infos.append(info)
        return final_infos

    def _extract_final_info(self, info: dict) -> dict:
        """The info of an episode's last step, from that of a step that also reset the env."""
        if "final_obs" in info and "final_info" in info:
            final_info = dict(info["final_info"] or {})
        else:  # ALE and SuperSuit have no final_info.
            final_info = {key: value for key, value in info.items() if key != "final_obs"}
        if "episode" in info:
            final_info.setdefault("episode", info["episode"])
        for key in _FINAL_OBSERVATION_KEYS:
            if info.get(key) is not None:
                terminal_obs = observations.cast_to_space(self._to_numpy(info[key]), self.observation_space)
                final_info["terminal_observation"] = observations.take(terminal_obs, 0)
                break
        return final_info

    def _write_records(self, final_infos: list[dict]) -> None:
        """Add ``info_keywords`` to the episode records, and append those to the file."""
        for info in final_infos:
            if "episode" not in info:
                continue
            record = info["episode"] | {key: info[key] for key in self.info_keywords}
            info["episode"] = record
            if self.results_writer is not None:
                self.results_writer.write_row({key: record[key] for key in ("r", "l", "t", *self.info_keywords)})

    def _autoreset(self, env_indices: np.ndarray, actions: np.ndarray, is_subset_step: bool) -> Observations | None:
        """Reset these envs and return their first observations, or ``None`` if their next step is the reset."""
        resets_all = len(env_indices) == self.num_envs
        if self.delays_resets and not resets_all:
            self.resetting_envs = env_indices
            return None
        if self._atari and (self._atari.ends_on_life_loss or self._atari.is_ale):
            # ``reset`` would start a new game, whereas the step after a lost life continues the game.
            subset_arguments = () if resets_all else (env_indices,)
            result = self.env.step(self._to_env_array(actions), *subset_arguments)
            obs, rewards, _, _, vector_info = self._to_numpy(result)
            self._recorder.returns[env_indices] += self._atari.record_step(rewards, vector_info)
        elif is_subset_step and not self._is_envpool:
            obs = self._stack_observations([self.env.envs[index].reset()[0] for index in env_indices])
        elif resets_all:
            obs = self._to_numpy(self.env.reset()[0])
        else:
            mask = np.zeros(self.num_envs, bool)
            mask[env_indices] = True
            obs, vector_info = self._to_numpy(sb3_internals.reset_masked_envs(self.env, self._to_env_array(mask)))
            # EnvPool returns only the envs that it reset, in any order.
            rows = get_info_column(vector_info, "env_id").argsort() if self._is_envpool else env_indices
            obs = observations.take(obs, rows)
        return observations.cast_to_space(obs, self.observation_space)

    def _stack_observations(self, single_observations: Sequence) -> Any:
        space = self.observation_space
        out: Any = create_empty_array(space, len(single_observations))
        return concatenate(space, single_observations, out)

    def _to_env_array(self, array: np.ndarray) -> np.ndarray | torch.Tensor:
        return array if self._device is None else torch.as_tensor(array, device=self._device)

    def _to_numpy(self, value: Any) -> Any:
        if self._device is None:
            return value
        if isinstance(value, dict):
            return {key: self._to_numpy(item) for key, item in value.items()}
        if type(value) in (tuple, list):
            return type(value)(map(self._to_numpy, value))
        return value.numpy(force=True) if isinstance(value, torch.Tensor) else value

    def close(self) -> None:
        if self.results_writer is not None:
            self.results_writer.close()
        self.env.close()

    def render(self, mode: str | None = None) -> np.ndarray | None:
        # SuperSuit renders one game for all its agents, and its multiprocess env has no render_mode.
        return self.env.render() if self._is_supersuit else super().render(mode)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [self.env.render()] if self._is_supersuit else list(self.env.render())

    def has_attr(self, attr_name: str) -> bool:
        base = self.env.unwrapped
        return all(base.call("has_wrapper_attr", attr_name)) if hasattr(base, "call") else hasattr(base, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list:
        base = self.env.unwrapped
        if hasattr(base, "call"):
            values = base.call("get_wrapper_attr", attr_name)
        else:
            values = [getattr(base, attr_name)] * self.num_envs
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._validate_all_indices(indices)
        base = self.env.unwrapped
        if hasattr(base, "set_attr"):
            base.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(base, attr_name, value)

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list:
        self._validate_all_indices(indices)
        base = self.env.unwrapped
        if hasattr(base, "call"):
            return list(base.call(method_name, *args, **kwargs))
        result = self._to_numpy(getattr(base, method_name)(*args, **kwargs))
        return [None] * self.num_envs if result is None else list(result)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        has_wrapper = self._find_wrapper(wrapper_class)
        return [wrapper_class is Monitor or has_wrapper[index] for index in self._get_indices(indices)]

    def _find_wrapper(self, wrapper_class: type[gym.Wrapper]) -> list[bool]:
        """Whether each single env has such a wrapper."""
        base = self.env.unwrapped
        if isinstance(base, SyncVectorEnv):
            return [is_wrapped(env, wrapper_class) for env in base.envs]
        if not isinstance(base, AsyncVectorEnv):
            return [False] * self.num_envs
        # A subprocess reports its wrappers only by name, as in "<TimeLimit<CartPoleEnv instance>>".
        class_names = _get_subclass_names(wrapper_class)
        return [not class_names.isdisjoint(re.findall(r"<(\w+)", text)) for text in base.call("__str__")]

    def _validate_all_indices(self, indices: VecEnvIndices) -> None:
        if sorted(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError("A Gymnasium vector env acts on all of its envs at once. Leave indices out.")


def _get_autoreset_mode(env: VectorEnv) -> AutoresetMode:
    base = env.unwrapped
    # The attribute first: in some Gymnasium versions, instances share one metadata dict.
    declared_mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    mode = AutoresetMode(declared_mode or AutoresetMode.NEXT_STEP)
    if isinstance(base, AsyncVectorEnv) and not base.shared_memory and mode is AutoresetMode.NEXT_STEP:
        raise ValueError(
            "AsyncVectorEnv(shared_memory=False) resets an env a second time after we have reset it. "
            "Pass autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP, or leave shared_memory out."
        )
    return mode


def _get_subclass_names(cls: type) -> set[str]:
    return {cls.__name__}.union(*map(_get_subclass_names, cls.__subclasses__()))
