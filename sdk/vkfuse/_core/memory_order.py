"""The order in which NumPy would keep an array's elements. The daemon keeps every array in C order, whatever this says.

It decides whether `ravel` and `reshape` give a view or a copy, and what the orders "K" and "A" mean. An array's
`element_strides` are NumPy's, counted in elements, or None for C order.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkfuse._core.array_base import ArrayBase, Order
from vkfuse_plan import layout
from vkfuse_plan.layout import Layout, Shape, Strides

Placed: TypeAlias = ArrayBase | NDArray[Any]
Result = TypeVar("Result", bound=ArrayBase)

_MOST_OPERANDS = 32  # that NumPy's iterator is asked about


def layout_of(x: Placed) -> Layout:
    if isinstance(x, np.ndarray):
        return layout.strided(x.shape, [stride // x.itemsize for stride in x.strides])
    return layout.dense(x.shape) if x.element_strides is None else Layout(x.shape, x.element_strides)


def unless_c(placed: Layout) -> Strides | None:
    return None if 0 in placed.shape or placed.strides == layout.dense(placed.shape).strides else placed.strides


@lru_cache(maxsize=1024)
def dense_in(shape: Shape, order: Order) -> Strides | None:
    strides = {axis: math.prod(shape[later] for later in order[place + 1 :]) for place, axis in enumerate(order)}
    return unless_c(layout.strided(shape, [strides[axis] for axis in range(len(shape))]))


def is_fortran(x: Placed) -> bool:
    """Whether `x` is in Fortran order. A vector is in both."""
    return x.size == 0 or layout_of(x).strides == layout.dense(x.shape[::-1]).strides[::-1]


def _by_stride(strides: Sequence[int]) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def order_of(x: Placed) -> Order:
    return _by_stride(layout_of(x).strides)


def letter(name: str, order: str, x: Placed, allowed: str = "CFAK") -> str:
    """An `order` argument as "C", "F" or "K"."""
    if order.upper() not in tuple(allowed):
        raise ValueError(f"{name}: order must be one of {', '.join(map(repr, allowed))}, not {order!r}")
    return order.upper() if order not in "Aa" else "F" if not _is_c(x) and is_fortran(x) else "C"


def arranged(name: str, result: Result, order: str | None, like: Placed) -> Result:
    """A new array in the `order` that its maker was given. "K" and None keep that of `like`."""
    order = "K" if order is None else letter(name, order, like)
    if order == "F":
        result.element_strides = dense_in(result.shape, tuple(range(result.ndim))[::-1])
    elif order == "K" and not _is_c(like) and like.ndim == result.ndim:
        result.element_strides = dense_in(result.shape, order_of(like))
    else:
        result.element_strides = None
    return result


def _is_c(x: Placed) -> bool:
    return bool(x.flags.c_contiguous) if isinstance(x, np.ndarray) else x.element_strides is None


def fits(name: str, x: ArrayBase, order: str | None) -> bool:
    """Whether `x` is in `order` as it is."""
    if order is None or (wanted := letter(name, order, x)) == "K":
        return True
    return x.element_strides is None if wanted == "C" else is_fortran(x)


@lru_cache(maxsize=4096)
def may_reorder(strides: Strides) -> bool:
    """Whether an operand with these strides may give an elementwise result another order than C's."""
    steps = [abs(step) for step in strides if step]
    return steps != sorted(steps, reverse=True)


@lru_cache(maxsize=4096)
def following(shape: Shape, *operands: tuple[Shape, Strides | None]) -> Strides | None:
    """The strides of an elementwise result. A list among its operands may have added axes, and is in C order."""
    miniatures = {_miniature(lengths, strides or layout.dense(lengths).strides): None for lengths, strides in operands}
    order = _visiting_order(tuple(miniatures)[:_MOST_OPERANDS])
    return dense_in(shape, order) if len(order) == len(shape) else None


def visiting_order(x: ArrayBase) -> Order:
    """The order in which NumPy's loops go through `x`. Unlike `order_of`, it leaves broadcast axes in their place."""
    return _visiting_order((_miniature(*layout_of(x)[:2]),))


def _miniature(shape: Shape, strides: Strides) -> tuple[Shape, Strides]:
    """At most two elements along each axis, with strides that rank in the same way."""
    ranks = sorted({0, *map(abs, strides)})
    return tuple(2 if n > 1 else 1 for n in shape), tuple(ranks.index(abs(stride)) for stride in strides)


@lru_cache(maxsize=256)
def _visiting_order(miniatures: tuple[tuple[Shape, Strides], ...]) -> Order:
    operands = [np.ndarray(shape, bool, bytes(sum(strides) + 1), 0, strides) for shape, strides in miniatures]
    return _by_stride(np.nditer([*operands, None]).operands[-1].strides)


def gathered(result: Result, source: Layout, count: int, place: int) -> Result:
    """Indexing by arrays puts their `count` axes slowest, and the rest of `source` in its order."""
    rest = source.strides[len(source.shape) - result.ndim + count :]
    if count == 0:  # integers give a view
        result.element_strides = unless_c(Layout(result.shape, rest))
    elif place or len(rest) > 1:
        order = (*range(place, place + count), *(axis + count * (axis >= place) for axis in _by_stride(rest)))
        result.element_strides = dense_in(result.shape, order)
    return result


def reduced(result: Result, x: ArrayBase, axes: Sequence[int]) -> Result:
    """`result` keeps the order of the axes of `x` that are left."""
    if x.element_strides is not None and result.ndim > 1 and may_reorder(x.element_strides):
        left = [axis for axis in range(x.ndim) if result.ndim == x.ndim or axis not in axes]
        result.element_strides = dense_in(
            result.shape, tuple(left.index(axis) for axis in visiting_order(x) if axis in left)
        )
    return result
