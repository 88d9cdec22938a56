"""What to do about graphs that plans have already been through."""

from collections.abc import Sequence

from vkfuse_plan import ops
from vkfuse_plan.graph import Node
from vkfuse_plan.planner import Trace

_LARGE_NBYTES = 64 << 20


def may_store(node: Node, inputs: Sequence[Node]) -> bool:
    """Whether to evaluate a node that nobody asked for. A broadcast on its way to a reduction may be far too large."""
    return node.nbytes <= max([_LARGE_NBYTES, *(4 * each.nbytes for each in inputs)])


def overdue(nodes: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The lazy nodes of a sorted graph that a plan should store, because history is piling up behind them.

    A loop that reads `x.sum()` each time round never asks for `x`. Left alone, each read would compute all earlier
    rounds again, in a new and longer kernel. An array that is merely used many times stays lazy.
    """
    found = (arg for node in nodes if not node.layers for arg in node.args if arg.layers > 1 and arg.args)
    return [node for node in dict.fromkeys(found) if may_store(node, inputs)]


def mark(nodes: Sequence[Node]) -> None:
    """Note that a plan computes a sorted graph: its new nodes lie one layer above those that earlier plans computed."""
    fresh = set()
    for node in nodes:
        if node.args and not node.layers:
            layers = 1
            for arg in node.args:
                if arg.layers >= layers and arg.args:
                    layers = arg.layers + (arg not in fresh)
            node.layers = layers
            fresh.add(node)


def restore(traced: Trace, evaluated: dict[int, Node]) -> None:
    """Give the nodes with these numbers back the graphs that they dropped. `traced.nodes` is not needed."""
    nodes: list[Node] = []
    inputs, scalars = iter(traced.inputs), iter(traced.scalars)
    for number, (op, args, shape, dtype, attr) in enumerate(traced.key[0]):
        attr = next(scalars) if op == ops.CONSTANT else attr
        node = next(inputs) if op == ops.INPUT else Node(op, tuple([nodes[arg] for arg in args]), shape, dtype, attr)
        if number in evaluated:
            evaluated[number].args = node.args  # first, since another thread may look at a view meanwhile
            evaluated[number].become(node.op, node.args, node.attr)
            node = evaluated[number]
        nodes.append(node)
