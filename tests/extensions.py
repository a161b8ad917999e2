"""Estimators, a baseline and an extra loss as a user writes them. Tests also name them by import path."""

import numpy as np

from sb3_pg import Baseline, Estimator


def estimate_returns_to_go(batch):
    """Equivalent to the estimator of ``REINFORCE``."""
    targets = []
    for rewards in batch.split(batch.rewards):
        discounts = batch.gamma ** np.arange(len(rewards))
        targets += [rewards[t:] @ discounts[: len(rewards) - t] for t in range(len(rewards))]
    return np.array(targets), np.zeros(len(batch))


def estimate_td_targets(batch):
    """Equivalent to the estimator of ``A2C``."""
    segments = zip(batch.split(batch.values), batch.tail_values, strict=True)
    next_values = np.concatenate([np.append(values[1:], tail_value) for values, tail_value in segments])
    return batch.rewards + batch.gamma * next_values, batch.values


def compute_entropy_loss(policy, steps):
    return -0.5 * policy.get_distribution(steps.observations).entropy().mean()


class BatchCountEstimator(Estimator):
    """Its baseline is the number of batches that it was fitted to."""

    batch_count = 0

    def __call__(self, batch):
        targets, _ = estimate_returns_to_go(batch)
        return targets, np.full(len(batch), self.batch_count)

    def fit(self, batch, targets):
        self.batch_count += 1


class TimeStepBaseline(Baseline):
    """The previous batch's return at the same time step."""

    def __init__(self):
        self.table = np.zeros(1000)

    def predict(self, batch, returns):
        return self.table[batch.time_steps]

    def fit(self, batch, returns):
        self.table[batch.time_steps] = returns


class PreviousMeanBaseline:
    """The previous batch's mean return, through the interface that takes only observations."""

    def __init__(self):
        self.value = 0.0
        self.calls = []

    def predict(self, observations):
        self.calls.append("predict")
        return np.full((len(observations), 1), self.value)

    def fit(self, observations, returns):
        self.calls.append("fit")
        self.value = returns.mean()
