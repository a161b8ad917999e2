"""The two losses. The torch backend differentiates these expressions, and the kernels are tested against them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_pg.data.observations import Rows
from sb3_pg.policies.introspection import Policy


def compute_policy_loss(weights: Tensor, log_probs: Tensor) -> Tensor:
    """Its negative gradient is Σₜ weightₜ · ∇log π(aₜ|sₜ), where weightₜ is a multiple of targetₜ − baselineₜ."""
    return -(weights * log_probs).sum()


def compute_critic_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Its gradient is Σₜ δₜ · ∇v(sₜ), where δₜ = v(sₜ) − targetₜ."""
    return (values - targets).square().sum() / 2


class TensorSteps(NamedTuple):
    """Some steps of a batch, as tensors on the policy's device. An extra loss receives these."""

    #: As ``policy.get_distribution`` takes them.
    observations: PyTorchObs
    #: The actions that were taken.
    actions: Tensor
    #: The action masks of a maskable policy, and otherwise ``None``.
    action_masks: Tensor | None
    #: log π(aₜ|sₜ), with its gradient.
    log_probs: Tensor
    #: The policy's entropy at each step, with its gradient.
    entropy: Tensor


ExtraLoss = Callable[[Policy, TensorSteps], Tensor]


@dataclass(slots=True)
class LossInputs:
    """The constants in the losses of some samples. A network whose array is ``None`` gets no gradient.

    actor:  policy_loss(weights) − entropy_weight · Σ entropy + extra_weight · Σ extra_loss
    critic: critic_weight · critic_loss(targets / value_scale)
    """

    weights: np.ndarray | None = None
    entropy_weight: float = 0.0
    extra_loss: ExtraLoss | None = None
    extra_weight: float = 0.0
    targets: np.ndarray | None = None
    #: ``None`` takes the mean over the samples.
    critic_weight: float | None = None
    #: The critic's output layer is divided by this while it is differentiated. See ``ValueScaler``.
    value_scale: float = 1.0
    #: Shared layers follow the actor's gradient plus this multiple of the critic's.
    shared_critic_weight: float = 0.0
    #: The critic's gradient is clipped to this norm first, so that a large error cannot drown the actor's signal.
    max_critic_norm: float = np.inf
    #: For sequential minibatch updates: each weight is lowered by this times v(s), read just before its update.
    value_weights: np.ndarray | None = None

    def select(self, rows: Rows) -> "LossInputs":
        return replace(
            self,
            weights=None if self.weights is None else self.weights[rows],
            targets=None if self.targets is None else self.targets[rows],
            value_weights=None if self.value_weights is None else self.value_weights[rows],
        )

    def get_critic_weight(self, sample_count: int) -> float:
        return self.critic_weight or 1 / sample_count
