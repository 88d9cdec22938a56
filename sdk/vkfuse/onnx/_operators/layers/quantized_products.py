"""Products and convolutions of 8-bit integers.

They run on the kernels for float32, which are the fast ones, in parts whose sums are whole numbers that float32 holds
exactly. The parts are added in int32.
"""

import functools
import math
import operator
from typing import Any

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.convolutions import conv, few_axes
from vkfuse.onnx._operators.layers.precision import widened
from vkfuse.onnx._operators.layers.products import matmul
from vkfuse.onnx._operators.layers.quantizing import beside, centred, saturated
from vkfuse.onnx._operators.layers.windows import AutoPad, Ints
from vkfuse.onnx._operators.limits import limited
from vkfuse.onnx._operators.values import Operators, Unsupported

_EXACT = 1 << 24
# How far a byte can lie from its zero point, and from the middle of its range.
_FROM_ZERO_POINT, _FROM_MIDDLE = 255, 128
_DIGIT = 16


def _stretches(n: int, most: int) -> list[slice]:
    """The fewest stretches of at most `most` that cover `n`, about equally long."""
    if n <= most:
        return [slice(None)]
    length = -(-n // -(-n // most))
    return [slice(start, start + length) for start in range(0, n, length)]


def _around_middle(x: Array, zero_point: Array | None) -> tuple[Array, Array | int]:
    """`x` in int8, and its zero point, both counted from the middle of the dtype's range."""
    middle = _FROM_MIDDLE if x.dtype == vf.uint8 else 0
    signed = (x ^ middle).astype(vf.int8) if middle else x
    return signed, -middle if zero_point is None else zero_point.astype(vf.int32) - middle


def _for_rows(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None] if parameter.ndim == 1 else parameter


def _for_columns(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def matmul_integer(a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None) -> Array:
    if a.ndim == 1:
        return matmul_integer(a[None], b, a_zero_point, b_zero_point)[(..., 0, slice(None))[: b.ndim + 1]]
    if b.ndim == 1:
        return matmul_integer(a, b[:, None], a_zero_point, b_zero_point)[..., 0]
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"MatMulInteger: {a.shape} @ {b.shape}: inner sizes must match")
    left, left_zero = _around_middle(a, None if a_zero_point is None else _for_rows(a_zero_point))
    right, right_zero = _around_middle(b, None if b_zero_point is None else _for_columns(b_zero_point))
    parts = _stretches(a.shape[-1], _EXACT // _FROM_MIDDLE**2)
    factors = ((left[..., each].astype(vf.float32), right[..., each, :].astype(vf.float32)) for each in parts)
    products = (matmul(*each).astype(vf.int32) for each in factors)
    # (l - p)(r - q) = lr - p r - q (l - p). The zero points stay out of the product, whose terms are then the smallest.
    y = functools.reduce(operator.add, products)
    if isinstance(left_zero, Array) or left_zero:
        y = y - left_zero * vf.sum(right.astype(vf.int32), axis=-2, keepdims=True, dtype=vf.int32)
    if isinstance(right_zero, Array) or right_zero:
        y = y - right_zero * vf.sum(left.astype(vf.int32) - left_zero, axis=-1, keepdims=True, dtype=vf.int32)
    return y


def product_scale(a_scale: Array, b_scale: Array) -> Array:
    return widened(_for_rows(a_scale)) * widened(_for_columns(b_scale))


def requantized(sums: Array, scale: Array, y_scale: Array, y_zero_point: Array) -> Array:
    steps = sums.astype(vf.float32) * (scale / y_scale.reshape(()))
    return saturated(steps, y_zero_point.reshape(()), y_zero_point.dtype)


def qlinear_matmul(
    a: Array, a_scale: Array, a_zero_point: Array, b: Array, b_scale: Array, b_zero_point: Array, y_scale: Array,
    y_zero_point: Array,
) -> Array:  # fmt: skip
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantized(sums, product_scale(a_scale, b_scale), y_scale, y_zero_point)


def _exact_conv(x: Array, w: Array, largest_weight: int, group: int, **window: Any) -> Array:
    most = _EXACT // (_FROM_ZERO_POINT * largest_weight * math.prod(w.shape[2:]))
    if not most:
        raise Unsupported(f"ConvInteger: a kernel of shape {w.shape[2:]} has too many taps")
    if w.shape[1] <= most or x.shape[1] != group * w.shape[1]:  # `conv` says what is wrong with the channels
        return conv(x, w.astype(vf.float32), group=group, **window).astype(vf.int32)
    grouped, parts = x.reshape(x.shape[0], group, w.shape[1], *x.shape[2:]), []
    for each in _stretches(w.shape[1], most):
        own = w[:, each]
        images = grouped[:, :, each].reshape(x.shape[0], group * own.shape[1], *x.shape[2:])
        parts.append(_exact_conv(images, own, largest_weight, group, **window))
    return functools.reduce(operator.add, parts)


@limited(few_axes)
def conv_integer(
    x: Array, w: Array, x_zero_point: Array | None = None, w_zero_point: Array | None = None, *,
    auto_pad: AutoPad = "NOTSET", dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), pads: Ints = (),
    strides: Ints = (),
) -> Array:  # fmt: skip
    images = centred(x, None if x_zero_point is None else x_zero_point.reshape(())).astype(vf.float32)
    weights = centred(w, None if w_zero_point is None else beside(w, w_zero_point, 0))
    under = functools.partial(
        _exact_conv, images, group=group, auto_pad=auto_pad, dilations=dilations, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip
    if math.prod(w.shape[1:]) * _FROM_ZERO_POINT**2 <= _EXACT:
        return under(weights, _FROM_ZERO_POINT)
    # Each of the weights' two digits can be summed over 16 times as many terms as the whole.
    return under(weights // _DIGIT, _DIGIT) * _DIGIT + under(weights % _DIGIT, _DIGIT)


@limited(few_axes)
def qlinear_conv(
    x: Array, x_scale: Array, x_zero_point: Array, w: Array, w_scale: Array, w_zero_point: Array, y_scale: Array,
    y_zero_point: Array, bias: Array | None = None, *, auto_pad: AutoPad = "NOTSET", dilations: Ints = (),
    group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Array:  # fmt: skip
    sums = conv_integer(
        x, w, x_zero_point, w_zero_point, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    sums = sums if bias is None else sums + beside(sums, bias, 1)
    return requantized(sums, x_scale.reshape(()) * beside(sums, w_scale, 1), y_scale, y_zero_point)


OPERATORS: Operators = {
    "ConvInteger": {10: conv_integer},
    "MatMulInteger": {10: matmul_integer},
    "QLinearConv": {10: qlinear_conv},
    "QLinearMatMul": {10: qlinear_matmul},
}
