"""Checks that copies of an env produce the episodes that the user's env would, by replaying the same actions."""

from collections.abc import Callable
from contextlib import closing, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv

from sb3_pg import sb3_internals
from sb3_pg.parallel import env_state
from sb3_pg.parallel.env_copying import EnvSource
from sb3_pg.parallel.seeded_env import EpisodeStart, SeededEnv
from sb3_pg.vec_env.monitors import suppress_monitors
from sb3_pg.vec_env.single_envs import get_env_chain

#: An env that ignores its seed can differ by chance, so a difference must occur this many times in a row.
REPEAT_COUNT = 8
#: The number of steps in which ``ReconstructedPartsCheck`` compares an env with its copy.
PROBE_STEP_COUNT = 16
#: A larger array, such as a frame, is summarised as this many partial sums.
SUMMARY_LENGTH = 64
_SINGLE_PROCESS_ADVICE = (
    "You can also use n_workers=0 with a DummyVecEnv or a single env, or leave n_workers and executor out."
)


def get_unsupported_reason(env: gym.Env, is_copied: bool) -> str | None:
    """Why workers cannot run ``env``, if one of its wrappers is known to have cross-episode state."""
    for layer in get_env_chain(env):
        if isinstance(layer, EpisodicLifeEnv):
            return (
                "Workers need episodes that start from a reset, and EpisodicLifeEnv's continue the previous one. "
                "Use terminal_on_life_loss=False."
            )
        if is_copied and isinstance(layer, NormalizeObservation | NormalizeReward) and layer.update_running_mean:
            return (
                f"Each worker would keep its own statistics in {type(layer).__name__}. Use VecNormalize instead, or "
                f"freeze them with update_running_mean = False. {_SINGLE_PROCESS_ADVICE}"
            )
    return None


def _are_traces_equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    """Whether two traces of an episode are equal apart from rounding."""
    if len(first) != len(second):
        return False
    return np.allclose(np.hstack([0, *first]), np.hstack([0, *second]), rtol=1e-5, atol=1e-6)


def _holds_repeatedly(predicate: Callable[[], bool]) -> bool:
    return all(predicate() for _ in range(REPEAT_COUNT))


class ReconstructedPartsCheck:
    """Detects changes to the parts that a snapshot omits, such as a Box2D world's gravity or an emulator's settings."""

    def __init__(self) -> None:
        #: By env index: some actions, and the trace that they produced in a copy.
        self._references: dict[int, tuple[list, list[np.ndarray]]] = {}

    def run(self, source: EnvSource, env_index: int) -> None:
        """Takes a few steps in the user's env. Call it inside ``isolate_global_state``."""
        if env_index in self._references and self._matches_reference(source, env_index):
            return
        if _holds_repeatedly(partial(self._differs_from_copies, source, env_index)):
            part_names = ", ".join(source.take_snapshot(env_index).reconstructed_parts)
            raise ValueError(
                "A copy of the env does not behave as the env itself does. Changes to these parts cannot be pickled: "
                f"{part_names}. Make the change in the env's reset method. {_SINGLE_PROCESS_ADVICE}"
            )

    def _matches_reference(self, source: EnvSource, env_index: int) -> bool:
        actions, expected = self._references[env_index]
        return _are_traces_equal(source.envs.apply(env_index, partial(_trace_first_steps, actions=actions)), expected)

    def _differs_from_copies(self, source: EnvSource, env_index: int) -> bool:
        """Whether two copies agree with each other, but not with the user's env."""
        snapshot = source.take_snapshot(env_index)
        with closing(snapshot.restore()) as first_copy:
            actions = _sample_actions(first_copy.action_space)
            expected = _trace_first_steps(first_copy, actions)
        self._references[env_index] = (actions, expected)
        if self._matches_reference(source, env_index):
            return False
        with closing(snapshot.restore()) as second_copy:
            return _are_traces_equal(_trace_first_steps(second_copy, actions), expected)


def _sample_actions(action_space: spaces.Space) -> list:
    action_space = deepcopy(action_space)
    action_space.seed(0)
    return [action_space.sample() for _ in range(PROBE_STEP_COUNT)]


def _trace_first_steps(env: gym.Env, actions: list) -> list[np.ndarray]:
    """The observations, rewards and end flags of an episode's first steps, while ``env`` accepts ``actions``."""
    trace: list = []
    with suppress_monitors(env), suppress(Exception):
        env_state.seed_global_generators(0)
        trace.append(spaces.flatten(env.observation_space, env.reset(seed=0)[0]))
        for action in actions:
            if env.has_wrapper_attr("action_masks"):
                if not isinstance(env.action_space, spaces.Discrete):
                    break
                allowed_actions = np.flatnonzero(env.get_wrapper_attr("action_masks")())
                action = allowed_actions[action % len(allowed_actions)]
            obs, reward, terminated, truncated, _ = env.step(deepcopy(action))
            trace.append(spaces.flatten(env.observation_space, obs))
            trace.append(np.array([reward, terminated, truncated], float))
            if terminated or truncated:
                break
    return trace


class EpisodeRecording:
    """An episode of ``env``, recorded for a later replay. Construct it right after ``env.reset(start)``."""

    def __init__(self, env: SeededEnv, start: EpisodeStart, first_obs: Any) -> None:
        self.start = start
        self.initial_fingerprints = env_state.compute_fingerprints(env.stateful_layers)
        self._actions: list[np.ndarray] = []
        self._trace = [_summarize_step(first_obs)]

    def add_step(self, actions: np.ndarray, obs: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
        self._actions.append(actions.copy())
        self._trace.append(_summarize_step(obs, rewards, dones))

    def is_reproduced_by(self, env: SeededEnv) -> bool:
        """Whether the recorded actions produce the same episode in ``env``."""
        trace = [_summarize_step(env.reset(self.start))]
        for actions in self._actions:
            obs, rewards, dones, _ = env.vec_env.step(actions.copy())
            trace.append(_summarize_step(obs, rewards, dones))
            if dones[0]:
                break
        return _are_traces_equal(trace, self._trace)


def _summarize_step(obs: Any, *other_arrays: np.ndarray) -> np.ndarray:
    """A step's values as one short vector."""
    obs_arrays = [obs[key] for key in sorted(obs)] if isinstance(obs, dict) else [obs]
    parts = []
    for array in (*obs_arrays, *other_arrays):
        values = np.array(array, np.float64).ravel()
        if len(values) > SUMMARY_LENGTH:
            values = np.add.reduceat(values, np.arange(SUMMARY_LENGTH) * len(values) // SUMMARY_LENGTH)
        parts.append(values)
    return np.concatenate(parts)


class CrossEpisodeStateCheck:
    """Rejects an env whose episodes depend on earlier ones, since each copy runs only some of those.

    Counters and logs may change freely, as long as ``env`` still reproduces ``recording``, its first episode.

    :param create_copy: Copies the given single env, or the env in its original state if given ``None``.
    """

    def __init__(
        self, env: SeededEnv, recording: EpisodeRecording, create_copy: Callable[[gym.Env | None], SeededEnv]
    ) -> None:
        self._env = env
        self._recording = recording
        self._create_copy = create_copy

    def run(self, episode_fraction: float, is_thorough: bool) -> None:
        """Raise if the env has cross-episode state that matters.

        :param episode_fraction: The fraction of the original env's episodes that this copy has run.
        :param is_thorough: Whether to replay the episode even if no attribute has visibly changed.
        """
        env = self._env
        env.reset(self._recording.start)
        initial_fingerprints = self._recording.initial_fingerprints
        changed_names = [
            name
            for name, fingerprint in env_state.compute_fingerprints(env.stateful_layers).items()
            if fingerprint != initial_fingerprints.get(name, None if is_thorough else fingerprint)
        ]
        if (changed_names or is_thorough) and self._differs_with_extrapolated_counters(episode_fraction):
            top_level_names = dict.fromkeys(".".join(name.split(".")[:2]) for name in changed_names)
            location = ", ".join(top_level_names) or f"inside {type(env.single_env.unwrapped).__name__}"
            raise ValueError(
                f"The env carries state from one episode to the next ({location}), and that changes its episodes. "
                "Each worker would keep a state of its own. Change it from a callback with env_method "
                f"instead, and normalise with VecNormalize. {_SINGLE_PROCESS_ADVICE}"
            )

    def _differs_with_extrapolated_counters(self, episode_fraction: float) -> bool:
        """The original env would have counted every episode, so replay with the counters advanced that far."""
        counters = []
        for attribute in env_state.find_integer_attributes(self._env.stateful_layers):
            initial_value = self._recording.initial_fingerprints.get(attribute.dotted_name)
            if type(initial_value) is int and attribute.value > initial_value:
                counters.append(attribute)
                increment = round((int(attribute.value) - initial_value) / episode_fraction)
                attribute.owner[attribute.key] = initial_value + increment
        try:
            return self._differs_from_recording()
        except Exception:  # A supposed counter may have been an index.
            return False
        finally:
            _restore_attributes(counters)

    def _differs_from_recording(self) -> bool:
        integer_attributes = env_state.find_integer_attributes(self._env.stateful_layers)
        if self._recording.is_reproduced_by(self._env):
            return False
        _restore_attributes(integer_attributes)
        # New copies rule out chance and a physics engine's rounding as the cause.
        return _holds_repeatedly(
            lambda: (
                not self._is_reproduced_by_copy(uses_current_state=True)
                and self._is_reproduced_by_copy(uses_current_state=False)
            )
        )

    def _is_reproduced_by_copy(self, uses_current_state: bool) -> bool:
        with closing(self._create_copy(self._env.single_env if uses_current_state else None)) as copy:
            if uses_current_state:
                for wrapper, original in zip(copy.custom_wrappers, self._env.custom_wrappers, strict=True):
                    vars(wrapper).update(deepcopy(sb3_internals.get_wrapper_attributes(original)))
            return self._recording.is_reproduced_by(copy)


def _restore_attributes(attributes: list[env_state.Attribute]) -> None:
    for attribute in attributes:
        attribute.owner[attribute.key] = attribute.value
