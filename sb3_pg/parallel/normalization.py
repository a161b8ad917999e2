"""``VecNormalize`` on workers: its statistics are frozen during a batch, and then updated with every episode."""

from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_pg.data import observations
from sb3_pg.sb3_internals import STATISTICS_ATTRIBUTES

#: For each ``RunningMeanStd``: an episode's mean, variance and count, or its rows if ``update`` is overridden.
StatisticsUpdate = list[tuple[np.ndarray, np.ndarray, int] | np.ndarray]


def get_statistics(layers: Sequence[VecEnv]) -> list[dict[str, object]]:
    """The attributes that hold the running statistics of each ``VecNormalize`` in ``layers``."""
    states = [vars(layer) for layer in layers if isinstance(layer, VecNormalize)]
    return [{name: state[name] for name in STATISTICS_ATTRIBUTES if name in state} for state in states]


class StatisticsRecorder:
    """Records the values with which a frozen ``VecNormalize`` would have updated its statistics in one episode."""

    def __init__(self, normalizer: VecNormalize) -> None:
        self._normalizer = normalizer
        self._discounted_return = 0.0
        self._discounted_returns: list[float] = []
        self._raw_observations: list = []

    def record_step(self) -> None:
        normalizer = self._normalizer
        self._discounted_return = self._discounted_return * normalizer.gamma + float(normalizer.old_reward[0])
        self._discounted_returns.append(self._discounted_return)
        self._raw_observations.append(normalizer.old_obs)

    def compute_update(self) -> StatisticsUpdate:
        normalizer = self._normalizer
        all_rows = [np.array(self._discounted_returns)]
        if normalizer.norm_obs:
            raw_obs = observations.concatenate(self._raw_observations)
            if isinstance(normalizer.obs_rms, dict):
                all_rows += [raw_obs[key] for key in normalizer.obs_rms]
            else:
                all_rows.append(raw_obs)
        update: StatisticsUpdate = []
        for statistics, rows in zip(_list_running_statistics(normalizer), all_rows, strict=True):
            if type(statistics).update is RunningMeanStd.update:
                update.append((rows.mean(0, np.float64), rows.var(0, np.float64), len(rows)))
            else:
                update.append(rows)
        return update


def update_statistics(layers: Sequence[VecEnv], updates: list[StatisticsUpdate]) -> None:
    """Apply one episode's update to each ``VecNormalize`` in ``layers``."""
    normalizers = [layer for layer in layers if isinstance(layer, VecNormalize)]
    for normalizer, update in zip(normalizers, updates, strict=True):
        if not normalizer.training:
            continue
        for statistics, values in zip(_list_running_statistics(normalizer), update, strict=True):
            if isinstance(values, tuple):
                statistics.update_from_moments(*values)
            else:
                statistics.update(values)


def _list_running_statistics(normalizer: VecNormalize) -> list[RunningMeanStd]:
    if not normalizer.norm_obs:
        return [normalizer.ret_rms]
    if isinstance(normalizer.obs_rms, dict):
        return [normalizer.ret_rms, *normalizer.obs_rms.values()]
    return [normalizer.ret_rms, normalizer.obs_rms]
