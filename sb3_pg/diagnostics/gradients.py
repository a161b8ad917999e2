"""The network computations of ``gradient_variance``, on copies of the policy and through the training backends."""

import numpy as np
import torch

from sb3_pg.backends import Backend, LossInputs, create_backend
from sb3_pg.data.batch import Batch
from sb3_pg.estimators import ReturnToGo, formulas
from sb3_pg.optimization.updater import PolicyUpdater, UpdateConfig
from sb3_pg.policies.introspection import Policy

#: The learning rates of the critic's fit, each with its fraction of the steps.
CRITIC_PHASES = (1e-2, 0.5), (3e-3, 0.3), (5e-4, 0.2)
CRITIC_BATCH_SIZE = 128


def create_trainable_backend(policy_copy: Policy, requested_name: str) -> Backend:
    """A backend differentiates the optimizer's parameters, and a copy of a policy has no optimizer."""
    policy_copy.optimizer = torch.optim.Adam(policy_copy.parameters(), eps=1e-5)
    return create_backend(policy_copy, requested_name)


def compute_actor_gradients(backend: Backend, batch: Batch, weights: np.ndarray) -> np.ndarray:
    """Σₜ weightₜ · ∇log π(aₜ|sₜ) for each row of ``weights``, as flat vectors."""
    rows = []
    for row in weights:
        gradients = backend.compute_gradients(batch, LossInputs(weights=-row)).actor
        rows.append(np.concatenate([gradient.float().numpy().ravel() for gradient in gradients.values()]))
    return np.stack(rows)


def fit_new_critic(backend: Backend, batch: Batch, seed: int) -> None:
    """Fit the critic of ``backend``'s policy to the batch's returns, whatever its output layer holds now."""
    for parameter in backend.policy.value_net.parameters():
        parameter.data.zero_()
    updater = PolicyUpdater(backend, scale_actions=False)
    returns, _ = ReturnToGo()(batch)
    value_scale = updater.value_scaler.choose_scale(formulas.compute_rms(returns))
    step_count = int(np.clip(len(batch) / 16, 100, 2000))
    rng = np.random.default_rng(seed)
    for learning_rate, fraction in CRITIC_PHASES:
        config = UpdateConfig(
            learning_rate=0.0,
            vf_learning_rate=learning_rate,
            vf_steps=int(fraction * step_count),
            vf_batch_size=CRITIC_BATCH_SIZE,
        )
        updater.fit_critic(batch, returns, value_scale, config, rng)
