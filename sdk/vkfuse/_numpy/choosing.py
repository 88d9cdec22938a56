"""NumPy's functions that choose elements by conditions, indices or membership.

Each has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vkfuse._array import Array, Like, following_numpy, wrap
from vkfuse._conversion import asarray, promoted
from vkfuse._core.basic_indexing import ShapeLike, as_shape
from vkfuse._functions import namespace as xp
from vkfuse._functions.selection import Mode, unravelled
from vkfuse._functions.sorting import gathered
from vkfuse_plan import dtypes, graph


def _unravel_index(indices: Like, shape: ShapeLike) -> tuple[Array, ...]:
    flat, lengths = asarray(indices), as_shape(shape)
    if dtypes.kind_of(flat.dtype) not in "iu" or not lengths or not 0 < (size := math.prod(lengths)) < 1 << 63:
        raise NotImplementedError
    flat = flat.astype(dtypes.INT64)
    is_outside = (flat < 0) | (flat >= size)
    return unravelled(wrap(graph.checked(flat.node, is_outside.node, "flat_index"), flat), lengths)


def _ravel_multi_index(multi_index: Sequence[Like], dims: ShapeLike) -> Array:
    indices, lengths = list(map(asarray, multi_index)), as_shape(dims)
    is_usual = len(indices) == len(lengths) > 0 and 0 < math.prod(lengths) < 1 << 63
    if not is_usual or any(dtypes.kind_of(each.dtype) not in "iu" or each.dtype == dtypes.UINT64 for each in indices):
        raise NotImplementedError
    flat, is_outside = xp.zeros((), dtypes.INT64), xp.zeros((), dtypes.BOOL)
    for index, n in zip((each.astype(dtypes.INT64) for each in indices), lengths, strict=True):
        flat, is_outside = flat * n + index, is_outside | (index < 0) | (index >= n)
    return wrap(graph.checked(flat.node, is_outside.node, "flat_index"), flat)


def _where(condition: Like, *choices: Like) -> Any:
    """To NumPy, None is a value to choose."""
    if any(each is None for each in choices):
        raise NotImplementedError
    return xp.where(condition, *choices)


def _select(condlist: Sequence[Like], choicelist: Sequence[Like], default: Like = 0) -> Array:
    masks = list(map(asarray, condlist))
    if not masks or len(masks) != len(choicelist) or any(each.dtype != dtypes.BOOL for each in masks):
        raise NotImplementedError
    try:
        *choices, chosen = promoted(*choicelist, default, are_numbers_weak=True)
    except OverflowError:  # NumPy lets a Python integer wrap around here
        raise NotImplementedError from None
    for mask, choice in zip(masks[::-1], choices[::-1], strict=True):
        chosen = xp.where(mask, choice, chosen)
    return chosen


def _choose(a: Like, choices: Any, mode: Mode = "raise") -> Array:
    index = asarray(a)
    if dtypes.kind_of(index.dtype) not in "biu" or index.dtype == dtypes.UINT64 or not len(choices):
        raise NotImplementedError
    index, count = index.astype(dtypes.INT64), len(choices)
    if mode == "raise":
        index = wrap(graph.checked(index.node, ((index < 0) | (index >= count)).node, "no_such_choice"), index)
    elif mode in ("wrap", "clip"):
        index = index % count if mode == "wrap" else xp.clip(index, 0, count - 1)
    else:
        raise NotImplementedError
    chosen, *others = promoted(*choices, are_numbers_weak=True)
    for number, each in enumerate(others or [chosen], 1):
        chosen = xp.where(index == number, each, chosen)
    return chosen


def _piecewise(x: Like, condlist: Any, funclist: Sequence[Any], *args: Any) -> Array:
    """Each function gets the elements that it is for, and so waits for their number."""
    x = asarray(x)
    is_one = not x.ndim or not hasattr(condlist, "__len__") or not len(condlist) or not np.ndim(condlist[0])
    masks = [asarray(each, dtypes.BOOL) for each in ([condlist] if is_one else condlist)]
    if not x.ndim or any(each.shape != x.shape for each in masks) or len(funclist) - len(masks) not in (0, 1):
        raise NotImplementedError
    result = xp.zeros_like(x)
    for mask, function in zip([*masks, ~xp.stack(masks).any(0)], funclist, strict=False):
        if not callable(function):
            result[mask] = function
        elif (chosen := x[mask]).size:
            result[mask] = function(following_numpy(chosen), *args)
    return result


def _compress(condition: Like, a: Like, axis: int | None = None) -> Array:
    if np.ndim(condition) != 1:
        raise NotImplementedError
    return xp.take(a, xp.flatnonzero(condition), axis)


def _extract(condition: Like, arr: Like) -> Array:
    return xp.take(arr, xp.flatnonzero(condition))


def _masked_values(x: Like, mask: Like, values: Like) -> tuple[Array, Array, Array]:
    """The array to write, the mask in its shape, and the values in a row."""
    if not isinstance(x, Array) or np.size(mask) != x.size or not np.size(values):
        raise NotImplementedError
    if isinstance(values, Array | np.ndarray) and not np.can_cast(values.dtype, x.dtype):
        raise NotImplementedError
    return x, asarray(mask, dtypes.BOOL).reshape(x.shape), asarray(values, x.dtype).ravel()


def _putmask(a: Like, mask: Like, values: Like) -> None:
    x, mask, values = _masked_values(a, mask, values)
    x[...] = xp.where(mask, xp.resize(values, x.shape), x)


def _place(arr: Like, mask: Like, vals: Like) -> None:
    x, mask, values = _masked_values(arr, mask, vals)
    x[...] = xp.where(mask, gathered(values, (xp.cumsum(mask).reshape(x.shape) - 1) % values.size), x)


def _lexsort(keys: Any, axis: int = -1) -> Array:
    """Sorts are stable, so the last key decides first."""
    rows = list(map(asarray, keys))
    if len({each.shape for each in rows}) != 1 or not rows[0].ndim:
        raise NotImplementedError
    order = xp.argsort(rows[0], axis)
    for each in rows[1:]:
        order = xp.take_along_axis(order, xp.argsort(xp.take_along_axis(each, order, axis), axis), axis)
    return order


def _union1d(ar1: Like, ar2: Like) -> Any:
    return xp.unique(xp.concat([ar1, ar2], None))


def _merged(ar1: Like, ar2: Like, assume_unique: bool) -> tuple[Array, Array]:
    """The distinct values of each in one order, and which of them equal the next."""
    both = xp.sort(xp.concat([each if assume_unique else xp.unique(each) for each in (ar1, ar2)], None))
    return both, both[:-1] == both[1:]


def _intersect1d(ar1: Like, ar2: Like, assume_unique: bool = False) -> Array:
    both, is_twice = _merged(ar1, ar2, assume_unique)
    return both[:-1][is_twice]


def _setxor1d(ar1: Like, ar2: Like, assume_unique: bool = False) -> Array:
    both, is_twice = _merged(ar1, ar2, assume_unique)
    return both[~(xp.pad(is_twice, (1, 0)) | xp.pad(is_twice, (0, 1)))[: both.size]]


def _setdiff1d(ar1: Like, ar2: Like, assume_unique: bool = False) -> Array:
    values: Array = xp.ravel(ar1) if assume_unique else xp.unique(ar1)
    return values[xp.isin(values, ar2, invert=True)]


def _ix(*args: Like) -> tuple[Array, ...]:
    lines = list(map(asarray, args))
    if any(each.ndim != 1 or not each.size for each in lines):
        raise NotImplementedError
    lines = [xp.flatnonzero(each) if each.dtype == dtypes.BOOL else each for each in lines]
    return tuple(line[(None,) * n + (..., *[None] * (len(lines) - n - 1))] for n, line in enumerate(lines))


CHOOSING: dict[str, Callable[..., Any]] = {
    "unravel_index": _unravel_index,
    "ravel_multi_index": _ravel_multi_index,
    "where": _where,
    "select": _select,
    "choose": _choose,
    "piecewise": _piecewise,
    "compress": _compress,
    "extract": _extract,
    "putmask": _putmask,
    "place": _place,
    "lexsort": _lexsort,
    "union1d": _union1d,
    "intersect1d": _intersect1d,
    "setxor1d": _setxor1d,
    "setdiff1d": _setdiff1d,
    "ix_": _ix,
}
