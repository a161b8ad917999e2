"""Replays a batch from the workers to an observer, as if a VecEnv were stepping through it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.rollout.observer import RolloutObserver, VectorStep

#: The key under which an episode's last info may hold its unrounded return. Observers do not see it.
RETURN_KEY = "sb3_pg.episode_return"


class _StepArrays(NamedTuple):
    """The arrays of a ``VectorStep``, with one row for each step."""

    obs: Observations
    masks: np.ndarray | None
    actions: np.ndarray
    env_actions: np.ndarray
    new_obs: Observations
    rewards: np.ndarray
    dones: np.ndarray


class BatchReplay:
    """Each ``notify_step`` gets exactly ``n_envs`` consecutive steps, so callbacks keep their usual frequency.

    The remaining steps are kept for the next batch, so use one instance for a whole call of ``learn``.
    """

    def __init__(
        self,
        observer: RolloutObserver,
        n_envs: int,
        action_space: spaces.Space,
        to_env_actions: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._observer = observer
        self._n_envs = n_envs
        self._action_space = action_space
        self._to_env_actions = to_env_actions
        self._pending_parts: list[list] = []
        self._pending_infos: list[dict] = []

    def replay_batch(self, batch: Batch, infos: list[dict]) -> bool:
        """Count the batch's steps, greedy ones included, and report its episodes. False if the observer stops it.

        :param infos: The last info of each episode.
        """
        observer = self._observer
        greedy_step_count = 0 if batch.greedy is None else len(batch.greedy)
        episodes = list(_summarize_episodes(batch, infos))
        if not observer.observes_steps:
            for info, episode_return, length in episodes:
                observer.count_steps(length)
                observer.notify_episodes([(info, episode_return, length)])
            observer.count_steps(greedy_step_count)
            return True

        arrays = self._create_step_arrays(batch, greedy_step_count)
        step_infos = _create_step_infos(batch, [info for info, _, _ in episodes], greedy_step_count)
        unreported_episodes = iter(episodes)
        first_row = 0
        while first_row < len(step_infos):
            rows = slice(first_row, first_row + self._n_envs - len(self._pending_infos))
            new_infos = step_infos[rows]
            self._pending_parts.append([None if array is None else observations.take(array, rows) for array in arrays])
            self._pending_infos += new_infos
            observer.count_steps(len(new_infos))
            should_continue = len(self._pending_infos) < self._n_envs or self._notify_pending_steps()
            for info in new_infos:
                if "terminal_observation" in info:
                    observer.notify_episodes([next(unreported_episodes)])
            if not should_continue:
                return False
            first_row = rows.stop
        return True

    def _notify_pending_steps(self) -> bool:
        columns = zip(*self._pending_parts, strict=True)
        arrays = _StepArrays._make(None if parts[0] is None else observations.concatenate(parts) for parts in columns)
        step = VectorStep(
            starts=np.zeros(self._n_envs, bool),
            lstm_states=None,
            infos=self._pending_infos,
            active_envs=np.arange(self._n_envs),
            **arrays._asdict(),
        )
        self._pending_parts = []
        self._pending_infos = []
        return self._observer.notify_step(step)

    def _create_step_arrays(self, batch: Batch, greedy_step_count: int) -> _StepArrays:
        """Greedy steps are placeholders at the end: they repeat the last row, with no reward and no episode end."""
        space = self._action_space
        last_row = len(batch) - 1
        step_indices = np.arange(len(batch) + greedy_step_count)
        # A slice gives views, through which callbacks can edit the batch.
        rows = np.minimum(step_indices, last_row) if greedy_step_count else slice(None)
        actions = batch.actions.reshape(len(batch), *(space.shape or ())).astype(space.dtype)[rows]
        return _StepArrays(
            obs=observations.take(batch.observations, rows),
            masks=None if batch.masks is None else batch.masks[rows],
            actions=actions,
            env_actions=self._to_env_actions(actions),
            new_obs=observations.take(batch.observations, np.minimum(step_indices + 1, last_row)),
            rewards=np.pad(batch.rewards, (0, greedy_step_count)) if greedy_step_count else batch.rewards,
            dones=np.isin(step_indices, batch.lengths.cumsum() - 1),
        )


def _summarize_episodes(batch: Batch, infos: list[dict]) -> Iterator[tuple[dict, float, int]]:
    """The last info, the return and the length of each episode."""
    for info, rewards in zip(infos, batch.split(batch.rewards), strict=True):
        info = dict(info)
        episode_return = info.pop(RETURN_KEY) if RETURN_KEY in info else float(rewards.sum(dtype=np.float64))
        yield info, episode_return, len(rewards)


def _create_step_infos(batch: Batch, last_infos: list[dict], greedy_step_count: int) -> list[dict]:
    step_infos: list[dict] = [{} for _ in range(len(batch) + greedy_step_count)]
    last_rows = (batch.lengths.cumsum() - 1).tolist()
    for episode_index, (row, info) in enumerate(zip(last_rows, last_infos, strict=True)):
        step_infos[row] = info | {
            "TimeLimit.truncated": bool(batch.truncated[episode_index]),
            "terminal_observation": observations.take(batch.last_observations, episode_index),
        }
    return step_infos
