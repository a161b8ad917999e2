"""The forward and the backward pass of an MLP, on memory that torch owns.

A network is a table of sizes and addresses, so that one compiled function serves every architecture. Each array is
the address of contiguous rows, or 0 if it is absent. Addresses count bytes, and a float32 takes 4.
"""

import numpy as np

from sb3_pg.backends.distributions import MASKED_LOGIT
from sb3_pg.backends.numba import distribution_kernels, sparse
from sb3_pg.backends.numba.activations import activate
from sb3_pg.backends.numba.gemm import multiply
from sb3_pg.backends.numba.intrinsics import get_address, to_byte_pointer, to_double_pointer, to_pointer, to_table
from sb3_pg.jit import CFunction, jit_without_gil
from sb3_pg.policies.observation_scaling import scale_value

# Entries of a network's table. The first two are also those of a layer's table.
INPUT_SIZE, OUTPUT_SIZE, FIRST_LAYER, LAST_LAYER, SCALING, MAX_ROWS = range(6)
# The tape holds ``MAX_ROWS`` rows of the scaled inputs, and of each hidden layer's outputs and their derivatives.
# ``OUTPUTS`` and ``LOG_PROBS`` are scratch buffers for as many rows. ``LOSS_SUMS`` has Σ weight · log π and Σ entropy.
TAPE, OUTPUTS, LOG_PROBS, LOSS_SUMS = range(6, 10)
# The flat gradient has a Gaussian's ``log_std``, then each weight and bias. Only an actor has a distribution's table.
GRADIENT, DISTRIBUTION = range(10, 12)
#: Whether the backward pass stops after the output layer.
IS_OUTPUT_LAYER_ONLY = 12
NETWORK_ENTRY_COUNT = 13

# Further entries of a layer's table. An offset on the tape is multiplied by the number of rows.
WEIGHT, BIAS, GRADIENT_OFFSET, ACTIVATION, NEGATIVE_SLOPE, INPUT_OFFSET, OUTPUT_OFFSET = range(2, 9)
# The addresses of the kernels in ``sparse.py`` for a layer with one-hot inputs, and otherwise 0.
SPARSE_FORWARD, SPARSE_BACKWARD = range(9, 11)
LAYER_ENTRY_COUNT = 11
LAYER_BYTES = 8 * LAYER_ENTRY_COUNT


def link() -> None:
    """Must be called before any kernel that calls a function of this module."""
    layer_functions = multiply, forward_linear, backward_linear
    for function in (*layer_functions, forward, _backward, mask_logits, differentiate_actor, differentiate_critic):
        function.link()


@CFunction
def forward_linear(layer_table: int, inputs: int, row_count: int, outputs: int) -> None:
    layer = to_table(layer_table)
    input_size = layer[INPUT_SIZE]
    output_size = layer[OUTPUT_SIZE]
    if layer[SPARSE_FORWARD]:
        sparse.call(layer[SPARSE_FORWARD], (inputs, layer[WEIGHT], outputs, row_count, input_size, output_size, 0))
    else:
        multiply(inputs, False, layer[WEIGHT], True, outputs, row_count, input_size, output_size, False)
    if layer[BIAS]:
        bias = to_pointer(layer[BIAS])
        for row in range(row_count):
            y = to_pointer(outputs + 4 * row * output_size)
            for j in range(output_size):
                y[j] += bias[j]


@CFunction
def backward_linear(
    layer_table: int, inputs: int, row_count: int, grad_output: int, gradient: int, grad_input: int, accumulate: int
) -> None:
    """Write the gradients of the weight and the bias, or with ``accumulate`` add them.

    ``grad_input`` is written last, so it may be the same array as ``inputs``.
    """
    layer = to_table(layer_table)
    input_size = layer[INPUT_SIZE]
    output_size = layer[OUTPUT_SIZE]
    grad_weight = gradient + layer[GRADIENT_OFFSET]
    if layer[SPARSE_BACKWARD]:
        arguments = inputs, grad_weight, grad_output, row_count, input_size, output_size, accumulate
        sparse.call(layer[SPARSE_BACKWARD], arguments)
    else:
        multiply(grad_output, True, inputs, False, grad_weight, output_size, row_count, input_size, accumulate)
    if layer[BIAS]:
        grad_bias = to_pointer(grad_weight + 4 * output_size * input_size)
        for row in range(row_count):
            grad_y = to_pointer(grad_output + 4 * row * output_size)
            for j in range(output_size):
                grad_bias[j] = grad_y[j] + (grad_bias[j] if accumulate + row else np.float32(0))
    if grad_input:
        multiply(grad_output, False, layer[WEIGHT], False, grad_input, row_count, output_size, input_size, False)


@CFunction
def forward(network_table: int, inputs: int, row_count: int, outputs: int) -> None:
    """Fill ``outputs`` for at most ``MAX_ROWS`` rows. The tape keeps what the backward pass needs."""
    network = to_table(network_table)
    tape = network[TAPE]
    x = inputs
    if network[SCALING]:
        x = tape
        width = network[INPUT_SIZE]
        affine = to_pointer(network[SCALING])
        for row in range(row_count):
            source = to_pointer(inputs + 4 * row * width)
            target = to_pointer(tape + 4 * row * width)
            for i in range(width):
                target[i] = scale_value(source[i], affine[i], affine[width + i], affine[2 * width + i])
    for layer_table in range(network[FIRST_LAYER], network[LAST_LAYER], LAYER_BYTES):
        layer = to_table(layer_table)
        y = tape + row_count * layer[OUTPUT_OFFSET]
        forward_linear(layer_table, x, row_count, y)
        if layer[ACTIVATION]:
            size = row_count * layer[OUTPUT_SIZE]
            activate(layer[ACTIVATION], (y, size, to_pointer(layer[NEGATIVE_SLOPE])[0]))
        x = y
    forward_linear(network[LAST_LAYER], x, row_count, outputs)


@jit_without_gil
def forward_arrays(network_table: int, inputs: np.ndarray, outputs: np.ndarray) -> bool:
    """``forward`` for any number of rows. False if ``inputs`` has the wrong width."""
    network = to_table(network_table)
    if inputs.shape[1] != network[INPUT_SIZE]:
        return False
    for start in range(0, len(inputs), network[MAX_ROWS]):
        row_count = min(len(inputs) - start, network[MAX_ROWS])
        forward(network_table, get_address(inputs, start), row_count, get_address(outputs, start))
    return True


@CFunction
def _backward(network_table: int, inputs: int, row_count: int, grad_input: int, accumulate: int) -> None:
    """The backward pass of the last ``forward``, from the gradient in ``OUTPUTS``."""
    network = to_table(network_table)
    tape = network[TAPE]
    grad_y = network[OUTPUTS]
    for layer_table in range(network[LAST_LAYER], network[FIRST_LAYER], -LAYER_BYTES):
        layer = to_table(layer_table)
        # A hidden layer's inputs are no longer needed, so their gradient overwrites them.
        x = tape + row_count * layer[INPUT_OFFSET]
        if network[IS_OUTPUT_LAYER_ONLY]:
            backward_linear(layer_table, x, row_count, grad_y, network[GRADIENT], 0, accumulate)
            return
        backward_linear(layer_table, x, row_count, grad_y, network[GRADIENT], x, accumulate)
        grad_y = x
        if to_table(layer_table - LAYER_BYTES)[ACTIVATION]:
            size = row_count * layer[INPUT_SIZE]
            grad_x = to_pointer(x)
            for i in range(size):
                grad_x[i] *= grad_x[size + i]
    first_inputs = tape if network[SCALING] else inputs
    backward_linear(network[FIRST_LAYER], first_inputs, row_count, grad_y, network[GRADIENT], grad_input, accumulate)


@CFunction
def mask_logits(logits: int, masks: int, size: int) -> None:
    """``apply_action_mask`` in place, on ``size`` entries."""
    for i in range(size):
        if not to_byte_pointer(masks)[i]:
            to_pointer(logits)[i] = MASKED_LOGIT


@CFunction
def differentiate_actor(
    network_table: int,
    inputs: int,
    actions: int,
    masks: int,
    weights: int,
    total_row_count: int,
    entropy_weight: float,
    grad_inputs: int,
    accumulate: int,
) -> None:
    """Write the gradient of the actor's loss and ``LOSS_SUMS``, or with ``accumulate`` add to them."""
    network = to_table(network_table)
    distribution = to_table(network[DISTRIBUTION])
    outputs = network[OUTPUTS]
    sums = to_double_pointer(network[LOSS_SUMS])
    if not accumulate:
        sums[0] = 0
        sums[1] = 0
        for i in range(distribution[distribution_kernels.PARAMETER_COUNT]):
            to_pointer(network[GRADIENT])[i] = 0
    for start in range(0, total_row_count, network[MAX_ROWS]):
        row_count = min(total_row_count - start, network[MAX_ROWS])
        input_offset = 4 * start * network[INPUT_SIZE]
        forward(network_table, inputs + input_offset, row_count, outputs)
        if masks:
            mask_logits(outputs, masks + start * network[OUTPUT_SIZE], row_count * network[OUTPUT_SIZE])
        arguments = (
            network[DISTRIBUTION],
            outputs,
            actions + 4 * start * distribution[distribution_kernels.ACTION_SIZE],
            weights + 4 * start,
            row_count,
            entropy_weight,
            network[LOG_PROBS],
            network[GRADIENT],
        )
        sums[1] += distribution_kernels.call(distribution[distribution_kernels.KERNEL], arguments)
        for row in range(row_count):
            sums[0] += np.float64(to_pointer(weights)[start + row]) * to_pointer(network[LOG_PROBS])[row]
        grad_input = grad_inputs + input_offset if grad_inputs else 0
        _backward(network_table, inputs + input_offset, row_count, grad_input, accumulate + start)


@CFunction
def differentiate_critic(
    network_table: int,
    inputs: int,
    targets: int,
    total_row_count: int,
    critic_weight: float,
    value_scale: float,
    grad_inputs: int,
    accumulate: int,
) -> None:
    """Write the gradient of the critic's loss, or with ``accumulate`` add to it."""
    network = to_table(network_table)
    values = to_pointer(network[OUTPUTS])
    for start in range(0, total_row_count, network[MAX_ROWS]):
        row_count = min(total_row_count - start, network[MAX_ROWS])
        input_offset = 4 * start * network[INPUT_SIZE]
        forward(network_table, inputs + input_offset, row_count, network[OUTPUTS])
        for row in range(row_count):
            values[row] = (values[row] - to_pointer(targets)[start + row] / value_scale) * critic_weight
        grad_input = grad_inputs + input_offset if grad_inputs else 0
        _backward(network_table, inputs + input_offset, row_count, grad_input, accumulate + start)
