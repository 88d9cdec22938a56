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
    ellipses = sum(index is Ellipsis for index in indices)
    indexed = sum(index is not None for index in indices) - ellipses
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if indexed > len(shape):
        raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional, but {indexed} were indexed")
    axes = enumerate(zip(shape, layout.dense(shape).strides, strict=True))
    picked: list[tuple[int, int]] = []
    offset = 0
    for index in indices:
        if index is None:
            picked.append((1, 0))
        elif index is Ellipsis:
            picked += [next(axes)[1] for _ in range(len(shape) - indexed)]
        else:
            axis, (n, stride) = next(axes)
            if isinstance(index, slice):
                chosen = range(*index.indices(n))
                picked.append((len(chosen), stride * chosen.step))
                offset += stride * chosen.start
            elif -n <= (position := operator.index(index)) < n:
                offset += stride * (position % n)
            else:
                raise out_of_bounds(position, axis, n)
    picked += [each for _, each in axes]
    return layout.strided(as_shape([n for n, _ in picked]), [stride for _, stride in picked], offset)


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
    lengths = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    if len(lengths) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} dimensions, not {len(lengths)}")
    return lengths


def as_shape(shape: ShapeLike) -> Shape:
    lengths = as_lengths(shape)
    if any(n < 0 for n in lengths):
        raise ValueError(f"negative dimensions are not allowed: {lengths}")
    return lengths
