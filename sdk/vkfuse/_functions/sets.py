"""Distinct values, membership and counting. Where the values decide the result's length, these wait for the daemon."""

from functools import cached_property
from typing import Any, NamedTuple

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse._functions.creation import full, zeros
from vkfuse._functions.elementwise import isnan, minimum
from vkfuse._functions.joining import concat, diff, stack
from vkfuse._functions.reductions import cumsum
from vkfuse._functions.selection import flatnonzero, nonzero
from vkfuse._functions.shapes import atleast_1d, ravel
from vkfuse._functions.sorting import argsort, comparable, gathered, searchsorted, sort
from vkfuse_plan import dtypes, graph
from vkfuse_plan.expressions import indexed


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


class _Runs:
    """The runs of equal values in a sorted copy of an array."""

    def __init__(self, x: Like, *, equal_nan: bool = False, needs_order: bool = False) -> None:
        self._x = asarray(x)
        flat = ravel(self._x)
        ordered = gathered(flat, self._order) if needs_order else sort(flat)
        differs = ordered[1:] != ordered[:-1]
        if equal_nan and dtypes.kind_of(flat.dtype) in "fc":
            differs &= ~isnan(ordered[:-1])
        self._is_start = concat([full(min(flat.size, 1), True), differs])
        self._starts = flatnonzero(self._is_start)
        self.values = gathered(ordered, self._starts)

    @cached_property
    def _order(self) -> Array:
        return argsort(ravel(self._x))

    def indices(self) -> Array:
        return gathered(self._order, self._starts)

    def inverse(self) -> Array:
        runs = cumsum(self._is_start) - 1
        node = indexed.scatter(runs.node, [self._order.node], runs.node, check=False, unique=True)
        return wrap(graph.reshape(node, self._x.shape), runs, self._order)

    def counts(self) -> Array:
        return diff(self._starts, append=self._x.size)


def unique_all(x: Like, /) -> UniqueAllResult:
    runs = _Runs(x, needs_order=True)
    return UniqueAllResult(runs.values, runs.indices(), runs.inverse(), runs.counts())


def unique_counts(x: Like, /) -> UniqueCountsResult:
    runs = _Runs(x)
    return UniqueCountsResult(runs.values, runs.counts())


def unique_inverse(x: Like, /) -> UniqueInverseResult:
    runs = _Runs(x, needs_order=True)
    return UniqueInverseResult(runs.values, runs.inverse())


def unique_values(x: Like, /) -> Array:
    return _Runs(x).values


def unique(
    x: Like, /, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False, *,
    equal_nan: bool = True,
) -> Any:  # fmt: skip
    """NumPy's `unique`, which unlike the standard's functions takes all NaN for one value."""
    runs = _Runs(x, equal_nan=equal_nan, needs_order=return_index or return_inverse)
    asked = (runs.indices, return_index), (runs.inverse, return_inverse), (runs.counts, return_counts)
    extras = [make() for make, is_wanted in asked if is_wanted]
    return (runs.values, *extras) if extras else runs.values


def isin(x1: Like, x2: Like, /, assume_unique: bool = False, invert: bool = False) -> Array:
    values, table = comparable(x1, x2)
    if table.size == 0:
        return full(values.shape, bool(invert))
    is_exact: Array | bool = True
    if values.dtype == dtypes.FLOAT64 and {
        dtypes.kind_of(getattr(each, "dtype", dtypes.BOOL)) for each in (x1, x2)
    } == {"i", "u"}:
        # uint64 and signed integers meet in float64, which rounds. Only values in the range of both can be equal.
        values, table = asarray(x1, dtypes.INT64), asarray(x2, dtypes.INT64)
        is_exact = values >= 0
    table = sort(table, None)
    found = (gathered(table, minimum(searchsorted(table, values), table.size - 1)) == values) & is_exact
    return ~found if invert else found


def argwhere(x: Like, /) -> Array:
    x = asarray(x)
    return stack(nonzero(atleast_1d(x)), 1)[:, : x.ndim]


def bincount(x: Like, /, weights: "Like | None" = None, minlength: int = 0) -> Array:
    x = asarray(x)
    if dtypes.kind_of(x.dtype) not in "biu":
        raise TypeError(f"bincount: takes integers, not {x.dtype}")
    added = asarray(1) if weights is None else asarray(weights, dtypes.FLOAT64)
    if x.ndim != 1 or (weights is not None and added.shape != x.shape) or minlength < 0:
        raise ValueError(f"bincount: takes a vector, as many weights and a minlength from 0, not shape {x.shape}")
    index = x.astype(dtypes.INT64)
    least, most = stack([index.min(initial=0), index.max(initial=-1)]).tolist()
    if least < 0:
        raise ValueError(f"bincount: values must not be negative, as {least} is")
    bins = zeros(max(most + 1, minlength), added.dtype)
    return wrap(indexed.scatter(bins.node, [index.node], added.node, add=True, check=False), index, added)
