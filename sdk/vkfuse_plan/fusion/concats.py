"""Merging nested concatenations, so that a loop that appends to an array does not copy its start each time round."""

from collections import Counter
from collections.abc import Sequence

from vkfuse_plan import graph, ops
from vkfuse_plan.attributes import Concat
from vkfuse_plan.graph import Node


def flatten_concats(roots: Sequence[Node]) -> None:
    """Rewrite the graph under `roots` in place. A concat takes the parts of those along its axis that only it reads."""
    order = graph.toposort(roots)
    uses = Counter(arg for node in order for arg in node.args)
    uses.update(roots)
    absorbed = set()
    for node in reversed(order):
        if not isinstance(node.attr, Concat) or node in absorbed:
            continue
        parts, waiting = [], list(reversed(node.args))
        while waiting:
            part = waiting.pop()
            if part.op == ops.CONCAT and part.attr == node.attr and uses[part] == 1:
                absorbed.add(part)
                waiting += reversed(part.args)
            else:
                parts.append(part)
        node.args = graph.concat(parts, node.attr.axis).args
