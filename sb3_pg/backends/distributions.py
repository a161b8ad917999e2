"""Samples actions from the actor's raw outputs.

Both backends sample here, from the same random stream, so they take the same actions.
"""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions
from torch import Tensor

from sb3_pg.jit import jit_internal, jit_without_allocation
from sb3_pg.policies.introspection import Policy

DIVERGED_MESSAGE = "The policy's output is not finite, so training has diverged. Try a lower learning_rate."
MASKED_LOGIT = np.float32(-1e8)  # sb3-contrib's value


class ActionDistribution:
    def __init__(self, space: spaces.Space) -> None:
        self.shape = (-1, *(space.shape or ()))

    def select_actions(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return self.get_mode(outputs) if rng is None else self.sample(outputs, rng)

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def get_mode(self, outputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Categorical(ActionDistribution):
    """One softmax for each entry of ``sizes``."""

    def __init__(self, space: spaces.Space, sizes: Sequence[int]) -> None:
        super().__init__(space)
        self.sizes = np.array(sizes, dtype=np.int64)

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count = len(outputs) * len(self.sizes)
        actions = np.empty(count, np.int64)
        if not sample_categorical(outputs, self.sizes, rng.random(count), actions):
            raise ValueError(DIVERGED_MESSAGE)
        return actions if len(self.shape) == 1 else actions.reshape(self.shape)

    def get_mode(self, outputs: np.ndarray) -> np.ndarray:
        if len(self.shape) == 1:
            return outputs.argmax(axis=1)
        groups = np.split(outputs, self.sizes.cumsum()[:-1], axis=1)
        return np.stack([group.argmax(axis=1) for group in groups], axis=1)


class Bernoulli(ActionDistribution):
    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not math.isfinite(outputs.sum()):
            raise ValueError(DIVERGED_MESSAGE)
        return (outputs > rng.logistic(size=outputs.shape)).astype(np.float32)

    def get_mode(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > 0).astype(np.float32)


class Gaussian(ActionDistribution):
    """Independent normals."""

    def __init__(self, space: spaces.Space, log_std: Tensor) -> None:
        super().__init__(space)
        self.parameter = log_std
        self.view = log_std.detach().numpy() if log_std.is_cpu and log_std.element_size() == 4 else None

    @property
    def log_std(self) -> np.ndarray:
        return self.parameter.detach().float().cpu().numpy() if self.view is None else self.view

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        log_std = self.log_std if self.view is None else self.view
        if not _add_noise(outputs, log_std, rng.standard_normal(outputs.size)):
            raise ValueError(DIVERGED_MESSAGE)
        return outputs if len(self.shape) == 2 else outputs.reshape(self.shape)

    def get_mode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.reshape(self.shape)


def apply_action_mask(logits: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return logits if masks is None else np.where(masks, logits, MASKED_LOGIT)


def create_distribution(policy: Policy) -> ActionDistribution | None:
    """The distribution that matches the policy's distribution, if there is one."""
    distribution = policy.action_dist
    space = policy.action_space
    cls = type(distribution)
    if cls in (distributions.CategoricalDistribution, maskable.MaskableCategoricalDistribution):
        return Categorical(space, [distribution.action_dim])
    if cls in (
        distributions.MultiCategoricalDistribution,
        maskable.MaskableMultiCategoricalDistribution,
        maskable.MaskableBernoulliDistribution,
    ):
        return Categorical(space, distribution.action_dims)
    if cls is distributions.BernoulliDistribution:
        return Bernoulli(space)
    if cls is distributions.DiagGaussianDistribution and not policy.squash_output:
        log_std = dict(policy.named_parameters(recurse=False)).get("log_std")
        if log_std is not None and log_std.shape == (distribution.action_dim,):
            return Gaussian(space, log_std)
    return None


@jit_internal
def select_category(logits: np.ndarray, size: int, uniform: float) -> int:
    """Invert the cumulative distribution of ``size`` logits, which are overwritten. −1 if one is not finite."""
    max_logit = logits[0]
    for i in range(size):
        max_logit = logits[i] if logits[i] > max_logit else max_logit
    total = 0.0
    for i in range(size):
        logits[i] = math.exp(logits[i] - max_logit)
        total += logits[i]
    category = -1
    if not total >= 1:
        return category
    remaining = uniform * total
    for i in range(size):
        if logits[i] > 0:  # Rounding must never select an impossible action.
            category = i
            remaining -= logits[i]
            if remaining < 0:
                break
    return category


@jit_without_allocation
def sample_categorical(logits: np.ndarray, sizes: np.ndarray, uniform: np.ndarray, actions: np.ndarray) -> bool:
    """False if a logit is not finite."""
    index = 0
    for row in range(len(logits)):
        start = 0
        for size in sizes:
            actions[index] = select_category(logits[row, start:], size, uniform[index])
            if actions[index] < 0:
                return False
            start += size
            index += 1
    return True


@jit_without_allocation
def _add_noise(means: np.ndarray, log_std: np.ndarray, normal: np.ndarray) -> bool:
    is_finite = True
    for i in range(len(log_std)):
        std = math.exp(log_std[i])
        for row in range(len(means)):
            means[row, i] += std * normal[row * len(log_std) + i]
            is_finite &= math.isfinite(means[row, i])
    return is_finite
