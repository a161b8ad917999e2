"""REINFORCE, REINFORCE with a baseline and one-step A2C for Stable-Baselines3."""

from sb3_pg import diagnostics, wrappers
from sb3_pg.algorithms.a2c import A2C
from sb3_pg.algorithms.base import PolicyGradientAlgorithm
from sb3_pg.algorithms.reinforce import REINFORCE
from sb3_pg.algorithms.reinforce_baseline import REINFORCEBaseline
from sb3_pg.backends import TensorSteps
from sb3_pg.data.batch import Batch
from sb3_pg.diagnostics.curves import plot_history
from sb3_pg.estimators import Baseline, Estimator
from sb3_pg.optimization.schedules import LinearDecay, UpdateDecay
from sb3_pg.policies.activation import MarkedReLU
from sb3_pg.policies.maskable_lstm import MaskableCnnLstmPolicy, MaskableMlpLstmPolicy, MaskableMultiInputLstmPolicy
from sb3_pg.policies.observation_scaling import ScaledExtractor
from sb3_pg.policies.soap import SOAP

__version__ = "0.4.0"
__all__ = [
    "A2C",
    "REINFORCE",
    "SOAP",
    "Baseline",
    "Batch",
    "Estimator",
    "LinearDecay",
    "MarkedReLU",
    "MaskableCnnLstmPolicy",
    "MaskableMlpLstmPolicy",
    "MaskableMultiInputLstmPolicy",
    "PolicyGradientAlgorithm",
    "REINFORCEBaseline",
    "ScaledExtractor",
    "TensorSteps",
    "UpdateDecay",
    "diagnostics",
    "plot_history",
    "wrappers",
]
