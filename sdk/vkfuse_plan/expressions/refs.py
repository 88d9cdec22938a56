"""Following an index map down a graph, through views and broadcasting."""

from typing import NamedTuple

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout

NUMBERS = (ops.CONSTANT, ops.SCALAR)
_ANYWHERE = layout.dense(())
# How a lookup sees its table: any element may be read at any index. No true layout in a plan is empty.
TABLE = Layout((0,), (0,))


class Ref(NamedTuple):
    """A node that is no view, as seen from some iteration shape."""

    node: Node
    layout: Layout


def ref_to(node: Node) -> Ref:
    return Ref(*graph.peel(node))


def pointwise_args(node: Node) -> tuple[Node, ...]:
    """The arguments of an elementwise node but for a lookup's table."""
    return node.args[:1] if node.op in ops.LOOKUPS else node.args


def is_number(ref: Ref) -> bool:
    """Whether a group takes `ref` as a number, and so without an array."""
    return ref.node.op in NUMBERS and ref.layout is not TABLE


def operands(ref: Ref) -> tuple[Ref, ...] | None:
    """The arguments of an elementwise node from the same iteration shape, or None if strides cannot reach one."""
    node = ref.node
    found = []
    for arg in pointwise_args(node):
        if arg.op in NUMBERS:
            found.append(Ref(arg, _ANYWHERE))
        elif arg.op != ops.VIEW and arg.shape == node.shape:
            found.append(Ref(arg, ref.layout))
        else:
            base, inner = graph.peel(arg)
            composed = layout.compose(ref.layout, layout.broadcast(inner, node.shape))
            if composed is None:
                return None
            found.append(Ref(base, composed))
    if node.op in ops.LOOKUPS:
        found.append(Ref(node.args[1], TABLE))
    return tuple(found)
