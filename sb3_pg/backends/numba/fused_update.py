"""Calls the one fused kernel. A parity test compares it with ``PolicyUpdater``'s own steps."""

import math
from collections.abc import Callable

import numpy as np

from sb3_pg.backends.base import LossValues
from sb3_pg.backends.gradients import NON_FINITE_GRADIENT
from sb3_pg.backends.losses import LossInputs
from sb3_pg.backends.numba import fused
from sb3_pg.backends.numba.kernel_inputs import EMPTY_MASKS, EMPTY_VECTOR, to_masks
from sb3_pg.backends.numba.layer_stack import LayerStack
from sb3_pg.backends.numba.optimizer_stepper import KernelStepper
from sb3_pg.data.batch import Samples
from sb3_pg.data.observations import Observations, cast_to_float32
from sb3_pg.policies.output_scaling import ActionScaler


class NumbaFusedUpdate:
    """A ``FusedUpdate``. On a few rows, calling each kernel from Python costs more than its work.

    :param stacks: The actor's layers and the critic's.
    :param steppers: Their optimizer steppers, in the same order.
    :param max_minibatch_size: A larger minibatch is better spread over threads.
    :param chunk_size: The most rows to turn into features at once.
    """

    def __init__(
        self,
        stacks: tuple[LayerStack, LayerStack],
        steppers: tuple[KernelStepper, KernelStepper],
        flatten: Callable[[Observations], np.ndarray],
        action_scaler: ActionScaler,
        max_minibatch_size: int,
        chunk_size: int,
    ) -> None:
        self._actor, self._critic = stacks
        self._actor_stepper, self._critic_stepper = steppers
        self._flatten = flatten
        self._action_scaler = action_scaler  # It owns the memory that the next table points to.
        self._scaler_table = _create_scaler_table(action_scaler, self._actor_stepper)
        self._table = np.zeros(9, np.int64)
        self._table[[fused.ACTOR, fused.CRITIC]] = self._actor.address, self._critic.address
        self._table[[fused.ACTOR_OPTIMIZER, fused.CRITIC_OPTIMIZER]] = [each.address for each in steppers]
        self._table[[fused.ACTOR_ROW_COUNT, fused.CRITIC_ROW_COUNT]] = [len(each.gradients) for each in steppers]
        self._table[[fused.SCALER, fused.SCALER_ROW_COUNT]] = self._scaler_table.ctypes.data, len(self._scaler_table)
        #: The address of the table, once the kernels are linked.
        self._address = 0
        self._max_minibatch_size = max_minibatch_size
        self._chunk_size = chunk_size

    def supports(self, loss_inputs: LossInputs, minibatch_size: int) -> bool:
        if loss_inputs.extra_loss is not None or loss_inputs.weights is None:
            return False
        if minibatch_size > self._max_minibatch_size:
            return False
        actor = self._actor_stepper
        critic = self._critic_stepper
        if not ((actor.is_bound or actor.bind()) and actor.is_atomic):
            return False
        return loss_inputs.targets is None or critic.is_bound or critic.bind()

    def run(
        self,
        samples: Samples,
        loss_inputs: LossInputs,
        minibatch_size: int,
        learning_rates: tuple[float, float],
        max_grad_norm: float,
    ) -> LossValues:
        row_count = len(samples.actions)
        if row_count > self._chunk_size:
            return self._run_in_chunks(samples, loss_inputs, minibatch_size, learning_rates, max_grad_norm)
        actor = self._actor
        inputs = self._flatten(samples.observations)
        actions = cast_to_float32(samples.actions)
        if inputs.shape != (row_count, actor.input_size) or actions.size != row_count * actor.distribution.action_size:
            actor.distribution.validate_actions(actions, len(actor.validate_inputs(inputs)))
        weights = cast_to_float32(loss_inputs.weights)
        value_weights = EMPTY_VECTOR
        if loss_inputs.value_weights is not None:
            value_weights = cast_to_float32(loss_inputs.value_weights)
            weights = weights.copy()  # The kernel writes to them.
        objective, entropy, is_finite = fused.update_minibatches(
            self._address or self._link(),
            inputs,
            actions,
            EMPTY_MASKS if samples.masks is None else to_masks(samples.masks, row_count, actor.output_size),
            weights,
            EMPTY_VECTOR if loss_inputs.targets is None else cast_to_float32(loss_inputs.targets),
            value_weights,
            minibatch_size,
            loss_inputs.entropy_weight,
            loss_inputs.critic_weight or 0.0,
            loss_inputs.value_scale,
            float(max_grad_norm),
            learning_rates[0],
            learning_rates[1],
        )
        if not is_finite:
            raise ValueError(NON_FINITE_GRADIENT)
        return LossValues(-objective, entropy / ((row_count - 1) // minibatch_size + 1))

    def _run_in_chunks(
        self,
        samples: Samples,
        loss_inputs: LossInputs,
        minibatch_size: int,
        learning_rates: tuple[float, float],
        max_grad_norm: float,
    ) -> LossValues:
        chunk_size = self._chunk_size // minibatch_size * minibatch_size
        policy_loss = 0.0
        entropy = 0.0
        for start in range(0, len(samples), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = samples.select(rows)
            losses = self.run(chunk, loss_inputs.select(rows), minibatch_size, learning_rates, max_grad_norm)
            policy_loss += losses.policy_loss
            entropy += losses.mean_entropy * math.ceil(len(chunk) / minibatch_size)
        return LossValues(policy_loss, entropy / math.ceil(len(samples) / minibatch_size))

    def _link(self) -> int:
        """Not in the constructor, since a run that never fuses its updates should not compile these kernels."""
        fused.link()
        if len(self._scaler_table):
            self._table[fused.SCALER_KERNEL] = fused.apply_action_scale.link()
        self._address = self._table.ctypes.data
        return self._address


def _create_scaler_table(action_scaler: ActionScaler, stepper: KernelStepper) -> np.ndarray:
    rows = []
    for parameter, *arrays in action_scaler.parameters:
        if parameter in stepper.gradients:
            addresses = [array.ctypes.data for array in arrays]
            rows.append([parameter.numel(), parameter.data_ptr(), stepper.gradients[parameter].data_ptr(), *addresses])
    return np.array(rows, np.int64).reshape(-1, 6)
