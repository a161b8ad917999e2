"""The update: the actor's step along the weighted ∇log π, and the critic's steps towards the targets."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sb3_pg.backends import Backend, ExtraLoss, LossInputs
from sb3_pg.backends.base import Gradients, LossValues
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch, Samples
from sb3_pg.data.chunking import draw_rows
from sb3_pg.estimators import formulas
from sb3_pg.optimization.kl_constraint import KLConstraint
from sb3_pg.optimization.sample_weights import SampleWeights
from sb3_pg.optimization.transaction import PolicySnapshot
from sb3_pg.policies.output_scaling import ActionScaler, ValueScaler

#: The critic's extra steps stop after this many passes over a small batch.
MAX_CRITIC_EPOCHS = 4


@dataclass(slots=True)
class UpdateConfig:
    """The settings of one update, with schedules evaluated. The names are those of the constructors' arguments."""

    learning_rate: float
    ent_coef: float = 0.0
    max_grad_norm: float | None = None
    target_kl: float | None = None
    extra_loss: ExtraLoss | None = None
    batch_size: int | None = None
    #: Whether the textbook rule divides its sum by the number of episodes, or by the number of transitions.
    averages_over_episodes: bool = True
    #: ``None`` if there is no critic.
    vf_learning_rate: float | None = None
    normalize_value: bool = False
    #: With ``normalize_value``: the size of the critic's errors. 0 measures it on the batch.
    value_error_size: float = 0.0
    vf_steps: int = 0
    vf_batch_size: int | None = None
    vf_memory: int = 0

    def limit_critic_steps(self, row_count: int) -> "UpdateConfig":
        """With the number and the size of the critic's minibatches after a batch of ``row_count`` rows."""
        size = self.vf_batch_size or min(max(row_count // 32, 64), 1024)
        step_count = min(self.vf_steps, MAX_CRITIC_EPOCHS * math.ceil(row_count / size))
        return replace(self, vf_steps=step_count, vf_batch_size=size)


@dataclass(slots=True)
class UpdateMetrics:
    loss_values: LossValues
    #: ``None`` without ``target_kl``.
    approx_kl: float | None


class PolicyUpdater:
    """Updates the policy of ``backend``, and lasts as long as that backend does."""

    def __init__(self, backend: Backend, scale_actions: bool) -> None:
        self.backend = backend
        policy = backend.policy
        self._action_scaler = ActionScaler(policy, scale_actions)
        self.value_scaler = ValueScaler(policy)
        self._fused_update = backend.create_fused_update(self._action_scaler)
        self._parameters = [parameter.detach() for parameter in policy.parameters()]
        self._buffers = list(policy.buffers())

    def is_atomic(self, config: UpdateConfig) -> bool:
        """Whether the update cannot fail halfway: one step of both networks, at rates that keep the weights finite."""
        if config.batch_size or config.vf_steps:
            return False
        if config.target_kl is not None or config.vf_learning_rate is None:
            return False
        return config.learning_rate <= 1 and config.vf_learning_rate <= 1 and self.backend.has_atomic_step()

    def create_snapshot(self) -> PolicySnapshot:
        return PolicySnapshot(self.backend.policy, self._parameters, self._buffers)

    def create_loss_inputs(
        self,
        batch: Batch,
        targets: np.ndarray,
        advantages: np.ndarray,
        sample_weights: SampleWeights,
        config: UpdateConfig,
    ) -> LossInputs:
        weights = sample_weights.apply(advantages)
        regularizer_weight = sample_weights.regularizer_weight
        inputs = LossInputs(weights, config.ent_coef * regularizer_weight, config.extra_loss, regularizer_weight)
        if config.vf_learning_rate is None:
            return inputs
        inputs.targets = targets
        inputs.max_critic_norm = config.max_grad_norm or math.inf
        if config.learning_rate:  # Shared layers move at the actor's rate, so under SGD this follows both rules.
            inputs.shared_critic_weight = config.vf_learning_rate / config.learning_rate
        if config.normalize_value:
            error_size = config.value_error_size or formulas.compute_rms(targets - batch.values)
            inputs.value_scale = self.value_scaler.choose_scale(error_size)
        else:
            inputs.critic_weight = sample_weights.critic_weight
        # The critic moves between minibatches, so δ is recomputed, unless the user has edited the advantages.
        if config.batch_size is not None and (advantages == targets - batch.values).all():
            inputs.weights = sample_weights.apply(targets)
            inputs.value_weights = sample_weights.get_derivatives(len(targets))
        return inputs

    def update_policy(
        self, batch: Batch, loss_inputs: LossInputs, config: UpdateConfig, rng: np.random.Generator
    ) -> UpdateMetrics:
        """One pass over the batch, which steps the actor and, if there is one, the critic."""
        if config.target_kl is None:
            return UpdateMetrics(self._step_through(batch, loss_inputs, config), None)
        parameters = self.backend.trainable_parameters
        if loss_inputs.targets is not None:
            partition = self.backend.partition_parameters(batch)
            parameters = partition.actor + partition.shared
        constraint = KLConstraint(self.backend, batch, parameters, rng)
        loss_values = self._step_through(batch, loss_inputs, config)
        return UpdateMetrics(loss_values, constraint.enforce(config.target_kl))

    def fit_critic(
        self,
        samples: Samples,
        targets: np.ndarray,
        value_scale: float,
        config: UpdateConfig,
        rng: np.random.Generator,
    ) -> None:
        """``config.vf_steps`` steps on random minibatches, of the layers that only the critic uses."""
        step_count = config.vf_steps
        size = config.vf_batch_size or len(samples)
        backend = self.backend
        self.value_scaler.scale = value_scale
        with self.value_scaler:
            if not backend.can_cache_features(min(step_count * size, len(samples))):
                minibatches = backend.chunker.sample_minibatches(samples, step_count, size, rng)
                for rows, minibatch in minibatches:
                    loss_inputs = LossInputs(targets=targets[rows], value_scale=value_scale)
                    self._apply_gradients(backend.compute_gradients(minibatch, loss_inputs), config)
                return
            # A shared extractor stays fixed here, so each row that is drawn goes through it once.
            drawn_rows = draw_rows(len(samples), step_count, size, rng)
            if drawn_rows.size < 2 * len(samples):
                used_rows, feature_rows = np.unique(drawn_rows, return_inverse=True)
                features = backend.extract_features(observations.take(samples.observations, used_rows))
            else:
                feature_rows = drawn_rows
                features = backend.extract_features(samples.observations)
            for rows, indices in zip(drawn_rows, feature_rows.reshape(drawn_rows.shape), strict=True):
                loss_inputs = LossInputs(targets=targets.take(rows), value_scale=value_scale)
                self._apply_gradients(backend.compute_critic_gradients(features[indices], loss_inputs), config)

    def _step_through(self, batch: Batch, loss_inputs: LossInputs, config: UpdateConfig) -> LossValues:
        """One step for the whole batch, or for every ``config.batch_size`` rows in their order."""
        step_count = len(batch.rewards)
        size = config.batch_size or step_count
        # For one step of the actor alone, the fused kernel would not repay its compile time.
        is_worth_fusing = config.batch_size is not None or loss_inputs.targets is not None
        fused_update = self._fused_update
        if is_worth_fusing and fused_update is not None and fused_update.supports(loss_inputs, size):
            learning_rates = config.learning_rate, config.vf_learning_rate or 0.0
            return fused_update.run(batch, loss_inputs, size, learning_rates, config.max_grad_norm or math.inf)
        if config.batch_size is None:
            return self._step(batch, loss_inputs, config)
        losses = []
        for start in range(0, step_count, size):
            window = self.backend.chunker.select_window(batch, start, start + size)
            inputs = loss_inputs.select(slice(start, start + size))
            if inputs.value_weights is not None:
                inputs.weights = inputs.weights - inputs.value_weights * self.backend.predict_values(window)
            losses.append(self._step(window, inputs, config))
        policy_losses, entropies = zip(*losses, strict=True)
        return LossValues(sum(policy_losses), sum(entropies) / len(entropies))

    def _step(self, samples: Samples, loss_inputs: LossInputs, config: UpdateConfig) -> LossValues:
        self.value_scaler.scale = loss_inputs.value_scale
        with self.value_scaler:
            gradients = self.backend.compute_gradients(samples, loss_inputs)
            self._apply_gradients(gradients, config)
        return gradients.loss_values

    def _apply_gradients(self, gradients: Gradients, config: UpdateConfig) -> None:
        backend = self.backend
        actor, shared, critic, _ = gradients
        if actor:
            self._action_scaler.scale_gradients(actor)
        # Each group is clipped alone, and all are checked to be finite before any network moves.
        for group in (actor, shared, critic):
            if group:
                backend.clip_gradients(group, config.max_grad_norm or math.inf)
        if actor or shared:
            with self._action_scaler:
                backend.apply_gradients(actor | shared if shared else actor, config.learning_rate)
        if critic:
            backend.apply_gradients(critic, config.vf_learning_rate or 0.0)
