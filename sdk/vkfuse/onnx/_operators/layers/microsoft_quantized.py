"""The quantised operators that ONNX Runtime's tools write."""

import operator
from collections.abc import Callable
from typing import Literal

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.activations import leaky_relu, over_later_axes, softmax
from vkfuse.onnx._operators.layers.pooling import average_pool, global_average_pool
from vkfuse.onnx._operators.layers.precision import cast
from vkfuse.onnx._operators.layers.quantized_products import matmul_integer, product_scale, requantized
from vkfuse.onnx._operators.layers.quantizing import dequantize_linear, dynamic_quantize_linear, saturated
from vkfuse.onnx._operators.layers.windows import AutoPad, Ints
from vkfuse.onnx._operators.values import Operators
from vkfuse_plan.dtypes import DType


def matmul_integer_to_float(
    a: Array, b: Array, a_scale: Array, b_scale: Array, a_zero_point: Array | None = None,
    b_zero_point: Array | None = None, bias: Array | None = None,
) -> Array:  # fmt: skip
    y = matmul_integer(a, b, a_zero_point, b_zero_point).astype(vf.float32) * product_scale(a_scale, b_scale)
    return cast(y if bias is None else y + bias, a_scale.dtype)


def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero_point: Array | None = None, bias: Array | None = None
) -> Array:
    steps, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(steps, b, scale, b_scale, zero_point, b_zero_point, bias)


def qgemm(
    a: Array, a_scale: Array, a_zero_point: Array, b: Array, b_scale: Array, b_zero_point: Array,
    c: Array | None = None, y_scale: Array | None = None, y_zero_point: Array | None = None, *, alpha: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Array:  # fmt: skip
    sums = matmul_integer(a.mT if transA else a, b.mT if transB else b, a_zero_point, b_zero_point)
    sums, scale = sums if c is None else sums + c, product_scale(a_scale * alpha, b_scale)
    if y_scale is None or y_zero_point is None:
        return sums.astype(vf.float32) * scale
    return requantized(sums, scale, y_scale, y_zero_point)


def _quantized(y: Array, scale: Array, zero_point: Array | None, dtype: DType) -> Array:
    return saturated(y / scale.reshape(()), None if zero_point is None else zero_point.reshape(()), dtype)


def _of_two(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def quantized(
        a: Array, a_scale: Array, a_zero_point: Array | None, b: Array, b_scale: Array, b_zero_point: Array | None,
        y_scale: Array, y_zero_point: Array | None = None,
    ) -> Array:  # fmt: skip
        y = function(dequantize_linear(a, a_scale, a_zero_point), dequantize_linear(b, b_scale, b_zero_point))
        return _quantized(y, y_scale, y_zero_point, a.dtype)

    return quantized


def qlinear_sigmoid(
    x: Array, scale: Array, zero_point: Array | None, y_scale: Array, y_zero_point: Array | None = None
) -> Array:
    return _quantized(nn.sigmoid(dequantize_linear(x, scale, zero_point)), y_scale, y_zero_point, x.dtype)


def qlinear_leaky_relu(
    x: Array, scale: Array, zero_point: Array | None, y_scale: Array, y_zero_point: Array | None = None, *,
    alpha: float = 0.01,
) -> Array:  # fmt: skip
    return _quantized(leaky_relu(dequantize_linear(x, scale, zero_point), alpha=alpha), y_scale, y_zero_point, x.dtype)


def qlinear_softmax(
    x: Array, scale: Array, zero_point: Array | None, y_scale: Array, y_zero_point: Array, *, opset: int, axis: int = -1
) -> Array:
    """ONNX Runtime, which defines it, counts the weights in a whole number of steps."""
    weigh = softmax if opset >= 13 else over_later_axes(softmax)
    weights = weigh(dequantize_linear(x, scale, zero_point), axis=axis)
    return saturated(weights * vf.floor(1 / y_scale.reshape(())), y_zero_point.reshape(()), x.dtype)


def qlinear_where(
    condition: Array, a: Array, a_scale: Array, a_zero_point: Array, b: Array, b_scale: Array, b_zero_point: Array,
    y_scale: Array, y_zero_point: Array,
) -> Array:  # fmt: skip
    y = vf.where(condition, dequantize_linear(a, a_scale, a_zero_point), dequantize_linear(b, b_scale, b_zero_point))
    return _quantized(y, y_scale, y_zero_point, a.dtype)


def qlinear_global_average_pool(
    x: Array, scale: Array, zero_point: Array, y_scale: Array, y_zero_point: Array, *, channels_last: Literal[0] = 0
) -> Array:
    return _quantized(global_average_pool(dequantize_linear(x, scale, zero_point)), y_scale, y_zero_point, x.dtype)


def qlinear_average_pool(
    x: Array, scale: Array, zero_point: Array | None, y_scale: Array, y_zero_point: Array | None = None, *,
    kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, channels_last: Literal[0] = 0,
    count_include_pad: int = 0, pads: Ints = (), strides: Ints = (),
) -> Array:  # fmt: skip
    y = average_pool(
        dequantize_linear(x, scale, zero_point), kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, pads=pads, strides=strides,
    )  # fmt: skip
    return _quantized(y, y_scale, y_zero_point, x.dtype)


def qlinear_concat(y_scale: Array, y_zero_point: Array, *parts: Array, axis: int) -> Array:
    """Each part is followed by its scale and its zero point."""
    reals = map(dequantize_linear, parts[::3], parts[1::3], parts[2::3])
    return vf.concat([_quantized(each, y_scale, y_zero_point, y_zero_point.dtype) for each in reals], axis=axis)


OPERATORS: Operators = {
    "com.microsoft.DynamicQuantizeMatMul": {1: dynamic_quantize_matmul},
    "com.microsoft.MatMulIntegerToFloat": {1: matmul_integer_to_float},
    "com.microsoft.QGemm": {1: qgemm},
    "com.microsoft.QLinearAdd": {1: _of_two(operator.add)},
    "com.microsoft.QLinearAveragePool": {1: qlinear_average_pool},
    "com.microsoft.QLinearConcat": {1: qlinear_concat},
    "com.microsoft.QLinearGlobalAveragePool": {1: qlinear_global_average_pool},
    "com.microsoft.QLinearLeakyRelu": {1: qlinear_leaky_relu},
    "com.microsoft.QLinearMul": {1: _of_two(operator.mul)},
    "com.microsoft.QLinearSigmoid": {1: qlinear_sigmoid},
    "com.microsoft.QLinearSoftmax": {1: qlinear_softmax},
    "com.microsoft.QLinearWhere": {1: qlinear_where},
}
