"""``SOAP``'s step on memory that torch owns. ``policies/soap.py`` is the reference, and computes the eigenbases."""

import math

from sb3_pg.backends.numba.gemm import multiply
from sb3_pg.backends.numba.intrinsics import to_double_pointer, to_pointer, to_table
from sb3_pg.backends.numba.optimizer_kernel import (
    BETA1,
    BETA2,
    DECOUPLED_DECAY,
    EPSILON,
    GRADIENT,
    MEAN,
    PARAMETER,
    ROW_BYTES,
    SETTINGS,
    SIZE,
    SQUARE,
    f32,
)
from sb3_pg.jit import CFunction, jit_internal

# Columns of the table of sides, which has a row for each parameter. Each is followed by that of the second dimension.
LENGTH, PRODUCT, BASIS = range(0, 6, 2)
SIDES_ROW_BYTES = 8 * 6
#: The scratch buffer holds this many copies of the largest parameter or product.
SCRATCH_MATRIX_COUNT = 3


def link() -> None:
    """Must be called before any function of this module."""
    multiply.link()
    _rotate.link()


@CFunction
def update_statistics(table: int, sides_table: int, row_count: int, scratch: int) -> None:
    """Add each gradient G to the running means of GGᵀ and GᵀG."""
    gram = to_pointer(scratch)
    for index in range(row_count):
        row = to_table(table + index * ROW_BYTES)
        sides = to_table(sides_table + index * SIDES_ROW_BYTES)
        beta = f32(to_double_pointer(row[SETTINGS])[BETA2])
        for side in range(2):
            if sides[PRODUCT + side]:
                length = sides[LENGTH + side]
                depth = sides[LENGTH + 1 - side]
                multiply(row[GRADIENT], side, row[GRADIENT], 1 - side, scratch, length, depth, length, False)
                product = to_pointer(sides[PRODUCT + side])
                for i in range(length * length):
                    product[i] = _flush_to_zero(beta * product[i] + (f32(1) - beta) * gram[i])


@CFunction
def step(table: int, sides_table: int, row_count: int, scratch: int, learning_rate: float, step_count: float) -> None:
    for index in range(row_count):
        row = to_table(table + index * ROW_BYTES)
        sides = sides_table + index * SIDES_ROW_BYTES
        size = row[SIZE]
        settings = to_double_pointer(row[SETTINGS])
        beta1 = settings[BETA1]
        beta2 = settings[BETA2]
        parameter = to_pointer(row[PARAMETER])
        gradient = to_pointer(row[GRADIENT])
        mean = to_pointer(row[MEAN])
        square = to_pointer(row[SQUARE])
        for i in range(size):
            mean[i] = _flush_to_zero(f32(beta1) * mean[i] + f32(1 - beta1) * gradient[i])

        first_buffer = scratch
        second_buffer = scratch + 4 * size
        third_buffer = scratch + 8 * size
        rotated_gradient = to_pointer(_rotate(row[GRADIENT], sides, False, third_buffer, first_buffer))
        rotated_mean = to_pointer(_rotate(row[MEAN], sides, False, third_buffer, second_buffer))
        rotated_direction = to_pointer(third_buffer)  # A loop whose arrays overlap would not be vectorized.
        correction = f32(1 / math.sqrt(1 - beta2**step_count))
        epsilon = f32(settings[EPSILON])
        for i in range(size):
            moment = _flush_to_zero(f32(beta2) * square[i] + f32(1 - beta2) * rotated_gradient[i] * rotated_gradient[i])
            square[i] = moment
            rotated_direction[i] = rotated_mean[i] / (math.sqrt(moment) * correction + epsilon)

        direction = to_pointer(_rotate(third_buffer, sides, True, second_buffer, first_buffer))
        decay_factor = f32(1 - learning_rate * settings[DECOUPLED_DECAY])
        step_size = f32(learning_rate / (1 - beta1**step_count))
        for i in range(size):
            parameter[i] = decay_factor * parameter[i] - step_size * direction[i]


@CFunction
def _rotate(source: int, sides_row: int, inverse: int, intermediate: int, out: int) -> int:
    """Rotate ``source`` into the eigenbasis, or with ``inverse`` out of it.

    Returns the result's address, which is ``out``, or ``source`` if neither side has a basis.
    """
    sides = to_table(sides_row)
    row_count = sides[LENGTH]
    column_count = sides[LENGTH + 1]
    if sides[BASIS]:
        result = intermediate if sides[BASIS + 1] else out
        multiply(sides[BASIS], 1 - inverse, source, False, result, row_count, row_count, column_count, False)
        source = result
    if sides[BASIS + 1]:
        multiply(source, False, sides[BASIS + 1], inverse, out, row_count, column_count, column_count, False)
        source = out
    return source


@jit_internal
def _flush_to_zero(x: f32) -> f32:
    """Moments of dead units decay towards subnormal numbers, which are far slower on many CPUs."""
    return f32(0) if abs(x) < f32(1e-30) else x
