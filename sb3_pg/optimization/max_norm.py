"""Max-norm regularization of the first hidden layers, which keeps one input from dominating the others.

An entry of the observation often spreads out as the policy improves. Scaling preserves what the network computes, so
that entry's weights grow by the same factor, and the hidden units then respond to little else.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sb3_pg.optimization.state import AttributeState
from sb3_pg.policies.input_layers import InputLayer
from sb3_pg.policies.output_scaling import get_writable_view

#: The limit on the norm of one input's weights, and of the bias, as a multiple of the initial RMS norm.
MAX_GROWTH = 2.0
#: Each call multiplies a larger one by this, which is slow enough for the gradient to keep the policy intact.
SHRINK_FACTOR = 0.95


@dataclass
class MaxNorm(AttributeState):
    #: One for each layer. A network that this package has not initialized has none, and is left alone.
    limits: tuple[float, ...] = ()

    def record_limits(self, layers: Sequence[InputLayer]) -> None:
        """``layers`` must still have about their initial weights."""
        mean_squares = [layer.weight.detach().square().sum(dim=0).mean().item() for layer in layers]
        self.limits = tuple(MAX_GROWTH * mean_square**0.5 for mean_square in mean_squares)

    def shrink_weights(self, layers: Sequence[InputLayer]) -> None:
        for layer, limit in zip(layers, self.limits, strict=False):
            for weights in (get_writable_view(layer.weight), get_writable_view(layer.bias)[:, None]):
                is_too_large: np.ndarray = (weights * weights).sum(0) > limit**2
                weights[:, is_too_large] *= SHRINK_FACTOR
