"""A stack of torch layers, described in the table that the kernels read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from sb3_pg.backends.losses import LossInputs
from sb3_pg.backends.numba import kernel_inputs, passes, sparse
from sb3_pg.backends.numba.activations import compile_kernel
from sb3_pg.backends.numba.distribution_kernels import DistributionKernel
from sb3_pg.data.batch import Samples


class LayerStack:
    """Owns the gradient of its parameters, and the tape. A convolution counts as a linear layer on patches."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        extra_parameters: Sequence[torch.Tensor],
        scaling: torch.Tensor | None,
        max_rows: int,
    ) -> None:
        passes.link()
        parameters = list(extra_parameters)
        layers: list[list[int]] = []
        self._negative_slopes = np.zeros(len(modules), dtype=np.float32)
        for index, module in enumerate(modules):
            if isinstance(module, (nn.Linear, nn.Conv2d)):
                layers.append(_describe_layer(module, sum(parameter.numel() for parameter in parameters)))
                parameters += [module.weight] if module.bias is None else [module.weight, module.bias]
            elif not isinstance(module, nn.Flatten):
                layers[-1][passes.ACTIVATION], self._negative_slopes[index] = compile_kernel(module)
                layers[-1][passes.NEGATIVE_SLOPE] = self._negative_slopes[index:].ctypes.data
        self.input_size = layers[0][passes.INPUT_SIZE]
        self.output_size = layers[-1][passes.OUTPUT_SIZE]
        self._max_rows = max_rows
        self._tape_width = 0 if scaling is None else self.input_size
        for layer, next_layer in pairwise(layers):
            layer[passes.OUTPUT_OFFSET] = 4 * self._tape_width
            next_layer[passes.INPUT_OFFSET] = 4 * self._tape_width
            self._tape_width += 2 * layer[passes.OUTPUT_SIZE]
        self.layers = np.array(layers, dtype=np.int64)

        self._table = np.zeros(passes.NETWORK_ENTRY_COUNT, np.int64)
        self._table[passes.INPUT_SIZE] = self.input_size
        self._table[passes.OUTPUT_SIZE] = self.output_size
        self._table[passes.FIRST_LAYER] = self.layers[0].ctypes.data
        self._table[passes.LAST_LAYER] = self.layers[-1].ctypes.data
        self._table[passes.SCALING] = 0 if scaling is None else scaling.data_ptr()
        self._table[passes.MAX_ROWS] = max_rows
        # Holding the storage keeps every address valid, even if a parameter is given new data.
        self._storage = [tensor.detach() for tensor in (*parameters, scaling) if tensor is not None]
        self._sizes = [parameter.numel() for parameter in parameters]
        self._allocate_buffers()
        parts = torch.from_numpy(self.flat_gradient).zero_().split(self._sizes)
        self.gradients: dict = {p: part.view_as(p) for p, part in zip(parameters, parts, strict=True)}

    def _allocate_buffers(self) -> None:
        sizes = {
            passes.TAPE: self._max_rows * self._tape_width,
            passes.OUTPUTS: self._max_rows * self.output_size,
            passes.LOG_PROBS: self._max_rows + self.output_size,
            passes.GRADIENT: sum(self._sizes),
        }
        # Torch aligns its memory to cache lines, and NumPy does not.
        self._buffers = {entry: torch.empty(size, dtype=torch.float32, device="cpu") for entry, size in sizes.items()}
        self.flat_gradient = self._buffers[passes.GRADIENT].numpy()
        #: After ``differentiate_actor``: Σ weight · log π and Σ entropy.
        self.loss_sums = np.zeros(2)
        self._table = self._table.copy()
        self._table[passes.LOSS_SUMS] = self.loss_sums.ctypes.data
        for entry, buffer in self._buffers.items():
            self._table[entry] = buffer.data_ptr()
        #: The address of the network's table.
        self.address: int = self._table.ctypes.data

    def set_distribution(self, distribution: DistributionKernel) -> None:
        """Make it an actor."""
        self.distribution = distribution
        self._table[passes.DISTRIBUTION] = distribution.table.ctypes.data

    def use_sparse_inputs(self) -> None:
        """Make the first layer look up the weights of its nonzero inputs. The result is the same for any input."""
        self.layers[0, [passes.SPARSE_FORWARD, passes.SPARSE_BACKWARD]] = sparse.compile_kernels()

    @contextmanager
    def skip_hidden_gradients(self) -> Iterator[None]:
        """Inside the block, the backward pass writes the output layer's gradient only."""
        try:
            self._table[passes.IS_OUTPUT_LAYER_ONLY] = True
            yield
        finally:
            self._table[passes.IS_OUTPUT_LAYER_ONLY] = False

    def clone(self) -> "LayerStack":
        """The same weights with a tape and a flat gradient of its own, for another thread."""
        clone = copy(self)
        clone._allocate_buffers()  # noqa: SLF001
        return clone

    def copy_gradients(self, parameters: Sequence[torch.Tensor]) -> dict:
        """Copies of the gradients of those parameters that belong to this stack."""
        return {parameter: self.gradients[parameter].clone() for parameter in parameters if parameter in self.gradients}

    def validate_inputs(self, inputs: np.ndarray) -> np.ndarray:
        if inputs.ndim != 2 or inputs.shape[1] != self.input_size:
            raise ValueError(f"The network takes {self.input_size} inputs per row, but got shape {inputs.shape}.")
        return inputs

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """``inputs`` must be contiguous and float32, as in the next two methods."""
        outputs = np.empty((len(inputs), self.output_size), np.float32)
        if inputs.ndim != 2 or not passes.forward_arrays(self.address, inputs, outputs):
            self.validate_inputs(inputs)
        return outputs

    def differentiate_actor(
        self, inputs: np.ndarray, samples: Samples, loss_inputs: LossInputs, grad_inputs: np.ndarray, accumulate: bool
    ) -> None:
        """Write the gradient and ``loss_sums``, or add to them. ``grad_inputs`` is filled unless it is empty."""
        row_count = len(self.validate_inputs(inputs))
        actions = self.distribution.validate_actions(samples.actions, row_count)
        masks = kernel_inputs.to_masks(samples.masks, row_count, self.output_size)
        weights = kernel_inputs.to_vector(loss_inputs.weights, row_count)
        entropy_weight = loss_inputs.entropy_weight
        passes.differentiate_actor(
            self.address, inputs, actions, masks, weights, row_count, entropy_weight, grad_inputs, accumulate
        )

    def differentiate_critic(
        self, inputs: np.ndarray, loss_inputs: LossInputs, sample_count: int, grad_inputs: np.ndarray, accumulate: bool
    ) -> None:
        """The same for the critic's loss. ``inputs`` may be a part of the ``sample_count`` rows that it averages."""
        row_count = len(self.validate_inputs(inputs))
        targets = kernel_inputs.to_vector(loss_inputs.targets, row_count)
        weight = loss_inputs.get_critic_weight(sample_count)
        passes.differentiate_critic(
            self.address, inputs, targets, row_count, weight, loss_inputs.value_scale, grad_inputs, accumulate
        )


def _describe_layer(module: nn.Linear | nn.Conv2d, gradient_index: int) -> list[int]:
    """``gradient_index`` is where the layer's part of the flat gradient starts."""
    layer = [0] * passes.LAYER_ENTRY_COUNT
    layer[passes.INPUT_SIZE] = module.weight.shape[1:].numel()
    layer[passes.OUTPUT_SIZE] = len(module.weight)
    layer[passes.WEIGHT] = module.weight.data_ptr()
    layer[passes.BIAS] = 0 if module.bias is None else module.bias.data_ptr()
    layer[passes.GRADIENT_OFFSET] = 4 * gradient_index
    return layer
