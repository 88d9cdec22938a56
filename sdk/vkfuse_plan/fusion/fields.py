"""Unpacking by stacking: `stack([w & 15, w >> 4], -1)` as one shift and one mask, which fuse where a concat cannot."""

import functools
from collections.abc import Sequence

from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.attributes import Concat
from vkfuse_plan.expressions import refs
from vkfuse_plan.graph import Node

_MAX_FIELDS = 4


def _field(part: Node) -> tuple[Node, Node, Node]:
    """`part` as (bytes >> shift) & mask."""
    node, seen_as = graph.peel(part)
    node = node if seen_as == layout.dense(part.shape) and node.size == part.size else part
    numbers = []
    for op, neutral in (("bitwise_and", 0xFF), ("bitwise_right_shift", 0)):
        is_there = node.op == op and node.args[1].op in refs.NUMBERS
        node, number = node.args if is_there else (node, graph.constant(neutral, node.dtype))
        numbers.append(number)
    return node, numbers[1], numbers[0]


def _by_place(places: Node, numbers: Sequence[Node]) -> Node:
    def chosen(rest: Node, place: int) -> Node:
        return graph.where(graph.apply("equal", places, place), numbers[place], rest)

    return functools.reduce(chosen, range(1, len(numbers)), numbers[0])


def join_fields(roots: Sequence[Node]) -> None:
    """Rewrite the graph under `roots` in place."""
    for node in graph.toposort(roots):
        if not isinstance(node.attr, Concat) or node.dtype != dtypes.DTYPES["uint8"] or len(node.args) > _MAX_FIELDS:
            continue
        (packed, *others), shifts, masks = zip(*map(_field, node.args), strict=True)
        if all(each is packed for each in others) and node.args[0].shape[node.attr.axis] == 1:
            after = (1,) * (len(node.shape) - node.attr.axis - 1)
            places = graph.reshape(graph.positions(len(shifts), dtypes.INT32), (len(shifts), *after))
            shifted = graph.apply(
                "bitwise_right_shift", graph.reshape(packed, node.args[0].shape), _by_place(places, shifts)
            )
            node.become("bitwise_and", (shifted, _by_place(places, masks)), None)
