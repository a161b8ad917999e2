"""Output layers hold the env's units, and the optimizer steps them in units that suit any env."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_pg.policies.introspection import Policy

#: A larger bound, such as the largest float32, is treated as infinite, because its square would overflow.
MAX_FINITE_BOUND = 1e18


def get_writable_view(tensor: Tensor) -> np.ndarray:
    """For arithmetic in place, where NumPy takes a tenth of torch's time. Off the CPU it stays a tensor."""
    return tensor.detach().numpy() if tensor.is_cpu else tensor.detach()  # type: ignore[return-value]


class ScaledParameter(NamedTuple):
    """``parameter = offset + scale · u``. Each array has the parameter's shape."""

    parameter: nn.Parameter
    scale: np.ndarray
    offset: np.ndarray
    #: Scratch buffer for the parameter's value before a step.
    previous: np.ndarray


class ActionScaler:
    """``scale_actions``: the actor's output layer is learned as if a ``Box``'s actions ran from −1 to 1.

    The policy's layers are unmodified. Inside a ``with`` block, each output parameter holds u instead of
    offset + scale · u, so the optimizer steps u.
    """

    def __init__(self, policy: Policy, is_enabled: bool) -> None:
        self.parameters: list[ScaledParameter] = []
        space = policy.action_space
        if not is_enabled or not isinstance(space, spaces.Box) or policy.squash_output:
            return
        layer = getattr(policy, "action_net", None)
        log_std = getattr(policy, "log_std", None)
        if not (isinstance(layer, nn.Linear) and layer.bias is not None and isinstance(log_std, nn.Parameter)):
            return
        scale, center = compute_action_range(space)
        if (scale == 1).all() and not center.any():
            return
        self._add_parameter(layer.weight, scale[:, None], 0)
        self._add_parameter(layer.bias, scale, center)
        # gSDE can have one standard deviation for all actions.
        log_scale = np.log(scale) if log_std.shape[-1] == len(scale) else np.log(scale).mean()
        self._add_parameter(log_std, 1, log_scale)

    def _add_parameter(self, parameter: Any, scale: object, offset: object) -> None:
        def expand(value: object) -> np.ndarray:
            return get_writable_view(torch.as_tensor(value).to(parameter).expand_as(parameter).contiguous())

        self.parameters.append(ScaledParameter(parameter, expand(scale), expand(offset), expand(0)))

    def initialize_weights(self) -> None:
        """Convert a new policy's weights, which SB3 initializes for actions of about ±1."""
        for parameter, scale, offset, _ in self.parameters:
            weights = get_writable_view(parameter)
            weights[...] = offset + scale * weights

    def scale_gradients(self, gradients: dict[nn.Parameter, Tensor]) -> None:
        """Turn gradients with respect to the parameters into gradients with respect to u."""
        for parameter, scale, _, _ in self.parameters:
            if parameter in gradients:
                gradient = get_writable_view(gradients[parameter])
                gradient *= scale

    def __enter__(self) -> None:
        for parameter, scale, offset, previous in self.parameters:
            weights = get_writable_view(parameter)
            previous[...] = weights
            weights[...] = (previous - offset) / scale

    def __exit__(self, *exception_info: object) -> None:
        for parameter, scale, offset, previous in self.parameters:
            weights = get_writable_view(parameter)
            # Adding the step to the previous value leaves a weight that did not move exactly as it was.
            weights[...] = previous + scale * (weights - (previous - offset) / scale)


def compute_action_range(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Half the width and the center of each action. An unbounded action has 1, and its value nearest to 0."""
    low = np.clip(space.low.astype(np.float64).ravel(), -MAX_FINITE_BOUND, MAX_FINITE_BOUND)
    high = np.clip(space.high.astype(np.float64).ravel(), -MAX_FINITE_BOUND, MAX_FINITE_BOUND)
    is_bounded = (low > -MAX_FINITE_BOUND) & (high < MAX_FINITE_BOUND) & (low < high)
    scale = np.where(is_bounded, (high - low) / 2, 1)
    center = np.where(is_bounded, (high + low) / 2, np.clip(0, low, high))
    return scale, center


class ValueScaler:
    """``normalize_value``: in a ``with`` block, the critic predicts v / ``scale``, whatever the rewards' units."""

    def __init__(self, policy: Policy) -> None:
        layer = getattr(policy, "value_net", None)
        self._weights = [get_writable_view(each) for each in layer.parameters()] if type(layer) is nn.Linear else []
        self.scale = 1.0

    def choose_scale(self, error_size: float) -> float:
        """A power of two near ``error_size``, so that rescaling is exact. It is 1 if the layer cannot be rescaled."""
        if not self._weights or not 0 < error_size < math.inf:
            return 1.0
        return 2.0 ** round(math.log2(max(error_size, 1e-20)))

    def __enter__(self) -> None:
        if self.scale != 1:
            for weights in self._weights:
                weights /= self.scale

    def __exit__(self, *exception_info: object) -> None:
        if self.scale != 1:
            for weights in self._weights:
                weights *= self.scale
