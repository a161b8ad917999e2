"""``n_episodes=None``: a batch size in steps, and how far many envs make a batch exceed it.

A short run needs many updates, and a long one less noisy ones.
"""

import math
from dataclasses import dataclass

from sb3_pg.data.batch import Batch
from sb3_pg.optimization.state import AttributeState

#: One update takes about this many env steps, plus this fraction of all earlier ones.
INITIAL_STEP_COUNT = 200
GROWTH_RATE = 1 / 200
#: A still larger batch allows no larger step, because the gradient is accurate only near the present policy.
MAX_SIZE_RATIO = 32
#: A subprocess is idle from its last episode until the batch's end. Each runs this many times as long as that wait.
BUSY_TO_IDLE_RATIO = 6
MAX_ROUND_COUNT = 8


@dataclass
class BatchSize(AttributeState):
    mean_episode_length: float | None = None
    total_step_count: int = 0
    #: The length of the longest episode so far, and of the longest in the last batch.
    max_episode_length: int = 0
    recent_max_length: int = 0
    #: Whether the end of ``learn`` cuts a batch short. It does not for a model that was saved in format 1 or 2.
    ends_with_learn: bool = True

    def get_step_count(self) -> float:
        return INITIAL_STEP_COUNT + GROWTH_RATE * self.total_step_count

    def get_episode_count(self, env_count: int, uses_subprocesses: bool) -> int:
        """It depends on earlier episodes only, so dividing by it adds no bias."""
        if self.mean_episode_length is None:
            return env_count
        round_count = 1
        if uses_subprocesses and env_count > 1:
            idle_ratio = self.recent_max_length / self.mean_episode_length - 1
            round_count = min(max(math.ceil(BUSY_TO_IDLE_RATIO * idle_ratio), 1), MAX_ROUND_COUNT)
        return max(math.ceil(self.get_step_count() / self.mean_episode_length), round_count * env_count)

    def get_min_step_count(self) -> int:
        """Only the first batch is sized in steps, since no episode length is known before it."""
        return 0 if self.mean_episode_length else INITIAL_STEP_COUNT

    def get_size_ratio(self, batch: Batch) -> int:
        """The number of updates that a single env would have made from as many episodes."""
        single_env_size = max(self.get_step_count(), len(batch) / len(batch.lengths))
        return min(max(int(len(batch) / single_env_size), 1), MAX_SIZE_RATIO)

    def update(self, batch: Batch) -> None:
        self.total_step_count += len(batch)
        length = len(batch) / len(batch.lengths)
        previous = self.mean_episode_length
        self.mean_episode_length = length if previous is None else (previous + length) / 2
        self.recent_max_length = int(batch.lengths.max())
        self.max_episode_length = max(self.max_episode_length, self.recent_max_length)
