"""Operations on a mapping from parameters to their gradients."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

GradientMap = dict[nn.Parameter, Tensor]
NON_FINITE_GRADIENT = (
    "The gradient is not finite, so no step was taken. Lower the learning rates or scale the rewards down."
)


def differentiate(
    output: Tensor, parameters: Sequence[nn.Parameter], grad_output: Tensor | None = None, retain_graph: bool = False
) -> GradientMap:
    """The gradient of ``output`` for those of ``parameters`` that it depends on."""
    if not parameters or not output.requires_grad:
        return {}
    gradients = torch.autograd.grad(output, parameters, grad_output, retain_graph, allow_unused=True)
    pairs = zip(parameters, gradients, strict=True)
    return {parameter: gradient.contiguous() for parameter, gradient in pairs if gradient is not None}


def add_gradients(totals: GradientMap, gradients: GradientMap) -> None:
    for parameter, gradient in gradients.items():
        totals[parameter] = totals[parameter] + gradient if parameter in totals else gradient


def select_gradients(gradients: GradientMap, parameters: Iterable[nn.Parameter]) -> GradientMap:
    return {parameter: gradients[parameter] for parameter in parameters if parameter in gradients}


def find_leaf_tensors(output: Tensor) -> set[Tensor]:
    """The parameters that ``output`` depends on. It runs no backward pass, which cuDNN rejects in eval mode."""
    leaves = set()
    visited = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        if hasattr(node, "variable"):
            leaves.add(node.variable)
        pending.extend(child for child, _ in node.next_functions)
    return leaves


def compute_norm(gradients: GradientMap) -> float:
    if not gradients:
        return 0.0
    return math.hypot(*torch.stack(torch._foreach_norm(list(gradients.values()))).tolist())


def compute_clip_factor(norm: float, max_norm: float) -> float:
    """What ``torch.nn.utils.clip_grad_norm_`` would multiply a gradient of this norm by."""
    if not math.isfinite(norm):
        raise ValueError(NON_FINITE_GRADIENT)
    return min(1.0, max_norm / (norm + 1e-6))
