"""Tells a simulator's one glitch from a reward that is rare but real: a real one occurs again."""

from dataclasses import dataclass

import numpy as np

from sb3_pg.jit import jit_without_allocation
from sb3_pg.optimization.state import AttributeState

#: The largest reward so far counts as at most this many times the second largest.
MAX_RATIO = 10.0


@dataclass
class RewardOutliers(AttributeState):
    #: The largest and the second largest absolute reward so far.
    largest_rewards: tuple[float, float] = (0.0, 0.0)

    def measure(self, rewards: np.ndarray) -> tuple[float, tuple[float, float]]:
        """The factor for this batch's advantages, and the next value of ``largest_rewards``."""
        previous_largest, previous_second = self.largest_rewards
        largest, second = find_two_largest(rewards, previous_largest, previous_second)
        is_outlier = largest > previous_largest and largest > MAX_RATIO * second > 0
        return (MAX_RATIO * second / largest if is_outlier else 1.0), (largest, second)

    def is_in(self, rewards: np.ndarray) -> bool:
        """Whether ``rewards`` has an outlier, before or after ``largest_rewards`` has taken them into account."""
        largest, second = self.largest_rewards
        is_recorded = float(np.abs(rewards).max()) == largest > MAX_RATIO * second > 0
        return is_recorded or self.measure(rewards)[0] < 1


@jit_without_allocation
def find_two_largest(rewards: np.ndarray, largest: float, second: float) -> tuple[float, float]:
    for reward in rewards:
        size = np.float64(abs(reward))
        if size > second:
            second = min(size, largest)
            largest = max(size, largest)
    return largest, second
