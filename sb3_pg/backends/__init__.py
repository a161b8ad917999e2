"""Sample actions, predict values, and compute and apply gradients: through torch, or through Numba's kernels."""

from sb3_pg.backends.base import Backend
from sb3_pg.backends.cache import BackendCache, create_backend
from sb3_pg.backends.losses import ExtraLoss, LossInputs, TensorSteps

__all__ = ["Backend", "BackendCache", "ExtraLoss", "LossInputs", "TensorSteps", "create_backend"]
