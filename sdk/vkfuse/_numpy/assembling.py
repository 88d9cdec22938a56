"""NumPy's further ways to take arrays apart and put them together.

Each function has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vkfuse._array import Array, Like
from vkfuse._conversion import asarray
from vkfuse._core.basic_indexing import along, as_axis
from vkfuse._core.memory_order import arranged
from vkfuse._core.sizes import INTS
from vkfuse._functions import namespace as xp
from vkfuse._functions.sorting import gathered
from vkfuse_plan import dtypes


def _split(least_rank: int, axis: int, ary: Like, indices_or_sections: Any) -> Any:
    if (rank := np.ndim(ary)) < least_rank:
        raise NotImplementedError
    return xp.split(ary, indices_or_sections, min(axis, rank - 1))


def _rollaxis(a: Like, axis: int, start: int = 0) -> Array:
    x = asarray(a)
    axis, start = as_axis("rollaxis", axis, x.ndim), start + x.ndim * (start < 0)
    if not 0 <= start <= x.ndim:
        raise NotImplementedError
    return xp.moveaxis(x, axis, start - (axis < start))


def _blocks(nested: Any, depth: int) -> list[tuple[Array, int]]:
    if type(nested) is tuple or (type(nested) is list and not nested):
        raise NotImplementedError
    return (
        [x for each in nested for x in _blocks(each, depth + 1)] if type(nested) is list else [(asarray(nested), depth)]
    )


def _block(arrays: Any) -> Array:
    blocks, depths = zip(*_blocks(arrays, 0), strict=True)
    if len(set(depths)) != 1:
        raise NotImplementedError
    rank, remaining = max(depths[0], *(each.ndim for each in blocks)), iter(blocks)

    def joined(nested: Any, axis: int) -> Array:
        if axis:
            return xp.concat([joined(each, axis + 1) for each in nested], axis)
        return xp.array(next(remaining), ndmin=rank)

    return joined(arrays, -depths[0])


def _line(name: str, arr: Like, axis: int | None) -> tuple[Array, int]:
    x = asarray(arr)
    return (x.ravel(), 0) if axis is None else (x, as_axis(name, axis, x.ndim))


def _spliced(x: Array, axis: int, start: int, stop: int, *parts: Array) -> Array:
    return xp.concat([x[along(axis, slice(start))], *parts, x[along(axis, slice(stop, None))]], axis)


def _delete(arr: Like, obj: Any, axis: int | None = None) -> Array:
    x, axis = _line("delete", arr, axis)
    n = x.shape[axis]
    if type(obj) in INTS and -n <= obj < n:
        result = _spliced(x, axis, obj % n, obj % n + 1)
    elif isinstance(obj, Array):
        if dtypes.kind_of(obj.dtype) not in "iu" and (obj.dtype, obj.shape) != (dtypes.BOOL, (n,)):
            raise NotImplementedError
        is_kept = xp.ones(n, dtypes.BOOL)
        is_kept[obj] = False
        result = gathered(x, xp.flatnonzero(is_kept), axis)
    else:
        result = gathered(x, asarray(np.delete(np.arange(n), obj)), axis)
    return arranged("delete", result, "A", x)


def _insert(arr: Like, obj: Any, values: Like, axis: int | None = None) -> Array:
    """It reads `obj`, the places."""
    x, axis = _line("insert", arr, axis)
    n, added = x.shape[axis], asarray(values, x.dtype)
    places = np.arange(*obj.indices(n)) if isinstance(obj, slice) else np.asarray(obj)
    if places.ndim > 1 or dtypes.kind_of(places.dtype) not in "iu" or added.ndim > x.ndim:
        raise NotImplementedError
    added = xp.array(added, ndmin=x.ndim)
    added = added if places.ndim else xp.moveaxis(added, 0, axis)
    count = added.shape[axis] if places.size == 1 else places.size
    added = xp.broadcast_to(added, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if places.size == 1 and -n <= places.item() <= n:
        result = _spliced(x, axis, places.item(), places.item(), added)
    else:
        result = gathered(
            xp.concat([x, added], axis), asarray(np.insert(np.arange(n), places, n + np.arange(count))), axis
        )
    return arranged("insert", result, "A", x)


def _diagflat(v: Like, k: int = 0) -> Array:
    return xp.diag(xp.ravel(v), k)


def _ediff1d(ary: Like) -> Array:
    flat = xp.ravel(ary)
    return flat[1:] - flat[:-1]


ASSEMBLING: dict[str, Callable[..., Any]] = {
    "hsplit": functools.partial(_split, 1, 1),
    "vsplit": functools.partial(_split, 2, 0),
    "dsplit": functools.partial(_split, 3, 2),
    "rollaxis": _rollaxis,
    "block": _block,
    "delete": _delete,
    "insert": _insert,
    "diagflat": _diagflat,
    "ediff1d": _ediff1d,
}
