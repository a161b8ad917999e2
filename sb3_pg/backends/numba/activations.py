"""The activation functions. Each overwrites ``size`` values, and stores their derivatives directly after them."""

import math

import numpy as np
from torch import nn

from sb3_pg.backends.numba.intrinsics import create_indirect_call, to_pointer
from sb3_pg.jit import CFunction, jit_inline
from sb3_pg.policies.activation import MarkedReLU

f32 = np.float32
ONE = f32(1)
HALF = f32(0.5)


def is_supported(module: nn.Module) -> bool:
    return type(module) is nn.Identity or (
        type(module) in _KERNELS and getattr(module, "approximate", "none") == "none"
    )


def compile_kernel(module: nn.Module) -> tuple[int, float]:
    """The address of a supported activation's kernel, or 0 for the identity, and its negative slope."""
    if type(module) is nn.Identity:
        return 0, 0.0
    negative_slope = 0.0
    if type(module) is nn.LeakyReLU:
        negative_slope = module.negative_slope
    elif type(module) is nn.ELU:
        negative_slope = module.alpha
    return _KERNELS[type(module)].link(), negative_slope


def _compute_tanh_coefficients(depth: int = 14) -> tuple[tuple, tuple]:
    """P and Q in tanh x ≈ x·P(x²)/Q(x²), from the continued fraction x/(1 + x²/(3 + x²/(5 + …)))."""
    square = np.polynomial.Polynomial([0, 1])
    p = square**0
    q = square**0 * (2 * depth - 1)
    for odd in range(2 * depth - 3, 0, -2):
        denominator = odd * q + square * p
        p = q
        q = denominator
    return tuple(f32(c / q.coef[0]) for c in p.coef), tuple(f32(c / q.coef[0]) for c in q.coef)


_P, _Q = _compute_tanh_coefficients()


@jit_inline
def _tanh(x: f32) -> f32:
    """Accurate to float32's precision and, unlike libm's, it vectorizes."""
    x = f32(9) if x > 9 else f32(-9) if x < -9 else x
    s = x * x
    p = _P[0] + s * (_P[1] + s * (_P[2] + s * (_P[3] + s * (_P[4] + s * (_P[5] + s * _P[6])))))
    q = _Q[0] + s * (_Q[1] + s * (_Q[2] + s * (_Q[3] + s * (_Q[4] + s * (_Q[5] + s * (_Q[6] + s * _Q[7]))))))
    y = x * p / q
    return f32(1) if y > 1 else f32(-1) if y < -1 else y


@CFunction
def _apply_tanh(address: int, size: int, negative_slope: f32) -> None:
    values = to_pointer(address)
    for i in range(size):
        y = _tanh(values[i])
        values[i] = y
        values[size + i] = ONE - y * y


@CFunction
def _apply_leaky_relu(address: int, size: int, negative_slope: f32) -> None:
    values = to_pointer(address)
    for i in range(size):
        derivative = ONE if values[i] > 0 else negative_slope
        values[i] = values[i] * derivative
        values[size + i] = derivative


@CFunction
def _apply_elu(address: int, size: int, negative_slope: f32) -> None:
    values = to_pointer(address)
    for i in range(size):
        x = values[i]
        t = _tanh(-HALF * abs(x))
        negative_branch = negative_slope * (t + t) / (ONE - t)  # eˣ − 1 = 2t / (1 − t)
        values[i] = x if x > 0 else negative_branch
        values[size + i] = ONE if x > 0 else negative_branch + negative_slope


@CFunction
def _apply_sigmoid(address: int, size: int, negative_slope: f32) -> None:
    values = to_pointer(address)
    for i in range(size):
        s = HALF + HALF * _tanh(HALF * values[i])
        values[i] = s
        values[size + i] = s * (ONE - s)


@CFunction
def _apply_silu(address: int, size: int, negative_slope: f32) -> None:
    values = to_pointer(address)
    for i in range(size):
        x = values[i]
        s = HALF + HALF * _tanh(HALF * x)
        values[i] = x * s
        values[size + i] = s + x * s * (ONE - s)


@CFunction
def _apply_gelu(address: int, size: int, negative_slope: f32) -> None:
    values = to_pointer(address)
    for i in range(size):
        x = values[i]
        cdf = HALF + HALF * math.erf(x * f32(0.7071067811865476))
        values[i] = x * cdf
        values[size + i] = cdf + x * f32(0.3989422804014327) * math.exp(-HALF * x * x)


#: In a kernel: ``activate(kernel_address, (address, size, negative_slope))``.
activate = create_indirect_call(_apply_tanh.signature)
_KERNELS: dict = {
    nn.Tanh: _apply_tanh,
    nn.ReLU: _apply_leaky_relu,
    MarkedReLU: _apply_leaky_relu,
    nn.LeakyReLU: _apply_leaky_relu,
    nn.ELU: _apply_elu,
    nn.Sigmoid: _apply_sigmoid,
    nn.SiLU: _apply_silu,
    nn.GELU: _apply_gelu,
}
