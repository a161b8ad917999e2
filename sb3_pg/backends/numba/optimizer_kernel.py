"""The steps of torch's SGD, Adam and RMSprop, on memory that torch owns."""

import math

import numpy as np

from sb3_pg.backends.numba.intrinsics import create_indirect_call, to_double_pointer, to_pointer, to_table
from sb3_pg.jit import CFunction

# Columns of an optimizer's table, which has a row for each parameter. ``KERNEL`` is a ``step_`` function's address.
SIZE, PARAMETER, GRADIENT, MEAN, SQUARE, STEP, SETTINGS, KERNEL = range(8)
COLUMN_COUNT = 8
ROW_BYTES = 8 * COLUMN_COUNT
# The float64 numbers at a row's ``SETTINGS``.
BETA1, BETA2, EPSILON, DECAY, DECOUPLED_DECAY = range(5)
f32 = np.float32
#: Moments of unused weights decay into subnormal numbers, which are far slower on many CPUs.
FLUSH_THRESHOLD = f32(1e-36)


@CFunction
def compute_gradient_norm(table: int, row_count: int) -> float:
    total = 0.0
    for index in range(row_count):
        row = to_table(table + index * ROW_BYTES)
        gradient = to_pointer(row[GRADIENT])
        sum_of_squares = f32(0)
        for i in range(row[SIZE]):
            sum_of_squares += gradient[i] * gradient[i]
        total += float(sum_of_squares)
    return math.sqrt(total)


@CFunction
def step(table: int, row_count: int, learning_rate: float, clip_factor: float) -> None:
    """Scale the gradient by ``clip_factor`` if that is below 1, add the weight decay, and step each parameter."""
    factor = f32(clip_factor if clip_factor < 1 else 1.0)
    for index in range(row_count):
        row = to_table(table + index * ROW_BYTES)
        parameter = to_pointer(row[PARAMETER])
        gradient = to_pointer(row[GRADIENT])
        decay = f32(to_double_pointer(row[SETTINGS])[DECAY])
        if clip_factor < 1 or decay != 0:
            for i in range(row[SIZE]):
                gradient[i] = factor * gradient[i] + decay * parameter[i]
        _call_step(row[KERNEL], (table + index * ROW_BYTES, learning_rate))


@CFunction
def step_sgd(row_address: int, learning_rate: float) -> None:
    row = to_table(row_address)
    parameter = to_pointer(row[PARAMETER])
    gradient = to_pointer(row[GRADIENT])
    for i in range(row[SIZE]):
        parameter[i] -= f32(learning_rate) * gradient[i]


@CFunction
def step_rmsprop(row_address: int, learning_rate: float) -> None:
    row = to_table(row_address)
    parameter = to_pointer(row[PARAMETER])
    gradient = to_pointer(row[GRADIENT])
    squares = to_pointer(row[SQUARE])
    beta2 = to_double_pointer(row[SETTINGS])[BETA2]
    epsilon = f32(to_double_pointer(row[SETTINGS])[EPSILON])
    to_pointer(row[STEP])[0] += 1
    for i in range(row[SIZE]):
        square = f32(beta2) * squares[i] + f32(1 - beta2) * gradient[i] * gradient[i]
        squares[i] = f32(0) if square < FLUSH_THRESHOLD else square
        parameter[i] -= f32(learning_rate) * gradient[i] / (math.sqrt(squares[i]) + epsilon)


@CFunction
def step_adam(row_address: int, learning_rate: float) -> None:
    row = to_table(row_address)
    parameter = to_pointer(row[PARAMETER])
    gradients = to_pointer(row[GRADIENT])
    means = to_pointer(row[MEAN])
    squares = to_pointer(row[SQUARE])
    settings = to_double_pointer(row[SETTINGS])
    beta1 = settings[BETA1]
    beta2 = settings[BETA2]
    epsilon = f32(settings[EPSILON])
    to_pointer(row[STEP])[0] += 1
    step_count = np.float64(to_pointer(row[STEP])[0])
    step_size = f32(learning_rate / (1 - beta1**step_count))
    correction = f32(1 / math.sqrt(1 - beta2**step_count))
    decay_factor = f32(1 - learning_rate * settings[DECOUPLED_DECAY])
    for i in range(row[SIZE]):
        gradient = gradients[i]
        mean = f32(beta1) * means[i] + f32(1 - beta1) * gradient
        mean = f32(0) if abs(mean) < FLUSH_THRESHOLD else mean
        square = f32(beta2) * squares[i] + f32(1 - beta2) * gradient * gradient
        square = f32(0) if square < FLUSH_THRESHOLD else square
        means[i] = mean
        squares[i] = square
        parameter[i] = decay_factor * parameter[i] - step_size * mean / (math.sqrt(square) * correction + epsilon)


_call_step = create_indirect_call(step_sgd.signature)
