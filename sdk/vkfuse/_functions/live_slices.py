"""Slices such as `x[p : p + 4]` under `jit`, whose length is known although their start is not."""

import operator
from typing import Any, NamedTuple

import numpy as np

from vkfuse._array import Array, wrap
from vkfuse._core.live_nodes import are_equal, is_live
from vkfuse._core.tracing import tracing
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.errors import TracingError
from vkfuse_plan.graph import Node, Unknown, apply

_NO_FIXED_LENGTH = (
    "jit: the length of this slice depends on the arguments: write it as x[p : p + k] with a fixed k, or pass p as a "
    "Python int"
)


class LiveSlice(NamedTuple):
    """`length` is what it has if it lies within its axis."""

    start: Array
    stop: Array
    step: int
    length: int

    @property
    def span(self) -> int:
        return (self.length - 1) * abs(self.step) + 1

    def from_zero(self) -> slice:
        """The same elements, if the lowest is the first of the axis."""
        return slice(0, self.span, self.step) if self.step > 0 else slice(self.span - 1, None, self.step)

    def lowest(self, n: int) -> Array:
        """The lowest index along an axis of `n`. It fails when it is read if NumPy's slice has another length."""
        start, stop = (_clipped(each.node, n, self.step) for each in (self.start, self.stop))
        distance = apply("subtract", stop, start) if self.step > 0 else apply("subtract", start, stop)
        sides = apply("less", distance, self.span), apply("greater", distance, self.length * abs(self.step))
        passed = graph.check(apply("bitwise_or", *sides), "slice_length", graph.cast(self.start.node, dtypes.INT64), n)
        node = graph.after(passed, start if self.step > 0 else apply("subtract", start, self.span - 1))
        return wrap(node, self.start, self.stop)


def _clipped(bound: Node, n: int, step: int) -> Node:
    """As by `slice.indices`."""
    wide = graph.cast(apply("minimum", bound, n) if bound.dtype == dtypes.UINT64 else bound, dtypes.INT64)
    wide = graph.where(apply("less", wide, 0), apply("add", wide, n), wide)
    return apply("minimum", apply("maximum", wide, -(step < 0)), n - (step < 0))


def _is_integer(bound: object) -> bool:
    return isinstance(bound, Array) and not bound.shape and dtypes.kind_of(bound.dtype) in "iu"


def has_live_bound(index: Any) -> bool:
    return type(index) is slice and any(_is_integer(x) and is_live(x.node) for x in (index.start, index.stop))


def _number(node: Node) -> int | None:
    if type(node.attr) is Unknown and (tracer := tracing.get()) is node.attr.tracer and tracer is not None:
        size, make = tracer.formulas.get(node.attr.number, (None, None))
        return size if make is int else None
    return int(node.attr) if isinstance(node.attr, np.integer) else None


def _difference(stop: Node, start: Node) -> int | None:
    """`stop - start`, if what is not known cancels. Each call checks it, since narrow integers may wrap round."""
    total, terms, waiting = 0, list[tuple[Node, int]](), [(stop, 1), (start, -1)]
    while waiting:
        node, factor = waiting.pop(0)
        numbers = list(map(_number, node.args))
        if (number := _number(node)) is not None:
            total += factor * number
        elif node.op in ("add", "subtract"):
            first, second = node.args
            for each in ((first, factor), (second, factor if node.op == "add" else -factor)):
                _add(waiting, *each)
        elif node.op in ("negative", ops.CAST) and dtypes.kind_of(node.args[0].dtype) in "iu":
            _add(waiting, node.args[0], factor if node.op == ops.CAST else -factor)
        elif node.op == "multiply" and (known := [each for each in numbers if each is not None]):
            _add(waiting, node.args[numbers[0] is not None], factor * known[0])
        else:
            _add(terms, node, factor)
    return None if terms else total


def _add(terms: list[tuple[Node, int]], node: Node, factor: int) -> None:
    for place, (other, more) in enumerate(terms):
        if are_equal(node, other):
            del terms[place]
            factor += more
            break
    if factor:
        terms.append((node, factor))


def live_slice(index: slice) -> LiveSlice | slice:
    start, stop, step = index.start, index.stop, 1 if index.step is None else operator.index(index.step)
    if not (_is_integer(start) and _is_integer(stop)) or (distance := _difference(stop.node, start.node)) is None:
        raise TracingError(_NO_FIXED_LENGTH)
    if step == 0 or distance == 0:
        return slice(0, 0, step)
    if (length := -(-distance // step)) <= 0:  # as for `x[p : p - 1]`, which is empty unless p is 0
        raise TracingError(_NO_FIXED_LENGTH)
    return LiveSlice(start.copy(), stop.copy(), step, length)
