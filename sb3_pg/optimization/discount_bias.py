"""Tests whether the discount moves the optimum.

Whole episodes give the gradient at every γ. Each batch adds three unit vectors to a window: the gradient of the
discounted return, that of the undiscounted return, and their difference, which is the discount's bias. Gradients of
different batches have independent noise, so their inner products show what the means have in common.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from sb3_pg.backends import Backend
from sb3_pg.data.batch import Batch, Samples
from sb3_pg.estimators import formulas
from sb3_pg.optimization.state import AttributeState

WINDOW_BATCHES = 40
Z_THRESHOLD = 3.5
#: The gradients of a larger batch are taken on this many random rows.
MAX_ROW_COUNT = 8192
#: A longer gradient is summed into this many entries. It is a prime, so that no entry is the sum of one feature's
#: weights over all actions, which is 0 for a softmax.
MAX_GRADIENT_SIZE = 509
#: The weight that earlier batches keep in the regression, and its ridge penalty.
REGRESSION_DECAY = 0.8
RIDGE = 1e-5


class Verdict(Enum):
    UNBIASED = auto()
    UNDECIDED = auto()
    MOVES_OPTIMUM = auto()


@dataclass
class DiscountBiasTest(AttributeState):
    #: Shaped (3, batches, entries): the bias, the discounted gradient and the undiscounted one.
    window: np.ndarray | None = None
    #: The baseline for the part of the return that the discount drops: a regression on earlier batches.
    gram: np.ndarray | None = None
    moments: np.ndarray | None = None
    bounds: tuple[float, float] = (math.inf, -math.inf)

    def add_batch(self, episodes: Batch, backend: Backend, ignored_reward: float) -> Verdict:
        """Call it while the policy is still the one that ran ``episodes``.

        :param ignored_reward: The part of each step's reward whose discounting does not count as a bias.
        """
        zeros = np.zeros(len(episodes.lengths), np.float32)
        returns = formulas.returns_to_go(episodes.rewards, episodes.lengths, episodes.gamma, zeros)
        rewards = episodes.rewards - np.float32(ignored_reward)
        dropped_returns = formulas.returns_to_go(rewards, episodes.lengths, 1.0, zeros)
        dropped_returns -= formulas.returns_to_go(rewards, episodes.lengths, episodes.gamma, zeros)
        features = create_features(episodes)
        predictions = self._predict(features)
        self._fit(features, dropped_returns)
        if predictions is None:
            return Verdict.UNDECIDED
        rng = np.random.default_rng(len(episodes))  # Not the model's stream, which the test must not change.
        rows, samples = next(backend.chunker.sample_minibatches(episodes, 1, MAX_ROW_COUNT, rng))
        bias = compute_output_gradient(backend, samples, (dropped_returns - predictions)[rows])
        if not 0 < bias @ bias < math.inf:
            return Verdict.UNDECIDED
        discounted = compute_output_gradient(backend, samples, compute_advantages(episodes, returns)[rows])
        return self.add_gradients(bias, discounted)

    def add_gradients(self, bias: np.ndarray, discounted: np.ndarray) -> Verdict:
        rows = np.stack([bias, discounted, bias + discounted])[:, None]
        rows /= np.linalg.norm(rows, axis=2, keepdims=True) + 1e-300
        if self.window is not None and self.window.shape[2] == len(bias):
            rows = np.concatenate([self.window[:, 1 - WINDOW_BATCHES :], rows], axis=1)
        self.window = rows
        biases, discounted_rows, undiscounted_rows = rows
        if compute_z_score(biases, biases) < 0:
            return Verdict.UNBIASED
        if compute_z_score(biases, undiscounted_rows) <= Z_THRESHOLD:
            return Verdict.UNDECIDED
        # A bias is harmless while the discounted gradient still raises the undiscounted return.
        if compute_z_score(discounted_rows, undiscounted_rows) >= 0:
            return Verdict.UNDECIDED
        return Verdict.MOVES_OPTIMUM

    def _predict(self, features: np.ndarray) -> np.ndarray | None:
        if self.gram is None or len(self.gram) != features.shape[1]:
            return None
        sizes = np.sqrt(self.gram.diagonal()) + 1e-30
        system = self.gram / np.outer(sizes, sizes) + RIDGE * np.eye(len(sizes))
        coefficients = np.linalg.solve(system, self.moments / sizes) / sizes
        return np.clip(features @ coefficients, *self.bounds)  # A polynomial diverges outside its data.

    def _fit(self, features: np.ndarray, targets: np.ndarray) -> None:
        gram = features.T @ features
        moments = features.T @ targets
        if self.gram is not None and self.moments is not None and self.gram.shape == gram.shape:
            gram += REGRESSION_DECAY * self.gram
            moments += REGRESSION_DECAY * self.moments
        self.gram = gram
        self.moments = moments
        self.bounds = min(self.bounds[0], float(targets.min())), max(self.bounds[1], float(targets.max()))


def create_features(episodes: Batch) -> np.ndarray:
    """1, t, t² and t³, and with a critic v(sₜ) and t·v(sₜ)."""
    powers = np.vander(episodes.time_steps / 100, 4, increasing=True)
    if not len(episodes.values):
        return powers
    return np.hstack([powers, powers[:, :2] * episodes.values[:, None]])


def compute_advantages(episodes: Batch, returns: np.ndarray) -> np.ndarray:
    """Monte Carlo advantages at the present discount. ``returns`` holds no tail values."""
    if len(episodes.tail_values):
        targets = formulas.returns_to_go(episodes.rewards, episodes.lengths, episodes.gamma, episodes.tail_values)
        return targets - episodes.values
    advantages = returns - episodes.values if len(episodes.values) else returns
    return advantages - advantages.mean()


def compute_output_gradient(backend: Backend, samples: Samples, weights: np.ndarray) -> np.ndarray:
    """Σₜ weightₜ · ∇log π(aₜ|sₜ) for the actor's output layer, or for all of it if it has no ``action_net``."""
    gradients = backend.compute_output_gradients(samples, -weights.astype(np.float32))
    layer = getattr(backend.policy, "action_net", None)
    parameters = [each for each in (layer.parameters() if layer else ()) if each in gradients] or list(gradients)
    if not parameters:
        return np.zeros(1)
    flat = np.concatenate([gradients[each].detach().double().cpu().numpy().ravel() for each in parameters])
    if len(flat) <= MAX_GRADIENT_SIZE:
        return flat
    return np.bincount(np.arange(len(flat)) % MAX_GRADIENT_SIZE, flat)


def compute_z_score(first: np.ndarray, second: np.ndarray) -> float:
    """The sum of the inner products between different batches, which is about N(0, 1) if both means are 0."""
    products = first @ second.T
    products = products + products.T
    np.fill_diagonal(products, 0)
    return float(products.sum() / math.sqrt(2 * np.square(products).sum() + 1e-300))
