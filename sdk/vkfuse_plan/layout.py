"""Strided index maps: every view is one, and so is the way a group reads an operand."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Strides: TypeAlias = tuple[int, ...]

# What one workgroup takes well. If a row's elements lie apart, neighbouring threads must take neighbouring rows, and
# fewer are left for each.
_MAX_ROW, _MAX_SPREAD_ROW = 1 << 14, 1 << 9


class Layout(NamedTuple):
    """Index `i` of `shape` stands for element `offset + sum(i * strides)` of an array in C order."""

    shape: Shape
    strides: Strides
    offset: int = 0


def strided(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Layout:
    """A layout in normal form: axes of length one have stride 0, so that equal maps compare equal."""
    return Layout(tuple(shape), tuple([0 if n == 1 else step for n, step in zip(shape, strides, strict=True)]), offset)


@lru_cache(maxsize=4096)
def dense(shape: Shape) -> Layout:
    strides: Strides = ()
    step = 1
    for n in reversed(shape):
        strides, step = (0 if n == 1 else step, *strides), step * n
    return Layout(tuple(shape), strides)


def permuted(layout: Layout, axes: Sequence[int]) -> Layout:
    shape, strides, offset = layout
    return Layout(tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes]), offset)


def broadcast(layout: Layout, shape: Shape) -> Layout:
    """`layout` stretched to `shape`, which the caller knows it broadcasts to."""
    return Layout(shape, (0,) * (len(shape) - len(layout.shape)) + layout.strides, layout.offset)


def diagonal(shape: Shape, k: int = 0) -> Layout:
    rows, columns = shape
    length = max(0, min(rows + min(k, 0), columns - max(k, 0)))
    return strided((length,), (columns + 1,), k if k >= 0 else -k * columns)


@lru_cache(maxsize=4096)
def kept(shape: Shape, axes: tuple[int, ...], *, keepdims: bool = False) -> Shape:
    """The shape that reducing `axes` leaves."""
    if keepdims:
        return tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def with_length(shape: Shape, axis: int, n: int) -> Shape:
    return (*shape[:axis], n, *shape[axis + 1 :])


def extent(layout: Layout) -> tuple[int, int]:
    """The lowest and highest element that a non-empty layout touches."""
    lowest = highest = layout.offset
    for n, step in zip(layout.shape, layout.strides, strict=True):
        if (reach := (n - 1) * step) < 0:
            lowest += reach
        elif reach > 0:
            highest += reach
    return lowest, highest


def may_overlap(layout: Layout) -> bool:
    """Whether two indices may stand for one element: some axis does not step past all that faster ones reach."""
    reach = 0
    for step, n in sorted((abs(step), n) for step, n in zip(layout.strides, layout.shape, strict=True) if n > 1):
        if step <= reach:
            return True
        reach += step * (n - 1)
    return False


def collapse(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Shape, list[Strides]]:
    """The fewest axes (at least one) that visit the same elements of every operand in the same order."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, n in enumerate(shape):
        if n == 1:
            continue
        here = [each[axis] for each in strides]
        if sizes and all(outer == inner * n for outer, inner in zip(steps[-1], here, strict=True)):
            sizes[-1] *= n
            steps[-1] = here
        else:
            sizes.append(n)
            steps.append(here)
    if not sizes:
        return (1,), [(0,)] * len(strides)
    return tuple(sizes), list(zip(*steps, strict=True))


def _digits(flat: int, sizes: Shape) -> list[int]:
    digits = []
    for n in reversed(sizes[1:]):
        flat, digit = divmod(flat, n)
        digits.append(digit)
    return [flat, *reversed(digits)]


@lru_cache(maxsize=4096)
def compose(outer: Layout, inner: Layout) -> Layout | None:
    """`outer` applied to the array that `inner` describes, or None where no strides say that."""
    if 0 in outer.shape:
        return dense(outer.shape)
    if len(inner.shape) == 1 and (step := inner.strides[0]):  # the same, sooner
        first, last = extent(outer)
        strides = [stride * step for stride in outer.strides]
        is_inside = first >= 0 and last < inner.shape[0]
        return strided(outer.shape, strides, inner.offset + outer.offset * step) if is_inside else None
    sizes, (steps,) = collapse(inner.shape, [inner.strides])
    start = _digits(outer.offset, sizes)
    lowest, highest = list(start), list(start)
    strides = []
    for n, stride in zip(outer.shape, outer.strides, strict=True):
        sign = -1 if stride < 0 else 1
        digits = _digits(abs(stride), sizes)
        reach = lowest if stride < 0 else highest
        for axis, digit in enumerate(digits):
            reach[axis] += sign * digit * (n - 1)
        strides.append(sign * sum(digit * step for digit, step in zip(digits, steps, strict=True)))
    # The map is affine as long as no inner index carries into its neighbour.
    if min(lowest) < 0 or any(index >= n for index, n in zip(highest, sizes, strict=True)):
        return None
    return strided(outer.shape, strides, inner.offset + sum(i * step for i, step in zip(start, steps, strict=True)))


def _position(element: int, within: Layout) -> int:
    """Where in C order `within` has `element`, if it does."""
    rest, position = element - extent(within)[0], 0
    axes = zip(within.shape, within.strides, dense(within.shape).strides, strict=True)
    for n, stride, weight in sorted((axis for axis in axes if axis[1]), key=lambda axis: -abs(axis[1])):
        index, rest = divmod(rest, abs(stride))
        position += weight * (index if stride > 0 else n - 1 - index)
    return position


def relative(part: Layout, whole: Layout) -> Layout | None:
    """The layout that composes with `whole` to give `part`, or None if there is none. Neither is empty."""
    start = _position(part.offset, whole)
    found = strided(part.shape, [_position(part.offset + step, whole) - start for step in part.strides], start)
    return found if compose(found, whole) == strided(*part) else None


@lru_cache(maxsize=4096)
def broadcast_shapes(first: Shape, second: Shape) -> Shape | None:
    rank = max(len(first), len(second))
    pairs = list(zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def has_short_rows(shape: Shape, axes: Sequence[int]) -> bool:
    """Whether the rows along `axes` suit a rowwise group."""
    length = math.prod([shape[axis] for axis in axes])
    first = min([axis for axis in axes if shape[axis] > 1], default=0)
    return 1 < length <= (_MAX_ROW if math.prod(shape[first:]) == length else _MAX_SPREAD_ROW)


def block_shape(shape: Shape, order: Sequence[int] | None = None, *, size: int) -> Shape:
    """Lengths of a block of at most `size` elements, filled along the axes in `order` (by default, last to first)."""
    lengths = [1] * len(shape)
    for axis in reversed(range(len(shape))) if order is None else order:
        pieces = -(-shape[axis] // max(size, 1))
        lengths[axis] = -(-shape[axis] // pieces)
        size //= lengths[axis]
    return tuple(lengths)
