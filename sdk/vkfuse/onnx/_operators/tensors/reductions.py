"""Reductions. Their results have the dtype of their input, also for integers."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import as_axis
from vkfuse.onnx._operators.tensors.arithmetic import div
from vkfuse.onnx._operators.tensors.precision import floating, is_float, widened
from vkfuse.onnx._operators.values import Known, Operators, integers
from vkfuse_plan import dtypes

Axes: TypeAlias = tuple[int, ...]
Reduce: TypeAlias = Callable[[Array, Axes, bool], Array]


def _sum(x: Array, axes: Axes, keepdims: bool) -> Array:
    return vf.sum(x, axes, x.dtype, keepdims=keepdims)


def _prod(x: Array, axes: Axes, keepdims: bool) -> Array:
    return vf.prod(x, axes, x.dtype, keepdims=keepdims)


def _mean(x: Array, axes: Axes, keepdims: bool) -> Array:
    if is_float(x):
        return vf.mean(x, axes, keepdims=keepdims)
    total = vf.sum(x, axes, keepdims=keepdims)
    return div(total, vf.asarray(math.prod(x.shape[axis] for axis in axes), total.dtype))


def _limits(x: Array) -> tuple[Any, Any]:
    if x.dtype == dtypes.BOOL:
        return False, True
    return (-math.inf, math.inf) if is_float(x) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _max(x: Array, axes: Axes, keepdims: bool) -> Array:
    return vf.max(x, axes, keepdims=keepdims, initial=None if x.size else _limits(x)[0])


def _min(x: Array, axes: Axes, keepdims: bool) -> Array:
    return vf.min(x, axes, keepdims=keepdims, initial=None if x.size else _limits(x)[1])


def _l1(x: Array, axes: Axes, keepdims: bool) -> Array:
    return _sum(abs(x), axes, keepdims)


def _l2(x: Array, axes: Axes, keepdims: bool) -> Array:
    return vf.linalg.vector_norm(floating(x), axis=axes, keepdims=keepdims)


def _sum_square(x: Array, axes: Axes, keepdims: bool) -> Array:
    return _sum(vf.square(widened(x)), axes, keepdims)


def _log_sum(x: Array, axes: Axes, keepdims: bool) -> Array:
    return vf.log(_sum(floating(x), axes, keepdims))


def _log_sum_exp(x: Array, axes: Axes, keepdims: bool) -> Array:
    x = floating(x)
    peak = _max(x, axes, True)
    peak = vf.where(vf.isfinite(peak), peak, 0)  # infinity less itself would be NaN
    kept = _log_sum(vf.exp(x - peak), axes, True) + peak
    return kept if keepdims else vf.squeeze(kept, axes)


def _versions(name: str, reduce: Reduce) -> dict[int, Callable[..., Array]]:
    def over(x: Array, axes: Axes, keepdims: int) -> Array:
        distinct = tuple(sorted({as_axis(name, axis, x.ndim) for axis in axes}))
        return reduce(x, distinct, bool(keepdims)).astype(x.dtype, copy=False)

    def by_attribute(x: Array, *, axes: Axes = (), keepdims: int = 1) -> Array:
        return over(x, axes or tuple(range(x.ndim)), keepdims)

    def by_input(x: Array, axes: Known | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        given = () if axes is None else integers(axes)
        return over(x, given, keepdims) if noop_with_empty_axes else by_attribute(x, axes=given, keepdims=keepdims)

    return {1: by_attribute, 13 if name == "ReduceSum" else 18: by_input}


_REDUCTIONS: dict[str, Reduce] = {
    "ReduceL1": _l1,
    "ReduceL2": _l2,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _max,
    "ReduceMean": _mean,
    "ReduceMin": _min,
    "ReduceProd": _prod,
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_square,
}
OPERATORS: Operators = {name: _versions(name, reduce) for name, reduce in _REDUCTIONS.items()}
