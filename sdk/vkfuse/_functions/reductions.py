"""Reductions over any axes, and running ones along one."""

import builtins
import functools
import math
import operator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Like, wrap, wrap_in_order
from vkfuse._autodiff.rules.kinks import length
from vkfuse._conversion import asarray, astype
from vkfuse._core import counts, selections
from vkfuse._core.basic_indexing import Axis, as_axes, as_axis
from vkfuse._core.memory_order import reduced
from vkfuse._core.small_results import summary
from vkfuse._functions import elementwise
from vkfuse._functions.elementwise import isnan, maximum, minimum
from vkfuse._functions.shapes import atleast_1d, broadcast_to, ravel
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape

_SUMMED_AS = {"b": dtypes.INT64, "i": dtypes.INT64, "u": dtypes.UINT64}


@functools.lru_cache(maxsize=1024)
def _sorted_axes(name: str, axis: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return tuple(sorted(as_axes(name, axis, rank)))


def reduced_axes(name: str, axis: Axis, x: Array) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(x.node.shape)))
    if type(axis) is int and -x.ndim <= axis < x.ndim:
        return (axis % x.ndim,)
    if type(axis) is tuple and {int}.issuperset(map(type, axis)):
        return _sorted_axes(name, axis, len(x.node.shape))
    if x.ndim == 0 and not np.iterable(axis) and operator.index(axis) in (0, -1):
        return ()
    return tuple(sorted(as_axes(name, axis, x.ndim)))


def _reduce(op: str, x: Array, axis: Axis, keepdims: bool, ddof: float = 0) -> Array:
    axes = reduced_axes(op, axis, x)
    result = wrap(summary(graph.reduce(op, x.node, axes, keepdims=keepdims, ddof=ddof)), x)
    return result if x.element_strides is None else reduced(result, x, axes)


def _floating(x: Like, dtype: DTypeLike | None) -> Array:
    x = asarray(x)
    wanted = dtypes.floating(x.dtype) if dtype is None else dtypes.supported(dtype)
    if dtypes.kind_of(wanted) not in "fc":
        raise TypeError(f"a mean or variance is taken in a floating dtype, not in {wanted}")
    return astype(x, wanted, copy=False)


def without_nan(x: Array, neutral: float) -> Array:
    return elementwise.where(isnan(x), neutral, x) if dtypes.kind_of(x.dtype) in "fc" else x


def as_mask(where: Like, shape: Shape) -> Array:
    mask = asarray(where)
    if mask.dtype != dtypes.BOOL:
        raise TypeError(f"where= takes bools, not {mask.dtype}")
    return broadcast_to(mask, shape)


def _only(x: Array, where: Like, neutral: Like) -> Array:
    return x if where is True else elementwise.where(as_mask(where, x.shape), x, asarray(neutral, x.dtype))


def _unselected(x: Array, axis: Axis, keepdims: bool, where: Like = True) -> tuple[Array, Axis, Like]:
    """A reduction along the uncounted axis of `y[mask]`, as one of all rows `where` the mask is true."""
    if type(x.node) is Node or where is not True or (extent := selections.extent_of(x.node)) is None:
        return x, axis, where
    place, further = len(extent.before), len(extent.mask.shape) - 1
    rank = place + 1 + len(extent.after)
    axes = range(rank) if axis is None else as_axes("reduction", axis, rank)
    if place not in axes or (keepdims and further) or (rows := selections.rows(x.node)) is None:
        return x, axis, where
    spread = *range(place, place + further), *(each + further * (each >= place) for each in axes)
    return wrap(rows, x), spread, wrap(extent.column, x)


def _accumulating(x: Like, dtype: DTypeLike | None) -> Array:
    """`x` in the dtype that its sums and products have."""
    x = asarray(x)
    dtype = _SUMMED_AS.get(dtypes.kind_of(x.dtype)) if dtype is None else dtype
    return x if dtype is None else astype(x, dtype, copy=False)


def sum(
    x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *,
    keepdims: bool = False, initial: "Like | None" = None, where: Like = True,
) -> Array:  # fmt: skip
    x, axis, where = _unselected(_accumulating(x, dtype), axis, keepdims, where)
    x = _only(x, where, 0)
    total = any(x, axis, keepdims=keepdims) if x.dtype == dtypes.BOOL else _reduce("sum", x, axis, keepdims)
    return total if initial is None else total + asarray(initial, x.dtype)


def prod(
    x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *,
    keepdims: bool = False, initial: "Like | None" = None, where: Like = True,
) -> Array:  # fmt: skip
    x, axis, where = _unselected(_accumulating(x, dtype), axis, keepdims, where)
    x = _only(x, where, 1)
    total = all(x, axis, keepdims=keepdims) if x.dtype == dtypes.BOOL else _reduce("prod", x, axis, keepdims)
    return total if initial is None else total * asarray(initial, x.dtype)


def nansum(x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
    return sum(without_nan(asarray(x), 0), axis, dtype, keepdims=keepdims)


def nanprod(x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
    return prod(without_nan(asarray(x), 1), axis, dtype, keepdims=keepdims)


def count_nonzero(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return sum(astype(x, dtypes.BOOL, copy=False), axis, keepdims=keepdims)


def _mean_where(x: Array, mask: Array, axis: Axis, keepdims: bool) -> Array:
    wide = astype(x, dtypes.working(x.dtype), copy=False)
    terms, real = elementwise.where(mask, wide, 0), dtypes.finfo_of(wide.dtype).dtype
    count = astype(sum(mask, axis, indexed.address_dtype(mask.size), keepdims=keepdims), real)
    total = sum(terms, axis, keepdims=keepdims)
    result = total / count
    if real == dtypes.FLOAT32 and x.dtype != dtypes.FLOAT16:  # a sum may overflow where the mean of all terms does not
        length = math.prod(x.shape[each] for each in reduced_axes("mean", axis, x))
        result = elementwise.where(
            elementwise.isinf(total), _reduce("mean", terms, axis, keepdims) / count * length, result
        )
    return astype(result, x.dtype, copy=False)


def mean(
    x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, where: Like = True
) -> Array:
    x, axis, where = _unselected(_floating(x, dtype), axis, keepdims, where)
    return (
        _reduce("mean", x, axis, keepdims) if where is True else _mean_where(x, as_mask(where, x.shape), axis, keepdims)
    )


def nanmean(x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
    x, axis, where = _unselected(_floating(x, dtype), axis, keepdims)
    return _mean_where(x, ~isnan(x) if where is True else ~isnan(x) & where, axis, keepdims)


def _real_variance(op: str, x: Array, axis: Axis, keepdims: bool, ddof: float) -> Array:
    """The rows that a mask leaves out become NaN. With too few terms, only such a `ddof` gives NaN either way."""
    x, axis, where = _unselected(x, axis, keepdims) if 0 <= ddof <= 1 else (x, axis, True)
    if where is True:
        return _reduce(op, x, axis, keepdims, ddof)
    variance = _reduce("nanvar", _only(x, where, math.nan), axis, keepdims, ddof)
    has_nan = op == "var" and any(isnan(x), axis, keepdims=keepdims, where=where)
    return variance if has_nan is False else elementwise.where(has_nan, math.nan, variance)


def _variance(
    op: str, x: Like, axis: Axis, dtype: DTypeLike | None, ddof: float, correction: float | None, keepdims: bool
) -> tuple[Array, DTypeLike]:
    """The variance in the working dtype, and the dtype to round it or its root to."""
    x = asarray(x)
    op = op if dtypes.kind_of(x.dtype) in "fc" else "var"
    if correction is not None and ddof != 0:
        raise ValueError(f"{op}: ddof and correction are two names for one thing: give only one")
    ddof = float(ddof if correction is None else correction)
    if not math.isfinite(ddof):
        raise ValueError(f"{op}: ddof must be finite, not {ddof}")
    x = _floating(x, dtype)
    real = dtypes.finfo_of(x.dtype).dtype
    if dtypes.kind_of(x.dtype) != "c":
        return _real_variance(op, astype(x, dtypes.working(real), copy=False), axis, keepdims, ddof), real
    x = elementwise.where(isnan(x), complex(math.nan, math.nan), x)
    parts = (wrap_in_order(graph.apply(name, x.node), x) for name in ("real", "imag"))  # views would need x's length
    re, im = (_real_variance(op, part, axis, keepdims, ddof) for part in parts)
    return re + im, real


def var(
    x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, correction: float | None = None, keepdims: bool = False,
) -> Array:  # fmt: skip
    return astype(*_variance("var", x, axis, dtype, ddof, correction, keepdims), copy=False)


def nanvar(
    x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, correction: float | None = None, keepdims: bool = False,
) -> Array:  # fmt: skip
    return astype(*_variance("nanvar", x, axis, dtype, ddof, correction, keepdims), copy=False)


def std(
    x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, correction: float | None = None, keepdims: bool = False,
) -> Array:  # fmt: skip
    variance, rounded = _variance("var", x, axis, dtype, ddof, correction, keepdims)
    return astype(wrap_in_order(length(variance.node), variance), rounded, copy=False)


def nanstd(
    x: Like, /, axis: Axis = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, correction: float | None = None, keepdims: bool = False,
) -> Array:  # fmt: skip
    variance, rounded = _variance("nanvar", x, axis, dtype, ddof, correction, keepdims)
    return astype(wrap_in_order(length(variance.node), variance), rounded, copy=False)


def _is_over_nothing(op: str, x: Array, axis: Axis) -> bool:
    return builtins.any(x.shape[each] == 0 for each in reduced_axes(op, axis, x))


def _extreme(op: str, x: Like, axis: Axis, keepdims: bool) -> Array:
    x = asarray(x)
    if op in ("min", "max") and dtypes.kind_of(x.dtype) in "fiu" and (extent := selections.extent_of(x.node)):
        rows, axes, where = _unselected(x, axis, keepdims)
        if where is not True and counts.count(extent.mask):  # without elements, it has to raise here
            limits: Any = np.iinfo(x.dtype) if dtypes.kind_of(x.dtype) != "f" else None
            ends = (limits.min, limits.max) if limits else (-math.inf, math.inf)
            x, axis = _only(rows, where, ends[op == "min"]), axes
    if _is_over_nothing(op, x, axis):
        raise ValueError(f"{op}: zero-size array of shape {x.shape} to a reduction that has no identity")
    return _reduce(op if dtypes.kind_of(x.dtype) in "fc" else op.removeprefix("nan"), x, axis, keepdims)


def _extreme_from(op: str, x: Like, axis: Axis, keepdims: bool, initial: "Like | None", where: Like) -> Array:
    if initial is None:
        if where is not True:
            raise ValueError(f"{op}: has no identity, so where= needs initial=")
        return _extreme(op, x, axis, keepdims)
    x, axis, where = _unselected(asarray(x), axis, keepdims, where)
    first = asarray(initial, x.dtype)
    if _is_over_nothing(op, x, axis):
        return broadcast_to(first, layout.kept(x.shape, reduced_axes(op, axis, x), keepdims=keepdims)).copy()
    return (minimum if op == "min" else maximum)(_extreme(op, _only(x, where, first), axis, keepdims), first)


def min(
    x: Like, /, axis: Axis = None, *, keepdims: bool = False, initial: "Like | None" = None, where: Like = True
) -> Array:
    return _extreme_from("min", x, axis, keepdims, initial, where)


def max(
    x: Like, /, axis: Axis = None, *, keepdims: bool = False, initial: "Like | None" = None, where: Like = True
) -> Array:
    return _extreme_from("max", x, axis, keepdims, initial, where)


def argmin(x: Like, /, axis: SupportsIndex | None = None, *, keepdims: bool = False) -> Array:
    return _extreme("argmin", x, axis if axis is None else operator.index(axis), keepdims).copy()


def argmax(x: Like, /, axis: SupportsIndex | None = None, *, keepdims: bool = False) -> Array:
    return _extreme("argmax", x, axis if axis is None else operator.index(axis), keepdims).copy()


def nanmin(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _extreme("nanmin", x, axis, keepdims)


def nanmax(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _extreme("nanmax", x, axis, keepdims)


def _truth(name: str, x: Like, axis: Axis, keepdims: bool, where: Like) -> Array:
    x, axis, where = _unselected(astype(x, dtypes.BOOL, copy=False), axis, keepdims, where)
    x = _only(x, where, name == "all")
    axes = reduced_axes(name, axis, x)
    if x.size == 0:
        return wrap(graph.full(layout.kept(x.shape, axes, keepdims=keepdims), name == "all", dtypes.BOOL))
    return _reduce("min" if name == "all" else "max", x, axes, keepdims)


def any(x: Like, /, axis: Axis = None, *, keepdims: bool = False, where: Like = True) -> Array:
    return _truth("any", x, axis, keepdims, where)


def all(x: Like, /, axis: Axis = None, *, keepdims: bool = False, where: Like = True) -> Array:
    return _truth("all", x, axis, keepdims, where)


def scan(op: str, x: Like, axis: SupportsIndex | None, dtype: DTypeLike | None, include_initial: bool = False) -> Array:
    """The running "sum", "prod", "min" or "max"."""
    name = f"cumulative_{op}"
    x = _accumulating(atleast_1d(x), dtype) if op in ("sum", "prod") else asarray(x, dtype)
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: an array of shape {x.shape} needs an axis")
    axis = as_axis(name, 0 if axis is None else axis, x.ndim)
    node = graph.scan({"sum": "max", "prod": "min"}.get(op, op) if x.dtype == dtypes.BOOL else op, x.node, axis)
    if include_initial:
        node = graph.concat(
            [graph.full(layout.kept(x.shape, (axis,), keepdims=True), op == "prod", x.dtype), node], axis
        )
    return wrap_in_order(node, x)


def cumulative_sum(
    x: Like, /, *, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    return scan("sum", x, axis, dtype, include_initial)


def cumulative_prod(
    x: Like, /, *, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    return scan("prod", x, axis, dtype, include_initial)


def cumsum(x: Like, /, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None) -> Array:
    return scan("sum", ravel(x) if axis is None else x, axis, dtype)


def cumprod(x: Like, /, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None) -> Array:
    return scan("prod", ravel(x) if axis is None else x, axis, dtype)
