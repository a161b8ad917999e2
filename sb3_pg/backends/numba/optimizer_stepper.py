"""Steps some parameters as ``policy.optimizer`` would, in that optimizer's own state."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from sb3_pg.backends.gradients import GradientMap
from sb3_pg.backends.numba import optimizer_kernel, soap_kernel
from sb3_pg.backends.optimizer import step_parameters
from sb3_pg.jit import CFunction
from sb3_pg.library_code import is_unmodified
from sb3_pg.policies import soap
from sb3_pg.policies.introspection import is_float32_array

_KERNELS: dict[type, CFunction] = {
    torch.optim.SGD: optimizer_kernel.step_sgd,
    torch.optim.Adam: optimizer_kernel.step_adam,
    torch.optim.AdamW: optimizer_kernel.step_adam,
    torch.optim.RMSprop: optimizer_kernel.step_rmsprop,
    soap.SOAP: soap_kernel.step,
}
#: For each kernel: the column of the table that holds each entry of the optimizer's state.
_STATE_COLUMNS = {
    optimizer_kernel.step_sgd: {},
    optimizer_kernel.step_adam: {
        "exp_avg": optimizer_kernel.MEAN,
        "exp_avg_sq": optimizer_kernel.SQUARE,
        "step": optimizer_kernel.STEP,
    },
    optimizer_kernel.step_rmsprop: {"square_avg": optimizer_kernel.SQUARE, "step": optimizer_kernel.STEP},
    soap_kernel.step: {"mean": optimizer_kernel.MEAN, "square": optimizer_kernel.SQUARE},
}
_UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "momentum", "centered", "differentiable", "capturable")


def _get_kernel(optimizer: Optimizer) -> CFunction | None:
    """The kernel that computes this optimizer's step, if there is one."""
    if type(optimizer) not in _KERNELS or not is_unmodified(optimizer, "step"):
        return None
    # Torch has no public way to list hooks.
    hook_tables = (
        vars(optimizer)["_optimizer_step_pre_hooks"],
        vars(optimizer)["_optimizer_step_post_hooks"],
        vars(torch_optimizer)["_global_optimizer_pre_hooks"],
        vars(torch_optimizer)["_global_optimizer_post_hooks"],
    )
    options = (group.get(name) for group in optimizer.param_groups for name in _UNSUPPORTED_OPTIONS)
    return None if any(hook_tables) or any(options) else _KERNELS[type(optimizer)]


class KernelStepper:
    """Steps along gradients at fixed addresses, in a kernel if there is one and otherwise by ``optimizer.step()``."""

    def __init__(self, optimizer: Optimizer, gradients: GradientMap) -> None:
        self.optimizer = optimizer
        self.gradients = gradients
        self._table = np.zeros((len(gradients), optimizer_kernel.COLUMN_COUNT), np.int64)
        self._settings = np.zeros((len(gradients), 5))
        for row, settings, (parameter, gradient) in zip(self._table, self._settings, gradients.items(), strict=True):
            row[optimizer_kernel.SIZE] = parameter.numel()
            row[optimizer_kernel.PARAMETER] = parameter.data_ptr()
            row[optimizer_kernel.GRADIENT] = gradient.data_ptr()
            row[optimizer_kernel.SETTINGS] = settings.ctypes.data
        #: The address of the table, which has a row for each entry of ``gradients``.
        self.address: int = self._table.ctypes.data
        self._is_soap = False
        #: Whether the kernel has the addresses of the optimizer's state, which most create in their first step.
        self.is_bound = False
        #: Whether a finite gradient gives a finite step, in a kernel that cannot raise.
        self.is_atomic = False

    def compute_norm(self) -> float:
        return optimizer_kernel.compute_gradient_norm(self.address, len(self.gradients))

    def step(self, learning_rate: float) -> None:
        if not (self.is_bound or self.bind()):
            step_parameters(self.optimizer, self._create_aliases(), learning_rate)
        elif self._is_soap:
            self._step_soap(learning_rate)
        else:
            optimizer_kernel.step(self.address, len(self.gradients), learning_rate, 1.0)

    def _step_soap(self, learning_rate: float) -> None:
        step_count = self._states[0]["step"] + 1
        soap_kernel.update_statistics(*self._soap_arguments)
        is_refresh_due = soap.is_refresh_due(step_count, self.optimizer.param_groups[0])
        for state in self._states:
            state["step"] = step_count
            if is_refresh_due:
                soap.refresh_eigenbases(state)
        soap_kernel.step(*self._soap_arguments, learning_rate, step_count)

    def refresh(self) -> None:
        """Unbind if the optimizer's settings or state have been replaced."""
        if not self.is_bound:
            return
        try:
            is_current = self._compute_fingerprint() == self._fingerprint
        except (KeyError, RuntimeError, TypeError):  # An entry that was a tensor no longer is, or the reverse.
            is_current = False
        if not is_current:
            self.is_bound = False
            self.is_atomic = False

    def bind(self) -> bool:
        """Give the kernel the optimizer's settings and the addresses of its state. False if it cannot use them."""
        kernel = _get_kernel(self.optimizer)
        if kernel is None:
            return False
        self._is_soap = kernel is soap_kernel.step
        self._optimizer_state = self.optimizer.state
        columns = _STATE_COLUMNS[kernel]
        self._states: list[dict] = [self.optimizer.state.get(each, {}) if columns else {} for each in self.gradients]
        groups = {parameter: group for group in self.optimizer.param_groups for parameter in group["params"]}
        for row, (parameter, state) in enumerate(zip(self.gradients, self._states, strict=True)):
            for key, column in columns.items():
                size = 1 if key == "step" else parameter.numel()
                if not is_float32_array(state.get(key)) or state[key].numel() != size:
                    return False
                self._table[row, column] = state[key].data_ptr()
            self._settings[row] = self._read_settings(groups[parameter])
        if not self._is_soap:
            self._table[:, optimizer_kernel.KERNEL] = kernel.link()
        elif not self._bind_soap():
            return False
        for parameter, gradient in self._create_aliases().items():
            parameter.grad = gradient
        # Holding the storage keeps every address valid, even if the state is given new tensors.
        self._storage = [tensor.detach() for tensor in self._get_state_tensors()]
        self._fingerprint = self._compute_fingerprint()
        self.is_bound = True
        self.is_atomic = not self._is_soap
        return True

    def _create_aliases(self) -> GradientMap:
        """The gradients' memory in storages of its own, because ``share_memory()`` moves a ``grad``'s storage."""
        return {parameter: torch.from_numpy(gradient.numpy()) for parameter, gradient in self.gradients.items()}

    def _read_settings(self, group: dict) -> list[float]:
        beta1, beta2 = group.get("betas", (0, group.get("alpha", 0)))
        is_decoupled = group.get("decoupled_weight_decay", type(self.optimizer) in (torch.optim.AdamW, soap.SOAP))
        coupled_decay = 0 if is_decoupled else group["weight_decay"]
        decoupled_decay = group["weight_decay"] if is_decoupled else 0
        return [float(value) for value in (beta1, beta2, group.get("eps", 0), coupled_decay, decoupled_decay)]

    def _bind_soap(self) -> bool:
        # The kernel takes one step count and one refresh interval for all parameters.
        if len(self.optimizer.param_groups) > 1 or len({state["step"] for state in self._states}) != 1:
            return False
        soap_kernel.link()
        self._sides = np.zeros((len(self._states), 6), np.int64)
        max_size = int(self._table[:, optimizer_kernel.SIZE].max())
        for sides, state in zip(self._sides, self._states, strict=True):
            row_count = len(state["mean"]) if state["mean"].ndim == 2 else 1
            sides[soap_kernel.LENGTH] = row_count
            sides[soap_kernel.LENGTH + 1] = state["mean"].numel() // row_count
            for side, product in state["products"].items():
                axes = state["axes"][side] = state["axes"][side].contiguous()
                shape = (sides[soap_kernel.LENGTH + side],) * 2
                if not all(is_float32_array(matrix) and matrix.shape == shape for matrix in (product, axes)):
                    return False
                sides[soap_kernel.PRODUCT + side] = product.data_ptr()
                sides[soap_kernel.BASIS + side] = axes.data_ptr()
                max_size = max(max_size, product.numel())
        self._scratch = torch.empty(soap_kernel.SCRATCH_MATRIX_COUNT * max_size, dtype=torch.float32, device="cpu")
        self._soap_arguments = self.address, self._sides.ctypes.data, len(self._states), self._scratch.data_ptr()
        return True

    def _compute_fingerprint(self) -> tuple:
        state = self.optimizer.state
        return (
            [{**group, "lr": None} for group in self.optimizer.param_groups],
            state is self._optimizer_state and list(map(id, state.values())),
            list(map(torch.Tensor.data_ptr, self._get_state_tensors())),
        )

    def _get_state_tensors(self) -> Iterable[torch.Tensor]:
        if not self._is_soap:
            return chain.from_iterable(map(dict.values, self._states))
        return chain.from_iterable(
            (state["mean"], state["square"], *state["products"].values(), *state["axes"].values())
            for state in self._states
        )


class AutogradStepper:
    """Steps along gradients from autograd, in a kernel if it can: ``optimizer.step()`` is a third of an update."""

    #: Actor and critic need one each. There are more only if the policy's code keeps replacing its weights.
    MAX_STEPPERS = 4

    def __init__(self, optimizer: Optimizer, use_kernels: bool) -> None:
        self.optimizer = optimizer
        self._use_kernels = use_kernels
        self._steppers: dict[tuple, KernelStepper] = {}

    @property
    def is_atomic(self) -> bool:
        """Whether this is a built-in optimizer, which turns a finite gradient into a finite step."""
        return _get_kernel(self.optimizer) not in (None, soap_kernel.step)

    def step(self, gradients: GradientMap, learning_rate: float) -> None:
        # The policy's own code has just run, so the parameters are checked on every step.
        has_kernel = self._use_kernels and _get_kernel(self.optimizer) is not None
        if not (has_kernel and all(map(is_float32_array, gradients))):
            step_parameters(self.optimizer, gradients, learning_rate)
            return
        key = tuple((id(parameter), parameter.data_ptr(), parameter.shape) for parameter in gradients)
        if key not in self._steppers:
            if len(self._steppers) >= self.MAX_STEPPERS:
                self._steppers.clear()
            self._steppers[key] = KernelStepper(self.optimizer, {each: torch.empty_like(each) for each in gradients})
        stepper = self._steppers[key]
        stepper.refresh()
        torch._foreach_copy_(list(stepper.gradients.values()), list(gradients.values()))
        stepper.step(learning_rate)
