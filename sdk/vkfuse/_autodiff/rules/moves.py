"""Rules of the operations that only move elements: views, writes, joins, lookups and sorts."""

import itertools

from vkfuse._autodiff.rules.parts import Part, Region, Scattered
from vkfuse._autodiff.rules.steps import Step
from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.attributes import Assign, Concat, Scatter, Sort
from vkfuse_plan.expressions import indexed
from vkfuse_plan.expressions.terms import Term, call, where
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape


def _ascending(chosen: Layout, grad: Node) -> tuple[Layout, Node]:
    """The same elements with the same gradients, by falling strides that are all positive."""
    shape, strides, offset = chosen
    steps, start = list(layout.dense(shape).strides), 0
    for axis, (n, stride) in enumerate(zip(shape, strides, strict=True)):
        if stride < 0:
            offset, start = offset + (n - 1) * stride, start + (n - 1) * steps[axis]
            steps[axis] = -steps[axis]
    order = sorted((axis for axis, n in enumerate(shape) if n > 1), key=lambda axis: -abs(strides[axis]))
    ordered = layout.permuted(Layout(shape, tuple(map(abs, strides)), offset), order)
    return ordered, graph.view(grad, layout.permuted(Layout(shape, tuple(steps), start), order))


def view(grad: Node, step: Step[Layout]) -> list[Part]:
    (base,), (shape, strides, offset) = step.args, step.attr
    if repeated := tuple(axis for axis, n in enumerate(shape) if n > 1 and not strides[axis]):
        grad = graph.reduce("sum", grad, repeated, keepdims=True)
    chosen, grad = _ascending(Layout(grad.shape, strides, offset), grad)
    if layout.may_overlap(chosen):
        return [Scattered(graph.view(graph.positions(base.size, indexed.address_dtype(base.size)), chosen), grad)]
    return [graph.reshape(grad, base.shape) if grad.size == base.size else Region(chosen, grad)]


def assign(grad: Node, step: Step[Assign]) -> list[Node]:
    region = Layout(step.args[1].shape, step.attr.strides, step.attr.offset)
    zeros = graph.broadcast_to(graph.constant(0, grad.dtype), region.shape)
    return [graph.assign(grad, region, zeros), graph.view(grad, region)]


def concat(grad: Node, step: Step[Concat]) -> list[Node]:
    ends = itertools.accumulate((arg.shape[step.attr.axis] for arg in step.args), initial=0)
    return [Term(grad).part(step.attr.axis, start, stop).node for start, stop in itertools.pairwise(ends)]


def take(grad: Node, step: Step[None]) -> list[Part | None]:
    address, table = step.args
    nearest = call("minimum", call("maximum", Term(address), 0), table.size - 1)
    return [None, Scattered(nearest.node, grad)]


def scatter(grad: Node, step: Step[Scatter]) -> list[Node | None]:
    (address, _, base), combine = step.args, step.attr.combine
    if combine == "set":  # of several writes to one element, the last counts
        numbers = graph.reshape(graph.positions(address.size, indexed.address_dtype(address.size)), address.shape)
        last = indexed.put(graph.full(base.shape, -1, numbers.dtype), address, numbers, "set")
        counts = Term(indexed.take(last, address)).equals(Term(numbers))
    else:
        counts = (Term(address) >= 0) & (Term(address) < base.size)
    kept = grad if combine == "add" else indexed.put(grad, address, graph.constant(0, grad.dtype), combine)
    return [None, where(counts, Term(indexed.take(grad, address)), 0).node, kept]


def addresses_along(index: Node, axis: int, shape: Shape) -> Node:
    """Where the elements that `take_along` picks lie in an array of `shape`."""
    dense = layout.dense(shape)
    size = layout.extent(dense)[1] + 1
    dtype = indexed.address_dtype(size)
    lines = layout.strided(layout.kept(shape, (axis,), keepdims=True), dense.strides)
    steps = Term(graph.cast(index, dtype))
    starts = Term(graph.view(graph.positions(size, dtype), lines))
    return (starts + (steps if dense.strides[axis] == 1 else steps * dense.strides[axis])).node


def sort(grad: Node, step: Step[Sort]) -> list[Node]:
    (rows,) = step.args
    index = Node(ops.SORT, (rows,), grad.shape, dtypes.INT64, Sort(step.attr.order, True))
    address = addresses_along(index, len(rows.shape) - 1, rows.shape)
    return [indexed.put(graph.full(rows.shape, 0, grad.dtype), address, grad, "unique")]
