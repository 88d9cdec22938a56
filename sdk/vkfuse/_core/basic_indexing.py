"""NumPy's basic indexing, and the checks on axes and shapes that users pass."""

import functools
import operator
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from vkfuse_plan import layout
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.limits import MAX_RANK

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
Key: TypeAlias = Index | tuple[Index, ...]
Axis: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def out_of_bounds(index: int, axis: int, length: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")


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
                chosen = range(n)[index]
                lengths.append(len(chosen))
                strides.append(0 if len(chosen) == 1 else steps[axis] * chosen.step)
                offset += steps[axis] * chosen.start
            elif -n <= (position := operator.index(index)) < n:
                offset += steps[axis] * (position % n)
            else:
                raise out_of_bounds(position, axis, n)
            axis += 1
    return Layout(_within_rank((*lengths, *shape[axis:])), (*strides, *steps[axis:]), offset)


select_row = functools.lru_cache(maxsize=4096)(select)


def as_axes(name: str, axis: Axis | Iterable[SupportsIndex], rank: int) -> tuple[int, ...]:
    """Axes as non-negative numbers, in the order given. None is all of them."""
    if axis is None:
        return tuple(range(rank))
    given = [operator.index(each) for each in axis] if np.iterable(axis) else [operator.index(axis)]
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
    return _within_rank(tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),))


def _within_rank(lengths: Shape) -> Shape:
    if len(lengths) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} dimensions, not {len(lengths)}")
    return lengths


def as_shape(shape: ShapeLike) -> Shape:
    lengths = as_lengths(shape)
    if any(n < 0 for n in lengths):
        raise ValueError(f"negative dimensions are not allowed: {lengths}")
    return lengths
