"""The log-density of each action distribution, and its gradient.

Each kernel fills ``log_probs``, overwrites ``outputs`` with the gradient of −Σ (weight · log π + entropy_weight ·
entropy), and returns Σ entropy. The gradient of a Gaussian's ``log_std`` is added to ``gradient``.
"""

import math

import numpy as np

from sb3_pg.backends.distributions import ActionDistribution, Categorical, Gaussian
from sb3_pg.backends.numba.intrinsics import create_indirect_call, to_pointer, to_table
from sb3_pg.jit import CFunction

# Entries of a distribution's table. ``CONSTANTS`` is the address of a categorical's sizes or a Gaussian's ``log_std``.
KERNEL, OUTPUT_SIZE, ACTION_SIZE, PARAMETER_COUNT, CONSTANTS = range(5)
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class DistributionKernel:
    """The kernel of ``distribution``, and the table that describes it. ``output_size`` is that of the actor."""

    def __init__(self, distribution: ActionDistribution, output_size: int) -> None:
        self.action_size = output_size
        parameter_count = 0
        if isinstance(distribution, Categorical):
            self._kernel = _differentiate_categorical
            self._constants: np.ndarray = distribution.sizes
            self.action_size = len(distribution.sizes)
        elif isinstance(distribution, Gaussian):
            self._kernel = _differentiate_gaussian
            self._constants = distribution.log_std
            parameter_count = output_size
        else:
            self._kernel = _differentiate_bernoulli
            self._constants = np.zeros(0)
        entries = self._kernel.link(), output_size, self.action_size, parameter_count, self._constants.ctypes.data
        self.table = np.array(entries, np.int64)

    def validate_actions(self, actions: np.ndarray, row_count: int) -> np.ndarray:
        """Kernels check no index, and a callback may have replaced the batch's arrays."""
        if len(actions) != row_count:
            raise ValueError(f"The batch has {row_count} observations for {len(actions)} actions.")
        if actions.size != row_count * self.action_size:
            raise ValueError(f"Each action must have {self.action_size} entries, but got shape {actions.shape}.")
        return np.ascontiguousarray(actions, np.float32)

    def compute_log_probs(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """``outputs`` is overwritten."""
        row_count, output_size = outputs.shape
        actions = self.validate_actions(actions, row_count)
        weights = np.zeros(row_count, np.float32)
        log_probs = np.empty(row_count + output_size, np.float32)
        gradient = np.zeros(output_size, np.float32)
        self._kernel(self.table, outputs, actions, weights, row_count, 0.0, log_probs, gradient)
        return log_probs[:row_count]


@CFunction
def _differentiate_categorical(
    table: int,
    outputs: int,
    actions: int,
    weights: int,
    row_count: int,
    entropy_weight: float,
    log_probs: int,
    gradient: int,
) -> float:
    """The ``OUTPUT_SIZE`` entries after ``log_probs`` are its scratch buffer."""
    group_count = to_table(table)[ACTION_SIZE]
    sizes = to_table(to_table(table)[CONSTANTS])
    exponentials = to_pointer(log_probs + 4 * row_count)
    total_entropy = 0.0
    for row in range(row_count):
        weight = to_pointer(weights)[row]
        log_prob = 0.0
        for group in range(group_count):
            size = sizes[group]
            logits = to_pointer(outputs)
            outputs += 4 * size
            max_logit = logits[0]
            for i in range(size):
                max_logit = logits[i] if logits[i] > max_logit else max_logit
            total = 0.0
            weighted_logit_sum = 0.0
            for i in range(size):
                logit = logits[i] - max_logit
                exponential = math.exp(logit)
                logits[i] = logit
                exponentials[i] = exponential
                total += exponential
                weighted_logit_sum += exponential * logit if exponential > 0 else 0.0
            log_total = math.log(total)
            entropy = log_total - weighted_logit_sum / total
            total_entropy += entropy
            action = to_pointer(actions)[row * group_count + group]
            for i in range(size):
                p = exponentials[i] / total
                log_p = logits[i] - log_total
                is_selected = 1.0 if i == action else 0.0
                log_prob += log_p if is_selected else 0.0
                logits[i] = weight * (p - is_selected) + (entropy_weight * p * (log_p + entropy) if p > 0 else 0.0)
        to_pointer(log_probs)[row] = log_prob
    return total_entropy


@CFunction
def _differentiate_bernoulli(
    table: int,
    outputs: int,
    actions: int,
    weights: int,
    row_count: int,
    entropy_weight: float,
    log_probs: int,
    gradient: int,
) -> float:
    size = to_table(table)[ACTION_SIZE]
    entropy = 0.0
    for row in range(row_count):
        logits = to_pointer(outputs + 4 * row * size)
        action = to_pointer(actions + 4 * row * size)
        weight = to_pointer(weights)[row]
        log_prob = 0.0
        for i in range(size):
            logit = np.float64(logits[i])
            softplus = (logit if logit > 0 else 0.0) + math.log1p(math.exp(-abs(logit)))
            p = math.exp(logit - softplus)
            log_prob += action[i] * logit - softplus
            entropy += softplus - p * logit
            logits[i] = weight * (p - action[i]) + entropy_weight * logit * p * (1 - p)
        to_pointer(log_probs)[row] = log_prob
    return entropy


@CFunction
def _differentiate_gaussian(
    table: int,
    outputs: int,
    actions: int,
    weights: int,
    row_count: int,
    entropy_weight: float,
    log_probs: int,
    gradient: int,
) -> float:
    size = to_table(table)[ACTION_SIZE]
    means = to_pointer(outputs)
    row_log_probs = to_pointer(log_probs)
    entropy = 0.0
    for i in range(size):
        log_std = to_pointer(to_table(table)[CONSTANTS])[i]
        inverse_std = math.exp(-np.float64(log_std))
        grad_log_std = 0.0
        for row in range(row_count):
            index = row * size + i
            weight = to_pointer(weights)[row]
            z = (to_pointer(actions)[index] - means[index]) * inverse_std
            row_log_probs[row] = -0.5 * z * z - log_std - _HALF_LOG_TWO_PI + (row_log_probs[row] if i else 0.0)
            means[index] = -weight * z * inverse_std
            grad_log_std -= weight * (z * z - 1) + entropy_weight
        to_pointer(gradient)[i] += grad_log_std
        entropy += row_count * (0.5 + _HALF_LOG_TWO_PI + log_std)
    return entropy


#: In a kernel: ``call(address, arguments)``, for any of the three.
call = create_indirect_call(_differentiate_categorical.signature)
