"""Giving up the old value of an array that a plan writes to, so that the daemon need not copy it.

Only `donate` has to be right, and it asks whether a node has really gone. The rest goes by reference counts, and a
wrong count costs at most a copy or a wrong line in `explain`.
"""

import itertools
import sys
import weakref
from collections.abc import Container, Iterator, Mapping

from vkfuse._client.lease import Handle, Lease
from vkfuse._core import small_results
from vkfuse._core.small_results import LARGE_NBYTES
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.attributes import Source
from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.fusion.traces import OP, Trace
from vkfuse_plan.graph import Node
from vkfuse_plan.wire import messages

# Nothing but this node refers to its attribute.
_ALONE = Node(ops.INPUT, (), (), dtypes.BOOL, Source())
# So many small results from before the first write are looked at, besides those made since.
_EARLIER_RESULTS = 256
# So many large elementwise steps are searched between a small result and the array that it reads.
_MAX_STEPS = 32
# A run waits for its caller to drop arrays only if they have this many bytes, since that wakes a thread.
_WORTH_WAITING_NBYTES = 4 << 20
# The time that Python gets to return results and bind them to their names: for a call, and for each array.
_RETURN_S, _REBINDING_S = 1e-3, 5e-6


def donate(run: messages.Run, planned: Planned, inputs: list[Node]) -> None:
    """Tells `run` which inputs only this list still holds. Equal nodes take their places there."""
    for place in planned.overwritable:
        old = inputs[place]
        reference, twin = weakref.ref(old), Node(ops.INPUT, (), old.shape, old.dtype, old.attr)
        inputs[place] = twin
        del old
        if (held := reference()) is not None:
            inputs[place] = held
        elif sys.getrefcount(twin.attr) == sys.getrefcount(_ALONE.attr):
            run.donated.append(place)


def patience_s(run: messages.Run, planned: Planned, inputs: list[Node]) -> float:
    """How long to hold `run` back, in case its results are about to replace its inputs, as in `x = step(x)`.

    An array that has outlived one such wait is likely to stay.
    """
    nbytes, donated = 0, set(run.donated)
    for place in planned.overwritable:
        if place not in donated and type(handle := inputs[place].attr) is Handle and not handle.was_waited_for:
            handle.was_waited_for = True
            nbytes += inputs[place].nbytes
    return _RETURN_S + _REBINDING_S * len(run.outputs) if nbytes >= _WORTH_WAITING_NBYTES else 0.0


def _keeps(result: Node, sizes: Mapping[Node, int]) -> bool:
    """Whether it reads one of these far larger arrays, directly or through an expression as in `(x * x).sum()`."""
    steps, least_nbytes = [result], 4 * result.nbytes
    for step in steps:
        for arg in step.args:
            if least_nbytes <= sizes.get(base := graph.peel(arg)[0], 0):
                return True
            if base.op in ops.COSTS and 4 * base.nbytes >= LARGE_NBYTES and len(steps) <= _MAX_STEPS:
                steps.append(base)
    return False


def _writes(traced: Trace) -> Iterator[Node]:
    return itertools.compress(traced.nodes, map(graph.WRITES.__contains__, traced.key[0].column(OP)))


def _may_keep_old_values(traced: Trace, held: set[Node]) -> bool:
    """A quick test. Of a loop's block, seldom more is held outside than its results and what it only reads."""
    if any(node.args for node in held.difference(map(traced.nodes.__getitem__, traced.key[1]))):
        return True
    bases = [node.args[0 if node.op == ops.ASSIGN else 2] for node in _writes(traced)]
    return not held.isdisjoint([base.args[0] if base.op == ops.VIEW else base for base in bases])


def old_readers(traced: Trace, lease: Lease) -> list[Node]:
    """Small lazy results to evaluate together with a large write, since they would keep its array's old value."""
    if not any(x.nbytes >= LARGE_NBYTES for x in _writes(traced)):
        return []
    if not _may_keep_old_values(traced, held := small_results.held_outside(traced)):
        return []
    serials = [x.serial for x in _writes(traced) if x.nbytes >= LARGE_NBYTES]
    sizes = {x: x.nbytes for x in map(graph.written, traced.nodes) if x is not None and x.nbytes >= LARGE_NBYTES}
    found, keepers = list[Node](), dict(sizes)
    for node in traced.nodes:  # each with the largest old value that it keeps
        if node.op not in graph.WRITES and (kept := max([keepers.get(arg, 0) for arg in node.args], default=0)):
            if node in held and 4 * node.nbytes <= kept:
                found.append(node)
            else:
                keepers.setdefault(node, kept)
    if not held.isdisjoint(keepers):
        inside, recent = set(traced.nodes), small_results.since(min(serials), _EARLIER_RESULTS)
        outside = [node for node in recent if node not in inside and _keeps(node, sizes)]
        unavailable = small_results.unavailable(graph.toposort(outside), lease)
        found[:0] = [node for node in outside if node not in unavailable]
    return [node for node in found if node.size]


def _alive_after(traced: Trace, evaluated: Container[int]) -> set[Node]:
    """The nodes that something would still need, once those numbered in `evaluated` had dropped their graphs."""
    alive = small_results.held_outside(traced)
    for number, node in reversed(list(enumerate(traced.nodes))):
        if node in alive and number not in evaluated:
            alive.update(node.args)
    return alive


def withheld(traced: Trace, planned: Planned) -> list[Node]:
    """The nodes that the plan would store but not hand out, although something will need them afterwards."""
    alive = _alive_after(traced, {*dict(planned.stored), *planned.reordered})
    return [traced.nodes[number] for number in planned.reordered if traced.nodes[number] in alive]


def foresee(traced: Trace, planned: Planned) -> tuple[list[int], list[int]]:
    """The inputs that a run of `traced` would donate, and the slots that it would keep."""
    alive = _alive_after(traced, dict(planned.stored))
    donated = [place for place in planned.overwritable if traced.inputs[place] not in alive]
    return donated, [slot for number, slot in planned.stored if traced.nodes[number] in alive]
