"""Two learning rates from the policy's one optimizer.

Torch optimizers keep their state for each parameter and skip parameters that have no gradient. So
stepping the actor's parameters and the critic's in turn is the same as having two optimizers, and
``policy.optimizer`` keeps the layout that SB3's PPO and A2C load.
"""

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from sb3_pg.backends.gradients import GradientMap


def get_optimized_parameters(optimizer: Optimizer) -> list[Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_learning_rate(optimizer: Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


def step_parameters(optimizer: Optimizer, gradients: GradientMap, learning_rate: float) -> None:
    """One step of these parameters alone. The others keep their ``grad``, and the groups their learning rate."""
    other_gradients = {each: each.grad for each in get_optimized_parameters(optimizer) if each not in gradients}
    group_rates = [group["lr"] for group in optimizer.param_groups]
    try:
        for parameter in other_gradients:
            parameter.grad = None
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        set_learning_rate(optimizer, learning_rate)
        optimizer.step()
    finally:
        for parameter, other_gradient in other_gradients.items():
            parameter.grad = other_gradient
        for group, group_rate in zip(optimizer.param_groups, group_rates, strict=True):
            group["lr"] = group_rate


def replace_parameters(optimizer: Optimizer, previous: dict[str, Parameter], current: dict[str, Parameter]) -> None:
    """Give the optimizer each parameter that took another's name, as after ``load_state_dict(assign=True)``."""
    remaining = set(current.values())
    replacements = {old: current[name] for name, old in previous.items() if name in current and old not in remaining}
    optimized = set(get_optimized_parameters(optimizer))
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = replacements.get(old)
            if new is None or new in optimized:
                continue
            group["params"][index] = new
            optimized.add(new)
            state = optimizer.state.pop(old, None)
            if state and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device):
                optimizer.state[new] = state


def move_step_counts_to_cpu(optimizer: Optimizer) -> None:
    """Torch keeps its step counts on the CPU, where reading them costs nothing. SB3 loads them onto the GPU."""
    for group in optimizer.param_groups:
        if group.get("capturable") or group.get("fused"):
            continue
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].cpu()
