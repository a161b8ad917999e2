"""``vf_memory``: earlier batches for the critic's extra steps.

An episode's returns rise and fall together, so a critic that is fitted to a few episodes overfits them.
"""

from dataclasses import dataclass

import numpy as np

from sb3_pg.data.batch import Batch
from sb3_pg.optimization.state import AttributeState

#: Older returns come from a policy too unlike the present one.
MAX_BATCH_COUNT = 16


@dataclass
class CriticBuffer(AttributeState):
    #: Batches with their targets, oldest first.
    entries: tuple[tuple[Batch, np.ndarray], ...] = ()

    def extend(self, batch: Batch, targets: np.ndarray, max_step_count: int) -> tuple[Batch, np.ndarray]:
        """This batch, after as many of the latest ones as fit in ``max_step_count``. They are kept for next time."""
        entries = (*self.entries, (batch, targets))[-MAX_BATCH_COUNT:]
        while len(entries) > 1 and sum(len(each) for each, _ in entries) > max_step_count:
            entries = entries[1:]
        self.entries = entries if len(batch) < max_step_count else ()
        batches, all_targets = zip(*entries, strict=True)
        return Batch.join(batches), np.concatenate(all_targets)
