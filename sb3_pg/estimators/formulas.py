"""The formulas, as pure functions of arrays.

Steps lie end to end in one flat array, and ``lengths`` says how many belong to each episode.
"""

import math

import numpy as np

from sb3_pg.jit import jit_without_allocation


def discounts(time_steps: np.ndarray, gamma: float) -> np.ndarray:
    """γᵗ for every step."""
    return (gamma**time_steps).astype(np.float32)


def returns_to_go(rewards: np.ndarray, lengths: np.ndarray, gamma: float, tails: np.ndarray) -> np.ndarray:
    """uₜ = rₜ + γ·uₜ₊₁, where u after an episode's last step is its entry in ``tails``."""
    returns = np.empty(len(rewards), np.float32)
    _write_returns(rewards, lengths, gamma, tails, returns)
    return returns


@jit_without_allocation
def _write_returns(
    rewards: np.ndarray, lengths: np.ndarray, gamma: float, tails: np.ndarray, returns: np.ndarray
) -> None:
    start = 0
    for episode in range(len(lengths)):
        following = np.float64(tails[episode])
        for step in range(start + lengths[episode] - 1, start - 1, -1):
            following = rewards[step] + gamma * following
            returns[step] = following
        start += lengths[episode]


def total_returns(returns: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """u₀ at every step, from the returns to go."""
    return np.repeat(returns[lengths.cumsum() - lengths], lengths)


def td_targets(
    rewards: np.ndarray, lengths: np.ndarray, gamma: float, tails: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """rₜ + γ·v(sₜ₊₁), where v after a segment's last step is its entry in ``tails``."""
    targets = np.empty(len(rewards), np.float32)
    _write_td_targets(rewards, lengths, gamma, tails, values, targets)
    return targets


@jit_without_allocation
def _write_td_targets(
    rewards: np.ndarray, lengths: np.ndarray, gamma: float, tails: np.ndarray, values: np.ndarray, targets: np.ndarray
) -> None:
    start = 0
    for segment in range(len(lengths)):
        last = start + lengths[segment] - 1
        for step in range(start, last + 1):
            targets[step] = rewards[step] + gamma * (tails[segment] if step == last else values[step + 1])
        start = last + 1


def lambda_returns(
    rewards: np.ndarray, lengths: np.ndarray, gamma: float, tails: np.ndarray, values: np.ndarray, gae_lambda: float
) -> np.ndarray:
    """v(sₜ) + Σₖ (γλ)ᵏ·δₜ₊ₖ, where δₜ = rₜ + γ·v(sₜ₊₁) − v(sₜ)."""
    errors = td_targets(rewards, lengths, gamma, tails, values) - values
    return values + returns_to_go(errors, lengths, gamma * gae_lambda, np.zeros_like(tails))


def bootstrap_values(last_values: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """What follows a segment: nothing after termination, otherwise v of its last observation."""
    # Searching the bytes takes a tenth of the time of ``any``, which A2C would notice.
    return np.where(terminated, np.float32(0), last_values) if 1 in terminated.tobytes() else last_values


def leave_one_out(returns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mean of the other returns that have the same label, or 0 where there are none."""
    others = np.bincount(labels)[labels] - 1
    return ((np.bincount(labels, returns)[labels] - returns) / np.maximum(others, 1)).astype(np.float32)


def compute_center_and_std(advantages: np.ndarray, may_center: bool) -> tuple[float, float]:
    """What SB3's ``normalize_advantage`` subtracts and divides by. One sample is left alone."""
    if len(advantages) == 1:
        return 0.0, 1.0
    if not may_center:
        return 0.0, compute_rms(advantages) + 1e-8
    return float(advantages.mean(dtype=np.float64)), float(advantages.std(ddof=1, dtype=np.float64)) + 1e-8


@jit_without_allocation
def compute_rms(values: np.ndarray) -> float:
    total = 0.0
    for value in values:
        total += np.float64(value) * value
    return math.sqrt(total / len(values))


@jit_without_allocation
def multiply_and_add(values: np.ndarray, factor: float, terms: np.ndarray | None, result: np.ndarray) -> None:
    """``result = values * factor + terms``. On one of A2C's batches, each of NumPy's operators would take longer."""
    for i in range(len(values)):
        result[i] = values[i] * np.float32(factor)
        if terms is not None:
            result[i] += terms[i]


def approx_kl(old_log_probs: np.ndarray, new_log_probs: np.ndarray) -> float:
    """KL(old ‖ new) from actions that the old policy took: the mean of ρ − 1 − log ρ."""
    log_ratio = new_log_probs.astype(np.float64) - old_log_probs
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.mean(np.expm1(log_ratio) - log_ratio))
