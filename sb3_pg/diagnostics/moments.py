"""Running statistics of per-episode gradients. Memory grows with episodes plus parameters, not their product."""

import math

import numpy as np

from sb3_pg.diagnostics.intervals import compute_confidence_interval
from sb3_pg.diagnostics.report import GradientStatistics


class GradientMoments:
    """Welford's algorithm for several estimators at once, each also paired with a reference estimator."""

    def __init__(self, names: list[str], reference: str) -> None:
        self.names = names
        self.reference_index = names.index(reference)
        self.count = 0
        self.means = np.zeros(())
        #: Each increment of the sum of squares is itself an unbiased estimate of the variance.
        self.increments: list[np.ndarray] = []
        self.paired_squares = np.zeros(len(names))

    def add(self, gradients: np.ndarray) -> None:
        """One episode's gradient under each estimator, a row each."""
        self.count += 1
        deviations = gradients.astype(np.float64) - self.means
        if self.count > 1:
            weight = (self.count - 1) / self.count
            paired = deviations - deviations[self.reference_index]
            self.increments.append(weight * np.einsum("ij,ij->i", deviations, deviations))
            self.paired_squares += weight * np.einsum("ij,ij->i", paired, paired)
        deviations *= 1 / self.count
        self.means = self.means + deviations

    def compute_statistics(self, episodes_per_sample: int = 1) -> dict[str, GradientStatistics]:
        """A sample may be the mean of a group. Its variance is then given for each of the group's episodes."""
        results = {}
        increments = np.array(self.increments)
        for row, name in enumerate(self.names):
            variance = float(increments[:, row].mean())
            # |mean|² of a sample overstates that of the distribution by variance / n.
            signal = max(float(self.means[row] @ self.means[row]) - variance / self.count, 0.0)
            variance *= episodes_per_sample
            results[name] = GradientStatistics(
                variance=variance,
                interval=_compute_log_scale_interval(episodes_per_sample * increments[:, row]),
                signal_to_noise=_compute_signal_to_noise(signal, variance),
                distance=float(np.linalg.norm(self.means[row] - self.means[self.reference_index])),
                distance_error=math.sqrt(self.paired_squares[row] / (self.count - 1) / self.count),
            )
        return results


class GradientCosines:
    """The cosine between each estimator's mean gradient and that of the last row, without the effect of noise.

    Inner products of two different episodes' gradients estimate those of the means with no bias.
    """

    def __init__(self) -> None:
        self.sums = np.zeros(())
        #: Over all episodes, the sum of each row's squared norm and of its inner product with the last row.
        self.squares = np.zeros(())
        self.products = np.zeros(())

    def add(self, gradients: np.ndarray) -> None:
        gradients = gradients.astype(np.float64)
        self.sums = self.sums + gradients
        self.squares = self.squares + np.einsum("ij,ij->i", gradients, gradients)
        self.products = self.products + gradients @ gradients[-1]

    def compute_cosines(self) -> list[float]:
        signals = np.einsum("ij,ij->i", self.sums, self.sums) - self.squares
        signals[signals <= self.squares] = math.nan  # The mean is shorter than its sampling error.
        products = self.sums @ self.sums[-1] - self.products
        return np.clip(products / np.sqrt(signals * signals[-1]), -1, 1)[:-1].tolist()


def _compute_signal_to_noise(signal: float, variance: float) -> float:
    if variance:
        return signal / variance
    return math.inf if signal else 0.0


def _compute_log_scale_interval(samples: np.ndarray) -> tuple[float, float]:
    """A 95% interval for the mean of ``samples``, computed on a log scale because they are positive and skewed."""
    mean, margin = map(float, compute_confidence_interval(samples))
    if len(samples) < 2:
        return 0.0, math.inf
    if mean == 0:
        return 0.0, 0.0
    return mean * math.exp(-margin / mean), mean * math.exp(margin / mean)
