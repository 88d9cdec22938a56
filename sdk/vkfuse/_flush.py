"""Keeps a long loop without a read in flat memory, by evaluating graphs that have grown large.

Walking a graph for every operation would be quadratic. Instead a clock ticks for each operation and for the bytes of
each new array, every array remembers when its graph began, and only one that is old enough to be large is measured.
"""

from collections.abc import Sequence

from vkfuse._client.lease import Handle
from vkfuse._client.session import is_orphan, session
from vkfuse._tracing import tracing
from vkfuse_plan import graph, history, ops
from vkfuse_plan.graph import Node, Unknown

MAX_NODES = 4096
# Data that only graphs keep resident. A few arrays are just the operands of one expression, whatever their size.
_MAX_PINNED_NBYTES = 128 << 20
_FEW_ARRAYS = 3


class Clock:
    now = 0
    swept_at = 0


def ticks(nbytes: int) -> int:
    """As much data as graphs may keep resident counts as MAX_NODES operations."""
    limit = session.memory_limit
    return nbytes * MAX_NODES // (_MAX_PINNED_NBYTES if limit is None else min(_MAX_PINNED_NBYTES, limit // 4 + 1))


def _inputs(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The resident arrays among `nodes`, and those of them that the user no longer has."""
    inputs = [each for each in nodes if type(each.attr) is Handle]
    return inputs, [each for each in inputs if each.attr.owner is None or each.attr.owner() is None]


def unknown(nodes: Sequence[Node]) -> set[Node]:
    """The nodes of a sorted graph that depend on a traced function's arguments, and so cannot be evaluated."""
    found: set[Node] = set()
    for node in nodes:
        if type(node.attr) is Unknown or (found and not found.isdisjoint(node.args)):
            found.add(node)
    return found


def tend(*roots: Node) -> int:
    """Evaluate `roots` if their graph is large. Returns the age that the graph has from now on."""
    if all(root.op == ops.INPUT for root in roots):
        return 0
    nodes = graph.toposort(roots)
    if unknown(nodes):
        return 0
    inputs, pinned = _inputs(nodes)
    age = len(nodes) + ticks(sum(each.nbytes for each in pinned))
    if age < MAX_NODES // 2:
        return age
    if len(nodes) < MAX_NODES // 2 and len(pinned) <= _FEW_ARRAYS:
        return MAX_NODES // 2
    if not history.may_store(max(roots, key=lambda root: root.nbytes), inputs) and len(nodes) < 4 * MAX_NODES:
        return MAX_NODES - len(nodes) % 61 - 8  # look again a few operations later
    session.evaluate(roots)
    return 0


def sweep() -> None:
    """Before an upload, now and then: evaluate the summaries that alone keep much data resident."""
    if Clock.now - Clock.swept_at < MAX_NODES or tracing.get() is not None:
        return
    Clock.swept_at = Clock.now
    sizes, small = session.last_readers(is_orphan)
    if len(sizes) > _FEW_ARRAYS and ticks(sum(sizes)) >= MAX_NODES // 2:
        session.evaluate(small)
