"""Reorders vector steps, which are stored in time order, into a batch of trajectory segments.

A segment is a whole episode, or the consecutive steps of one episode that belong to the batch.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from sb3_pg.backends.base import LstmStates
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.data.step_store import StepStore


class SegmentIndex:
    """Records which episodes of a batch have ended, and which envs were active at each vector step.

    :param first_step: The step index at which the batch starts.
    :param initial_lstm_states: Those of all envs at ``first_step``.
    """

    def __init__(self, first_step: int, initial_lstm_states: LstmStates) -> None:
        self.first_step = first_step
        self._initial_lstm_states = initial_lstm_states
        #: Flat, because that converts to an array fastest: env index, start step, end step and terminated flag.
        self._episode_fields: list[int] = []
        #: One part for each vector step at which episodes ended.
        self._last_observation_parts: list[Observations] = []
        self._active_env_changes: list[tuple[int, np.ndarray]] = []

    def add_episodes(self, episodes: list[tuple[int, int, int, bool]], last_observations: Observations) -> None:
        """Each episode is given by its env index, start step, end step and whether it terminated."""
        for fields in episodes:
            self._episode_fields += fields
        self._last_observation_parts.append(last_observations)

    def set_active_envs(self, step_index: int, env_indices: np.ndarray) -> None:
        """Record that only these envs step from ``step_index`` on."""
        self._active_env_changes.append((step_index, env_indices))

    def build_single_step_batch(
        self, store: StepStore, episode_start_steps: np.ndarray, obs: Observations, delays_resets: bool
    ) -> Batch:
        """A fast path of ``build_batch`` for one vector step, A2C's usual batch. Segments are in env order."""
        lengths, all_false = _get_constant_arrays(len(episode_start_steps))
        first_steps = self.first_step - episode_start_steps
        lstm_states = self._initial_lstm_states
        terminated = all_false
        truncated = all_false
        if self._episode_fields:
            env_indices, start_steps, _, is_terminated = np.array(self._episode_fields).reshape(-1, 4).T
            first_steps[env_indices] = self.first_step - start_steps
            terminated = all_false.copy()
            terminated[env_indices] = is_terminated
            truncated = all_false.copy()
            truncated[env_indices] = 1 - is_terminated
            terminated.flags.writeable = False  # As in the other steps, or kernels would be compiled for both.
            obs = observations.apply(np.ndarray.copy, obs)
            observations.put(obs, env_indices, self._last_observation_parts[0])
        rows = None
        if delays_resets:
            rows = (first_steps >= 0).nonzero()[0]  # For the other envs, the step was a reset.
            lengths = lengths[rows]
            first_steps = first_steps[rows]
            terminated = terminated[rows]
            truncated = truncated[rows]
            obs = observations.take(obs, rows)
            lstm_states = None if lstm_states is None else lstm_states[:, :, rows]
        return _create_batch(store.pop_rows(rows), lengths.copy(), lstm_states, first_steps, terminated, truncated, obs)

    def build_batch(
        self, store: StepStore, step_index: int, episode_start_steps: np.ndarray, obs: Observations | None
    ) -> Batch:
        """The episodes that have ended. Given the envs' current ``obs``, the unfinished ones follow.

        Without ``obs``, the episodes are sorted by their start step and then by env index.
        """
        n_envs = len(episode_start_steps)
        finished_count = len(self._episode_fields) // 4
        if obs is not None:
            unfinished_envs = (episode_start_steps < step_index).nonzero()[0]
            self._last_observation_parts.append(observations.take(obs, unfinished_envs))
            for env_index, start_step in zip(
                unfinished_envs.tolist(), episode_start_steps[unfinished_envs].tolist(), strict=True
            ):
                self._episode_fields += (env_index, start_step, step_index, False)
        table = np.array(self._episode_fields, np.int64).reshape(-1, 4).T
        last_observations = observations.concatenate(self._last_observation_parts)
        if obs is None and n_envs > 1:
            order = np.lexsort(table[:2])
            table = table[:, order]
            last_observations = observations.take(last_observations, order)

        env_indices, start_steps, end_steps, is_terminated = table
        segment_start_steps = np.maximum(start_steps, self.first_step)
        lengths = end_steps - segment_start_steps
        first_steps = segment_start_steps - start_steps
        terminated = is_terminated == 1
        truncated = is_terminated == 0
        truncated[finished_count:] = False
        rows = None
        if n_envs > 1 or lengths.sum() != store.pos:
            rows = self._find_store_rows(env_indices, segment_start_steps, lengths, step_index, n_envs)
        lstm_states = None
        if obs is not None and self._initial_lstm_states is not None:
            lstm_states = self._initial_lstm_states[:, :, env_indices] * (start_steps < self.first_step)[:, None]
        columns = store.pop_rows(rows)
        return _create_batch(columns, lengths, lstm_states, first_steps, terminated, truncated, last_observations)

    def _find_store_rows(
        self, env_indices: np.ndarray, start_steps: np.ndarray, lengths: np.ndarray, step_index: int, n_envs: int
    ) -> np.ndarray:
        """The row in the store of each step of these segments."""
        segment_offsets = lengths.cumsum() - lengths
        vector_steps = np.arange(lengths.sum()) + (start_steps - self.first_step - segment_offsets).repeat(lengths)
        if not self._active_env_changes:
            return vector_steps * n_envs + env_indices.repeat(lengths)
        change_steps, active_envs = zip((self.first_step, np.arange(n_envs)), *self._active_env_changes, strict=True)
        durations = np.diff([*change_steps, step_index])
        env_of_row = np.concatenate(list(map(np.tile, active_envs, durations)))
        # An env steps without a gap until it is paused, so its nth row is that of the nth vector step.
        row_counts = np.bincount(env_of_row, minlength=n_envs)
        env_offsets = row_counts.cumsum() - row_counts
        return env_of_row.argsort(kind="stable")[env_offsets[env_indices].repeat(lengths) + vector_steps]


def _create_batch(
    columns: Sequence,
    lengths: np.ndarray,
    lstm_states: LstmStates,
    first_steps: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    last_observations: Observations,
) -> Batch:
    obs, actions, rewards, masks = columns
    return Batch(
        obs,
        observations.cast_to_float32(actions).reshape(len(rewards), -1),
        masks,
        lengths,
        lstm_states,
        rewards=rewards,
        first_steps=first_steps,
        terminated=terminated,
        truncated=truncated,
        last_observations=last_observations,
    )


@cache
def _get_constant_arrays(n_envs: int) -> tuple[np.ndarray, np.ndarray]:
    """An array of ones, and a read-only array of false values."""
    all_false = np.zeros(n_envs, bool)
    all_false.flags.writeable = False
    return np.ones(n_envs, np.int64), all_false
