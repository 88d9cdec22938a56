"""NumPy's basic indexing, and the checks on axes and shapes that users pass."""

import operator
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from vkfuse._core.sizes import as_index
from vkfuse._core.tracing import tracing
from vkfuse_plan import layout
from vkfuse_plan.layout import Layout, Shape, Strides
from vkfuse_plan.limits import MAX_RANK

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
Key: TypeAlias = Index | tuple[Index, ...]
Axis: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def out_of_bounds(index: int, axis: int, length: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")


def _sliced(n: int, index: slice) -> tuple[int, int, int]:
    """The start, step and length of `range(n)[index]`, by arithmetic that symbols can follow."""
    step = slice(None, None, index.step).indices(0)[2]
    low, high = (0, n) if step > 0 else (-1, n - 1)

    def clipped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        at: int = as_index(bound)
        return max(at + n, low) if at < 0 else min(at, high)

    start, stop = map(clipped, (index.start, index.stop), (low, high) if step > 0 else (high, low))
    return start, step, max(-((start - stop) // step), 0)


def select(shape: Shape, key: Key) -> Layout:
    """The elements that `x[key]` picks from an array of `shape`."""
    indices = key if isinstance(key, tuple) else (key,)
    ellipses = indexed = 0
    for index in indices:
        if index is Ellipsis:
            ellipses += 1
        elif index is not None:
            indexed += 1
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if indexed > len(shape):
        raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional, but {indexed} were indexed")
    steps = layout.dense(shape).strides
    lengths: list[int] = []
    strides: list[int] = []
    axis = offset = 0
    for index in indices:
        if index is None:
            lengths.append(1)
            strides.append(0)
        elif index is Ellipsis:
            end = axis + len(shape) - indexed
            lengths += shape[axis:end]
            strides += steps[axis:end]
            axis = end
        else:
            n = shape[axis]
            if isinstance(index, slice):
                if tracing.get() is None:
                    chosen = range(n)[index]
                    start, step, length = chosen.start, chosen.step, len(chosen)
                else:
                    start, step, length = _sliced(n, index)
                lengths.append(length)
                strides.append(0 if length == 1 else steps[axis] * step)
                offset += steps[axis] * start
            elif -n <= (position := as_index(index)) < n:
                offset += steps[axis] * (position + n if position < 0 else position)
            else:
                raise out_of_bounds(position, axis, n)
            axis += 1
    return Layout(_within_rank((*lengths, *shape[axis:])), (*strides, *steps[axis:]), offset)


def select_plainly(shape: Shape, indices: tuple[Any, ...]) -> Layout | None:
    """`select` in a third of its time, for a valid key of Python's own types outside a trace. Otherwise None."""
    steps = layout.dense(shape).strides
    lengths: Shape = ()
    strides: Strides = ()
    axis, offset, end = 0, 0, -1
    try:
        for index in indices:
            if type(index) is slice:
                start, stop, step = index.indices(shape[axis])
                length = stop - start if step == 1 and start <= stop else len(range(start, stop, step))
                lengths += (length,)
                strides += (0 if length == 1 else steps[axis] * step,)
                offset += steps[axis] * start
                axis += 1
            elif type(index) is int and -(n := shape[axis]) <= index < n:
                offset += steps[axis] * (index + n if index < 0 else index)
                axis += 1
            elif index is None and len(shape) + len(indices) <= MAX_RANK:
                lengths += (1,)
                strides += (0,)
            elif index is Ellipsis and end < 0:
                if (end := axis + len(shape) + 1 - len([each for each in indices if each is not None])) < axis:
                    return None
                lengths += shape[axis:end]
                strides += steps[axis:end]
                axis = end
            else:
                return None
    except IndexError:
        return None
    if axis < len(shape):
        lengths += shape[axis:]
        strides += steps[axis:]
    return tuple.__new__(Layout, (lengths, strides, offset))  # in half the time


def as_axes(name: str, axis: Axis | Iterable[SupportsIndex], rank: int) -> tuple[int, ...]:
    """Axes as non-negative numbers, in the order given. None is all of them."""
    if axis is None:
        return tuple(range(rank))
    given = list(map(operator.index, axis)) if np.iterable(axis) else [operator.index(axis)]
    for each in given:
        if not -rank <= each < rank:
            raise np.exceptions.AxisError(each, rank, name)
    axes = tuple([each % rank for each in given])
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: repeated axis in {axis}")
    return axes


def as_axis(name: str, axis: SupportsIndex, rank: int) -> int:
    return as_axes(name, operator.index(axis), rank)[0]


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis."""
    return (*[slice(None)] * axis, index, ...)


def as_lengths(shape: ShapeLike) -> Shape:
    return _within_rank(tuple(map(as_index, shape)) if np.iterable(shape) else (as_index(shape),))


def _within_rank(lengths: Shape) -> Shape:
    if len(lengths) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} dimensions, not {len(lengths)}")
    return lengths


def as_shape(shape: ShapeLike) -> Shape:
    lengths = as_lengths(shape)
    if any(n < 0 for n in lengths):
        raise ValueError(f"negative dimensions are not allowed: {lengths}")
    return lengths
