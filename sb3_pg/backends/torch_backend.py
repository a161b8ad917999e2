"""The reference backend: autograd on the expressions in ``losses.py``, for any policy on any device."""

import numpy as np
import torch
from torch import Tensor

from sb3_pg.backends import gradients as gradient_ops
from sb3_pg.backends.base import Gradients, LossValues, ParameterPartition
from sb3_pg.backends.feed_forward import FeedForwardNetwork
from sb3_pg.backends.gradients import GradientMap
from sb3_pg.backends.losses import ExtraLoss, LossInputs, TensorSteps, compute_critic_loss, compute_policy_loss
from sb3_pg.backends.network import LstmStates, Network, NetworkOutputs, to_numpy
from sb3_pg.backends.numba.optimizer_stepper import AutogradStepper
from sb3_pg.backends.optimizer import get_optimized_parameters
from sb3_pg.backends.recurrent import RecurrentNetwork
from sb3_pg.backends.training_mode import TrainingMode
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch, Samples
from sb3_pg.data.chunking import split_evenly
from sb3_pg.data.observations import Observations
from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.output_scaling import ActionScaler

#: The most memory that cached features may take while the critic is fitted.
MAX_FEATURE_BYTES = 2**25


class TorchBackend:
    """A ``Backend``, whose methods are documented there. ``use_kernels`` allows fast paths with the same result."""

    name = "torch"

    def __init__(self, policy: Policy, requested_name: str, reason: str, use_kernels: bool) -> None:
        self.policy = policy
        self.requested_name = requested_name
        self.reason = reason
        self.uses_sde = getattr(policy, "use_sde", False)
        self.is_maskable = introspection.is_maskable(policy)
        self.is_recurrent = introspection.is_recurrent(policy)
        self.tracks_critic_state = True
        self.network: Network = (RecurrentNetwork if self.is_recurrent else FeedForwardNetwork)(policy, use_kernels)
        self.chunker = self.network.chunker
        self.training_mode = TrainingMode(self.network)
        optimized = set(get_optimized_parameters(policy.optimizer))
        self.trainable_parameters = [each for each in policy.parameters() if each.requires_grad and each in optimized]
        self._stepper = AutogradStepper(policy.optimizer, use_kernels)
        self._partition: ParameterPartition | None = None
        policy.set_training_mode(False)

    def runs_user_code(self) -> bool:
        return True

    def has_atomic_step(self) -> bool:
        return self._stepper.is_atomic and not self.training_mode.modifies_buffers

    def sample_actions(
        self,
        observations: Observations,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
        rng: np.random.Generator | None,
    ) -> tuple[np.ndarray, LstmStates]:
        return self.network.sample_actions(observations, action_masks, lstm_states, rng, self.tracks_critic_state)

    def predict_values(self, samples: Samples) -> np.ndarray:
        return self.network.predict_values(samples)

    def predict_batch_values(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        return self.network.predict_batch_values(batch)

    @torch.no_grad()
    def compute_log_probs(self, samples: Samples) -> np.ndarray:
        chunks = (self.network.evaluate(chunk, critic=False) for _, chunk in self.chunker.split(samples))
        return np.concatenate([to_numpy(outputs.log_probs) for outputs in chunks])

    def partition_parameters(self, samples: Samples) -> ParameterPartition:
        if self._partition is None:
            with torch.enable_grad():
                outputs = self.network.evaluate(self.chunker.select_window(samples, 0, 1))
            in_actor = gradient_ops.find_leaf_tensors(outputs.log_probs)
            in_critic = gradient_ops.find_leaf_tensors(outputs.values)
            self._partition = ParameterPartition(
                actor=[each for each in self.trainable_parameters if each not in in_critic],
                shared=[each for each in self.trainable_parameters if each in in_critic and each in in_actor],
                critic=[each for each in self.trainable_parameters if each in in_critic and each not in in_actor],
            )
        return self._partition

    def get_active_partition(self, samples: Samples, loss_inputs: LossInputs) -> ParameterPartition:
        """Without targets the critic is never run, and every parameter that gets a gradient is the actor's."""
        if loss_inputs.targets is None:
            return ParameterPartition(self.trainable_parameters, [], [])
        return self.partition_parameters(samples)

    def compute_gradients(self, samples: Samples, loss_inputs: LossInputs) -> Gradients:
        partition = self.get_active_partition(samples, loss_inputs)
        critic_weight = loss_inputs.get_critic_weight(len(samples))
        totals: GradientMap = {}
        # Reading a tensor waits for the device, so each chunk's policy loss and entropy are read at the end.
        chunk_losses = []
        with self.training_mode.enable(samples):
            for rows, chunk in self.chunker.split(samples):
                outputs = self.network.evaluate(chunk, loss_inputs.weights is not None, loss_inputs.targets is not None)

                critic_gradients: GradientMap = {}
                if loss_inputs.targets is not None:
                    targets = self.network.to_tensor(loss_inputs.targets[rows] / loss_inputs.value_scale)
                    critic_loss = critic_weight * compute_critic_loss(outputs.values, targets)
                    critic_gradients = gradient_ops.differentiate(critic_loss, partition.critic, retain_graph=True)
                    gradient_ops.add_gradients(totals, critic_gradients)
                if loss_inputs.weights is None:
                    continue

                policy_loss = compute_policy_loss(self.network.to_tensor(loss_inputs.weights[rows]), outputs.log_probs)
                entropy = outputs.entropy.sum()
                loss = policy_loss
                if loss_inputs.entropy_weight:
                    loss = loss - loss_inputs.entropy_weight * entropy
                if loss_inputs.extra_loss is not None:
                    extra_loss = self._compute_extra_loss(loss_inputs.extra_loss, chunk, outputs)
                    loss = loss + loss_inputs.extra_weight * len(chunk) * extra_loss
                if partition.shared and loss_inputs.shared_critic_weight:
                    clip_factor = 1.0
                    if loss_inputs.max_critic_norm < np.inf:
                        critic_norm = gradient_ops.compute_norm(critic_gradients) * len(samples) / len(chunk)
                        clip_factor = gradient_ops.compute_clip_factor(critic_norm, loss_inputs.max_critic_norm)
                    loss = loss + clip_factor * loss_inputs.shared_critic_weight * critic_loss
                gradient_ops.add_gradients(totals, gradient_ops.differentiate(loss, partition.actor + partition.shared))
                chunk_losses.append(torch.stack([policy_loss, entropy]).detach())
        total_policy_loss, total_entropy = torch.stack(chunk_losses).sum(0).tolist() if chunk_losses else (0.0, 0.0)
        return create_gradients(totals, partition, LossValues(total_policy_loss, total_entropy / len(samples)))

    def compute_output_gradients(self, samples: Samples, weights: np.ndarray) -> GradientMap:
        return self.compute_gradients(samples, LossInputs(weights)).actor

    def can_cache_features(self, row_count: int) -> bool:
        if self.is_recurrent or not self.network.is_separable or not self.policy.share_features_extractor:
            return False
        return 4 * self.policy.features_dim * row_count <= MAX_FEATURE_BYTES

    @torch.no_grad()
    def extract_features(self, obs: Observations) -> Tensor:
        chunks = []
        for rows in split_evenly(observations.count_rows(obs), self.chunker.chunk_size):
            chunks.append(self.network.extract_features(observations.take(obs, rows), self.policy.features_extractor))
        return torch.cat(chunks)

    def compute_critic_gradients(self, features: Tensor, loss_inputs: LossInputs) -> Gradients:
        assert loss_inputs.targets is not None
        policy = self.policy
        shared = set(policy.features_extractor.parameters())
        parameters = [each for each in self.trainable_parameters if each not in shared]
        targets = self.network.to_tensor(loss_inputs.targets / loss_inputs.value_scale)
        with self.training_mode.enable():
            values = policy.value_net(policy.mlp_extractor.forward_critic(features)).flatten()
            loss = loss_inputs.get_critic_weight(len(features)) * compute_critic_loss(values, targets)
            gradients = gradient_ops.differentiate(loss, parameters)
        if self._partition is not None:  # Layers after the extractor may be shared too.
            gradients = gradient_ops.select_gradients(gradients, self._partition.critic)
        return Gradients({}, {}, gradients)

    def clip_gradients(self, gradients: GradientMap, max_norm: float) -> None:
        factor = gradient_ops.compute_clip_factor(gradient_ops.compute_norm(gradients), max_norm)
        if gradients and factor < 1:
            torch._foreach_mul_(list(gradients.values()), factor)

    def apply_gradients(self, gradients: GradientMap, learning_rate: float) -> None:
        self._stepper.step(gradients, learning_rate)

    def create_fused_update(self, action_scaler: ActionScaler) -> None:
        return None

    def refresh_optimizer_state(self) -> None:
        """Nothing is cached: the stepper checks the optimizer before every step."""

    def _compute_extra_loss(self, extra_loss: ExtraLoss, chunk: Samples, outputs: NetworkOutputs) -> Tensor:
        samples = chunk.select(slice(chunk.warm_up, None))
        steps = TensorSteps(
            observations=self.network.to_tensor(samples.observations),
            actions=self.network.to_action_tensor(samples.actions),
            action_masks=None if samples.masks is None else self.network.to_tensor(samples.masks),
            log_probs=outputs.log_probs,
            entropy=outputs.entropy,
        )
        loss = extra_loss(self.policy, steps)
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise ValueError("extra_loss must return a tensor that depends on the policy's weights.")
        return loss.mean()


def create_gradients(totals: GradientMap, partition: ParameterPartition, loss_values: LossValues) -> Gradients:
    return Gradients(
        actor=gradient_ops.select_gradients(totals, partition.actor),
        shared=gradient_ops.select_gradients(totals, partition.shared),
        critic=gradient_ops.select_gradients(totals, partition.critic),
        loss_values=loss_values,
    )
