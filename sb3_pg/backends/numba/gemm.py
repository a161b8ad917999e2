"""The matrix product (GEMM) that all kernels use.

BLAS is made for large matrices. On those of a small network it can spend most of its time on packing them, and
it starts threads of its own, whose number changes how sums are rounded.
"""

import numpy as np
from numba.core.codegen import get_host_cpu_features

from sb3_pg.backends.numba import intrinsics
from sb3_pg.backends.numba.intrinsics import to_pointer
from sb3_pg.jit import CFunction, jit_inline

#: The widths of the two microkernels' tiles, whose accumulators fill about half of the CPU's registers.
WIDE, NARROW = (64, 16) if "+avx512f" in get_host_cpu_features() else (16, 8)
#: A panel of ``b`` with this many rows fits in the L1 cache.
PANEL_DEPTH = 128
#: With at most this many rows in ``a``, packing ``b`` costs more than it saves.
MAX_UNPACKED_ROWS = 16

_multiply_wide_tile = intrinsics.create_microkernel(4, WIDE)
_multiply_narrow_tile = intrinsics.create_microkernel(8, NARROW)
_allocate_panel = intrinsics.create_stack_allocator(PANEL_DEPTH * WIDE)
_allocate_edge_tile = intrinsics.create_stack_allocator(8 * NARROW)


@CFunction
def multiply(
    a: int, is_a_transposed: int, b: int, is_b_transposed: int, out: int, m: int, k: int, n: int, accumulate: int
) -> None:
    """``out = a @ b``, or with ``accumulate`` ``+=``, for the addresses of contiguous float32 matrices.

    ``a`` is m×k and ``b`` is k×n. The memory of a transposed one holds its columns instead of its rows.
    """
    a_row_stride = 4 if is_a_transposed else 4 * k
    a_column_stride = 4 * m if is_a_transposed else 4
    b_row_stride = 4 if is_b_transposed else 4 * n
    b_column_stride = 4 * k if is_b_transposed else 4
    if a_column_stride == b_row_stride == 4 and (m <= MAX_UNPACKED_ROWS or n <= 2):
        _compute_dot_products(a, a_row_stride, b, b_column_stride, out, (m, k, n), accumulate)
        return
    if b_column_stride == 4 and (m == 1 or k == 1):
        _combine_rows(a, b, b_row_stride, out, (m, k, n), accumulate)
        return
    panel = _allocate_panel()
    edge_tile = _allocate_edge_tile()
    column = 0
    while column < n:
        width = WIDE if n - column >= WIDE else NARROW
        column_count = width if n - column >= width else n - column
        for k_start in range(0, k, PANEL_DEPTH):
            depth = PANEL_DEPTH if k - k_start > PANEL_DEPTH else k - k_start
            should_add = accumulate + k_start > 0
            b_block = b + k_start * b_row_stride + column * b_column_stride
            b_stride = b_row_stride
            if b_column_stride != 4 or column_count < width or (n > WIDE and m > MAX_UNPACKED_ROWS):
                _pack_panel(b_block, b_row_stride, b_column_stride, depth, column_count, panel, width)
                b_block = panel
                b_stride = 4 * width
            for row in range(0, m, 4 if width == WIDE else 8):
                a_block = a + k_start * a_column_stride + row * a_row_stride
                operands = (a_block, a_row_stride, a_column_stride, b_block, b_stride, m - row, depth)
                tile = out + 4 * (row * n + column)
                if width == WIDE:
                    _multiply_wide_tile(operands, tile, 4 * n, should_add)
                elif column_count == width:
                    _multiply_narrow_tile(operands, tile, 4 * n, should_add)
                else:  # A whole tile would write beyond the last column of ``out``.
                    _multiply_narrow_tile(operands, edge_tile, 4 * NARROW, False)
                    for j in range(column_count):
                        for i in range(8 if m - row > 8 else m - row):
                            previous = to_pointer(tile)[i * n + j] if should_add else np.float32(0)
                            to_pointer(tile)[i * n + j] = previous + to_pointer(edge_tile)[i * NARROW + j]
        column += width


@jit_inline
def _pack_panel(
    source: int, row_stride: int, column_stride: int, row_count: int, column_count: int, panel: int, width: int
) -> None:
    """Copy a block of a matrix into contiguous rows, padded with zeros to ``width``."""
    if column_count < width:
        for i in range(row_count * width):
            to_pointer(panel)[i] = 0
    for row in range(row_count):
        source_row = to_pointer(source + row * row_stride)
        panel_row = to_pointer(panel + 4 * row * width)
        for j in range(column_count):
            panel_row[j] = source_row[j * (column_stride >> 2)]


@jit_inline
def _combine_rows(a: int, b: int, b_row_stride: int, out: int, sizes: tuple, accumulate: int) -> None:
    """For a vector ``a`` and contiguous rows of ``b``, as in the backward pass of one sample."""
    m, k, n = sizes
    for row in range(m):
        y = to_pointer(out + 4 * row * n)
        for i in range(k):
            factor = to_pointer(a)[row + i]  # One of the two is 0.
            x = to_pointer(b + i * b_row_stride)
            for j in range(n):
                y[j] = factor * x[j] + (y[j] if accumulate + i else np.float32(0))


@jit_inline
def _compute_dot_products(
    a: int, a_row_stride: int, b: int, b_column_stride: int, out: int, sizes: tuple, accumulate: int
) -> None:
    """For contiguous rows of ``a`` and contiguous columns of ``b``. Four columns share each pass over a row."""
    m, k, n = sizes
    for j in range(0, n, 4):
        remaining = n - j
        first_column = b + j * b_column_stride
        b0 = to_pointer(first_column)
        b1 = to_pointer(first_column + b_column_stride * (remaining > 1))
        b2 = to_pointer(first_column + 2 * b_column_stride * (remaining > 2))
        b3 = to_pointer(first_column + 3 * b_column_stride * (remaining > 3))
        for row in range(m):
            x = to_pointer(a + row * a_row_stride)
            y = to_pointer(out + 4 * (row * n + j))
            sum0 = sum1 = sum2 = sum3 = np.float32(0)
            for i in range(k):
                sum0 += x[i] * b0[i]
                sum1 += x[i] * b1[i]
                sum2 += x[i] * b2[i]
                sum3 += x[i] * b3[i]
            for i in range(4):
                if i < remaining:
                    y[i] = (sum0, sum1, sum2, sum3)[i] + (y[i] if accumulate else np.float32(0))
