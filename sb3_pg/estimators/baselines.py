"""Baselines other than the critic."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg import validation
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.estimators import formulas

NAMES = ("value", "leave_one_out", "greedy", "linear", "mean")
#: The weight that earlier batches keep each time a new one is fitted.
DECAY = 0.7


class Baseline:
    """A baseline that sees the whole batch. This one is 0 everywhere; subclass it for your own.

    ``predict`` is called before the policy's step and ``fit`` after it. The gradient stays unbiased as
    long as the prediction for a step does not depend on that step's action, or on what followed it.
    """

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        """One number for each step of the batch. ``returns`` holds each step's return to go."""
        return np.zeros_like(returns)

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        """Learn from a batch once the policy has. A baseline without state has nothing to do."""


class LeaveOneOut(Baseline):
    """The mean return of the other episodes that reached the same time step; with groups, of the same group."""

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        labels = batch.time_steps
        if batch.group_size > 1:
            longest = batch.lengths.reshape(-1, batch.group_size).max(axis=1)
            labels += (longest.cumsum() - longest)[batch.groups]
        return formulas.leave_one_out(returns, labels)


class Greedy(Baseline):
    """The return to go of the deterministic policy from the same start, and 0 after its episode has ended."""

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        assert batch.greedy is not None
        lengths = batch.greedy.lengths
        groups = batch.groups
        t = batch.time_steps
        to_go = formulas.returns_to_go(batch.greedy.rewards, lengths, batch.gamma, np.zeros(len(lengths), np.float32))
        rows = (lengths.cumsum() - lengths)[groups] + t
        return np.where(t < lengths[groups], to_go.take(rows, mode="clip"), np.float32(0))


class RunningMean(Baseline):
    """The mean return over the steps of earlier batches."""

    total = count = 0.0

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        return np.full(len(batch), self.total / self.count if self.count else 0, dtype=np.float32)

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        self.total = DECAY * self.total + float(returns.sum(dtype=np.float64))
        self.count = DECAY * self.count + len(returns)


class Linear(Baseline):
    """Ridge regression of earlier batches' returns on s, s², t, t², t³ and a constant."""

    #: Larger observations, such as images, are thinned to this many evenly spaced entries.
    MAX_ENTRIES = 512
    RIDGE = 1e-5
    gram = moments = np.zeros(())
    coefficients: np.ndarray | None = None
    bounds = np.inf, -np.inf

    def __init__(self, space: spaces.Space) -> None:
        self.space = space

    def _features(self, batch: Batch) -> Iterator[tuple[slice, np.ndarray]]:
        time = batch.time_steps[:, None] / 100
        flatten = observations.create_flattener(self.space)
        size = max(1, 2**18 // spaces.flatdim(self.space))
        for start in range(0, len(batch), size):
            rows = slice(start, start + size)
            state = flatten(observations.take(batch.observations, rows))
            state = state[:, :: -(-state.shape[1] // self.MAX_ENTRIES)].astype(np.float64)
            t = time[rows]
            yield rows, np.hstack([state, state * state, t, t * t, t * t * t, np.ones_like(t)])

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        predictions = np.zeros(len(batch), dtype=np.float32)
        if self.coefficients is not None:
            for rows, features in self._features(batch):
                # A polynomial explodes outside the data that it was fitted to.
                predictions[rows] = np.clip(features @ self.coefficients, *self.bounds)
        return predictions

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        gram = DECAY * self.gram
        moments = DECAY * self.moments
        for rows, features in self._features(batch):
            gram = gram + features.T @ features
            moments = moments + features.T @ returns[rows]
        # In units of each feature's size, so that the ridge means the same for any observation.
        size = np.sqrt(gram.diagonal()) + 1e-12
        system = gram / np.outer(size, size) + self.RIDGE * np.eye(len(size))
        self.coefficients = np.linalg.solve(system, moments / size) / size
        self.gram = gram
        self.moments = moments
        self.bounds = min(self.bounds[0], float(returns.min())), max(self.bounds[1], float(returns.max()))


class CheckedBaseline(Baseline):
    """The user's ``Baseline``, ``B(observations)``, or object with ``predict(observations)`` and ``fit``."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        if isinstance(self.source, Baseline):
            return validation.validate_step_values(
                "baseline returned", self.source.predict(batch, returns.copy()), len(batch)
            )
        try:
            output = getattr(self.source, "predict", self.source)(observations.apply(np.copy, batch.observations))
        except Exception as error:
            if type(error).__name__ != "NotFittedError":  # scikit-learn, before the first fit
                raise
            return np.zeros_like(returns)
        return validation.validate_step_values("baseline returned", output, len(batch))

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        if isinstance(self.source, Baseline):
            self.source.fit(batch, returns.copy())
        elif hasattr(self.source, "fit"):
            self.source.fit(observations.apply(np.copy, batch.observations), returns.copy())


def create_baseline(choice: object, space: spaces.Space) -> Baseline:
    """The object behind any ``baseline=`` argument but ``"value"``."""
    if isinstance(choice, str) and choice in NAMES:
        built_in = {"leave_one_out": LeaveOneOut(), "greedy": Greedy(), "linear": Linear(space), "mean": RunningMean()}
        return built_in[choice]
    is_misspelt = isinstance(choice, str) and not {".", ":"} & set(choice)
    source = None if is_misspelt else validation.resolve_object("baseline", choice)
    if not (callable(source) or (hasattr(source, "predict") and hasattr(source, "fit"))):
        raise ValueError(
            f"baseline must be one of {', '.join(map(repr, NAMES))}, a Baseline, a function of the observations, "
            f"an object with predict and fit, or the import path of one of these; got {choice!r}."
        )
    return CheckedBaseline(source)
