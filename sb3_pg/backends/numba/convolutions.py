"""SB3's ``NatureCNN`` in kernels. A convolution is a linear layer on patches of its input (im2col).

Between layers, a row holds an image in channels-last order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from sb3_pg.backends.gradients import GradientMap
from sb3_pg.backends.numba import passes, threads
from sb3_pg.backends.numba.intrinsics import get_address, to_index_pointer, to_pointer
from sb3_pg.backends.numba.layer_stack import LayerStack
from sb3_pg.backends.numba.passes import INPUT_SIZE, OUTPUT_SIZE
from sb3_pg.jit import jit_internal, jit_without_gil

#: About this many patches are gathered at a time, so that they stay in the cache.
PATCH_BLOCK_SIZE = 256


class ConvolutionExtractor:
    def __init__(self, layers: Sequence[nn.Module], shape: tuple[int, ...], max_pixel_value: float) -> None:
        self._stack = LayerStack(layers, [], None, 1)
        self._shape = shape
        self._max_pixel_value = np.float32(max_pixel_value)
        #: For each layer: the index, in a row of its input, of each entry of each patch.
        self._patch_indices: list[np.ndarray] = []
        image = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
        for layer in layers:
            if isinstance(layer, nn.Conv2d):
                windows = sliding_window_view(image, tuple(layer.weight.shape[2:]), (1, 2))
                windows = windows[:, :: layer.stride[0], :: layer.stride[1]].transpose(1, 2, 0, 3, 4)
                height, width = windows.shape[:2]
                channels = len(layer.weight)
                self._patch_indices.append(np.array(windows.reshape(height * width, -1), order="C"))
                image = np.arange(height * width * channels, dtype=np.uint32).reshape(height, width, -1)
                image = image.transpose(2, 0, 1)
        self._patch_indices.append(np.array(image.reshape(1, -1), order="C"))
        self._layers = list(zip(self._stack.layers, self._patch_indices, strict=True))
        self.has_matching_shapes = all(layer[INPUT_SIZE] == indices.shape[1] for layer, indices in self._layers)
        #: The number of multiplications for one row.
        self.row_cost = int(sum(indices.size * layer[OUTPUT_SIZE] for layer, indices in self._layers))

    def extract_features(self, obs: Any) -> np.ndarray:
        return self._forward(obs)[-1]

    def extract_with_backward(self, obs: Any) -> tuple[np.ndarray, Callable[[np.ndarray, list], GradientMap]]:
        blocks = threads.split_into_blocks(len(obs), threads.compute_block_size(self.row_cost, 32))
        tapes = list(threads.map_in_threads(lambda rows: self._forward(obs[rows]), blocks))

        def backward(grad_output: np.ndarray, parameters: list) -> GradientMap:
            parts = threads.map_in_threads(
                lambda rows: self._backward(tapes[blocks.index(rows)], grad_output[rows]), blocks
            )
            self._stack.flat_gradient[:] = sum(parts)
            return self._stack.copy_gradients(parameters)

        return np.concatenate([tape[-1] for tape in tapes]), backward

    def _forward(self, obs: np.ndarray) -> list[np.ndarray]:
        """The input of every layer, and then the features."""
        if obs.shape[1:] != self._shape:
            raise ValueError(f"The network takes images of shape {self._shape}, but got {obs.shape[1:]}.")
        tape = [np.divide(obs.reshape(len(obs), -1), self._max_pixel_value, dtype=np.float32, order="C")]
        for layer, indices in self._layers:
            outputs = np.empty((len(obs), len(indices) * layer[OUTPUT_SIZE]), np.float32)
            _forward_convolution(layer, indices, tape[-1], _allocate_patches(indices, len(obs)), outputs)
            tape.append(outputs)
        return tape

    def _backward(self, tape: list[np.ndarray], grad_output: np.ndarray) -> np.ndarray:
        gradient = np.empty_like(self._stack.flat_gradient)
        for index, (layer, indices) in reversed(list(enumerate(self._layers))):
            grad_input = np.zeros_like(tape[index][: None if index else 0])  # The image needs no gradient.
            patches = _allocate_patches(indices, len(grad_output))
            x, y = tape[index : index + 2]
            _backward_convolution(layer, indices, x, patches, y, grad_output, gradient, grad_input)
            grad_output = grad_input
        return gradient


def _allocate_patches(indices: np.ndarray, row_count: int) -> np.ndarray:
    """A scratch buffer for the patches of a block of rows."""
    block_size = min(row_count, max(1, PATCH_BLOCK_SIZE // len(indices)))
    return np.empty((block_size, *indices.shape), np.float32)


@jit_internal
def _gather_patches(x: np.ndarray, start: int, stop: int, indices: np.ndarray, patches: np.ndarray) -> None:
    for row in range(start, stop):
        source = to_pointer(get_address(x, row))
        target = to_pointer(get_address(patches, row - start))
        for i in range(indices.size):
            target[i] = source[to_index_pointer(get_address(indices, 0))[i]]


@jit_without_gil
def _forward_convolution(
    layer: np.ndarray, indices: np.ndarray, x: np.ndarray, patches: np.ndarray, y: np.ndarray
) -> None:
    """Fill ``y`` with the outputs of the layer and the ReLU after it."""
    for start in range(0, len(x), len(patches)):
        stop = min(start + len(patches), len(x))
        _gather_patches(x, start, stop, indices, patches)
        patch_count = (stop - start) * len(indices)
        passes.forward_linear(get_address(layer, 0), get_address(patches, 0), patch_count, get_address(y, start))
    outputs = to_pointer(get_address(y, 0))
    for i in range(y.size):
        outputs[i] = np.float32(0) if outputs[i] < 0 else outputs[i]


@jit_without_gil
def _backward_convolution(
    layer: np.ndarray,
    indices: np.ndarray,
    x: np.ndarray,
    patches: np.ndarray,
    y: np.ndarray,
    grad_output: np.ndarray,
    gradient: np.ndarray,
    grad_input: np.ndarray,
) -> None:
    """Write the layer's part of ``gradient``, and add the gradient of ``x`` to ``grad_input`` unless that is empty."""
    outputs = to_pointer(get_address(y, 0))
    grad_y = to_pointer(get_address(grad_output, 0))
    for i in range(y.size):
        grad_y[i] = grad_y[i] if outputs[i] > 0 else np.float32(0)
    for start in range(0, len(x), len(patches)):
        stop = min(start + len(patches), len(x))
        _gather_patches(x, start, stop, indices, patches)
        passes.backward_linear(
            get_address(layer, 0),
            get_address(patches, 0),
            (stop - start) * len(indices),
            get_address(grad_output, start),
            get_address(gradient, 0),
            get_address(patches, 0) if len(grad_input) else 0,
            start,
        )
        for row in range(start, min(stop, len(grad_input))):
            source = to_pointer(get_address(patches, row - start))
            target = to_pointer(get_address(grad_input, row))
            for i in range(indices.size):
                target[to_index_pointer(get_address(indices, 0))[i]] += source[i]
