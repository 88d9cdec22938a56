"""What lies beyond the ends of an axis, and the window round each element of an array."""

import math
from typing import Any, Literal, NamedTuple

from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Shape

# After `a b c` come `c b a`, `b a`, `a b c`, `c c c` and a given number.
Border = Literal["reflect", "mirror", "wrap", "nearest", "constant"]


class Folding(NamedTuple):
    """Index `i` stands for `low + slope * i` before the start, and for `high + slope * i` past the end.

    That holds for an `i` that is less than the axis's length away. Any other is first taken modulo `period`.
    """

    slope: int
    low: int
    high: int
    period: int

    @classmethod
    def of(cls, border: Border, n: int) -> "Folding":
        if border == "reflect":
            return cls(-1, -1, 2 * n - 1, 2 * n)
        if border == "mirror" and n > 1:
            return cls(-1, 0, 2 * n - 2, 2 * n - 2)
        return cls(1, n, -n, n) if border == "wrap" else cls(0, 0, n - 1, 1)

    def sources(self, xp: Any, index: Any, n: int, *, is_near: bool = False) -> Any:
        """The elements that an array of indices stands for. `xp` is that array's namespace."""
        if not self.slope:
            return xp.minimum(xp.maximum(index, 0), n - 1)
        if not is_near:
            index = index % self.period
        elif self.slope > 0:
            index = xp.where(index < 0, index + n, index)
        else:
            index = xp.maximum(index, self.low - index)
        return xp.where(index < n, index, index - n) if self.slope > 0 else xp.minimum(index, self.high - index)


def _sources(border: Border, n: int, start: int, count: int) -> Node:
    """The elements that `count` indices from `start` stand for."""
    index, folding = apply("add", graph.positions(count, dtypes.INT32), start), Folding.of(border, n)
    if not folding.slope:
        return apply("minimum", apply("maximum", index, 0), n - 1)
    index = apply("remainder", index, folding.period)
    return index if border == "wrap" else apply("minimum", index, apply("subtract", folding.high, index))


def _along(vector: Node, axis: int, rank: int) -> Node:
    return graph.reshape(vector, (1,) * axis + vector.shape + (1,) * (rank - axis - 1))


def _resized(shape: Shape, axis: int, n: int) -> Shape:
    return (*shape[:axis], n, *shape[axis + 1 :])


def _part(x: Node, axis: int, start: int, count: int) -> Node:
    strides = layout.dense(x.shape).strides
    return graph.view(x, layout.strided(_resized(x.shape, axis, count), strides, start * strides[axis]))


def padded(x: Node, size: Shape, before: Shape, border: Border, outside: Node) -> Node:
    """With all that windows of `size` reach, which start `before` their own element."""

    def margin(x: Node, axis: int, start: int, count: int) -> Node:
        if border == "constant" or not count:
            return graph.broadcast_to(graph.cast(outside, x.dtype), _resized(x.shape, axis, count))
        index = _along(_sources(border, x.shape[axis], start, count), axis, len(size))
        return indexed.take_along(x, index, axis, check=False)

    for axis, (taps, lead) in enumerate(zip(size, before, strict=True)):
        if taps > 1:
            x = graph.concat([margin(x, axis, -lead, lead), x, margin(x, axis, x.shape[axis], taps - 1 - lead)], axis)
    return x


def unpadded(grad: Node, size: Shape, before: Shape, border: Border) -> Node:
    """The gradient of `padded`: its margins are added to the elements that they repeat."""
    for axis, (taps, lead) in enumerate(zip(size, before, strict=True)):
        n = grad.shape[axis] - taps + 1
        inner = _part(grad, axis, lead, n)
        if taps > 1 and border != "constant":
            ends = [(-lead, lead), (n, taps - 1 - lead)]
            margins = graph.concat([_part(grad, axis, start + lead, count) for start, count in ends], axis)
            index = graph.concat([_sources(border, n, *each) for each in ends], 0)
            seen_as = layout.permuted(layout.dense(inner.shape), [axis, *range(axis), *range(axis + 1, len(size))])
            values = graph.move_axis(margins, axis, 0)
            inner = indexed.scatter(inner, [index], values, add=True, check=False, within=seen_as)
        grad = inner
    return grad


def windows(x: Node, size: Shape, before: Shape, border: Border, outside: Node) -> Node:
    """A view with the axes of `x`, and then those of each element's window."""
    whole = padded(x, size, before, border, outside)
    return graph.view(whole, layout.strided(x.shape + size, layout.dense(whole.shape).strides * 2))


def tap(windows: Node, number: int) -> Node:
    """Of each window, the element with this number in C order."""
    rank = len(windows.shape) // 2
    strides = layout.dense(windows.shape).strides
    assert number < math.prod(windows.shape[rank:])
    return graph.view(windows, layout.strided(windows.shape[:rank], strides[:rank], number))
