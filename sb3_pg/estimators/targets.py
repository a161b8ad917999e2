"""The estimators. The actor steps along Σ (target − baseline) · ∇log π(aₜ|sₜ), and a critic fits the targets."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sb3_pg import validation
from sb3_pg.data.batch import Batch
from sb3_pg.estimators import formulas
from sb3_pg.estimators.baselines import Baseline

Estimate = tuple[np.ndarray, np.ndarray]
EstimatorFunction = Callable[[Batch], Estimate]


class Estimator:
    """Gives the target and the baseline of every step of a batch. A plain function of the batch does as well."""

    #: Whether the targets already hold the factor γᵗ, so that ``discount_gradient`` must not add it.
    holds_discount = False

    def __call__(self, batch: Batch) -> Estimate:
        """The targets and the baselines, each with one number for each step."""
        raise NotImplementedError

    def fit(self, batch: Batch, targets: np.ndarray) -> None:
        """Learn from a batch once the policy has. An estimator without state has nothing to do."""


@dataclass
class ReturnToGo(Estimator):
    """The target is uₜ, whose sum ends with the episode. The default baseline is 0."""

    baseline: Baseline = field(default_factory=Baseline)

    def __call__(self, batch: Batch) -> Estimate:
        tails = np.zeros(len(batch.lengths), np.float32)
        returns = formulas.returns_to_go(batch.rewards, batch.lengths, batch.gamma, tails)
        return returns, self.baseline.predict(batch, returns)

    def fit(self, batch: Batch, targets: np.ndarray) -> None:
        self.baseline.fit(batch, targets)


class TotalReturn(Estimator):
    """The target is u₀ at every step, and the baseline is 0."""

    holds_discount = True

    def __call__(self, batch: Batch) -> Estimate:
        returns, zeros = ReturnToGo()(batch)
        return formulas.total_returns(returns, batch.lengths), zeros


@dataclass
class CriticReturn(Estimator):
    """The target is uₜ, or the λ-return if ``gae_lambda`` is below 1. The baseline is v(sₜ)."""

    gae_lambda: float = 1.0

    def __call__(self, batch: Batch) -> Estimate:
        rewards = batch.rewards, batch.lengths, batch.gamma, batch.tail_values
        if self.gae_lambda == 1:
            return formulas.returns_to_go(*rewards), batch.values
        return formulas.lambda_returns(*rewards, batch.values, float(self.gae_lambda)), batch.values


class OneStepTD(Estimator):
    """The target is rₜ + γ·v(sₜ₊₁), and the baseline is v(sₜ)."""

    def __call__(self, batch: Batch) -> Estimate:
        targets = formulas.td_targets(batch.rewards, batch.lengths, batch.gamma, batch.tail_values, batch.values)
        return targets, batch.values


class CheckedEstimator(Estimator):
    """The user's estimator, with errors that say what is wrong with its results."""

    def __init__(self, choice: object) -> None:
        self.source = validation.resolve_function("estimator", choice)
        self.holds_discount = getattr(self.source, "holds_discount", False)

    def __call__(self, batch: Batch) -> Estimate:
        result = self.source(batch)
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise ValueError(f"estimator must return (targets, baselines), but returned a {type(result).__name__}.")
        targets, baselines = (
            validation.validate_step_values("estimator returned", part, len(batch)) for part in result
        )
        return targets, baselines

    def fit(self, batch: Batch, targets: np.ndarray) -> None:
        if hasattr(self.source, "fit"):
            self.source.fit(batch, targets)
