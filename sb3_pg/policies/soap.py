"""A preconditioned optimizer that is more sample-efficient than Adam on noisy gradients."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sb3_pg import validation


class SOAP(torch.optim.Optimizer):
    """AdamW along each weight matrix's principal axes (Vyas et al. 2024, arXiv:2409.11321).

    Adam scales the step of each weight separately. A layer's inputs are correlated, so a few directions that
    involve many weights still dominate the step. Here each matrix's gradient G is rotated into the eigenbases
    of the running means of GGᵀ and GᵀG, normalized as in Adam, and rotated back.

    :param betas: The decay rate of the gradient's mean, and that of its squares and of GGᵀ and GᵀG.
    :param refresh_interval: The number of steps between two eigendecompositions.
    :param max_side: An eigendecomposition takes cubic time, so a longer dimension of a matrix is not rotated.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.5, 0.99),
        eps: float = 1e-5,
        weight_decay: float = 0.02,
        refresh_interval: int = 10,
        max_side: int = 512,
    ) -> None:
        validation.validate_number("lr", lr)
        validation.validate_number("eps", eps, positive=True)
        validation.validate_number("weight_decay", weight_decay)
        validation.validate_count("refresh_interval", refresh_interval)
        validation.validate_count("max_side", max_side, 0)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, got {betas!r}.")
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "refresh_interval": refresh_interval}
        super().__init__(params, {"lr": lr, "max_side": max_side, **settings})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        direction = _compute_direction(parameter.grad, self.state[parameter], group)
                        parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
        return loss


def _compute_direction(gradient: Tensor, state: dict, group: dict) -> Tensor:
    matrix = gradient.flatten(1) if gradient.ndim > 2 else gradient
    if not state:
        limit = group.get("max_side", 512)  # Format 1 did not save it.
        sides = [side for side, size in enumerate(matrix.shape) if matrix.ndim == 2 and size <= limit]
        products = {side: matrix.new_zeros(2 * [matrix.shape[side]]) for side in sides}
        state.update(step=0, mean=torch.zeros_like(matrix), square=torch.zeros_like(matrix), products=products)
        state["axes"] = {side: torch.eye(len(product)).to(product) for side, product in products.items()}
    beta1, beta2 = group["betas"]
    step = state["step"] + 1
    for side, product in state["products"].items():
        rows = matrix.T if side else matrix
        product.addmm_(rows, rows.T, beta=beta2, alpha=1 - beta2)
    if is_refresh_due(step, group):
        refresh_eigenbases(state)
    state["step"] = step
    axes = state["axes"]

    mean = _rotate(state["mean"].lerp_(matrix, 1 - beta1), axes)
    square = state["square"].lerp_(_rotate(matrix, axes).square(), 1 - beta2)
    denominator = (square / (1 - beta2**step)).sqrt_().add_(group["eps"]).mul_(1 - beta1**step)
    return _rotate(mean / denominator, {side: vectors.T for side, vectors in axes.items()}).reshape(gradient.shape)


def is_refresh_due(step: int, group: dict) -> bool:
    return step < min(group["refresh_interval"], 10) or step % group["refresh_interval"] == 0


def refresh_eigenbases(state: dict) -> None:
    """A dimension whose eigendecomposition fails keeps its previous basis."""
    for side, product in state["products"].items():
        with suppress(torch.linalg.LinAlgError):
            # In single precision it often fails on the zero rows that dead units leave.
            vectors = torch.linalg.eigh(product.cpu().double()).eigenvectors
            if math.isfinite(vectors.sum()):
                state["axes"][side].copy_(vectors)


def _rotate(matrix: Tensor, axes: dict[int, Tensor]) -> Tensor:
    for side, vectors in axes.items():
        matrix = matrix @ vectors if side else vectors.T @ matrix
    return matrix
