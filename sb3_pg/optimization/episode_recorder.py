"""Joins A2C's transitions into episodes, for the components that need Monte Carlo returns."""

import numpy as np

from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.optimization.state import StateDict

#: Episodes are passed on in batches of at least this many steps.
MIN_STEP_COUNT = 200
#: An episode is cut where a batch reaches either limit, since A2C's episodes need not end.
MAX_STEP_COUNT = 10_000
MAX_OBSERVATION_BYTES = 2**24

#: The observations, actions, masks, rewards and values of consecutive steps. Saved files name no class of ours.
Segment = tuple[Observations, np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]


class EpisodeRecorder:
    """Follows one env, so that its cost does not grow with the number of envs."""

    def __init__(self, observation_bytes: int) -> None:
        self._max_step_count = min(MAX_STEP_COUNT, max(MAX_OBSERVATION_BYTES // observation_bytes, 1))
        self.segments: list[Segment] = []
        #: The first step, the length and whether it terminated, for each episode that has ended.
        self.episodes: list[tuple[int, int, bool]] = []
        self.step_count = 0
        #: The first step and the next step of the episode that is running.
        self.first_step = 0
        self.next_step = 0

    def add_batch(self, batch: Batch) -> Batch | None:
        """Record the segment of ``batch`` that continues the episode. Returns the episodes once there are enough."""
        index = 0
        start = 0
        if self.next_step > self.first_step and batch.first_steps.item(0) != self.next_step:
            # With n_steps above 1, the segments in which an episode ends come first.
            matches = (batch.first_steps == self.next_step).nonzero()[0]
            if len(matches):
                index = int(matches[0])
                start = int(batch.lengths[:index].sum())
            else:
                self._end_episode(is_terminated=False)  # The env has been reset.
        if self.next_step == self.first_step:
            self.first_step = self.next_step = batch.first_steps.item(index)

        length = batch.lengths.item(index)
        if length == len(batch.rewards):  # As with one env. Nothing writes to a batch after its update.
            self.segments.append((batch.observations, batch.actions, batch.masks, batch.rewards, batch.values))
        else:
            self.segments.append(_copy_segment(batch, slice(start, start + length)))
        self.step_count += length
        self.next_step += length
        is_terminated = batch.terminated.item(index)
        is_full = self.step_count >= self._max_step_count
        if not (is_terminated or batch.truncated.item(index) or is_full):
            return None
        self._end_episode(is_terminated)
        return self._pop_batch(batch.gamma) if is_full or self.step_count >= MIN_STEP_COUNT else None

    def _end_episode(self, is_terminated: bool) -> None:
        self.episodes.append((self.first_step, self.next_step - self.first_step, is_terminated))
        self.first_step = self.next_step = 0

    def _pop_batch(self, gamma: float) -> Batch:
        obs, actions, masks, rewards, values = zip(*self.segments, strict=True)
        first_steps, lengths, terminated = map(np.array, zip(*self.episodes, strict=True))
        self.segments = []
        self.episodes = []
        self.step_count = 0
        all_observations = observations.concatenate(obs)
        return Batch(
            all_observations,
            np.concatenate(actions),
            None if masks[0] is None else np.concatenate(masks),
            lengths,
            rewards=np.concatenate(rewards),
            first_steps=first_steps,
            terminated=terminated,
            truncated=~terminated,
            last_observations=observations.take(all_observations, slice(0)),
            gamma=gamma,
            values=np.concatenate(values),
        )

    def state_dict(self) -> StateDict:
        return vars(self) | {"segments": list(self.segments), "episodes": list(self.episodes)}

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state, segments=list(state["segments"]), episodes=list(state["episodes"]))


def _copy_segment(batch: Batch, rows: slice) -> Segment:
    """A view would keep the rows of all envs in memory."""
    obs = observations.apply(np.ndarray.copy, observations.take(batch.observations, rows))
    masks = None if batch.masks is None else batch.masks[rows].copy()
    return obs, batch.actions[rows].copy(), masks, batch.rewards[rows].copy(), batch.values[rows].copy()
