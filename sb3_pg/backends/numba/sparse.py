"""A linear layer on one-hot inputs, which looks up the weights of the nonzero inputs and needs no matrix product.

These are C functions that a network's table points to, so they are compiled only for a network that uses them.
"""

import numpy as np
from gymnasium import spaces

from sb3_pg.backends.numba.intrinsics import create_indirect_call, to_pointer
from sb3_pg.jit import CFunction

#: With fewer inputs than this for each nonzero one, the matrix product is as fast.
MIN_INPUTS_PER_NONZERO = 32


def has_sparse_features(space: spaces.Space) -> bool:
    if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return False
    nonzero_count = int(np.prod(space.shape or ()))
    return spaces.flatdim(space) >= MIN_INPUTS_PER_NONZERO * nonzero_count


def compile_kernels() -> tuple[int, int]:
    """The addresses of the forward and the backward kernel."""
    return _forward.link(), _backward.link()


@CFunction
def _forward(
    inputs: int, weight: int, outputs: int, row_count: int, input_size: int, output_size: int, accumulate: int
) -> None:
    """``outputs = inputs @ weight.T``, or with ``accumulate`` ``+=``. Each matrix is a contiguous one's address."""
    if not accumulate:
        for i in range(row_count * output_size):
            to_pointer(outputs)[i] = 0
    for row in range(row_count):
        x = to_pointer(inputs + 4 * row * input_size)
        y = to_pointer(outputs + 4 * row * output_size)
        for i in range(input_size):
            if x[i] != 0:
                for j in range(output_size):
                    y[j] += x[i] * to_pointer(weight)[j * input_size + i]


@CFunction
def _backward(
    inputs: int, grad_weight: int, grad_output: int, row_count: int, input_size: int, output_size: int, accumulate: int
) -> None:
    """``grad_weight = grad_output.T @ inputs``, or with ``accumulate`` ``+=``."""
    if not accumulate:
        for i in range(output_size * input_size):
            to_pointer(grad_weight)[i] = 0
    for row in range(row_count):
        x = to_pointer(inputs + 4 * row * input_size)
        grad_y = to_pointer(grad_output + 4 * row * output_size)
        for i in range(input_size):
            if x[i] != 0:
                for j in range(output_size):
                    to_pointer(grad_weight)[j * input_size + i] += x[i] * grad_y[j]


#: In a kernel: ``call(address, arguments)``, for either of the two.
call = create_indirect_call(_forward.signature)
