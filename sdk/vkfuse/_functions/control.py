"""When work runs, and what became of it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vkfuse._array import Array
from vkfuse._client.session import session
from vkfuse._client.waiting import checked_timeout, finish
from vkfuse._core import runs, selections
from vkfuse._core.runs import fusion_switch, settle
from vkfuse._core.tracing import tracing
from vkfuse_plan import dtypes, ops
from vkfuse_plan.composites import Use
from vkfuse_plan.graph import Node
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Placement

_NEW_SIZE = "these offsets or sizes made a new plan, because no earlier plan of this computation covers them"


def _nodes(name: str, arrays: tuple[Array, ...]) -> list[Node]:
    for each in arrays:
        if not isinstance(each, Array):
            raise TypeError(f"{name}: takes vkfuse arrays, not {type(each).__name__}")
        if tracing.get() is None:
            selections.count(each.node)  # or the wait would come later, with the session's lock held
    return [each.node for each in arrays]


def eval(*arrays: Array) -> None:
    """Submit `arrays` as one plan, without waiting. They stay resident."""
    nodes = _nodes("eval", arrays)
    if tracing.get() is not None:  # the traced function becomes one plan
        return
    runs.evaluate(nodes, may_replace=True)
    for each in arrays:
        settle(each)


def sync(*, timeout_s: float | None = None) -> None:
    """Wait until all that this process has submitted has run, or raise TimeoutError after `timeout_s`."""
    finish(session.syncing(), checked_timeout("sync", timeout_s))


def stats() -> dict[str, Any]:
    """The daemon's counted figures, as of all earlier calls by this process."""
    runs.free_inputs()
    answer = session.ask(messages.Stats())
    assert isinstance(answer, dict)
    return answer


@contextlib.contextmanager
def fusion(enabled: bool) -> Iterator[None]:
    """Switch fusion for what this thread evaluates inside the block. Off, each operation is a group of its own."""
    token = fusion_switch.set(enabled)
    try:
        yield
    finally:
        fusion_switch.reset(token)


@dataclass(frozen=True, repr=False)
class Explanation:
    """The groups that would run, each with `.kind`, `.provider` and `.reason`, and notes on the graph."""

    groups: list[Placement]
    notes: list[str]

    def __repr__(self) -> str:
        lines = [
            f"{group.kind} {group.summary}\n   on {group.provider}: {group.reason}"
            + f"\n   variants: {group.variants}" * bool(group.variants)
            for group in self.groups
        ]
        numbered = [f"{number}. {line}" for number, line in enumerate(lines, 1)]
        return "\n".join([*numbered, *(f"note: {note}" for note in self.notes)]) or "nothing to compute"


def _widenings(nodes: list[Node]) -> Iterator[str]:
    def before_cast(node: Node) -> Node:
        return node.args[0] if node.op == ops.CAST else node

    read = {arg for node in nodes for arg in node.args}
    for node in nodes:
        if node.op in (ops.VIEW, ops.OUTPUT) or (node.op == ops.CAST and node in read):
            continue
        if node.dtype != dtypes.FLOAT64 and all(arg.dtype != dtypes.FLOAT64 for arg in node.args):
            continue
        sources = [before_cast(arg.args[0] if arg.op == ops.VIEW else arg) for arg in node.args]
        if any(source.dtype not in (dtypes.FLOAT64, dtypes.BOOL) for source in sources):
            op = use.composite.name if isinstance(use := node.attr, Use) else node.op
            name = "astype" if op == ops.CAST else op
            yield f"{name}({', '.join(source.dtype.name for source in sources)}) widened to float64"


def explain(*arrays: Array) -> Explanation:
    """How `arrays` would be computed, and where. Nothing runs."""
    groups, nodes, is_for_new_size = runs.explain(_nodes("explain", arrays))
    return Explanation(groups, [*dict.fromkeys(_widenings(nodes)), *[_NEW_SIZE] * is_for_new_size])
