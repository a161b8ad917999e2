"""From a batch to a target and a baseline for each of its steps."""

from sb3_pg.estimators.baselines import Baseline
from sb3_pg.estimators.targets import CriticReturn, Estimator, OneStepTD, ReturnToGo, TotalReturn

__all__ = ["Baseline", "CriticReturn", "Estimator", "OneStepTD", "ReturnToGo", "TotalReturn"]
