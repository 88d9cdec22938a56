"""Errors that depend on the values of a parameter, which may be on the host or in the daemon."""

from typing import Any

from vkfuse._array import Array
from vkfuse_plan import graph, ops
from vkfuse_plan.graph import Node


def unless(faulty: Any, fault: str, node: Node) -> Node:
    """`node`, or `ops.FAULTS[fault]` if any of `faulty` is true: at once on the host, and otherwise at the read."""
    if isinstance(faulty, Array):
        return graph.checked(node, faulty.node, fault)
    if faulty if isinstance(faulty, bool) else faulty.any():
        kind, message = ops.FAULTS[fault]
        raise kind(message)
    return node
