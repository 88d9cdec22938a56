"""Sorting, and the searches that rest on it. Every sort is stable and puts NaN last."""

import math
import operator
from typing import Literal, NamedTuple, SupportsIndex

import numpy as np

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray, leaf_types, on_host, promoted
from vkfuse._core.basic_indexing import as_axis
from vkfuse._core.memory_order import arranged
from vkfuse._core.sizes import INTS
from vkfuse._functions.selection import take
from vkfuse._functions.shapes import moveaxis, ravel
from vkfuse._traced_numbers import LiveFloat, holds_for
from vkfuse_plan import dtypes
from vkfuse_plan.expressions import indexed, ordering


class TopK(NamedTuple):
    values: Array
    indices: Array


def gathered(x: Array, index: Array, axis: int = 0) -> Array:
    """`take` for indices that are known to be in range, which fuses since it needs no check."""
    if axis == 0:
        return wrap(indexed.gather(x.node, [index.node], check=False), x, index)
    node = indexed.gather(moveaxis(x, axis, 0).node, [index.node], check=False)
    return moveaxis(wrap(node, x, index), range(index.ndim), range(axis, axis + index.ndim)).copy()


def _lines(name: str, x: Like, axis: SupportsIndex | None) -> tuple[Array, int]:
    x = asarray(x)
    return (ravel(x), 0) if axis is None else (x, as_axis(name, axis, x.ndim))


def sort(
    x: Like, /, axis: SupportsIndex | None = -1, kind: str | None = None, *,
    descending: bool = False, stable: bool | None = True,
) -> Array:  # fmt: skip
    x, axis = _lines("sort", x, axis)
    return arranged("sort", wrap(ordering.sort(x.node, axis, descending=bool(descending)), x), None, x)


def argsort(
    x: Like, /, axis: SupportsIndex | None = -1, kind: str | None = None, *,
    descending: bool = False, stable: bool | None = True,
) -> Array:  # fmt: skip
    x = asarray(x)
    x, axis = _lines("argsort", x if x.ndim else x[None], axis)
    return wrap(ordering.argsort(x.node, axis, descending=bool(descending)), x)


def _partitioned(name: str, x: Like, kth: Like, axis: SupportsIndex | None) -> tuple[Array, int]:
    x, axis = _lines(name, x, axis)
    for each in map(operator.index, np.asarray(kth).flat):
        if x.size and not -x.shape[axis] <= each < x.shape[axis]:
            raise ValueError(f"{name}: kth {each} is out of bounds for length {x.shape[axis]}")
    return x, axis


def partition(x: Like, /, kth: Like, axis: SupportsIndex | None = -1) -> Array:
    """A sorted array, which is partitioned at every `kth`."""
    return sort(*_partitioned("partition", x, kth, axis))


def argpartition(x: Like, /, kth: Like, axis: SupportsIndex | None = -1) -> Array:
    return argsort(*_partitioned("argpartition", x, kth, axis))


def topk(x: Like, /, k: int, axis: SupportsIndex = -1) -> TopK:
    """The `k` largest values and their indices, descending. NaN is largest, and ties go to the lowest index."""
    (x, axis), k = _lines("topk", x, axis), operator.index(k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"topk: k = {k} must be between 0 and {x.shape[axis]}, the length of axis {axis}")
    return TopK(*(wrap(node, x) for node in indexed.topk(x.node, k, axis)))


def _gives_way(number: Like, other: Like) -> bool:
    """Whether `number` can take the dtype of the array beside it and still compare as it should.

    That holds if it loses nothing. Beside floats a fraction is also rounded, as in `x == 0.1`, but not for NumPy.
    """
    if not isinstance(number, int | float) or not isinstance(other, Array | np.ndarray):
        return False
    dtype = dtypes.result_type(other.dtype, type(number))
    try:
        with np.errstate(all="ignore"):
            rounded = dtype.type(number).item()
    except OverflowError:
        return False
    is_whole = isinstance(number, int) or number.is_integer()
    if is_whole or dtypes.kind_of(other.dtype) not in "fc" or dtypes.follows_numpy.get():
        return bool(rounded == number)
    return bool(rounded and np.isfinite(rounded)) or not math.isfinite(number)


def comparable(x1: Like, x2: Like) -> list[Array]:
    """Both in one dtype. Python's numbers widen it only where they would compare differently without."""

    def exact(x: Like, other: Like) -> Like:
        is_beside_integers = isinstance(other, Array | np.ndarray) and dtypes.kind_of(other.dtype) in "biu"
        if is_beside_integers and isinstance(x, list | tuple):
            return x if Array in leaf_types(x) else on_host(x)
        if type(x) is LiveFloat and not holds_for(_gives_way, x, other):
            return x.astype(dtypes.FLOAT64)
        return np.asarray(x) if type(x) in (*INTS, float) and not _gives_way(x, other) else x

    return promoted(exact(x1, x2), exact(x2, x1), are_numbers_weak=True)


def searchsorted(x1: Like, x2: Like, /, side: Literal["left", "right"] = "left", sorter: "Like | None" = None) -> Array:
    table, values = comparable(x1, x2)
    if table.ndim != 1:
        raise ValueError(f"searchsorted: the sorted array must have one dimension, not shape {table.shape}")
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    if sorter is not None:
        if np.shape(sorter) != table.shape:
            raise ValueError(f"searchsorted: sorter of shape {np.shape(sorter)} must have shape {table.shape}")
        table = take(table, sorter)
    return wrap(ordering.searchsorted(table.node, values.node, right=side == "right"), table, values)
