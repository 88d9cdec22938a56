"""NumPy's functions that make arrays, with its default dtypes.

Each has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Like, following_numpy, mutable
from vkfuse._conversion import asarray, holds_arrays
from vkfuse._core import memory_order
from vkfuse._core.basic_indexing import ShapeLike, as_shape
from vkfuse._core.sizes import INTS
from vkfuse._functions import namespace as xp
from vkfuse_plan import dtypes


def _in_order(x: Array, order: str | None) -> Array:
    if order in ("C", None):
        return x
    return memory_order.arranged("order", x, memory_order.letter("order", order, x, "CF"), x)


def _filled(fill: Callable[..., Array], shape: ShapeLike, dtype: DTypeLike | None = None, order: str = "C") -> Array:
    return _in_order(fill(shape, dtypes.FLOAT64 if dtype is None else dtype), order)


def _full(shape: ShapeLike, fill_value: Like, dtype: DTypeLike | None = None, order: str = "C") -> Array:
    if dtype is not None and not holds_arrays(fill_value):
        fill_value = np.full(np.shape(fill_value), fill_value, dtype)  # it casts blindly, even NaN to an integer
    return _in_order(xp.full(shape, fill_value, dtype), order)


def _eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None, order: str = "C") -> Array:
    return _in_order(xp.eye(N, M, k, dtypes.FLOAT64 if dtype is None else dtype), order)


def _identity(n: int, dtype: DTypeLike | None = None) -> Array:
    return _eye(n, dtype=dtype)


def _tri(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> Array:
    return xp.tri(N, M, k, dtypes.FLOAT64 if dtype is None else dtype)


def _counts_exactly(dtype: DTypeLike | None, largest: int) -> bool:
    if dtype is None:
        return largest < 1 << 62
    kind = dtypes.kind_of(wanted := dtypes.supported(dtype))
    return (
        largest < 1 << dtypes.finfo_of(wanted).nmant if kind == "f" else kind == "i" and largest <= np.iinfo(wanted).max
    )


def _arange(start: Any = None, stop: Any = None, step: Any = None, dtype: DTypeLike | None = None) -> Array:
    """NumPy itself counts in steps that round, since it rounds them in a way of its own."""
    given = [each for each in (start, stop, step) if each is not None]
    if not given or step == 0 or not all(type(each) in INTS for each in given):
        raise NotImplementedError
    if not all(_counts_exactly(dtype, abs(each)) for each in given):
        raise NotImplementedError
    return xp.arange(start, stop, 1 if step is None else step, dtype)


def grids(lines: Sequence[Array], *, sparse: bool) -> list[Array]:
    """Each line along an axis of its own."""
    found = [line.reshape([line.size if each is line else 1 for each in lines]) for line in lines]
    return [each.copy() for each in (found if sparse else xp.broadcast_arrays(*found))]


def _coordinates(shape: ShapeLike, dtype: DTypeLike, *, sparse: bool) -> list[Array]:
    lengths = as_shape(shape)
    if not np.iterable(shape) or not lengths or not all(_counts_exactly(dtype, n) for n in lengths):
        raise NotImplementedError
    return grids([xp.arange(n, dtype=dtype) for n in lengths], sparse=sparse)


def _indices(dimensions: ShapeLike, dtype: DTypeLike = int, sparse: bool = False) -> Array | tuple[Array, ...]:
    found = _coordinates(dimensions, dtype, sparse=sparse)
    return tuple(found) if sparse else xp.stack(found)


def _fromfunction(function: Callable[..., Any], shape: ShapeLike, *, dtype: DTypeLike = float) -> Any:
    return function(*following_numpy(_coordinates(shape, dtype, sparse=False)))


def _array(
    object: Any, dtype: DTypeLike | None = None, *,
    copy: bool | None = True, order: str | None = "K", subok: bool = False, ndmin: int = 0,
) -> Array:  # fmt: skip
    """What holds none of our arrays is NumPy's to read: it knows text, buffers and its own subclasses."""
    if not holds_arrays(object):
        raise NotImplementedError
    x = asarray(object, dtype, order, copy=copy)
    x = mutable(x.copy()) if x.is_scalar else x
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


def _asarray(a: Any, dtype: DTypeLike | None = None, order: str | None = None, *, copy: bool | None = None) -> Array:
    return _array(a, dtype, copy=copy, order=order)


def _contiguous(order: str, a: Any, dtype: DTypeLike | None = None) -> Array:
    return _array(a, dtype, copy=None, order=order, ndmin=1)


CREATION: dict[str, Callable[..., Any]] = {
    "zeros": functools.partial(_filled, xp.zeros),
    "ones": functools.partial(_filled, xp.ones),
    "empty": functools.partial(_filled, xp.empty),
    "full": _full,
    "eye": _eye,
    "identity": _identity,
    "tri": _tri,
    "arange": _arange,
    "indices": _indices,
    "fromfunction": _fromfunction,
    "array": _array,
    "asarray": _asarray,
    "asanyarray": _asarray,
    "ascontiguousarray": functools.partial(_contiguous, "C"),
    "asfortranarray": functools.partial(_contiguous, "F"),
}
