"""What evaluating a policy through torch takes, whether it is feed-forward or recurrent."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

from sb3_pg.backends.distributions import create_distribution
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch, Samples
from sb3_pg.data.chunking import Chunker
from sb3_pg.data.observations import Observations
from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.observation_scaling import create_scaled_flattener, get_scaling

#: The actor's h and c and the critic's h and c, with shape (4, layers, envs, size). ``None`` means zeros.
LstmStates = np.ndarray | None
EMPTY = torch.empty(0)
#: A chunk has about this many inputs or outputs in all, within the two limits on its rows.
CHUNK_ENTRIES = 2**21
MIN_CHUNK_SIZE = 16
MAX_CHUNK_SIZE = 2048
#: Held while a policy samples for itself, from torch's global generator and through its one distribution object.
SAMPLING_LOCK = threading.RLock()


class NetworkOutputs(NamedTuple):
    """One entry for each sample. Those of a network that was not asked for may be empty."""

    values: Tensor = EMPTY
    log_probs: Tensor = EMPTY
    entropy: Tensor = EMPTY


class Network(ABC):
    """A policy's forward pass in torch, on any device. ``use_kernels`` allows fast paths with the same result."""

    chunker: Chunker

    def __init__(self, policy: Policy, use_kernels: bool) -> None:
        self.policy = policy
        self.device = policy.device
        self.is_maskable = introspection.is_maskable(policy)
        #: Whether actor and critic can be run apart. If not, ``forward`` and ``evaluate_actions`` are used.
        self.is_separable = introspection.has_standard_structure(policy)
        #: ``None`` if the policy has to sample for itself.
        self.distribution = create_distribution(policy) if self.is_separable else None
        row_width = max(spaces.flatdim(policy.observation_space), spaces.flatdim(policy.action_space))
        self.chunk_size = int(np.clip(CHUNK_ENTRIES // row_width, MIN_CHUNK_SIZE, MAX_CHUNK_SIZE))
        self._scaling_kernels = {}
        if self.is_separable and use_kernels:
            for extractor in (policy.pi_features_extractor, policy.vf_features_extractor):
                self._scaling_kernels[extractor] = _create_scaling_kernel(extractor, policy.observation_space)

    @abstractmethod
    def sample_actions(
        self,
        obs: Observations,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
        rng: np.random.Generator | None,
        tracks_critic_state: bool,
    ) -> tuple[np.ndarray, LstmStates]: ...

    @abstractmethod
    def evaluate(self, samples: Samples, actor: bool = True, critic: bool = True) -> NetworkOutputs:
        """The outputs of the actor, the critic or both, with their gradients."""

    @abstractmethod
    def predict_values(self, samples: Samples) -> np.ndarray: ...

    @abstractmethod
    def predict_batch_values(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]: ...

    def to_tensor(self, arrays: Observations) -> Any:
        """On the policy's device. The dtype is kept, so frames travel as uint8."""
        return observations.apply(lambda array: torch.from_numpy(array).to(self.device), arrays)

    def to_action_tensor(self, actions: np.ndarray) -> Tensor:
        tensor = self.to_tensor(actions)
        return tensor.long().flatten() if isinstance(self.policy.action_space, spaces.Discrete) else tensor

    def extract_features(self, obs: Observations, extractor: nn.Module) -> Tensor:
        space = self.policy.observation_space
        scale = self._scaling_kernels.get(extractor)
        if scale is not None:
            return extractor.forward(torch.from_numpy(scale(obs).reshape(-1, *space.shape)))
        return extractor(preprocess_obs(self.to_tensor(obs), space, self.policy.normalize_images))

    def get_mask_kwargs(self, action_masks: np.ndarray | None) -> dict[str, np.ndarray | None]:
        return {"action_masks": action_masks} if self.is_maskable else {}


def _create_scaling_kernel(extractor: nn.Module, space: spaces.Space) -> Callable[[Observations], np.ndarray] | None:
    """A kernel that replaces the scaling hook, if that is the only hook. In torch it costs as much as two layers."""
    if not isinstance(space, spaces.Box) or not introspection.runs_library_code(extractor):
        return None
    scaling = get_scaling(extractor)
    if scaling is None or not introspection.is_float32_array(scaling) or scaling.shape != (3, spaces.flatdim(space)):
        return None
    return create_scaled_flattener(space, scaling)


@contextmanager
def use_seeded_rng(rng: np.random.Generator | None, device: torch.device | None = None) -> Iterator[None]:
    """Let a policy on ``device`` that samples for itself draw from ``rng``. Torch's streams are restored after."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    seed = 0 if rng is None else int(rng.integers(2**63))
    with SAMPLING_LOCK, torch.no_grad():
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A float32 copy, which the caller may write to."""
    return tensor.detach().float().cpu().numpy().copy()


def create_outputs(values: Tensor, log_probs: Tensor, entropy: Tensor | None) -> NetworkOutputs:
    # As in SB3, −log π stands for an entropy that has no closed form.
    return NetworkOutputs(values.flatten(), log_probs, -log_probs if entropy is None else entropy)


def evaluate_distribution(values: Tensor, distribution: Distribution, actions: Tensor) -> NetworkOutputs:
    return create_outputs(values, distribution.log_prob(actions), distribution.entropy())
