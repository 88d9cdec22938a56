"""From floats to integers with a scale and a zero point, and back."""

from typing import Literal

import numpy as np

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import along, as_axis
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.values import Operators, dtype_of
from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType


def beside(x: Array, parameter: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point for all of `x`, for each place along `axis` or for each block, made to broadcast."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = as_axis("quantization", axis, x.ndim)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wanted = (*before, -(-n // block_size), *after) if block_size else (n,)
    if parameter.shape != wanted:
        raise ValueError(f"quantization: a scale or zero point of {parameter.shape} must be {wanted} for {x.shape}")
    if not block_size:
        return parameter.reshape(n, *[1] * len(after))
    blocks = vf.broadcast_to(vf.expand_dims(parameter, axis + 1), (*wanted[: axis + 1], block_size, *after))
    return blocks.reshape(*before, wanted[axis] * block_size, *after)[along(axis, slice(n))]


def saturated(steps: Array, zero_point: Array | None, dtype: DType) -> Array:
    """A float that counts steps from the zero point, as the nearest integer that `dtype` has."""
    whole, limits = vf.rint(widened(steps)), np.iinfo(dtype)
    return vf.clip(whole if zero_point is None else whole + zero_point, limits.min, limits.max).astype(dtype)


def centred(x: Array, zero_point: Array | None) -> Array:
    """In int32."""
    wide = cast(x, dtypes.INT32)
    return wide if zero_point is None else wide - cast(zero_point, dtypes.INT32)


def quantize_linear(
    x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: Literal[0, 2, 3, 4, 5] = 0, precision: Literal[0, 1, 10, 11, 16] = 0, saturate: int = 1,
) -> Array:  # fmt: skip
    """`saturate` concerns only floats of 8 bits."""
    real = dtype_of(precision) if precision else scale.dtype if dtypes.kind_of(scale.dtype) == "f" else vf.float64
    steps = cast(x, real) / cast(beside(x, scale, axis, block_size), real)
    if zero_point is None:
        return saturated(steps, None, dtype_of(output_dtype) if output_dtype else vf.uint8)
    return saturated(steps, beside(x, zero_point, axis, block_size), zero_point.dtype)


def dequantize_linear(
    x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: Literal[0, 1, 10, 16] = 0,
) -> Array:  # fmt: skip
    zeros = None if zero_point is None else beside(x, zero_point, axis, block_size)
    scales, dtype = beside(x, scale, axis, block_size), dtype_of(output_dtype) if output_dtype else scale.dtype
    if x.dtype.itemsize > 1 or dtype != scale.dtype:
        return cast(centred(x, zeros).astype(vf.float32) * scales, dtype)
    # The difference of two bytes is exact in any float, so this rounds once too. Products decode it more quickly.
    return (x.astype(dtype) if zeros is None else x.astype(dtype) - zeros.astype(dtype)) * scales


def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    """An input of nothing but zeros gets the scale 1, as in ONNX Runtime."""
    low, high = vf.min(x, initial=0), vf.max(x, initial=0)
    scale = vf.where(high == low, 1, (high - low) / 255)
    zero_point = saturated(-low / scale, None, vf.uint8)
    return saturated(x / scale, zero_point, vf.uint8), scale, zero_point


OPERATORS: Operators = {
    "DequantizeLinear": {10: dequantize_linear},
    "DynamicQuantizeLinear": {11: dynamic_quantize_linear},
    "QuantizeLinear": {10: quantize_linear},
    "com.microsoft.DequantizeLinear": {1: dequantize_linear},
    "com.microsoft.QuantizeLinear": {1: quantize_linear},
}
