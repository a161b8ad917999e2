"""The operations that every backend offers. ``PolicyUpdater`` builds the update from them."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import nn

from sb3_pg.backends.gradients import GradientMap
from sb3_pg.backends.losses import LossInputs
from sb3_pg.backends.network import LstmStates, Network, use_seeded_rng
from sb3_pg.data.batch import Batch, Samples
from sb3_pg.data.chunking import Chunker
from sb3_pg.data.observations import Observations
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.output_scaling import ActionScaler

__all__ = ["Backend", "FusedUpdate", "Gradients", "LossValues", "LstmStates", "ParameterPartition", "use_seeded_rng"]

#: A features extractor's outputs, with one row for each sample: a NumPy array or a tensor.
Features = Any


class ParameterPartition(NamedTuple):
    """The trainable parameters, by which loss reaches them."""

    actor: list[nn.Parameter]
    shared: list[nn.Parameter]
    critic: list[nn.Parameter]


class LossValues(NamedTuple):
    policy_loss: float = 0.0
    mean_entropy: float = 0.0


class Gradients(NamedTuple):
    """The gradients of a ``ParameterPartition``. They are valid until the backend computes the next ones."""

    actor: GradientMap
    shared: GradientMap
    critic: GradientMap
    loss_values: LossValues = LossValues()


class FusedUpdate(Protocol):
    """A backend's specialization of ``PolicyUpdater``'s optimizer steps, which takes them all in one call."""

    def supports(self, loss_inputs: LossInputs, minibatch_size: int) -> bool: ...

    def run(
        self,
        samples: Samples,
        loss_inputs: LossInputs,
        minibatch_size: int,
        learning_rates: tuple[float, float],
        max_grad_norm: float,
    ) -> LossValues:
        """One step for each ``minibatch_size`` samples. ``learning_rates`` are the actor's and the critic's."""


class Backend(Protocol):
    """Runs one policy, on that policy's own weights. Arrays go in and come out as NumPy arrays."""

    policy: Policy
    #: ``"compiled"``, ``"mixed"`` or ``"torch"``, and why it was chosen.
    name: str
    reason: str
    #: The ``backend`` argument: ``"auto"`` or ``"torch"``.
    requested_name: str
    #: The policy in torch, for code that needs tensors.
    network: Network
    chunker: Chunker
    trainable_parameters: list[nn.Parameter]
    uses_sde: bool
    is_maskable: bool
    is_recurrent: bool
    #: Whether ``sample_actions`` also advances the critic's LSTM state. Whole episodes are replayed without it.
    tracks_critic_state: bool

    def runs_user_code(self) -> bool:
        """Whether an update may run code that can modify the policy."""

    def has_atomic_step(self) -> bool:
        """Whether one step at learning rates up to 1 either fails before it changes anything, or succeeds."""

    def sample_actions(
        self,
        observations: Observations,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
        rng: np.random.Generator | None,
    ) -> tuple[np.ndarray, LstmStates]:
        """An action for each env, and the next LSTM states. With ``rng=None`` it is the most likely action."""

    def predict_values(self, samples: Samples) -> np.ndarray:
        """v(sₜ) of each sample."""

    def predict_batch_values(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """v(sₜ) of each sample, and v of each segment's last observation."""

    def compute_log_probs(self, samples: Samples) -> np.ndarray:
        """log π(aₜ|sₜ) of each sample."""

    def partition_parameters(self, samples: Samples) -> ParameterPartition: ...

    def compute_gradients(self, samples: Samples, loss_inputs: LossInputs) -> Gradients: ...

    def compute_output_gradients(self, samples: Samples, weights: np.ndarray) -> GradientMap:
        """The gradient of the policy loss for the trainable parameters of ``action_net``. It may have others too."""

    def can_cache_features(self, row_count: int) -> bool:
        """Whether the critic's own layers can be fitted to ``row_count`` rows of ``extract_features``."""

    def extract_features(self, observations: Observations) -> Features: ...

    def compute_critic_gradients(self, features: Features, loss_inputs: LossInputs) -> Gradients:
        """``compute_gradients`` for the critic's own layers, from features that were already extracted."""

    def clip_gradients(self, gradients: GradientMap, max_norm: float) -> None:
        """Scale them in place to at most this norm. Raises ``ValueError`` if they are not finite."""

    def apply_gradients(self, gradients: GradientMap, learning_rate: float) -> None:
        """One step of ``policy.optimizer``, for these parameters alone."""

    def create_fused_update(self, action_scaler: ActionScaler) -> FusedUpdate | None: ...

    def refresh_optimizer_state(self) -> None:
        """Called after user code has run, which may have replaced the optimizer's state or settings."""
