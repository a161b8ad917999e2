"""``gamma=None``: the shortest horizon 1 / (1 − γ) that does not move the optimum of the undiscounted return.

A short horizon keeps the returns' variance low. ``DiscountBiasTest`` says when it is too short. That test needs
many batches, so the horizon also has a lower limit, which follows from how episodes end.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

from sb3_pg.backends import Backend
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.optimization.discount_bias import DiscountBiasTest, Verdict
from sb3_pg.optimization.state import StateDict

#: The least weight that a new batch gets in ``terminated_fraction``.
MIN_BATCH_WEIGHT = 0.05
MAX_GROWTH_FACTOR = 3
MAX_HORIZON = 10_000
#: What a batch multiplies the horizon by.
HORIZON_FACTORS = {Verdict.UNBIASED: 0.98, Verdict.UNDECIDED: 1.0, Verdict.MOVES_OPTIMUM: 2.0}
#: The test takes two more backward passes. With n times this many entries in an observation, it uses every nth batch.
OBSERVATION_SIZE_UNIT = 4096


@dataclass
class Discount:
    #: The lower limit where a time limit ends the episodes, so that an action's effect usually fades soon.
    short_horizon: float
    #: The lower limit where episodes terminate, or have yet to reach their goal. The horizon starts here.
    long_horizon: float
    terminated_fraction: float = 1.0
    batch_count: int = 0
    #: What each env step adds to ``growth_factor``, which multiplies the lower limit. Later batches are larger, and
    #: their critic is better, so they tolerate the variance of a longer horizon.
    growth_rate: float = 0.0
    growth_factor: float = 1.0
    #: The lower limit does not grow beyond this.
    max_lower_limit: float = math.inf
    #: ``None`` means the lower limit.
    horizon: float | None = None
    #: It is false for a model that was saved before the test existed.
    is_tested: bool = True
    #: With continuous actions: the running median reward of batches in which an episode terminated. Such a bonus for
    #: survival makes standing still a local optimum, which a long horizon leads into. So the test ignores it.
    survival_reward: float = 0.0
    #: With discrete actions: the horizon after the first doubling, which stays as a lower limit. A policy that has
    #: settled on the later reward stops trying the earlier one, so the test can no longer see the bias.
    required_horizon: float = 0.0
    bias_test: DiscountBiasTest = field(default_factory=DiscountBiasTest)

    def get_value(self, update_count: int) -> float:
        return 1 - 1 / self._get_horizon()

    def _get_horizon(self) -> float:
        return self.horizon or self.compute_lower_limit(0.0)

    def compute_lower_limit(self, exploration_rate: float) -> float:
        fraction = max(self.terminated_fraction, exploration_rate)
        horizon = self.short_horizon + (self.long_horizon - self.short_horizon) * fraction
        return min(self.growth_factor * horizon, self.max_lower_limit)

    def test_bias(self, episodes: Batch, backend: Backend) -> Verdict:
        entry_count = observations.count_row_entries(episodes.observations)
        is_due = self.batch_count % math.ceil(entry_count / OBSERVATION_SIZE_UNIT) == 0
        has_later_rewards = len(episodes) > len(episodes.lengths)
        if not (self.is_tested and is_due and has_later_rewards):
            return Verdict.UNDECIDED
        verdict = self.bias_test.add_batch(episodes, backend, self.survival_reward)
        is_continuous = isinstance(backend.policy.action_space, spaces.Box)
        if verdict is Verdict.MOVES_OPTIMUM and not is_continuous and not self.required_horizon:
            self.required_horizon = HORIZON_FACTORS[verdict] * self._get_horizon()
        if is_continuous and episodes.terminated.any():
            median_reward = max(float(np.median(episodes.rewards)), 0.0)
            weight = max(MIN_BATCH_WEIGHT, 1 / (self.batch_count + 1))
            self.survival_reward += weight * (median_reward - self.survival_reward)
        return verdict

    def update(self, episodes: Batch, verdict: Verdict, exploration_rate: float) -> None:
        horizon = self._get_horizon() * HORIZON_FACTORS[verdict]
        if verdict is Verdict.MOVES_OPTIMUM:
            self.bias_test = DiscountBiasTest()  # Its evidence was about the previous discount.
        self.batch_count += 1
        weight = max(MIN_BATCH_WEIGHT, 1 / self.batch_count)
        self.terminated_fraction += weight * (float(episodes.terminated.mean()) - self.terminated_fraction)
        self.growth_factor = min(self.growth_factor + self.growth_rate * len(episodes), MAX_GROWTH_FACTOR)
        if self.is_tested:
            lower_limit = max(self.compute_lower_limit(exploration_rate), self.required_horizon)
            self.horizon = min(max(horizon, lower_limit), MAX_HORIZON)

    def state_dict(self) -> StateDict:
        return vars(self) | {"bias_test": self.bias_test.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state, bias_test=DiscountBiasTest(**state.get("bias_test", {})))
