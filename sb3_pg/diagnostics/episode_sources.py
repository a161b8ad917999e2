"""The training episodes of one run, read from a model, a ``History`` or a Monitor directory."""

import glob
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import LoadMonitorResultsError, Monitor, load_results

from sb3_pg.extras import import_extra
from sb3_pg.history import History

EpisodeSource = BaseAlgorithm | History | str | os.PathLike


class EpisodeSeries(NamedTuple):
    returns: np.ndarray
    timesteps: np.ndarray


class _MonitoredEpisode(NamedTuple):
    end_time: float
    #: As in ``info["episode"]``.
    info: dict[str, Any]


def read_episodes(source: EpisodeSource) -> EpisodeSeries:
    history = getattr(source, "history", source)
    if isinstance(history, History):
        return EpisodeSeries(history.returns, history.timesteps)
    if isinstance(source, str | os.PathLike):
        return _read_monitor_directory(os.fspath(source))
    if isinstance(source, BaseAlgorithm):
        return _read_sb3_model(source)
    raise ValueError(f"Expected a model, a History or a Monitor directory, got {type(source).__name__}.")


def _read_monitor_directory(directory: str) -> EpisodeSeries:
    import_extra("pandas", "plot")
    try:
        episodes = load_results(glob.escape(directory))
    except LoadMonitorResultsError as error:
        raise ValueError(f"{directory} is not a directory with *{Monitor.EXT} files.") from error
    return EpisodeSeries(episodes["r"].to_numpy(np.float64), episodes["l"].to_numpy(np.int64).cumsum())


def _read_sb3_model(model: BaseAlgorithm) -> EpisodeSeries:
    buffer = model.ep_info_buffer
    if not buffer or len(buffer) != buffer.maxlen:
        return _create_series(buffer or [])
    # The buffer is full, so it may have dropped the first episodes. The env's Monitors keep all of them.
    episodes = _read_monitors(model)
    last_info = buffer[-1]
    matches = [each for each in episodes if (each.info["r"], each.info["l"]) == (last_info["r"], last_info["l"])]
    if not matches:
        raise ValueError(
            f"{type(model).__name__} keeps only its last {len(buffer)} episodes, and its env has no Monitor with the "
            "others. Train with make_vec_env(..., monitor_dir=directory), and pass that directory."
        )
    # Monitor reads the clock once for the info and once for its own list, so the two times differ slightly.
    end_time = min(matches, key=lambda episode: abs(episode.info["t"] - last_info["t"])).end_time
    # The same env may have run other episodes before learn(), and evaluations after it.
    is_resumed = vars(model)["_num_timesteps_at_start"] > 0
    start_time = 0 if is_resumed else model.start_time / 1e9
    return _create_series(each.info for each in episodes if start_time <= each.end_time <= end_time)


def _read_monitors(model: BaseAlgorithm) -> list[_MonitoredEpisode]:
    env = model.get_env()
    if env is None or not all(env.env_is_wrapped(Monitor)):
        return []
    episodes = []
    attributes = ("t_start", "episode_times", "episode_returns", "episode_lengths")
    for start_time, times, returns, lengths in zip(*map(env.get_attr, attributes), strict=True):
        for elapsed, episode_return, length in zip(times, returns, lengths, strict=True):
            info = {"r": round(episode_return, 6), "l": length, "t": elapsed}
            episodes.append(_MonitoredEpisode(start_time + elapsed, info))
    return sorted(episodes, key=lambda episode: episode.end_time)


def _create_series(infos: Iterable[dict[str, Any]]) -> EpisodeSeries:
    columns = np.array([(info["r"], info["l"]) for info in infos], np.float64).reshape(-1, 2)
    return EpisodeSeries(columns[:, 0], columns[:, 1].cumsum())
