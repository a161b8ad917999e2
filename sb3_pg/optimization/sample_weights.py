"""How much each step's ∇log π counts in an update."""

from dataclasses import dataclass

import numpy as np

from sb3_pg.estimators import formulas
from sb3_pg.optimization.advantage_scale import AdvantageScale
from sb3_pg.optimization.novelty import NoveltyMeasurement
from sb3_pg.optimization.reward_outliers import RewardOutliers


@dataclass(slots=True)
class SampleWeights:
    """The weight of ∇log π at step t is (advantage − center) · factor · γᵗ + bonus."""

    factor: float
    #: The weight of each step's entropy bonus and extra loss, before their own coefficients.
    regularizer_weight: float
    #: The weight of each step's squared error in the critic's textbook loss.
    critic_weight: float
    center: float = 0.0
    discounts: np.ndarray | None = None
    #: Below 1 for an outlier. It is a part of ``factor`` already.
    outlier_scale: float = 1.0
    #: With ``"scale"``: what this batch adds to the running RMS.
    advantage_size: float | None = None
    largest_rewards: tuple[float, float] = (0.0, 0.0)
    #: Terms that do not come from the env's rewards.
    bonuses: np.ndarray | None = None
    novelty: NoveltyMeasurement | None = None

    def add_bonuses(self, bonuses: np.ndarray, coefficient: float) -> None:
        terms = self.bonuses
        self.bonuses = np.empty(len(bonuses), np.float32)
        formulas.multiply_and_add(bonuses, coefficient * self.regularizer_weight, terms, self.bonuses)

    def apply(self, advantages: np.ndarray) -> np.ndarray:
        if self.center:
            advantages = advantages - self.center
        if self.discounts is not None:
            advantages = advantages * self.discounts
        weights = np.empty(len(advantages), np.float32)
        formulas.multiply_and_add(advantages, self.factor, self.bonuses, weights)
        return weights

    def get_derivatives(self, step_count: int) -> np.ndarray:
        """The derivative of each weight with respect to its advantage."""
        return np.full(step_count, self.factor, np.float32) if self.discounts is None else self.factor * self.discounts


def compute_sample_weights(
    advantages: np.ndarray,
    baselines: np.ndarray | None,
    rewards: np.ndarray,
    sample_count: int,
    normalize_advantage: bool | str,
    advantage_scale: AdvantageScale,
    reward_outliers: RewardOutliers,
) -> SampleWeights:
    """The textbook rule only divides by ``sample_count``: the number of episodes, or in A2C of transitions."""
    step_count = len(advantages)
    if not normalize_advantage:
        return SampleWeights(1 / sample_count, 1 / sample_count, 1 / sample_count)
    if normalize_advantage != "scale":
        center, std = formulas.compute_center_and_std(advantages, may_center=baselines is not None)
        return SampleWeights(1 / (step_count * std), 1 / step_count, 1 / sample_count, center)
    outlier_scale, largest_rewards = reward_outliers.measure(rewards)
    divisor, size = advantage_scale.measure(advantages, baselines, sample_count, outlier_scale)
    factor = outlier_scale / (sample_count * divisor)
    return SampleWeights(factor, 1 / step_count, 1 / sample_count, 0.0, None, outlier_scale, size, largest_rewards)
