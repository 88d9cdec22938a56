"""Evaluating the history of arrays that have grown old, by the rule in `history.py`."""

import weakref
from collections import deque

from vkfuse._client.session import session
from vkfuse._core import history, selections, slow_loops, views
from vkfuse._core.array_base import ArrayBase
from vkfuse._core.history import DUE_AGE, MAX_NODES, clock
from vkfuse._core.runs import evaluate, run_blocks, settle, submit
from vkfuse._core.tracing import tracing
from vkfuse_plan import ops
from vkfuse_plan.graph import Node, Unsized

# The lazy arrays that were last used while they were ageing.
_ageing = deque[weakref.ref[ArrayBase]](maxlen=DUE_AGE - history.AGEING)


def lighten(*roots: Node) -> int:
    """Evaluates the history of `roots` if it is heavy. Returns when their graph counts as having begun."""
    if all(root.op == ops.INPUT for root in roots):
        return clock.now
    beside = [array for each in list(_ageing) if (array := each()) is not None]
    _ageing.clear()
    beside += views.take_written()  # a long round may have left them alone for longer
    beside = [array for array in beside if array.made_in is tracing.get()]  # a trace would capture the others
    cuts = history.blocks([*roots, *map(views.whole_graph, beside)], may_begin=True)
    heavy, age = ((), history.LOOP_AGE) if cuts else history.weigh(roots)
    if cuts or heavy:
        slow_loops.note(slow_loops.operations, DUE_AGE - age if cuts else 3 * MAX_NODES // 4, roots)
    if cuts:
        run_blocks(cuts)
        for array in beside:
            array.born = clock.now - age
    elif heavy:
        evaluate(heavy)
    return clock.now - age


def attend(array: ArrayBase) -> None:
    """For an array that is used while it is ageing."""
    if isinstance(array.node, Unsized):  # its age passes on to what is made of it
        return
    if clock.now - array.born > DUE_AGE:
        array.born = lighten(views.whole_graph(array))
        settle(array)
    elif array.node.args:
        _ageing.append(weakref.ref(array))


def sweep() -> None:
    """Before a new array, now and then: frees the dropped inputs of all graphs, without waiting."""
    if clock.now - clock.swept_at >= MAX_NODES and tracing.get() is None:
        clock.swept_at = clock.now
        selections.let_go()
        with session.lock:
            if small := history.last_readers():
                submit(small)
        session.keep_pace()
