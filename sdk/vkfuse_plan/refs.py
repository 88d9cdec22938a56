"""Following an index map down a graph, through views and broadcasting."""

from typing import NamedTuple

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout

NUMBERS = (ops.CONSTANT, ops.SCALAR)
_ANYWHERE = layout.dense(())


class Ref(NamedTuple):
    """A node that is no view, as seen from some iteration shape."""

    node: Node
    layout: Layout


def ref_to(node: Node) -> Ref:
    return Ref(*graph.peel(node))


def operands(ref: Ref) -> tuple[Ref, ...] | None:
    """The arguments of an elementwise node from the same iteration shape, or None if strides cannot reach one."""
    node = ref.node
    found = []
    for arg in node.args:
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
    return tuple(found)
