"""Suppresses, writes to and reads from the monitors of an env: ``Monitor``, ``VecMonitor`` and ``GymVecEnv``."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize

from sb3_pg import sb3_internals
from sb3_pg.vec_env.conversion import get_wrapper_chain
from sb3_pg.vec_env.gym_vec_env import GymVecEnv
from sb3_pg.vec_env.single_envs import find_single_envs, get_env_chain

#: ``Monitor`` rounds the return in its records to a multiple of this.
MONITOR_PRECISION = 1e-6


def get_monitors(env: VecEnv | gym.Env) -> list:
    """The layers of ``env`` that can write a ``monitor.csv``. For a VecEnv, this excludes those of its single envs."""
    layers: Sequence[object] = get_wrapper_chain(env) if isinstance(env, VecEnv) else get_env_chain(env)
    return [layer for layer in layers if isinstance(layer, (Monitor, VecMonitor, GymVecEnv))]


@contextmanager
def suppress_monitors(env: VecEnv | gym.Env, keep_statistics: bool = False) -> Iterator[None]:
    """Exclude episodes from every ``monitor.csv`` of ``env``, and allow resets at any time.

    :param keep_statistics: Whether the episodes still count in ``Monitor.get_episode_rewards`` and the like.
    """
    single_envs = find_single_envs(get_wrapper_chain(env)[-1]) if isinstance(env, VecEnv) else None

    def apply_to_monitors(function: Callable[[object], None]) -> None:
        _apply_to_monitors(function, env)
        if single_envs is not None:
            single_envs.apply_to_all(partial(_apply_to_monitors, function))

    try:
        apply_to_monitors(partial(sb3_internals.suppress_monitor, keep_statistics=keep_statistics))
        yield
    finally:
        apply_to_monitors(sb3_internals.restore_monitor)


def _apply_to_monitors(function: Callable[[object], None], env: VecEnv | gym.Env) -> None:
    for monitor in get_monitors(env):
        function(monitor)


def write_monitor_files(env: VecEnv | gym.Env, records: Sequence[Mapping[str, object]]) -> None:
    """Append the records of episodes that ran elsewhere to the files of ``get_monitors(env)``."""
    for monitor in get_monitors(env):
        sb3_internals.write_monitor_rows(monitor, records)


class EpisodeReturnReader:
    """Reads an episode's return from its ``info["episode"]`` record, at full precision.

    A record is preferred to a sum of the VecEnv's rewards, which reward wrappers may have changed.

    :param layers: The wrapper chain of the VecEnv.
    :param uses_fast_path: Whether all layers are unmodified, so the container's rewards are available as float64.
    :param can_reset_early: If not, a record may be that of an Atari game, which has an episode for each life.
    """

    def __init__(self, layers: Sequence[VecEnv], uses_fast_path: bool, can_reset_early: bool) -> None:
        container = layers[-1]
        self._can_reset_early = can_reset_early
        self._ignores_records = False
        self._single_envs = None
        vec_monitor_indices = [index for index, layer in enumerate(layers) if isinstance(layer, VecMonitor)]
        if vec_monitor_indices:  # The outermost one overwrites all other records.
            sums_normalized = any(isinstance(layer, VecNormalize) for layer in layers[vec_monitor_indices[0] :])
            self._ignores_records = uses_fast_path or sums_normalized
        elif not isinstance(container, GymVecEnv) or container.envs_record_episodes:
            self._single_envs = find_single_envs(container)
        local_envs = self._single_envs.local_envs if self._single_envs else []
        self._local_monitors = [(get_monitors(env) or [None])[-1] for env in local_envs]

        #: Whether ``read_return`` never returns ``None``, so the caller need not sum the rewards.
        self.covers_all_episodes = (
            uses_fast_path and can_reset_early and not vec_monitor_indices and _records_all_episodes(container)
        )

    def read_return(self, env_index: int, info: dict, length: int) -> float | None:
        """The return of the episode that has just ended, or ``None`` if it has no usable record."""
        if self._ignores_records or "episode" not in info:
            return None
        record = info["episode"]
        if not self._can_reset_early and record.get("l") != length:
            return None
        unrounded_returns: Sequence[float] = ()
        if env_index < len(self._local_monitors):
            monitor = self._local_monitors[env_index]
            unrounded_returns = () if monitor is None else monitor.episode_returns
        elif self._single_envs is not None and env_index < self._single_envs.count:
            unrounded_returns = self._single_envs.apply(env_index, sb3_internals.get_monitor_return_reader())
        # A wrapper outside the Monitor may have replaced its record.
        if unrounded_returns and abs(unrounded_returns[-1] - record["r"]) < MONITOR_PRECISION:
            return unrounded_returns[-1]
        return record["r"]


def _records_all_episodes(container: VecEnv) -> bool:
    if isinstance(container, GymVecEnv):
        return not container.envs_record_episodes
    return isinstance(container, DummyVecEnv) and all(map(_has_outermost_monitor, container.envs))


def _has_outermost_monitor(env: gym.Env) -> bool:
    """A wrapper outside the ``Monitor``, such as a ``TimeLimit``, may end an episode that then has no record."""
    while isinstance(env, gym.Wrapper) and type(env).step is gym.Wrapper.step:
        env = env.env
    return type(env) is Monitor
