"""Keeps a long loop without a read in flat memory, by evaluating graphs that have grown large.

Walking a graph for every operation would be quadratic. Instead a clock ticks for each operation and for the bytes of
each new array, every array remembers when its graph began, and only one that is old enough to be large is measured.
"""

from vkfuse._client.session import session
from vkfuse_plan import graph, ops
from vkfuse_plan.graph import Node

MAX_NODES = 4096
# Data that only a graph keeps resident. A few arrays are just the operands of one expression, whatever their size.
_MAX_PINNED_NBYTES = 128 << 20
_FEW_ARRAYS = 3
NBYTES_PER_TICK = _MAX_PINNED_NBYTES // MAX_NODES
_LARGE_NBYTES = 64 << 20


class Clock:
    now = 0


def tend(node: Node) -> int:
    """Evaluate `node` if its graph is large. Returns the age that the graph has from now on."""
    if node.op == ops.INPUT:
        return 0
    nodes = graph.toposort([node])
    inputs = [each for each in nodes if each.op == ops.INPUT and each.attr is not None]
    pinned = [each.nbytes for each in inputs if each.attr.owner is None or each.attr.owner() is None]
    age = len(nodes) + sum(pinned) // NBYTES_PER_TICK
    if age < MAX_NODES // 2:
        return age
    if len(nodes) < MAX_NODES // 2 and len(pinned) <= _FEW_ARRAYS:
        return MAX_NODES // 2
    # A broadcast that is about to be reduced may be far too large to store: look again a few operations later.
    if node.nbytes > max([_LARGE_NBYTES, *(4 * each.nbytes for each in inputs)]) and len(nodes) < 4 * MAX_NODES:
        return MAX_NODES - len(nodes) % 61 - 8
    session.evaluate([node])
    return 0
