"""``bootstrap_truncated=None``: a value for the time limit that no action can change.

Bootstrapping from an episode's own last observation rewards the policy for value that it never collects. A tail of 0
is unbiased, but a critic that cannot see the time then has large errors near the limit. So every episode, even one
that terminated, gets the same constant at the step of the limit. That term is a baseline, and adds no bias.
"""

from dataclasses import dataclass

import numpy as np

from sb3_pg.data.batch import Batch
from sb3_pg.optimization.state import AttributeState

#: The least weight that a new batch gets in ``mean_value``.
MIN_BATCH_WEIGHT = 0.1


@dataclass
class TailValue(AttributeState):
    #: The length of the longest truncated episode of earlier batches.
    time_limit: int = 0
    #: The running mean of the critic's values of their last observations.
    mean_value: float = 0.0
    batch_count: int = 0

    def compute_tail_values(self, batch: Batch) -> np.ndarray:
        remaining_steps = np.maximum(self.time_limit - batch.lengths, 0)
        return (self.mean_value * batch.gamma**remaining_steps).astype(np.float32)

    def update(self, batch: Batch) -> None:
        if not batch.truncated.any():
            return
        self.batch_count += 1
        self.time_limit = max(self.time_limit, int(batch.lengths[batch.truncated].max()))
        weight = max(MIN_BATCH_WEIGHT, 1 / self.batch_count)
        self.mean_value += weight * (float(batch.last_values[batch.truncated].mean()) - self.mean_value)
