"""Fused kernels. On a few rows, calling each kernel from Python costs more than its work."""

import ctypes
import math

import numpy as np
from numba import types

from sb3_pg.backends.distributions import select_category
from sb3_pg.backends.numba import optimizer_kernel, passes
from sb3_pg.backends.numba.intrinsics import create_indirect_call, get_address, to_double_pointer, to_pointer, to_table
from sb3_pg.backends.numba.passes import BIAS, INPUT_SIZE, LAST_LAYER, LOSS_SUMS, MAX_ROWS, OUTPUT_SIZE, OUTPUTS, WEIGHT
from sb3_pg.jit import CFunction, jit_without_allocation

# Entries of the update's table: the two networks' tables, and each optimizer's table with its number of rows.
ACTOR, CRITIC, ACTOR_OPTIMIZER, ACTOR_ROW_COUNT, CRITIC_OPTIMIZER, CRITIC_ROW_COUNT = range(6)
# The table of ``ActionScaler``, its number of rows, and the address of ``apply_action_scale`` or else 0.
SCALER, SCALER_ROW_COUNT, SCALER_KERNEL = range(6, 9)
# Columns of the table of ``ActionScaler``, which has a row for each parameter.
SIZE, PARAMETER, GRADIENT, SCALE, OFFSET, PREVIOUS = range(6)
SCALER_ROW_BYTES = 8 * 6
# What ``apply_action_scale`` does.
SCALE_GRADIENTS, ENTER, EXIT = range(3)

_next_double = create_indirect_call(types.float64(types.int64))


def link() -> None:
    """Must be called before ``update_minibatches``."""
    for function in (optimizer_kernel.compute_gradient_norm, optimizer_kernel.step, _scale_output_layer):
        function.link()


def get_rng_addresses(rng: np.random.Generator) -> tuple[int, int]:
    """The addresses through which a kernel draws the numbers that ``rng.random`` would give."""
    interface = rng.bit_generator.ctypes
    return ctypes.cast(interface.next_double, ctypes.c_void_p).value or 0, interface.state_address


@jit_without_allocation
def sample_discrete_actions(
    network_table: int, next_double: int, state: int, inputs: np.ndarray, masks: np.ndarray, actions: np.ndarray
) -> bool:
    """Fill ``actions`` from one softmax. ``masks`` may be empty. False for a wrong shape or a non-finite logit."""
    network = to_table(network_table)
    size = network[OUTPUT_SIZE]
    if inputs.shape[1] != network[INPUT_SIZE]:
        return False
    if len(masks) and (len(masks) != len(inputs) or masks.shape[1] != size):
        return False
    for start in range(0, len(inputs), network[MAX_ROWS]):
        row_count = min(len(inputs) - start, network[MAX_ROWS])
        passes.forward(network_table, get_address(inputs, start), row_count, network[OUTPUTS])
        if len(masks):
            passes.mask_logits(network[OUTPUTS], get_address(masks, start), row_count * size)
        for row in range(row_count):
            logits = to_pointer(network[OUTPUTS] + 4 * row * size)
            action = select_category(logits, size, _next_double(next_double, (state,)))
            if action < 0:
                return False
            actions[start + row] = action
    return True


@jit_without_allocation
def predict_batch_values(
    network_table: int, inputs: np.ndarray, last_inputs: np.ndarray, values: np.ndarray, last_values: np.ndarray
) -> bool:
    """Fill the critic's values of two arrays of inputs. False for a wrong shape or too many rows."""
    network = to_table(network_table)
    if inputs.shape[1] != network[INPUT_SIZE] or last_inputs.shape[1] != network[INPUT_SIZE]:
        return False
    if len(inputs) > network[MAX_ROWS] or len(last_inputs) > network[MAX_ROWS] or network[OUTPUT_SIZE] != 1:
        return False
    passes.forward(network_table, get_address(inputs, 0), len(inputs), get_address(values, 0))
    passes.forward(network_table, get_address(last_inputs, 0), len(last_inputs), get_address(last_values, 0))
    return True


@jit_without_allocation
def update_minibatches(
    update_table: int,
    inputs: np.ndarray,
    actions: np.ndarray,
    masks: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    value_weights: np.ndarray,
    minibatch_size: int,
    entropy_weight: float,
    critic_weight: float,
    value_scale: float,
    max_norm: float,
    actor_learning_rate: float,
    critic_learning_rate: float,
) -> tuple[float, float, bool]:
    """Sequential minibatch updates, as in ``PolicyUpdater``. An absent array is empty.

    Returns the sums of the objectives and of the mean entropies, and whether every gradient was finite.
    """
    table = to_table(update_table)
    critic = to_table(table[CRITIC])
    loss_sums = to_double_pointer(to_table(table[ACTOR])[LOSS_SUMS])
    objective = 0.0
    entropy = 0.0
    is_finite = True
    _scale_output_layer(critic[LAST_LAYER], 1 / value_scale)
    for start in range(0, len(inputs), minibatch_size):
        row_count = min(len(inputs) - start, minibatch_size)
        x = get_address(inputs, start)
        if len(value_weights):
            for row in range(start, start + row_count):
                passes.forward(table[CRITIC], get_address(inputs, row), 1, critic[OUTPUTS])
                weights[row] -= value_weights[row] * value_scale * to_pointer(critic[OUTPUTS])[0]

        passes.differentiate_actor(
            table[ACTOR],
            x,
            get_address(actions, start),
            get_address(masks, start),
            get_address(weights, start),
            row_count,
            entropy_weight,
            0,
            False,
        )
        objective += loss_sums[0]
        entropy += loss_sums[1] / row_count
        if table[SCALER_KERNEL]:
            _call_scaler(table[SCALER_KERNEL], (update_table, SCALE_GRADIENTS))
        actor_norm = optimizer_kernel.compute_gradient_norm(table[ACTOR_OPTIMIZER], table[ACTOR_ROW_COUNT])
        critic_norm = 0.0
        if len(targets):
            weight = critic_weight or 1 / row_count
            y = get_address(targets, start)
            passes.differentiate_critic(table[CRITIC], x, y, row_count, weight, value_scale, 0, False)
            critic_norm = optimizer_kernel.compute_gradient_norm(table[CRITIC_OPTIMIZER], table[CRITIC_ROW_COUNT])
        if not math.isfinite(actor_norm + critic_norm):
            is_finite = False
            break

        if table[SCALER_KERNEL]:
            _call_scaler(table[SCALER_KERNEL], (update_table, ENTER))
        clip_factor = max_norm / (actor_norm + 1e-6)
        optimizer_kernel.step(table[ACTOR_OPTIMIZER], table[ACTOR_ROW_COUNT], actor_learning_rate, clip_factor)
        if table[SCALER_KERNEL]:
            _call_scaler(table[SCALER_KERNEL], (update_table, EXIT))
        if len(targets):
            clip_factor = max_norm / (critic_norm + 1e-6)
            optimizer_kernel.step(table[CRITIC_OPTIMIZER], table[CRITIC_ROW_COUNT], critic_learning_rate, clip_factor)
    _scale_output_layer(critic[LAST_LAYER], value_scale)
    return objective, entropy, is_finite


@CFunction
def _scale_output_layer(layer_table: int, factor: float) -> None:
    """What ``ValueScaler`` does to the critic's output layer."""
    layer = to_table(layer_table)
    for i in range(layer[INPUT_SIZE]):
        to_pointer(layer[WEIGHT])[i] *= factor
    if layer[BIAS]:
        to_pointer(layer[BIAS])[0] *= factor


@CFunction
def apply_action_scale(update_table: int, operation: int) -> None:
    """``ActionScaler``'s ``scale_gradients``, ``__enter__`` or ``__exit__``."""
    table = to_table(update_table)
    for index in range(table[SCALER_ROW_COUNT]):
        row = to_table(table[SCALER] + index * SCALER_ROW_BYTES)
        weights = to_pointer(row[PARAMETER])
        previous = to_pointer(row[PREVIOUS])
        for i in range(row[SIZE]):
            scale = to_pointer(row[SCALE])[i]
            offset = to_pointer(row[OFFSET])[i]
            if operation == SCALE_GRADIENTS:
                to_pointer(row[GRADIENT])[i] *= scale
            elif operation == ENTER:
                previous[i] = weights[i]
                weights[i] = (previous[i] - offset) / scale
            else:
                weights[i] = previous[i] + scale * (weights[i] - (previous[i] - offset) / scale)


_call_scaler = create_indirect_call(apply_action_scale.signature)
