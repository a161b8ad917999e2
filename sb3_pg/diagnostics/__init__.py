"""Gradient variance: measure it, log it, plot it."""

from sb3_pg.diagnostics.callback import GradientVarianceCallback
from sb3_pg.diagnostics.report import GradientStatistics, VarianceReport
from sb3_pg.diagnostics.variance import gradient_variance

__all__ = ["GradientStatistics", "GradientVarianceCallback", "VarianceReport", "gradient_variance"]
