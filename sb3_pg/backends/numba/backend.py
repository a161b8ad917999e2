"""The compiled backend: kernels run everything after the features extractor, on the policy's own weights."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from sb3_pg.backends import gradients as gradient_ops
from sb3_pg.backends.base import Gradients, LossValues, ParameterPartition
from sb3_pg.backends.distributions import Categorical, Gaussian, apply_action_mask
from sb3_pg.backends.gradients import GradientMap
from sb3_pg.backends.losses import LossInputs
from sb3_pg.backends.network import LstmStates
from sb3_pg.backends.numba import fused, sparse, support, threads
from sb3_pg.backends.numba.convolutions import ConvolutionExtractor
from sb3_pg.backends.numba.distribution_kernels import DistributionKernel
from sb3_pg.backends.numba.extractors import Extractor, TorchExtractor, create_extractor
from sb3_pg.backends.numba.fused_update import NumbaFusedUpdate
from sb3_pg.backends.numba.kernel_inputs import EMPTY_MASKS, EMPTY_VECTOR
from sb3_pg.backends.numba.layer_stack import LayerStack
from sb3_pg.backends.numba.optimizer_stepper import KernelStepper
from sb3_pg.backends.torch_backend import MAX_FEATURE_BYTES, TorchBackend, create_gradients
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch, Samples
from sb3_pg.data.chunking import split_evenly
from sb3_pg.data.observations import Observations
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.observation_scaling import create_scaled_flattener, get_scaling
from sb3_pg.policies.output_scaling import ActionScaler

#: The most rows that go through the layers together. With more, the tape causes more cache misses.
MAX_ROWS = 128
#: The fewest rows in one thread's block. An image makes many rows of patches, so fewer images are enough.
MIN_BLOCK_ROWS = 128
MIN_BLOCK_IMAGES = 4


class NumbaBackend:
    """A ``Backend``, whose methods are documented there. An extra loss is differentiated by torch."""

    requested_name = "auto"
    uses_sde = False
    is_recurrent = False
    tracks_critic_state = False

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.name = "compiled"
        self.reason = "the policy is a built-in MLP"
        self._torch = TorchBackend(policy, self.requested_name, self.reason, use_kernels=True)
        self.network = self._torch.network
        self.chunker = self._torch.chunker
        self.trainable_parameters = self._torch.trainable_parameters
        self.is_maskable = self._torch.is_maskable
        assert self.network.distribution is not None
        self._distribution = self.network.distribution

        #: ``None`` if the features are only the flattened observations.
        self._extractor: Extractor | None = None
        self._to_features: Callable[[Observations], np.ndarray]
        actor_scaling = critic_scaling = None
        if not support.has_flatten_extractor(policy):
            self._extractor = create_extractor(self.network)
            self._to_features = self._extractor.extract_features
            self.reason = "the policy is a built-in CNN"
        elif isinstance(policy.observation_space, spaces.Dict):
            scaling = get_scaling(policy.features_extractor)
            self._to_features = create_scaled_flattener(policy.observation_space, scaling)
        else:
            self._to_features = observations.create_flattener(policy.observation_space)
            actor_scaling = get_scaling(policy.pi_features_extractor)
            critic_scaling = get_scaling(policy.vf_features_extractor)
        if isinstance(self._extractor, TorchExtractor):
            self.name = "mixed"
            self.reason = f"torch runs the {type(policy.features_extractor).__name__}"

        actor_layers, critic_layers = support.get_mlp_layers(policy)
        max_rows = min(MAX_ROWS, self.chunker.chunk_size)
        log_std = [self._distribution.parameter] if isinstance(self._distribution, Gaussian) else []
        self._actor = LayerStack(actor_layers, log_std, actor_scaling, max_rows)
        self._actor.set_distribution(DistributionKernel(self._distribution, self._actor.output_size))
        self._critic = LayerStack(critic_layers, [], critic_scaling, max_rows)
        if self._extractor is None and sparse.has_sparse_features(policy.observation_space):
            self._actor.use_sparse_inputs()
            self._critic.use_sparse_inputs()
        self._actor_stepper = self._create_stepper(self._actor)
        self._critic_stepper = self._create_stepper(self._critic)

        if isinstance(self._extractor, ConvolutionExtractor):
            self._block_size = threads.compute_block_size(self._extractor.row_cost, MIN_BLOCK_IMAGES)
        else:
            weight_count = max(len(self._actor.flat_gradient), len(self._critic.flat_gradient))
            self._block_size = threads.compute_block_size(weight_count, MIN_BLOCK_ROWS)
        #: Up to this many rows take one call of a kernel.
        self._max_direct_rows = min(self._block_size, self.chunker.chunk_size)
        is_categorical = isinstance(self._distribution, Categorical)
        self._has_single_softmax = is_categorical and isinstance(policy.action_space, spaces.Discrete)
        self._bound_rng: np.random.Generator | None = None

    def _create_stepper(self, stack: LayerStack) -> KernelStepper:
        trainable = set(self.trainable_parameters)
        gradients = {parameter: gradient for parameter, gradient in stack.gradients.items() if parameter in trainable}
        return KernelStepper(self.policy.optimizer, gradients)

    def runs_user_code(self) -> bool:
        return self._extractor is not None or not self._actor_stepper.is_bound

    def has_atomic_step(self) -> bool:
        return self._actor_stepper.is_atomic if self._extractor is None else self._torch.has_atomic_step()

    # Inference

    def sample_actions(
        self,
        observations: Observations,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
        rng: np.random.Generator | None,
    ) -> tuple[np.ndarray, LstmStates]:
        if rng is None or len(observations) > self._max_direct_rows:
            outputs = self._forward(observations, self._actor)
            return self._distribution.select_actions(apply_action_mask(outputs, action_masks), rng), None
        features = self._to_features(observations)
        if self._has_single_softmax:  # The hottest path, so one kernel does all of it.
            if rng is not self._bound_rng:
                self._bound_rng = rng
                self._rng_function, self._rng_state = fused.get_rng_addresses(rng)
            actions = np.empty(len(features), np.int64)
            masks = EMPTY_MASKS if action_masks is None else np.ascontiguousarray(action_masks, bool)
            if fused.sample_discrete_actions(
                self._actor.address, self._rng_function, self._rng_state, features, masks, actions
            ):
                return actions, None
        # After a failure of that kernel, this raises the error that explains it.
        outputs = self._actor.forward(features)
        if action_masks is not None:
            outputs = apply_action_mask(outputs, action_masks)
        return self._distribution.sample(outputs, rng), None

    def predict_values(self, samples: Samples) -> np.ndarray:
        return self._forward(samples.observations, self._critic).ravel()

    def predict_batch_values(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        count = len(batch.rewards)
        if self._extractor is not None and count < self.chunker.chunk_size:
            both = observations.concatenate([batch.observations, batch.last_observations])
            values = self._forward(both, self._critic).ravel()
            return values[:count], values[count:]
        if count > self._max_direct_rows:
            return self.predict_values(batch), self._forward(batch.last_observations, self._critic).ravel()
        features = self._to_features(batch.observations)
        last_features = self._to_features(batch.last_observations)
        if count <= MAX_ROWS:
            values = np.empty(len(features), np.float32)
            last_values = np.empty(len(last_features), np.float32)
            if fused.predict_batch_values(self._critic.address, features, last_features, values, last_values):
                return values, last_values
        return self._critic.forward(features).ravel(), self._critic.forward(last_features).ravel()

    def compute_log_probs(self, samples: Samples) -> np.ndarray:
        log_probs = np.empty(len(samples), np.float32)
        for rows, chunk in self.chunker.split(samples):
            outputs = apply_action_mask(self._forward(chunk.observations, self._actor), chunk.masks)
            log_probs[rows] = self._actor.distribution.compute_log_probs(np.ascontiguousarray(outputs), chunk.actions)
        return log_probs

    def can_cache_features(self, row_count: int) -> bool:
        return 4 * self._critic.input_size * row_count <= MAX_FEATURE_BYTES

    def extract_features(self, obs: Observations) -> np.ndarray:
        return self._critic.validate_inputs(self._forward(obs, None))

    def _forward(self, obs: Observations, stack: LayerStack | None) -> np.ndarray:
        """A stack's outputs for any number of rows, or with ``stack=None`` the features."""
        row_count = observations.count_rows(obs)
        if row_count <= self._max_direct_rows:
            features = self._to_features(obs)
            return features if stack is None else stack.forward(features)

        def forward_block(rows: slice) -> np.ndarray:
            block = observations.take(obs, rows)
            forward = np.asarray if stack is None else stack.clone().forward
            chunks = split_evenly(rows.stop - rows.start, self.chunker.chunk_size)
            return np.concatenate([forward(self._to_features(observations.take(block, chunk))) for chunk in chunks])

        if self.name == "mixed":  # Torch has threads of its own, and user code may not be thread-safe.
            return forward_block(slice(0, row_count))
        return np.concatenate(
            list(threads.map_in_threads(forward_block, threads.split_into_blocks(row_count, self._block_size)))
        )

    # Gradients

    def partition_parameters(self, samples: Samples) -> ParameterPartition:
        if self._extractor is not None:
            return self._torch.partition_parameters(samples)
        return ParameterPartition(list(self._actor_stepper.gradients), [], list(self._critic_stepper.gradients))

    def compute_gradients(self, samples: Samples, loss_inputs: LossInputs) -> Gradients:
        if loss_inputs.extra_loss is not None or (self._extractor is not None and loss_inputs.weights is None):
            return self._torch.compute_gradients(samples, loss_inputs)
        if self._extractor is not None:
            return self._compute_extractor_gradients(self._extractor, samples, loss_inputs)
        if len(samples) <= self._block_size:
            objective, entropy = self._backward_block(self._actor, self._critic, samples, loss_inputs, len(samples))
        else:
            objective, entropy = self._backward_in_threads(samples, loss_inputs)
        return Gradients(
            actor={} if loss_inputs.weights is None else self._actor_stepper.gradients,
            shared={},
            critic={} if loss_inputs.targets is None else self._critic_stepper.gradients,
            loss_values=LossValues(-float(objective), float(entropy) / len(samples)),
        )

    def compute_output_gradients(self, samples: Samples, weights: np.ndarray) -> GradientMap:
        trainable = self._actor_stepper.gradients
        gradients = {each: trainable[each] for each in self.policy.action_net.parameters() if each in trainable}
        if self.name == "mixed" or not gradients:
            return self.compute_gradients(samples, LossInputs(weights)).actor
        with self._actor.skip_hidden_gradients():
            self._backward_block(self._actor, self._critic, samples, LossInputs(weights), len(samples))
        return gradients

    def compute_critic_gradients(self, features: np.ndarray, loss_inputs: LossInputs) -> Gradients:
        self._critic.differentiate_critic(features, loss_inputs, len(features), EMPTY_VECTOR, False)
        return Gradients({}, {}, self._critic_stepper.gradients)

    def _backward_block(
        self, actor: LayerStack, critic: LayerStack, block: Samples, loss_inputs: LossInputs, sample_count: int
    ) -> np.ndarray:
        """Leave the gradients in the two stacks. Returns Σ weight · log π and Σ entropy."""
        for index, (rows, chunk) in enumerate(self.chunker.split(block)):
            features = self._to_features(chunk.observations)
            chunk_inputs = loss_inputs if chunk is block else loss_inputs.select(rows)
            if loss_inputs.weights is not None:
                actor.differentiate_actor(features, chunk, chunk_inputs, EMPTY_VECTOR, index > 0)
            if loss_inputs.targets is not None:
                critic.differentiate_critic(features, chunk_inputs, sample_count, EMPTY_VECTOR, index > 0)
        return np.zeros(2) if loss_inputs.weights is None else actor.loss_sums

    def _backward_in_threads(self, samples: Samples, loss_inputs: LossInputs) -> np.ndarray:
        def backward(rows: slice) -> tuple[LayerStack, LayerStack, np.ndarray]:
            actor = self._actor.clone()
            critic = self._critic.clone()
            sums = self._backward_block(actor, critic, samples.select(rows), loss_inputs.select(rows), len(samples))
            return actor, critic, sums

        totals = np.zeros(2)
        if loss_inputs.weights is not None:
            self._actor.flat_gradient.fill(0)
        if loss_inputs.targets is not None:
            self._critic.flat_gradient.fill(0)
        for actor, critic, sums in threads.map_in_threads(
            backward, threads.split_into_blocks(len(samples), self._block_size)
        ):
            totals += sums
            if loss_inputs.weights is not None:
                self._actor.flat_gradient += actor.flat_gradient
            if loss_inputs.targets is not None:
                self._critic.flat_gradient += critic.flat_gradient
        return totals

    def _compute_extractor_gradients(
        self, extractor: Extractor, samples: Samples, loss_inputs: LossInputs
    ) -> Gradients:
        """The kernels give the gradient with respect to the features, and the extractor propagates it."""
        partition = self._torch.get_active_partition(samples, loss_inputs)
        totals: GradientMap = {}
        sums = np.zeros(2)
        with self._torch.training_mode.enable(samples):
            for rows, chunk in self.chunker.split(samples):
                features, backward = extractor.extract_with_backward(chunk.observations)
                chunk_inputs = loss_inputs.select(rows)
                grad_features, critic_grad_features = np.empty((2, *features.shape), np.float32)
                self._actor.differentiate_actor(features, chunk, chunk_inputs, grad_features, False)
                sums += self._actor.loss_sums
                gradient_ops.add_gradients(totals, self._actor.copy_gradients(partition.actor))
                if loss_inputs.targets is not None:
                    self._critic.differentiate_critic(features, chunk_inputs, len(samples), critic_grad_features, False)
                    gradient_ops.add_gradients(totals, self._critic.copy_gradients(partition.critic))
                if loss_inputs.targets is not None and loss_inputs.shared_critic_weight:
                    critic_norm = self._critic_stepper.compute_norm() * len(samples) / len(chunk)
                    clip_factor = gradient_ops.compute_clip_factor(critic_norm, loss_inputs.max_critic_norm)
                    grad_features += critic_grad_features * (clip_factor * loss_inputs.shared_critic_weight)
                gradient_ops.add_gradients(totals, backward(grad_features, partition.actor + partition.shared))
        return create_gradients(totals, partition, LossValues(-float(sums[0]), float(sums[1]) / len(samples)))

    # Optimizer steps

    def clip_gradients(self, gradients: GradientMap, max_norm: float) -> None:
        for stack, stepper in ((self._actor, self._actor_stepper), (self._critic, self._critic_stepper)):
            if gradients is stepper.gradients:
                factor = gradient_ops.compute_clip_factor(stepper.compute_norm(), max_norm)
                if factor < 1:
                    stack.flat_gradient *= np.float32(factor)
                return
        self._torch.clip_gradients(gradients, max_norm)

    def apply_gradients(self, gradients: GradientMap, learning_rate: float) -> None:
        if gradients is self._actor_stepper.gradients:
            self._actor_stepper.step(learning_rate)
        elif gradients is self._critic_stepper.gradients:
            self._critic_stepper.step(learning_rate)
        else:
            self._torch.apply_gradients(gradients, learning_rate)

    def create_fused_update(self, action_scaler: ActionScaler) -> NumbaFusedUpdate | None:
        if self._extractor is not None:
            return None
        return NumbaFusedUpdate(
            stacks=(self._actor, self._critic),
            steppers=(self._actor_stepper, self._critic_stepper),
            flatten=self._to_features,
            action_scaler=action_scaler,
            max_minibatch_size=self._max_direct_rows,
            chunk_size=self.chunker.chunk_size,
        )

    def refresh_optimizer_state(self) -> None:
        self._actor_stepper.refresh()
        self._critic_stepper.refresh()
