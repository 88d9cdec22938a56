"""Where on disk an array's values are, so that it can be had again from the next daemon."""

from collections.abc import Sequence

from vkfuse._client.lease import Handle, Origin, Step
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout

# The operations that views are made of. A cast is among them as the copy between layouts that do not compose.
VIEWING = frozenset({ops.VIEW, ops.CAST, "real", "imag"})
# A loop that keeps reshaping and transposing one array would add steps for ever.
_MAX_STEPS = 256


def note(handle: Handle, origin: Origin) -> None:
    """It goes last, in place of any under the same name."""
    handle.origins = (*[each for each in handle.origins if each[:2] != origin[:2]], origin)


def _joined(steps: Sequence[Step]) -> tuple[Step, ...]:
    joined: list[Step] = []
    for step in steps:
        last = joined[-1] if joined else None
        if isinstance(step, Layout) and isinstance(last, Layout) and (both := layout.compose(step, last)) is not None:
            joined[-1] = both
        else:
            joined.append(step)
    return tuple(joined)


def of_view(node: Node) -> tuple[Origin, ...]:
    """Those of a lazy node, which has some if it is a view of an array that has."""
    steps: list[Step] = []
    while True:
        op, args, attr = node.op, node.args, node.attr  # another thread may be evaluating it
        if type(attr) is Handle:
            break
        if op not in VIEWING or not args or (op == ops.CAST and args[0].dtype != node.dtype):
            return ()
        if op != ops.CAST:
            steps.insert(0, attr if type(attr) is Layout else op)
        node = args[0]
    if not attr.origins:
        return ()
    found = [each._replace(steps=_joined([*each.steps, *steps])) for each in attr.origins]
    return tuple([each for each in found if len(each.steps) <= _MAX_STEPS])


def retraced(node: Node, steps: Sequence[Step]) -> Node:
    for step in steps:
        node = graph.apply(step, node) if isinstance(step, str) else graph.view(node, step)
    return node
