"""From nodes to arrays in the daemon and back: uploading, evaluating and reading."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkfuse._client import origins, transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle, Origin, handle_of
from vkfuse._client.reentry import undisturbed
from vkfuse._client.session import session
from vkfuse._core import donation, history, tape, views
from vkfuse._core.array_base import ArrayBase
from vkfuse._core.history import Clock
from vkfuse._core.small_results import LARGE_NBYTES
from vkfuse._core.tracing import tracing
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.errors import ArrayDamaged, ArrayLost, Error, NotPublished, OutOfMemory, TracingError
from vkfuse_plan.fusion.plan_cache import PlanCache
from vkfuse_plan.fusion.planner import Planned, Trace, trace
from vkfuse_plan.graph import Node, Unknown
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Placement

_POST_COMMANDS = 64
# So that the thousands of lazy arrays in a tree do not pass the limits of one plan.
_ROOTS_OF_PLAN = 256

T = TypeVar("T")

fusion_switch: ContextVar[bool | None] = ContextVar("fusion", default=None)
_planner = PlanCache()


class Replay:
    """A traced graph that is run many times, with its latest plan and the slot of each root there."""

    def __init__(self, traced: Trace) -> None:
        self.traced = traced
        self.planned: Planned | None = None
        self.slots: Sequence[int] = ()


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
        transfers.upload(connection, session.lease, handle.id, values)
        if len(connection.outbox) >= _POST_COMMANDS:
            connection.post()
    return node


def settle(array: ArrayBase) -> None:
    """Bookkeeping for an array that may just have become resident."""
    node = array.node
    if node.op == ops.INPUT and type(handle := node.attr) is Handle and handle.owner is None:
        nbytes = node.nbytes
        handle.owner = weakref.ref(array, _free_inputs_soon if nbytes >= LARGE_NBYTES else None)
        array.born = Clock.now = Clock.now + history.ticks(nbytes)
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
    _queue_run(connection, [view := origins.retraced(leaf, origin.steps)])
    return handle_of(stored(view))


def is_fused() -> bool:
    chosen = fusion_switch.get()
    return session.settings.fusion if chosen is None else chosen


def _roots(nodes: Sequence[Node]) -> list[Node]:
    return [root for root in map(stored, nodes) if root.op != ops.INPUT and 0 not in root.shape]


def _trace(nodes: Sequence[Node]) -> Trace | None:
    if not (roots := _roots(nodes)):
        return None
    traced = trace(roots, fused=is_fused())
    if (tracer := tracing.get()) is not None and tracer.sizes is not None:
        tracer.sizes.before_run(traced.key)
    overdue = history.checkpoints(traced)
    overdue += [*donation.old_readers(traced, session.lease), *history.overdue(traced.nodes, traced.inputs)]
    return trace([*overdue, *roots], fused=is_fused()) if overdue else traced


class _Queued(NamedTuple):
    """A run, its trace without the nodes, and the nodes that now stand for its results, by number."""

    run: messages.Run
    traced: Trace
    evaluated: dict[int, Node]
    planned: Planned


def _queue_run(connection: Connection, nodes: Sequence[Node]) -> _Queued | None:
    if (traced := undisturbed(connection, functools.partial(_trace, nodes))) is None:
        return None
    planned = _planner.plan(traced)
    inputs = [id_of(node) for node in traced.inputs]
    scalars = [scalar.tobytes() for scalar in traced.scalars]
    written = [(number, weakref.ref(traced.nodes[number]), slot) for number, slot in planned.stored]
    history.mark(traced.nodes)
    traced.nodes.clear()

    def queue() -> _Queued:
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
        return _Queued(run, traced, evaluated, planned)

    queued = undisturbed(connection, queue, _restore)
    if planned.overwritable:
        donation.donate(queued.run, planned, traced.inputs)
    if planned.largest_nbytes >= LARGE_NBYTES and history.mark_resident([*traced.inputs, *queued.evaluated.values()]):
        _free_inputs_soon()
    return queued


def _check_memory(nodes: Sequence[Node], connection: Connection) -> None:
    """Waits for evaluated nodes, and raises only if memory ran out for one."""
    for node in nodes:
        try:
            connection.ask(messages.Read(id_of(stored(node)), 0, 1))
        except OutOfMemory:
            raise
        except (Error, ValueError, TypeError, ArithmeticError, LookupError):  # the same would happen again
            pass


def _has_failed(connection: Connection, node: Node) -> bool:
    try:
        _check_memory([node], connection)
    except OutOfMemory:
        return True
    return False


def _restore(queued: _Queued, spared: Collection[int] = ()) -> None:
    """Give a run's results back the graphs that they dropped, but for those with the numbers in `spared`."""
    traced, evaluated = queued.traced, queued.evaluated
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


def run_blocks(cuts: list[list[Node]]) -> None:
    """The list is used up as they go, so that each block may write over what the one before it made."""
    with session.lock:
        connection = session.ready()
        while cuts:
            _queue_run(connection, cuts.pop(0))
            connection = session.ready()  # which releases what that block has read
        connection.post()


def _last_blocks(nodes: Sequence[Node]) -> list[list[Node]]:
    """The whole blocks that a loop has left. After them, a new number of rounds needs only a short new plan."""
    return history.blocks(graph.toposort(nodes), may_begin=False)


def _send(connection: Connection, run: messages.Run, planned: Planned, inputs: list[Node]) -> None:
    if planned.overwritable and (seconds := donation.patience_s(run, planned, inputs)):
        session.hold_back(seconds)
    else:
        connection.post()


def evaluate(nodes: Sequence[Node], *, may_replace: bool = False) -> None:
    """`may_replace` says that the user gets control next, and may drop the arrays that `nodes` were made from."""
    with session.lock:
        if history.carried and (cuts := _last_blocks(nodes)):
            run_blocks(cuts)
        for node in nodes:
            if 0 in node.shape:
                node.become(ops.INPUT, (), None)
        if not (roots := _roots(nodes)):
            session.send_waiting()
        elif (queued := _queue_run(connection := session.ready(), roots)) and may_replace:
            _send(connection, queued.run, queued.planned, queued.traced.inputs)
        else:
            connection.post()


def replay(
    replay: Replay,
    inputs: list[Node],
    scalars: list[np.generic],
    take: Callable[[list[Node]], None] | None = None,
) -> list[Node]:
    """The resident roots of a traced graph, for these arrays and scalars.

    `take` gets them before the run is sent. The inputs that it lets go of are donated, unless another list has them.
    """
    rows, roots, _ = replay.traced.key
    with session.lock:
        connection = session.ready()
        _queue_run(connection, inputs)
        inputs[:] = map(stored, inputs)
        ids, planned = list(map(id_of, inputs)), replay.planned
        if planned is None or not planned.suits(scalars):
            planned = _planner.plan(replay.traced._replace(scalars=scalars))
            replay.slots, replay.planned = list(map(dict(planned.stored).__getitem__, roots)), planned
        handles = {slot: Handle(session.lease) for slot in replay.slots}
        outputs = [(slot, handle.id) for slot, handle in handles.items()]
        numbers = [scalar.tobytes() for scalar in scalars]
        run = messages.Run(connection.plan_id(planned), ids, numbers, outputs, planned.sizes)
        made = [Node(ops.INPUT, (), *rows[x][2:4], handles[slot]) for x, slot in zip(roots, replay.slots, strict=True)]
        connection.outbox.append(run)
        if take is not None:
            take(made)
            donation.donate(run, planned, inputs)
        _send(connection, run, planned, inputs)
        return made


def _run_and_wait(block: Sequence[Node]) -> None:
    use(block, functools.partial(_check_memory, block), parts=[])


def use(nodes: Sequence[Node], then: Callable[[Connection], T], parts: list[Sequence[Node]] | None = None) -> T:
    """Call `then` when the bytes of `nodes` are resident. They are evaluated if need be, `parts` first."""
    with session.lock:
        if parts is None and history.carried:
            parts = [*_last_blocks(nodes)]
            # What it takes to undo a block would keep the next from writing in place, so large ones are waited for.
            while any(node.nbytes >= LARGE_NBYTES for part in parts for node in part):
                _run_and_wait(parts.pop(0))
        connection, undos = session.ready(), []
        while len(nodes) > _ROOTS_OF_PLAN:
            parts, nodes = [*(parts or ()), nodes[:_ROOTS_OF_PLAN]], nodes[_ROOTS_OF_PLAN:]
        while parts:
            undos.append(_queue_run(connection, parts.pop(0)))
            if connection.outbox:
                connection.post()
        if len(nodes) != 1 or nodes[0].op != ops.INPUT:
            undos.append(_queue_run(connection, nodes))
        try:
            return then(connection)
        except OutOfMemory:
            for undo in filter(None, reversed(undos)):  # so that the call can be tried again when there is room
                # What has succeeded may have been written over its inputs.
                done = [n for n, x in undo.evaluated.items() if undo.run.donated and not _has_failed(connection, x)]
                _restore(undo, set(done))
            raise


def read(array: ArrayBase, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """The values, in a C-contiguous array of their size and dtype. It does not ask whether a gradient is lost."""
    node = array.node
    out = np.empty(node.shape, node.dtype) if out is None else out
    if type(handle := (node := stored(node)).attr) is Handle and handle.values is not None:
        out[...] = handle.values.reshape(out.shape)
    elif out.size:
        use([node], lambda connection: transfers.download(connection, session.lease, id_of(node), out))
    settle(array)
    return out


def wait(nodes: Sequence[Node]) -> None:
    """Evaluate nodes that have elements, and raise what reading them would, but read one byte of each."""
    use(nodes, lambda connection: connection.ask(*[messages.Read(id_of(stored(x)), 0, 1) for x in nodes]))


def explain(nodes: Sequence[Node]) -> tuple[list[Placement], list[Node], bool]:
    """Where each group that `nodes` still need would run, their graph, and whether a new size made its plan."""
    with session.lock:
        if not (roots := _roots(nodes)):
            return [], [], False
        connection, traced = session.ready(), _trace(roots)
        assert traced is not None
        planned = _planner.plan(traced)
        inputs = [id_of(node) for node in traced.inputs if type(node.attr) is Handle]
        foreseen = donation.foresee(traced, planned) if len(inputs) == len(traced.inputs) else ()
        answer = connection.ask(messages.Explain(connection.plan_id(planned), inputs, planned.sizes, *foreseen))
        assert isinstance(answer, list)
        return answer, graph.toposort(roots), planned.is_for_new_size


def free_inputs() -> None:
    """Once an array that a plan has been through is dropped, evaluates the small results that alone keep it."""
    with session.lock:
        if tape.tapes or tracing.get() is not None:  # their graphs are still being worked on
            _free_inputs_soon()
        elif history.has_used_and_dropped() and (small := history.last_readers()):
            with contextlib.suppress(Exception):  # a failure is for whoever reads that result
                evaluate([each for each in small if not each.size])
                wait([each for each in small if each.size])


def _free_inputs_soon(_dropped: object = None) -> None:
    session.when_idle(free_inputs)
