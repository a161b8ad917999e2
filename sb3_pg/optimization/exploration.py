"""``ent_coef=None``: exploration that stays wide until episodes succeed.

Until then the only signal is noise or penalties, and either one makes a policy stop exploring.
"""

import math
from dataclasses import dataclass

import numpy as np

from sb3_pg.data.batch import Batch
from sb3_pg.optimization.decaying_value import DecayingValue

#: ``rate`` falls by a factor of e with so many successful episodes.
SUCCESS_COUNT_SCALE = 20
#: A success counts as little as this while few of the recent episodes succeed.
RARE_SUCCESS_WEIGHT = 0.2
WINDOW_EPISODES = 10
#: It also falls by that factor with so many steps since the last success, since a task may have only penalties.
TIMEOUT_STEP_COUNT = 50_000
#: A smaller ``rate`` is set to 0 permanently, so that later updates do not pay for the novelty bonus.
MIN_RATE = 0.02
#: The weight of ``timeout_rate`` has halved after so many updates, since some episodes may never be able to succeed.
PENALTY_DECAY_UPDATES = 600


@dataclass
class Exploration(DecayingValue):
    """The entropy coefficient is the decaying value, plus ``rate`` times an extra one."""

    #: The decaying value is lowered by this fraction of the success rate. A policy that stops succeeding, such as one
    #: that has settled on doing nothing, gets all of it back.
    success_reduction: float = 0.0
    #: The extra coefficient is this constant, plus a term for penalties.
    extra_coefficient: float = 0.0
    #: That term is this many times the first batch's mean penalty, in reward units. Advantages shrink as the policy
    #: learns to avoid penalties, and a constant alone would then rule out every action that can be penalized.
    penalty_factor: float = 0.0
    mean_penalty: float | None = None
    penalty_coefficient: float = 0.0
    #: The exploration rate, from 1 at the start to 0. It also scales the novelty bonus.
    rate: float = 1.0
    success_rate: float = 0.0
    #: The fraction of recent episodes that reached the time limit without success.
    timeout_rate: float = 0.0
    weighted_success_count: float = 0.0
    steps_since_success: int = 0

    def get_value(self, update_count: int) -> float:
        base = DecayingValue.get_value(self, update_count) * (1 - self.success_reduction * self.success_rate)
        value = base + self.rate * self.extra_coefficient
        if self.penalty_coefficient:
            value += self._compute_penalty_weight(update_count) * self.penalty_coefficient
        return value

    def _compute_penalty_weight(self, update_count: int) -> float:
        """Successes from some start states end the exploration, while others may still need a penalized action."""
        decay = math.exp(-self.steps_since_success / TIMEOUT_STEP_COUNT) / (1 + update_count / PENALTY_DECAY_UPDATES)
        return max(self.rate, self.timeout_rate * decay)

    def update(self, episodes: Batch, advantage_rms: float) -> None:
        """``advantage_rms`` is what the advantages are divided by, or 0 if that is not known."""
        if self.mean_penalty is None:
            self.mean_penalty = float(np.maximum(np.median(episodes.rewards) - episodes.rewards, 0).mean())
        if advantage_rms:
            self.penalty_coefficient = min(self.penalty_factor * self.mean_penalty / advantage_rms, 1.0)
        episode_count = len(episodes.lengths)
        is_success = find_successes(episodes)
        success_count = int(is_success.sum())
        timeout_count = int((episodes.truncated & ~is_success).sum())
        weight = 1 - math.exp(-episode_count / WINDOW_EPISODES)
        self.success_rate += weight * (success_count / episode_count - self.success_rate)
        self.timeout_rate += weight * (timeout_count / episode_count - self.timeout_rate)
        success_weight = RARE_SUCCESS_WEIGHT + (1 - RARE_SUCCESS_WEIGHT) * self.success_rate
        self.weighted_success_count += success_count * success_weight
        self.steps_since_success = 0 if success_count else self.steps_since_success + len(episodes)
        exponent = self.weighted_success_count / SUCCESS_COUNT_SCALE + self.steps_since_success / TIMEOUT_STEP_COUNT
        rate = math.exp(-exponent)
        self.rate = rate if self.rate and rate >= MIN_RATE else 0.0


def find_successes(episodes: Batch) -> np.ndarray:
    """An episode succeeds if it has a reward that is positive or above the median, or if it ends a cost per step."""
    median_reward = float(np.median(episodes.rewards))
    first_rows = episodes.lengths.cumsum() - episodes.lengths
    max_rewards = np.maximum.reduceat(episodes.rewards, first_rows)
    has_good_reward = max_rewards > min(median_reward, 0)
    ends_costs = episodes.terminated & (median_reward < 0)
    return has_good_reward | ends_costs
