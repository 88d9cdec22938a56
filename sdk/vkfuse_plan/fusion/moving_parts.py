"""Rewriting a graph so that some of its offsets and lengths are scalars. One plan then serves all their values.

A view that moves becomes a lookup, and a write that moves a scatter, at positions plus a scalar. An axis whose length
changes is padded to a capacity. What is computed in the padding is arbitrary: reductions mask it and writes drop it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.attributes import Assign, Moving, Reduction
from vkfuse_plan.dtypes import INT32, DType
from vkfuse_plan.expressions import indexed
from vkfuse_plan.fusion.traces import OP, SHAPE, Key, trace
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Layout, Shape

# The operations that have an offset.
PLACED = frozenset({ops.VIEW, ops.ASSIGN})
_MAX_ADDRESS = (1 << 31) - 1
# A lookup reads its table from memory. A lazy one is stored for that if it is this small, or mostly read.
_SMALL_TABLE_NBYTES = 64 << 10
# A product of matrices has an operand that is looked up copied first.
_MAX_OPERAND_NBYTES = 32 << 20

_offset = operator.attrgetter("offset")


class Unsuited(Exception):
    """The graph has to keep its offsets and lengths."""


class Rewritten(NamedTuple):
    """Its scalars are the original's, then `constants`, then an int32 for each of `spots` among the numbers."""

    key: Key
    constants: list[np.generic]
    spots: list[int]
    # Each row of the original that has a row with the same value, and that row.
    twins: list[tuple[int, int]]
    # Of the largest node that is looked up, scattered or padded, and of the largest array that is reached so.
    largest_nbytes: int
    array_nbytes: int


def _neutral(op: str, dtype: DType) -> Any:
    if op in ("sum", "mean"):
        return -0.0
    if op not in ("prod", "max", "min") or (kind := dtypes.kind_of(dtype)) == "c":
        raise Unsuited
    if op == "prod":
        return 1
    if kind in "iu":
        return np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max
    return op == "min" if kind == "b" else -math.inf if op == "max" else math.inf


class _Rewriter:
    def __init__(self, capacity: int, written: set[int]) -> None:
        self._capacity, self._written = capacity, written
        self.nodes: list[Node] = []
        # For each row, the padded axes with the spots of their lengths.
        self.padded: list[dict[int, int]] = []
        self.scalars: dict[int, Node] = {}
        # The values of writes. Were they computed inside a scatter, they might read what it writes over.
        self.stored: list[Node] = []
        self.largest_nbytes = self.array_nbytes = 0

    def _scalar(self, spot: int) -> Node:
        return self.scalars.setdefault(spot, graph.constant(0, INT32))

    def _addresses(self, seen_as: Layout, spot: int | None, base: Node) -> Node:
        """Those in the padding may wrap around."""
        shape, found = seen_as.shape, graph.constant(min(seen_as.offset, _MAX_ADDRESS), INT32)
        found = found if spot is None else self._scalar(spot)
        self.largest_nbytes = max(self.largest_nbytes, math.prod(shape) * base.dtype.itemsize)
        self.array_nbytes = max(self.array_nbytes, base.nbytes)
        for op, sign in (("add", 1), ("subtract", -1)):
            steps = Layout(shape, tuple([max(sign * step, 0) for step in seen_as.strides]))
            if max(reach := layout.extent(steps)[1], base.size) >= _MAX_ADDRESS:
                raise Unsuited
            if reach:
                found = apply(op, found, graph.view(graph.positions(reach + 1, INT32), steps))
        return graph.broadcast_to(found, shape)

    def _masked(self, node: Node, lengths: dict[int, int], otherwise: Any) -> Node:
        rank = len(node.shape)
        along = {axis: [self._capacity if each == axis else 1 for each in range(rank)] for axis in lengths}
        places = {axis: graph.reshape(graph.positions(self._capacity, INT32), tuple(along[axis])) for axis in lengths}
        inside = [apply("less", places[axis], self._scalar(spot)) for axis, spot in lengths.items()]
        if not inside:
            return node
        mask = functools.reduce(functools.partial(apply, "bitwise_and"), inside)
        return graph.where(mask, node, graph.constant(otherwise, node.dtype))

    def _flat(self, row: int) -> Node:
        """A node that is read by flat addresses, which only the padding of its slowest axis leaves as they were."""
        node = self.nodes[row]
        if any(math.prod(node.shape[:axis]) > 1 for axis in self.padded[row]):
            raise Unsuited
        return node

    def view(self, row: int, seen_as: Layout, spot: int | None, padded: dict[int, int]) -> Node:
        base, (lowest, highest) = self._flat(row), layout.extent(seen_as)
        keeps_place = not any(seen_as.strides[axis] for axis in padded)
        if spot is None and (keeps_place or (self.padded[row] and lowest >= 0 and highest < base.size)):
            return graph.view(base, seen_as)
        # What a broadcast repeats is looked up once.
        once = tuple([n if step else 1 for n, step in zip(seen_as.shape, seen_as.strides, strict=True)])
        is_lazy = (base.op in ops.COSTS or base.op == ops.POSITION) and row not in self._written
        if is_lazy and base.nbytes > _SMALL_TABLE_NBYTES and base.size > 4 * math.prod(once):
            raise Unsuited
        found = indexed.take(base, self._addresses(seen_as._replace(shape=once), spot, base), Moving())
        return graph.broadcast_to(found, seen_as.shape)

    def assign(self, rows: Sequence[int], attr: Assign, spot: int | None) -> Node:
        base, values, padded = self._flat(rows[0]), self.nodes[rows[1]], self.padded[rows[1]]
        if spot is None and not padded:
            return Node(ops.ASSIGN, (base, values), base.shape, base.dtype, attr)
        source = graph.peel(values)[0]
        if source.op not in ops.COSTS and source.op != ops.CONSTANT and source.size > values.size:
            source = values = graph.copy(values)
        if source.args:
            self.stored.append(source)
        addresses = self._addresses(Layout(values.shape, attr.strides, attr.offset), spot, base)
        return indexed.put(base, self._masked(addresses, padded, -1), values, "unique")

    def reduce(self, op: str, row: int, attr: Reduction, shape: Shape, dtype: DType) -> Node:
        node, lengths = self.nodes[row], {axis: spot for axis, spot in self.padded[row].items() if axis in attr.axes}
        if not lengths:
            return Node(op, (node,), shape, dtype, attr)
        node = self._masked(node, lengths, _neutral(op, dtype))
        if op != "mean":
            return Node(op, (node,), shape, dtype, attr)
        if dtypes.kind_of(dtype) != "f":
            raise Unsuited
        counts = [graph.cast(self._scalar(spot), dtype) for spot in lengths.values()]
        fixed = math.prod([node.shape[axis] for axis in attr.axes if axis not in lengths])
        count = functools.reduce(functools.partial(apply, "multiply"), counts, graph.constant(fixed, dtype))
        share = apply("divide", count, graph.constant(fixed * self._capacity ** len(lengths), dtype))
        total, mean = (Node(each, (node,), shape, dtype, attr) for each in ("sum", "mean"))
        # The padded mean may underflow and is rounded twice, but it cannot overflow where the true one does not.
        return graph.where(apply("isfinite", total), apply("divide", total, count), apply("divide", mean, share))

    def matmul(self, rows: Sequence[int], shape: Shape, dtype: DType) -> Node:
        (a, b), rank = (self.nodes[row] for row in rows), len(shape)
        spot = self.padded[rows[0]].get(rank - 1)
        larger = graph.peel(max(a, b, key=lambda each: each.size))[0]
        is_looked_up = larger.op == ops.TAKE
        if 1 in shape[-2:] and (is_looked_up or spot is not None):  # a product would store its operands first
            wide = dtypes.working(dtype)
            left, right = (graph.transpose(a), b) if shape[-1] > 1 else (a, graph.transpose(b))
            terms, axis = apply("multiply", graph.cast(left, wide), graph.cast(right, wide)), rank - 1 - (shape[-1] > 1)
            terms = self._masked(terms, {} if spot is None else {axis: spot}, 0)
            return graph.cast(graph.reduce("sum", terms, (axis,), keepdims=True), dtype)
        if is_looked_up and larger.nbytes > _MAX_OPERAND_NBYTES:
            raise Unsuited
        if spot is not None:
            a, b = self._masked(a, {rank - 1: spot}, 0), self._masked(b, {rank - 2: spot}, 0)
        return Node(ops.MATMUL, (a, b), shape, dtype)


def _fits(op: str, args: list[Shape], shape: Shape, attr: Any) -> bool:
    """Whether the lengths that have to be equal are all padded, or none."""
    if type(attr) is Reduction:
        return shape == layout.kept(args[0], attr.axes, keepdims=len(shape) == len(args[0]))
    if op == ops.MATMUL:
        a, b = args
        return a[:-1] == shape[:-1] and b == (*shape[:-2], a[-1], shape[-1])
    if op in ops.COSTS:
        spans = [dict(enumerate(reversed(each))) for each in args[: len(args) - (op in ops.LOOKUPS)]]
        return all({n, 1} == {1, *[each.get(axis, 1) for each in spans]} for axis, n in enumerate(reversed(shape)))
    return op != ops.ASSIGN or args[0] == shape


def numbers_of(shapes: Sequence[Shape], placed: Sequence[Any]) -> tuple[int, ...]:
    """The lengths of all rows, and then the offsets of the attributes of those that are PLACED."""
    return (*itertools.chain.from_iterable(shapes), *map(_offset, placed))


def rewritten(key: Key, is_moving: Sequence[bool], capacity: int) -> Rewritten:
    """`is_moving` says for each of the graph's numbers whether it varies. No such length is one. May raise Unsuited."""
    rows, roots, is_fused = key
    if ops.CONVOLUTION in rows.column(OP):  # lookups would keep its images from having their channels last
        raise Unsuited
    rewriter = _Rewriter(capacity, {args[0] for op, args, *_ in rows if op == ops.ASSIGN})
    nodes, lengths, offsets = rewriter.nodes, itertools.count(), itertools.count(sum(map(len, rows.column(SHAPE))))
    for op, args, shape, dtype, attr in rows:
        padded = {axis: spot for axis, (_, spot) in enumerate(zip(shape, lengths, strict=False)) if is_moving[spot]}
        shape = tuple([capacity if axis in padded else n for axis, n in enumerate(shape)])
        offset = spot if op in PLACED and is_moving[spot := next(offsets)] else None
        if not _fits(op, [nodes[arg].shape for arg in args], shape, attr):
            raise Unsuited
        if type(attr) is Layout:
            node = rewriter.view(args[0], attr._replace(shape=shape), offset, padded)
        elif type(attr) is Assign:
            node = rewriter.assign(args, attr, offset)
        elif type(attr) is Reduction:
            node = rewriter.reduce(op, args[0], attr, shape, dtype)
        elif op == ops.MATMUL:
            node = rewriter.matmul(args, shape, dtype)
        else:
            in_step = len(args) - (op in ops.LOOKUPS) if op in ops.COSTS else 0
            if any(rewriter.padded[arg] for arg in args[in_step:]) or (padded and not in_step and op != ops.POSITION):
                raise Unsuited
            attr = dtype.type(0) if op == ops.CONSTANT else attr
            node = Node(op, tuple([nodes[arg] for arg in args]), shape, dtype, attr)
        nodes.append(node)
        rewriter.padded.append(padded)
        rewriter.largest_nbytes = max(rewriter.largest_nbytes, node.nbytes * bool(padded))
    if any(rewriter.padded[root] for root in roots):
        raise Unsuited
    results = [*rewriter.stored, *[nodes[root] for root in roots]]
    leaves = [node for node, op in zip(nodes, rows.column(OP), strict=True) if op in (ops.INPUT, ops.CONSTANT)]
    own = {*leaves, *rewriter.scalars.values()}
    constants = [node for node in graph.toposort(results) if node.op == ops.CONSTANT and node not in own]
    traced = trace([*leaves, *constants, *rewriter.scalars.values(), *results], fused=is_fused)
    number_of = {node: number for number, node in enumerate(traced.nodes)}
    twins = [(row, number_of[node]) for row, node in enumerate(nodes) if node in number_of and not rewriter.padded[row]]
    key = traced.key[0], traced.key[1][-len(results) :], is_fused
    values = traced.scalars[len(traced.scalars) - len(constants) - len(rewriter.scalars) :][: len(constants)]
    return Rewritten(key, values, list(rewriter.scalars), twins, rewriter.largest_nbytes, rewriter.array_nbytes)
