"""``normalize_advantage="scale"``: the running RMS of earlier batches' advantages.

The batch's own RMS would give lucky and unlucky batches the same weight, and bias the gradient.
"""

from dataclasses import dataclass

import numpy as np

from sb3_pg.estimators.formulas import compute_rms
from sb3_pg.optimization.state import AttributeState

#: The running RMS is an average over about this many batches, or this many steps if that is more.
WINDOW_BATCHES = 10
WINDOW_STEPS = 2000


@dataclass
class AdvantageScale(AttributeState):
    """Sizes are an RMS times the steps for each sample, where a sample is an episode or, in A2C, a transition."""

    running_rms: float = 0.0
    #: A batch counts as at least this fraction of its baselines' RMS.
    min_baseline_fraction: float = 0.0

    def measure(
        self, advantages: np.ndarray, baselines: np.ndarray | None, sample_count: int, outlier_scale: float
    ) -> tuple[float, float]:
        """What to divide the advantages by, and the size to pass to ``update``."""
        size = outlier_scale * compute_rms(advantages) * len(advantages) / sample_count
        min_size = 0.0
        if self.min_baseline_fraction and baselines is not None:
            min_size = self.min_baseline_fraction * compute_rms(baselines)
        return max(self.running_rms or size or 1, 1e-30), max(size, min_size)

    def update(self, size: float, step_count: int, update_count: int) -> None:
        weight = max(min(1 / WINDOW_BATCHES, step_count / WINDOW_STEPS), 1 / (update_count + 1))
        self.running_rms += (size - self.running_rms) * (weight if self.running_rms else 1)
