"""``target_kl``: a backtracking line search that shortens a step, and never changes its direction."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from sb3_pg.backends import Backend
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.estimators import formulas

#: The divergence is estimated on at most this many of the batch's steps.
MAX_SAMPLE_COUNT = 1024
#: It takes fewer steps with large observations, whose forward passes would otherwise be a third of the training time.
MAX_OBSERVATION_ENTRIES = 2**22
MIN_SAMPLE_COUNT = 128
MAX_ITERATIONS = 30
#: Each iteration keeps at least this fraction of the step.
MIN_STEP_FRACTION = 0.1
#: It aims this far inside the limit, so that one iteration is usually enough.
SAFETY_FACTOR = 0.97


def choose_sample_count(observation_size: int) -> int:
    return min(max(MAX_OBSERVATION_ENTRIES // observation_size, MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)


class KLConstraint:
    """Create it before the step, and call ``enforce`` after it."""

    def __init__(
        self, backend: Backend, batch: Batch, parameters: Sequence[torch.Tensor], rng: np.random.Generator
    ) -> None:
        self._backend = backend
        sample_count = choose_sample_count(observations.count_row_entries(batch.observations))
        _, self._samples = next(backend.chunker.sample_minibatches(batch, 1, sample_count, rng))
        self._old_log_probs = backend.compute_log_probs(self._samples)
        self._weights = [parameter.detach() for parameter in parameters]
        self._old_weights = [weights.clone() for weights in self._weights]

    def enforce(self, target_kl: float) -> float:
        """Returns the divergence that remains."""
        for _ in range(MAX_ITERATIONS):
            kl = formulas.approx_kl(self._old_log_probs, self._backend.compute_log_probs(self._samples))
            if kl <= target_kl:
                return kl
            fraction = MIN_STEP_FRACTION
            if math.isfinite(kl):  # The divergence of a small step grows with its square.
                fraction = max(SAFETY_FACTOR * math.sqrt(target_kl / kl), MIN_STEP_FRACTION)
            torch._foreach_lerp_(self._weights, self._old_weights, 1 - fraction)
        # Not a copy: weights that have become NaN must stay so, for the whole update to be rolled back.
        torch._foreach_lerp_(self._weights, self._old_weights, 1.0)
        return 0.0
