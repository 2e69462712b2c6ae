"""The activation functions and their derivatives."""

import math

import numpy as np

from keras_scaled.cpu_backend.instructions import LANES, STRIP_SIZE, Activation
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Vector,
    inline,
    load,
    make_simd,
    make_stack_allocator,
    prefetch,
    select_less,
    shift_to_exponent,
    splat,
)

_LINEAR, _RELU, _RELU6, _HARD_SWISH, _HARD_SIGMOID, _SWISH = map(int, list(Activation)[:6])
_LOG2_E = math.log2(math.e)
# Adding this rounds a float32 to an integer, and leaves that plus 127 in its lowest bits.
_ROUNDING = 1.5 * 2**23 + 127
_MIN_INPUT = -88.5  # At or below this, exp(-x) overflows to infinity, so the sigmoid is 0.
# A polynomial approximation of 2**x on [-0.5, 0.5], with a relative error of 2e-7.
_SERIES = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5))
_C0, _C1, _C2, _C3, _C4, _C5 = _SERIES.convert(kind=np.polynomial.Polynomial).coef.tolist()


# A sigmoid is one long dependency chain, so several pixels are interleaved to hide its latency.
_UNROLL = 4
_splat, _load_wide, _store_wide = make_simd(_UNROLL)

allocate_strip = make_stack_allocator(STRIP_SIZE * LANES)


@inline
def apply_sigmoid(values: Pointer, count: int, next_values: Pointer) -> None:
    """Apply the sigmoid in place to `count` vectors, and prefetch `next_values`.

    `count` is rounded up to a multiple of `_UNROLL`.
    """
    for offset in range(0, count * LANES, _UNROLL * LANES):
        ahead = next_values + offset
        prefetch(ahead)
        prefetch(ahead + LANES)
        prefetch(ahead + 2 * LANES)
        prefetch(ahead + 3 * LANES)
        x = _load_wide(values + offset, LANES)
        x = select_less(x, _splat(_MIN_INPUT), _splat(_MIN_INPUT), x)
        x = select_less(_splat(80), x, _splat(80), x) * _splat(-_LOG2_E)
        rounded = x + _splat(_ROUNDING)
        r = x - (rounded - _splat(_ROUNDING))
        power = ((_splat(_C5) * r + _splat(_C4)) * r + _splat(_C3)) * r + _splat(_C2)
        power = (power * r + _splat(_C1)) * r + _splat(_C0)
        sigmoid = _splat(1) / (power * shift_to_exponent(rounded) + _splat(1))
        _store_wide(values + offset, LANES, sigmoid)


@inline
def needs_sigmoid(activation: int) -> bool:
    return activation >= _SWISH


@inline
def _apply_relu(x: Vector) -> tuple[Vector, Vector]:
    zero = splat(0)
    return select_less(x, zero, zero, x), select_less(zero, x, splat(1), zero)


@inline
def _apply_relu6(x: Vector) -> tuple[Vector, Vector]:
    y, derivative = _apply_relu(x)
    six = splat(6)
    return select_less(six, y, six, y), select_less(x, six, derivative, splat(0))


@inline
def _apply_hard_sigmoid(x: Vector) -> tuple[Vector, Vector]:
    y, derivative = _apply_relu6(x + splat(3))
    return y * splat(1 / 6), derivative * splat(1 / 6)


@inline
def activate(activation: int, x: Vector, sigmoid: Pointer) -> tuple[Vector, Vector]:
    """Return the activation of `x` and its derivative. Swish and sigmoid read `sigmoid`."""
    one = splat(1)
    if activation == _SWISH:
        y = x * load(sigmoid)
        return y, y * (one - load(sigmoid)) + load(sigmoid)
    if activation == _LINEAR:
        return x, one
    if activation == _RELU:
        return _apply_relu(x)
    if activation == _RELU6:
        return _apply_relu6(x)
    if activation == _HARD_SWISH:
        gate, derivative = _apply_hard_sigmoid(x)
        return x * gate, x * derivative + gate
    if activation == _HARD_SIGMOID:
        return _apply_hard_sigmoid(x)
    return load(sigmoid), load(sigmoid) * (one - load(sigmoid))
