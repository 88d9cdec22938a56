"""From nodes to arrays in the daemon: uploading, evaluating, and undoing what has run out of memory."""

# Or those of inner functions would be worked out at each call.
from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from vkfuse._client import origins, transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle, Origin, handle_of
from vkfuse._client.reentry import undisturbed
from vkfuse._client.replies import Expected
from vkfuse._client.session import session
from vkfuse._client.waiting import Waits, finish, pauses
from vkfuse._core import donation, history, selections, tape, views
from vkfuse._core.array_base import ArrayBase
from vkfuse._core.history import Block, clock
from vkfuse._core.loop_plans import Limits
from vkfuse._core.small_results import LARGE_NBYTES
from vkfuse._core.tracing import tracing
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.dtypes import DTYPES, as_bytes
from vkfuse_plan.errors import ArrayDamaged, ArrayLost, Error, NotPublished, OutOfMemory, TracingError
from vkfuse_plan.fusion.plan_cache import PlanCache
from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.fusion.traces import Trace, trace
from vkfuse_plan.graph import Node, Unknown
from vkfuse_plan.limits import INLINE_NBYTES
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Answer, Command, Placement, Read

_POST_COMMANDS = 64
# So that the thousands of lazy arrays in a tree do not pass the limits of one plan.
_ROOTS_OF_PLAN = 256

T = TypeVar("T")

fusion_switch: ContextVar[bool | None] = ContextVar("fusion", default=None)
planner = PlanCache()
# The reads that `free_inputs` is waiting for, with the runs that they follow.
_freeing: dict[Expected, list[Queued]] = {}


def stored(node: Node) -> Node:
    """The node whose bytes are `node`'s: a reshape needs no copy."""
    if node.op == ops.VIEW and node.attr == layout.dense(node.shape) and node.args[0].size == node.size:
        return node.args[0]
    return node


def upload(values: NDArray[Any]) -> Node:
    """A snapshot of a C-contiguous array of a supported dtype."""
    node = Node(ops.INPUT, (), values.shape, values.dtype)
    if values.size == 0:
        return node
    with session.lock:
        connection = session.ready()
        node.attr = handle = Handle(session.lease)
        if len(connection.outbox) >= _POST_COMMANDS:
            connection.post()
        if is_inline := values.nbytes <= INLINE_NBYTES:
            transfers.upload_inline(connection, handle, values)
    if not is_inline:
        finish(transfers.upload(connection, handle, values))
    connection.keep_pace()
    return node


def settle(array: ArrayBase) -> None:
    """Bookkeeping for an array that may just have become resident."""
    node = array.node
    if node.op == ops.INPUT and type(handle := node.attr) is Handle and handle.owner is None:
        nbytes = node.nbytes
        handle.owner = weakref.ref(array, _free_inputs_soon if nbytes >= LARGE_NBYTES else None)
        array.born = clock.now = clock.now + history.ticks(nbytes)
        if array.alias is not None:
            views.leave_if_alone(array)


def id_of(node: Node) -> int:
    if type(source := node.attr) is Handle:
        return source.id if source.lease is session.lease else _recover(node, source)
    if type(source) is Unknown and source.reveal is not None:
        return id_of(source.reveal())
    raise TracingError(
        "this value depends on the arguments of a function under jit, so it cannot be read or leave it other "
        "than as a result: use vf.where for a branch, ** 0.5 or np.sqrt for math.sqrt, and fixed shapes"
    )


def _recover(node: Node, lost: Handle) -> int:
    """The id of an array that is not in this daemon, if the very same value is in this process or on disk."""
    if lost.values is not None:
        node.attr = found = handle_of(upload(lost.values))
        found.owner = lost.owner
        return id_of(node)
    damage = None
    for origin in reversed(lost.origins):
        try:
            found = _reclaim(origin)
        except NotPublished:
            continue
        except ArrayDamaged as error:
            damage = str(error)
            continue
        node.attr, found.owner, found.origins = found, lost.owner, lost.origins
        return found.id
    if damage is not None:
        raise ArrayDamaged(damage)
    raise ArrayLost(f"a {node.dtype} array of shape {node.shape} {lost.lease.loss}")


def _reclaim(origin: Origin) -> Handle:
    connection, handle = session.ready(), Handle(session.lease)
    answer = connection.ask(messages.Reclaim(origin.name, origin.owner, origin.version, origin.leaf, handle.id))
    assert isinstance(answer, dict)
    leaf = Node(ops.INPUT, (), (answer["size"],), DTYPES[answer["dtype"]], handle)
    queue_run(connection, [view := origins.retraced(leaf, origin.steps)])
    return handle_of(stored(view))


def is_fused() -> bool:
    chosen = fusion_switch.get()
    return session.settings.fusion if chosen is None else chosen


def _roots(nodes: Sequence[Node]) -> list[Node]:
    return [root for node in nodes if (root := stored(node)).op != ops.INPUT and 0 not in root.shape]


def _trace(nodes: Sequence[Node]) -> Trace | None:
    if not (roots := _roots(nodes)):
        return None
    traced = trace(roots, fused=is_fused())
    if (tracer := tracing.get()) is not None and tracer.sizes is not None:
        tracer.sizes.before_run(traced.key)
    overdue = donation.old_readers(traced, session.lease)
    if not history.is_new(traced.nodes):
        overdue = [*history.checkpoints(traced), *overdue, *history.overdue(traced.nodes, traced.inputs)]
    return trace([*overdue, *roots], fused=is_fused()) if overdue else traced


def _moving_limits(connection: Connection) -> Limits:
    part_nbytes, array_nbytes = connection.daemon.get("moving_limits", (0, 0))
    return Limits(min(part_nbytes, (connection.memory_limit or 16 * part_nbytes) // 16), array_nbytes)


def _plan(
    connection: Connection, nodes: Sequence[Node], *, keeps_held: bool = True
) -> tuple[Trace, Planned, list[bytes]] | None:
    """The trace, its plan, and the scalars that this takes besides the trace's.

    An array between convolutions that outlives the plan becomes a result, or it would be computed a second time.
    """
    if (traced := undisturbed(connection, functools.partial(_trace, nodes))) is None:
        return None
    if type(nodes) is Block:
        planned, further = nodes.plans.plan(planner, traced, nodes.motions, _moving_limits(connection))
    else:
        planned, further = planner.plan(traced), []
    if keeps_held and planned.reordered and (held := donation.withheld(traced, planned)):
        traced.nodes.clear()
        return _plan(connection, [*held, *nodes], keeps_held=False)
    return traced, planned, further


class Queued(NamedTuple):
    """A run, its trace without the nodes, and the nodes that now stand for its results, by number."""

    run: messages.Run
    traced: Trace
    evaluated: Mapping[int, Node]
    planned: Planned


def queue_run(connection: Connection, nodes: Sequence[Node]) -> Queued | None:
    if (found := _plan(connection, nodes)) is None:
        return None
    traced, planned, further = found
    inputs, scalars = list(map(id_of, traced.inputs)), as_bytes(traced.scalars) + further
    written = [(number, weakref.ref(traced.nodes[number]), slot) for number, slot in planned.stored]
    history.mark(traced.nodes)
    traced.nodes.clear()

    def queue() -> Queued:
        """Each evaluated node drops its graph. Whatever is still there when its turn comes is wanted by someone."""
        outputs: list[tuple[int, int]] = []
        run = messages.Run(connection.plan_id(planned), inputs, scalars, outputs, planned.sizes)
        connection.outbox.append(run)
        handles: dict[int, Handle] = {}
        evaluated = {}
        for number, reference, slot in written:
            if (node := reference()) is not None:
                if slot not in handles:
                    handles[slot] = Handle(session.lease)
                    outputs.append((slot, handles[slot].id))
                    if node.op in origins.VIEWING:
                        handles[slot].origins = origins.of_view(node)
                if tape.tapes:
                    tape.keep(node)
                node.become(ops.INPUT, (), handles[slot])
                evaluated[number] = node
        return Queued(run, traced, evaluated, planned)

    queued = undisturbed(connection, queue, _restore)
    if planned.overwritable:
        donation.donate(queued.run, planned, traced.inputs)
    if planned.largest_nbytes >= LARGE_NBYTES and history.mark_resident([*traced.inputs, *queued.evaluated.values()]):
        _free_inputs_soon()
    return queued


def _has_failed(connection: Connection, node: Node) -> bool:
    """For want of memory. Any other failure would happen again."""
    failure = connection.replies.failure_of(connection.request(Read(id_of(stored(node)), 0, 1)))
    return failure is not None and failure.kind == "OutOfMemory"


def _restore(queued: Queued, spared: Collection[int] = ()) -> None:
    """Give a run's results back the graphs that they dropped, but for those with the numbers in `spared`."""
    traced, evaluated = queued.traced, dict(queued.evaluated)
    nodes: list[Node] = []
    inputs, scalars = iter(traced.inputs), iter(traced.scalars)
    for number, (op, args, shape, dtype, attr) in enumerate(traced.key[0]):
        attr = next(scalars) if op == ops.CONSTANT else attr
        node = next(inputs) if op == ops.INPUT else Node(op, tuple([nodes[arg] for arg in args]), shape, dtype, attr)
        if number in spared:
            node = evaluated[number]
        elif number in evaluated:
            evaluated[number].args = node.args  # first, since another thread may look at a view meanwhile
            evaluated[number].become(node.op, node.args, node.attr)
            node = evaluated[number]
        nodes.append(node)


def _send_blocks(cuts: list[Block]) -> None:
    connection = session.ready()
    while cuts:
        queue_run(connection, cuts.pop(0))
        connection = session.ready()  # which releases what that block has read
    connection.post()


def run_blocks(cuts: list[Block]) -> None:
    """The list is used up as they go, so that each block may write over what the one before it made."""
    with session.lock:
        _send_blocks(cuts)
    session.keep_pace()


def _last_blocks(nodes: Sequence[Node]) -> list[Block]:
    """The whole blocks that a loop has left. After them, a new number of rounds needs only a short new plan."""
    return history.blocks(nodes, may_begin=False)


def hold_back(run: messages.Run, planned: Planned, inputs: list[Node]) -> bool:
    """Whether `run` is left in the outbox, in case its caller is about to drop the arrays that it could write over."""
    if seconds := planned.overwritable and donation.patience_s(run, planned, inputs):
        session.hold_back(seconds)
    return bool(seconds)


def submit(nodes: Sequence[Node], *, may_replace: bool = False) -> None:
    """`evaluate` for a caller that has the lock, and so must not wait for the daemon to catch up."""
    if history.carried and (cuts := _last_blocks(nodes)):
        _send_blocks(cuts)
    for node in nodes:
        if 0 in node.shape:
            node.become(ops.INPUT, (), None)
    if not (roots := _roots(nodes)):
        session.send_waiting()
        return
    queued = queue_run(connection := session.ready(), roots)
    if not (queued and may_replace and hold_back(queued.run, queued.planned, queued.traced.inputs)):
        connection.post()


def evaluate(nodes: Sequence[Node], *, may_replace: bool = False) -> None:
    """`may_replace` says that the user gets control next, and may drop the arrays that `nodes` were made from."""
    with session.lock:
        submit(nodes, may_replace=may_replace)
    session.keep_pace()


def _queue_parts(connection: Connection, nodes: Sequence[Node], parts: list[Sequence[Node]]) -> list[Queued]:
    undos = []
    while len(nodes) > _ROOTS_OF_PLAN:
        parts, nodes = [*parts, nodes[:_ROOTS_OF_PLAN]], nodes[_ROOTS_OF_PLAN:]
    while parts:
        undos.append(queue_run(connection, parts.pop(0)))
        if connection.outbox:
            connection.post()
    if len(nodes) != 1 or nodes[0].op != ops.INPUT:
        undos.append(queue_run(connection, nodes))
    return list(filter(None, undos))


def _undo(undos: list[Queued]) -> None:
    """After OutOfMemory, so that the call can be tried again when there is room."""
    with session.lock:
        while undos:
            undo, connection = undos.pop(), session.ready()
            # What has succeeded may have been written over its inputs.
            done = {n: x for n, x in undo.evaluated.items() if undo.run.donated and not _has_failed(connection, x)}
            _restore(undo, done)


def _one_byte_of_each(nodes: Iterable[Node]) -> list[Read]:
    return [Read(id_of(stored(node)), 0, 1) for node in nodes]


def _large_blocks(nodes: Sequence[Node]) -> Waits[list[Sequence[Node]]]:
    """What it takes to undo a block would keep the next from writing in place, so large ones are waited for.

    Returns the blocks that are left.
    """
    with session.lock:
        parts: list[Sequence[Node]] = [*_last_blocks(nodes)]
    while any(node.nbytes >= LARGE_NBYTES for part in parts for node in part):
        yield from _checking_memory(parts.pop(0))
    return parts


def _checking_memory(block: Sequence[Node]) -> Waits[None]:
    def check(connection: Connection) -> Waits[None]:
        asked = [connection.request(each) for each in _one_byte_of_each(block)]
        return outcome(asked)

    def outcome(asked: list[Expected]) -> Waits[None]:
        for expected in asked:
            try:
                yield from expected
            except OutOfMemory:
                raise
            except (Error, ValueError, TypeError, ArithmeticError, LookupError):  # the same would happen again
                pass

    return using(block, check, parts=[])


def using(
    nodes: Sequence[Node],
    then: Callable[[Connection], Expected | Waits[Any]],
    parts: list[Sequence[Node]] | None = None,
    undos: list[Queued] | None = None,
) -> Waits[Any]:
    """Evaluates `nodes` if need be, `parts` first, and calls `then` with the lock. Gives what that waits for.

    `undos` gains the runs that are taken back if memory runs out.
    """
    if parts is None and history.carried:
        parts = yield from _large_blocks(nodes)
    undos, waits = [] if undos is None else undos, None
    while True:
        with session.lock:
            if not (connection := session.ready()).is_crowded():
                undos += _queue_parts(connection, nodes, parts or [])
                rest = then(connection)
                break
        yield next(waits := waits or pauses())
    try:
        return (yield from rest)
    except OutOfMemory:
        _undo(undos)
        raise


def use(nodes: Sequence[Node], command: Callable[[], Command]) -> Answer:
    """The answer to a command that needs the bytes of `nodes`."""
    answer: Answer = finish(using(nodes, lambda connection: connection.request(command())))
    return answer


def wait(nodes: Sequence[Node]) -> None:
    """Evaluate nodes that have elements, and raise what reading them would, but read one byte of each."""
    finish(using(nodes, lambda connection: connection.request(*_one_byte_of_each(nodes))))


def explain(nodes: Sequence[Node]) -> tuple[list[Placement], list[Node], bool]:
    """Where each group that `nodes` still need would run, their graph, and whether a new size made its plan."""
    with session.lock:
        if not (roots := _roots(nodes)):
            return [], [], False
        found = _plan(connection := session.ready(), roots)
        assert found is not None
        traced, planned, _ = found
        inputs = [id_of(node) for node in traced.inputs if type(node.attr) is Handle]
        foreseen = donation.foresee(traced, planned) if len(inputs) == len(traced.inputs) else ()
        expected = connection.request(messages.Explain(connection.plan_id(planned), inputs, planned.sizes, *foreseen))
        ordered = graph.toposort(roots)
    answer = expected.answer()
    assert isinstance(answer, list)
    return answer, ordered, planned.is_for_new_size


def free_inputs() -> None:
    """Once an array that a plan has been through is dropped, evaluates the small results that alone keep it."""
    if not tape.tapes and tracing.get() is None:
        selections.let_go()
    with session.lock:
        if tape.tapes or tracing.get() is not None:  # their graphs are still being worked on
            _free_inputs_soon()
        elif history.has_used_and_dropped() and (small := history.last_readers()):
            with contextlib.suppress(Exception):  # a failure is for whoever reads that result
                submit([each for each in small if not each.size])
                _begin_freeing([each for each in small if each.size])
        small = []
    for expected, undos in list(_freeing.items()):  # another thread's too, since the caller may count on it
        if (failure := expected.replies.failure_of(expected)) is not None and failure.kind == "OutOfMemory":
            with contextlib.suppress(Exception):
                _undo(undos)
        undos.clear()
        _freeing.pop(expected, None)


def _begin_freeing(small: list[Node]) -> None:
    parts = finish(_large_blocks(small)) if history.carried else []
    undos = _queue_parts(connection := session.ready(), small, parts)
    _freeing[connection.request(*_one_byte_of_each(small))] = undos


def _free_inputs_soon(_dropped: object = None) -> None:
    session.when_idle(free_inputs)
