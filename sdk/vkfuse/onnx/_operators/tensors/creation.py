"""Tensors that are made from a few numbers, and masks of positions."""

import math
from typing import Any, Literal

from numpy.typing import NDArray

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import as_axis
from vkfuse.onnx._operators.host import Host
from vkfuse.onnx._operators.tensors.precision import ElementType
from vkfuse.onnx._operators.values import Known, Operators, dtype_of, integers
from vkfuse_plan import dtypes

_EXACT_IN_FLOAT32 = 1 << 24


def constant_of_shape(shape: Known, *, value: NDArray[Any] | None = None) -> Array:
    return vf.zeros(integers(shape)) if value is None else vf.full(integers(shape), value.reshape(()), value.dtype)


def eye_like(x: Array, *, dtype: ElementType | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ValueError(f"EyeLike: shape {x.shape} must have two dimensions")
    return vf.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype_of(dtype))


def arange(start: Host, limit: Host, delta: Host, *, stash_type: Literal[1, 11] = 1) -> Array:
    """Models count positions in floats too. Whole numbers are counted as integers, so that a length stays a symbol."""
    dtype, numbers = start.dtype, [each.values.item() for each in (start, limit, delta)]
    if numbers[2] == 0:
        raise ValueError("Range: delta must not be zero")
    if all(isinstance(n, int) or (n.is_integer() and abs(n) <= _EXACT_IN_FLOAT32) for n in numbers):
        whole = [n if isinstance(n, int) else int(n) for n in numbers]
        return vf.arange(whole[0], whole[1], whole[2], dtype)
    first, stop, step = map(float, numbers)
    wide = dtype_of(stash_type) if dtype.itemsize == 2 else dtype
    count = max(math.ceil(float(wide.type(stop - first)) / step), 0)
    return (vf.arange(count, dtype=wide) * step + first).astype(dtype, copy=False)


def _one_hot(indices: Array, depth: Known, values: Array, axis: int, *, counts_back: bool) -> Array:
    if values.shape != (2,):
        raise ValueError(f"OneHot: values of shape {values.shape} must be two: off and on")
    count = depth.item() if depth.dtype == object else int(depth.item())
    axis = as_axis("OneHot", axis, indices.ndim + 1)
    index = vf.expand_dims(indices.astype(dtypes.INT64, copy=False), axis)
    index = vf.where(index < 0, index + count, index) if counts_back else index
    classes = vf.arange(count).reshape(count, *[1] * (indices.ndim - axis))
    return vf.where(index == classes, values[1], values[0])


def one_hot(indices: Array, depth: Known, values: Array, *, axis: int = -1) -> Array:
    return _one_hot(indices, depth, values, axis, counts_back=True)


def one_hot_from_zero(indices: Array, depth: Known, values: Array, *, axis: int = -1) -> Array:
    """A negative index is in no class."""
    return _one_hot(indices, depth, values, axis, counts_back=False)


def trilu(x: Array, k: Known | None = None, *, upper: int = 1) -> Array:
    return (vf.triu if upper else vf.tril)(x, 0 if k is None else k.item())


OPERATORS: Operators = {
    "ConstantOfShape": {9: constant_of_shape},
    "EyeLike": {9: eye_like},
    "OneHot": {9: one_hot_from_zero, 11: one_hot},
    "Range": {11: arange},
    "Trilu": {14: trilu},
}
