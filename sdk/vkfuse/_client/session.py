"""The process's arrays in the daemon: upload, evaluate, read, release, and carry them across a fork."""

import atexit
import contextlib
import dataclasses
import functools
import operator
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkfuse import _summaries, _tape
from vkfuse._client import origins, transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import LARGE_NBYTES, Handle, Lease
from vkfuse._client.origins import VIEWING, Origin
from vkfuse._client.reach import RESTART_TIMEOUT_S, reach_daemon
from vkfuse._host_reads import refuse_read
from vkfuse._tracing import tracing
from vkfuse_plan import graph, history, layout, messages, ops
from vkfuse_plan.dtypes import DTYPES, NAMES, DType
from vkfuse_plan.errors import ArrayDamaged, ArrayLost, Error, NotPublished, OutOfMemory, TracingError
from vkfuse_plan.graph import Node, Unknown
from vkfuse_plan.layout import Shape
from vkfuse_plan.messages import Answer, Command, Placement
from vkfuse_plan.plan import Slot
from vkfuse_plan.planner import Planned, Planner, Trace, trace
from vkfuse_plan.trees import Tree, leaves_of
from vkfuse_settings import Settings
from vkfuse_settings.settings import named_settings, with_defaults

_RELEASE_DELAY_S = 0.1
_LEFTOVERS_PERIOD_S = 0.5
_POST_COMMANDS = 64
_MAX_RELEASES = 1 << 16
# So that the thousands of lazy arrays in a tree do not pass the limits of one plan.
_ROOTS_OF_PLAN = 256

T = TypeVar("T")

fusion_switch: ContextVar[bool | None] = ContextVar("fusion", default=None)


def stored(node: Node) -> Node:
    """The node whose bytes are `node`'s: a reshape needs no copy."""
    if node.op == ops.VIEW and node.attr == layout.dense(node.shape) and node.args[0].size == node.size:
        return node.args[0]
    return node


def is_orphan(node: Node) -> bool:
    """Whether the user's array for a resident node has gone, or has another value by now."""
    handle = node.attr
    owner = handle.owner() if type(handle) is Handle and handle.owner is not None else None
    return owner is None or owner._node is not node


def _named(answer: Answer) -> messages.Named:
    assert isinstance(answer, bytes)
    return messages.decode_named(answer)


@dataclasses.dataclass
class Replay:
    """A traced graph that is run many times, with its latest plan and the slot of each root there."""

    traced: Trace
    planned: Planned | None = None
    slots: Sequence[int] = ()


class _LastLock:
    """The session's lock once the interpreter is exiting, which stops other threads wherever they are."""

    def __init__(self, lock: "threading.RLock | _LastLock") -> None:
        self._lock = lock

    def acquire(self, blocking: bool = True) -> bool:
        if not self._lock.acquire(blocking and not sys.is_finalizing()):
            raise Error("Python is exiting, and has stopped another thread in the middle of its call to the daemon")
        return True

    def release(self, *_: object) -> None:
        self._lock.release()

    __enter__, __exit__ = acquire, release


class Session:
    def __init__(self) -> None:
        self._planner = Planner()
        self._settings = Settings()
        self._connection: Connection | None = None
        self._lease = Lease()
        self.memory_limit: int | None = None
        self._was_lost = False
        self._is_connecting = False
        self._heir: Connection | None = None
        # Why the child that is being forked has no connection, if it should have had one.
        self._no_heir: str | None = None
        os.register_at_fork(before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child)
        atexit.register(self._at_exit)

    @functools.cached_property
    def _lock(self) -> "threading.RLock | _LastLock":
        """Made when it is first needed, as is the queue of `_start_releasing`: gevent replaces both after imports."""
        lock: threading.RLock = vars(self).setdefault("_lock", threading.RLock())
        return lock

    def _at_exit(self) -> None:
        """The connection ends with the process: other exit handlers, queues and destructors may still need arrays."""
        self._lock = _LastLock(self._lock)

    def _notice_loss(self) -> None:
        if self._connection is not None and not self._connection.is_alive:
            self.close()
            self._was_lost = True

    def _ready(self) -> Connection:
        """The live connection, with pending releases in its outbox. The caller holds the lock."""
        self._notice_loss()
        if self._is_connecting or (self._connection is not None and self._connection.is_opening):
            raise Error("a signal handler or destructor cannot use the daemon while this process is connecting to it")
        if self._connection is None:
            try:
                self._is_connecting = True
                self._settings = with_defaults(named := named_settings())
                restart_by = time.monotonic() + RESTART_TIMEOUT_S if self._was_lost else None
                self._connection = reach_daemon(self._settings, named, restart_by)
                self._was_lost = False
                self.memory_limit = self._connection.memory_limit
                self._start_releasing()
            finally:
                self._is_connecting = False
        self._queue_releases(self._connection)
        return self._connection

    def _queue_releases(self, connection: Connection) -> None:
        dropped = self._lease.dropped
        while dropped:
            ids = dropped[:_MAX_RELEASES]
            connection.outbox.append(messages.Release(ids))
            if dropped[: (count := len(ids))] == ids:  # unless a signal handler has sent them too
                del dropped[:count]
            if count == _MAX_RELEASES:
                connection.post()

    def _start_releasing(self) -> None:
        self._lease.wake, self._lease.is_awake = queue.SimpleQueue(), False
        threading.Thread(target=self._release_when_idle, args=(self._lease,), name="vkfuse", daemon=True).start()

    def _release_when_idle(self, lease: Lease) -> None:
        next_look = 0.0
        while lease is self._lease:
            lease.wake.get()
            time.sleep(_RELEASE_DELAY_S)
            lease.is_awake = False
            with self._lock, contextlib.suppress(Error):
                if lease is self._lease and self._connection is not None:
                    if lease.has_leftovers and time.monotonic() >= next_look:
                        self.free_leftovers()
                        next_look = time.monotonic() + _LEFTOVERS_PERIOD_S
                    if lease.has_leftovers:
                        lease.rouse()
                    self._queue_releases(self._connection)
                    if self._connection.outbox:
                        self._connection.post()

    def last_readers(self, may_go: Callable[[Node], bool]) -> tuple[list[int], list[Node]]:
        with self._lock:
            self._notice_loss()  # or the caller would evaluate what has been lost, and raise for it
            return _summaries.last_readers(self._lease, may_go)

    def free_leftovers(self) -> None:
        """Evaluate the small results that alone keep a large array resident, if a plan has been through that array.

        Such are a result of which only an element or a sum was read, and the unread half of `topk`.
        """
        with self._lock:
            if _tape.tapes or tracing.get() is not None:  # their graphs are still being worked on
                return
            lease = self._lease
            lease.has_leftovers = False
            if not any(map(is_orphan, filter(None, map(operator.call, list(lease.used))))):
                return
            # What is lazy over a persisted array outlasts a restart, and its name keeps that array resident anyway.
            _, small = self.last_readers(lambda node: weakref.ref(node) in lease.used and not node.attr.origins)
            if small:
                with contextlib.suppress(Exception):  # a failure is for whoever reads that result
                    self.evaluate([each for each in small if not each.size])
                    self.wait([each for each in small if each.size])

    def close(self) -> None:
        """Leave the daemon. Arrays that were in it are lost, and the next call connects again."""
        with self._lock:
            connection, lease = self._connection, self._lease
            self._connection, self._lease = None, Lease()
            lease.wake.put(None)
            if connection is not None:
                connection.close()

    def _before_fork(self) -> None:
        self._lock.acquire()
        self._no_heir = None
        self._notice_loss()
        if self._connection is None or not self._lease.live_count:
            return
        try:
            self._queue_releases(self._connection)
            self._heir = reach_daemon(dataclasses.replace(self._settings, autostart=False))
            self._heir.names_refusal = self._connection.names_refusal
            self._connection.ask(messages.Bequeath(self._heir.token))
        except BaseException as error:
            self._no_heir = f"could not be inherited at the fork: {error!r}"
            self._drop_heir()
            if not isinstance(error, Exception):
                raise

    def _drop_heir(self) -> None:
        if self._heir is not None:
            self._heir.close()
            self._heir = None

    def _in_parent(self) -> None:
        self._drop_heir()
        self._lock.release()

    def _in_child(self) -> None:
        del self._lock
        self._lease.loss = self._no_heir or self._lease.loss
        if self._connection is not None:
            self._connection.disown()
        self._connection, self._heir = self._heir, None
        if self._connection is None:
            self._lease = Lease()
        else:
            with self._lock:
                self._start_releasing()
            self._connection.adopt()

    def _id(self, node: Node) -> int:
        handle: Handle | Unknown = node.attr
        if isinstance(handle, Unknown):
            if handle.reveal is not None:
                return self._id(handle.reveal())
            raise TracingError(
                "this value depends on the arguments of a function under jit, so it cannot be read or leave it other "
                "than as a result: use vf.where for a branch, ** 0.5 or np.sqrt for math.sqrt, and fixed shapes"
            )
        return handle.id if handle.lease is self._lease else self._recover(node)

    def _recover(self, node: Node) -> int:
        """The id of an array that is not in this daemon, if the very same value is in this process or on disk."""
        lost: Handle = node.attr
        if lost.values is not None:
            node.attr = self.upload(lost.values).attr
            node.attr.owner = lost.owner
            return self._id(node)
        damage = None
        for origin in reversed(lost.origins):
            try:
                found = self._reclaim(origin)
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

    def _reclaim(self, origin: Origin) -> Handle:
        connection, handle = self._ready(), Handle(self._lease)
        answer = connection.ask(messages.Reclaim(origin.name, origin.owner, origin.version, origin.leaf, handle.id))
        assert isinstance(answer, dict)
        leaf = Node(ops.INPUT, (), (answer["size"],), DTYPES[answer["dtype"]], handle)
        self._queue_run(connection, [view := origins.retraced(leaf, origin.steps)])
        found: Handle = stored(view).attr
        return found

    def upload(self, values: NDArray[Any]) -> Node:
        """A snapshot of a C-contiguous array of a supported dtype."""
        node = Node(ops.INPUT, (), values.shape, values.dtype)
        if values.size == 0:
            return node
        with self._lock:
            connection = self._ready()
            node.attr = handle = Handle(self._lease)
            transfers.upload(connection, self._lease, handle.id, values)
            if len(connection.outbox) >= _POST_COMMANDS:
                connection.post()
        return node

    def is_fused(self) -> bool:
        chosen = fusion_switch.get()
        return self._settings.fusion if chosen is None else chosen

    @staticmethod
    def _roots(nodes: Sequence[Node]) -> list[Node]:
        return [root for root in map(stored, nodes) if root.op != ops.INPUT and 0 not in root.shape]

    def _trace(self, roots: list[Node]) -> Trace:
        traced = trace(roots, fused=self.is_fused())
        overdue = history.overdue(traced.nodes, traced.inputs)
        return trace([*overdue, *roots], fused=self.is_fused()) if overdue else traced

    def _queue_run(self, connection: Connection, nodes: Sequence[Node]) -> tuple[Trace, dict[int, Node]] | None:
        """Returns the trace without its nodes, and the nodes that now stand for the run's results, by number."""
        serial = connection.serial
        if not (roots := self._roots(nodes)):
            return None
        traced = self._trace(roots)
        if connection.serial != serial:  # a signal handler may have evaluated part of the graph
            return self._queue_run(connection, roots)
        planned = self._planner.plan(traced)
        inputs = [self._id(node) for node in traced.inputs]
        scalars = [scalar.tobytes() for scalar in traced.scalars]
        written = [(number, weakref.ref(traced.nodes[number]), slot) for number, slot in planned.stored]
        outputs: list[tuple[int, int]] = []
        run = messages.Run(connection.plan_id(planned), inputs, scalars, outputs)
        history.mark(traced.nodes)
        serial = connection.serial
        connection.outbox.append(run)
        # Each evaluated node drops its graph. Whatever is still there when its turn comes is wanted by someone.
        traced.nodes.clear()
        handles: dict[int, Handle] = {}
        evaluated = {}
        for number, reference, slot in written:
            if (node := reference()) is not None:
                if slot not in handles:
                    handles[slot] = Handle(self._lease)
                    outputs.append((slot, handles[slot].id))
                    if node.op in VIEWING:
                        handles[slot].origins = origins.of_view(node)
                if _tape.tapes:
                    _tape.keep(node)
                node.become(ops.INPUT, (), handles[slot])
                evaluated[number] = node
        if connection.serial != serial:  # a signal handler has sent the run before it had all its outputs
            history.restore(traced, evaluated)
            return self._queue_run(connection, roots)
        if planned.largest_nbytes >= LARGE_NBYTES:
            for node in (*traced.inputs, *evaluated.values()):
                self._lease.note_use(node)
        return traced, evaluated

    def evaluate(self, nodes: Sequence[Node]) -> None:
        with self._lock:
            for node in nodes:
                if 0 in node.shape:
                    node.become(ops.INPUT, (), None)
            if roots := self._roots(nodes):
                connection = self._ready()
                self._queue_run(connection, roots)
                connection.post()
            elif self._connection is not None and self._connection.outbox:
                self._ready().post()

    def replay(self, replay: Replay, inputs: list[Node], scalars: list[np.generic]) -> list[Node]:
        """The resident roots of a traced graph, for these arrays and scalars."""
        rows, roots, _ = replay.traced.key
        if not roots:
            return []
        with self._lock:
            connection = self._ready()
            self._queue_run(connection, inputs)
            ids, planned = [self._id(stored(node)) for node in inputs], replay.planned
            if planned is None or not planned.suits(scalars):
                planned = self._planner.plan(replay.traced._replace(scalars=scalars))
                replay.slots, replay.planned = list(map(dict(planned.stored).__getitem__, roots)), planned
            handles = {slot: Handle(self._lease) for slot in replay.slots}
            outputs = [(slot, handle.id) for slot, handle in handles.items()]
            run = messages.Run(connection.plan_id(planned), ids, [scalar.tobytes() for scalar in scalars], outputs)
            connection.post(run)
            return [
                Node(ops.INPUT, (), *rows[x][2:4], handles[slot]) for x, slot in zip(roots, replay.slots, strict=True)
            ]

    def _use(self, nodes: Sequence[Node], use: Callable[[Connection], T]) -> T:
        """Call `use` when the bytes of `nodes` are resident. They are evaluated if need be."""
        with self._lock:
            connection, undos = self._ready(), []
            while len(nodes) > _ROOTS_OF_PLAN:
                undos.append(self._queue_run(connection, nodes[:_ROOTS_OF_PLAN]))
                nodes = nodes[_ROOTS_OF_PLAN:]
                if connection.outbox:
                    connection.post()
            if len(nodes) != 1 or nodes[0].op != ops.INPUT:
                undos.append(self._queue_run(connection, nodes))
            try:
                return use(connection)
            except OutOfMemory:
                for undo in filter(None, reversed(undos)):  # so that the call can be tried again when there is room
                    history.restore(*undo)
                raise

    def read(self, node: Node, out: NDArray[Any]) -> None:
        """Fill a C-contiguous array of the node's size and dtype."""
        if type(handle := (node := stored(node)).attr) is Handle and handle.values is not None:
            out[...] = handle.values.reshape(out.shape)
        elif out.size:
            self._use([node], lambda connection: transfers.download(connection, self._lease, self._id(node), out))

    def wait(self, nodes: Sequence[Node]) -> None:
        """Evaluate nodes that have elements, and raise what reading them would, but read one byte of each."""
        self._use(nodes, lambda connection: connection.ask(*[messages.Read(self._id(stored(x)), 0, 1) for x in nodes]))

    def is_current(self, handle: Handle) -> bool:
        """Whether the daemon that was given this array still runs."""
        with self._lock:
            self._notice_loss()
            return handle.lease is self._lease

    def publish(
        self, name: str, tree: Tree, leaves: Sequence[Node], *, persist: bool | None, is_public: bool | None
    ) -> bool:
        """Returns whether the name is on disk."""
        for node in leaves:
            refuse_read(node, "publishing")

        def send(connection: Connection) -> bool:
            ids = [self._id(stored(node)) if node.size else None for node in leaves]
            named = _named(connection.ask(messages.Publish(name, tree, ids, persist, is_public)))
            for number, node in enumerate(leaves):
                if named.version and node.size:
                    origins.note(stored(node).attr, Origin(named.owner, name, named.version, number))
            return bool(named.version)

        return self._use(leaves, send)

    def lookup(self, name: str, owner: int | None) -> tuple[Tree, list[Node]]:
        """The handles are made first, so that Ctrl-C leaves no array without one. A tree takes a second request."""
        count = 1
        with self._lock:
            while True:
                connection = self._ready()
                handles = [Handle(self._lease) for _ in range(count)]
                named = _named(connection.ask(messages.Lookup(name, owner, [each.id for each in handles])))
                assert named.tree is not None
                if (count := len(leaves := leaves_of(named.tree))) <= len(handles):
                    break
        nodes = []
        for number, (leaf, handle) in enumerate(zip(leaves, handles, strict=False)):
            if named.version:
                handle.origins = (Origin(named.owner, name, named.version, number),)
            nodes.append(Node(ops.INPUT, (), leaf.shape, DTYPES[leaf.dtype], None if 0 in leaf.shape else handle))
        return named.tree, nodes

    def lend(self, node: Node) -> bytes:
        refuse_read(node, "passing to another process")
        ticket = self._use([node], lambda connection: connection.ask(messages.Lend(self._id(stored(node)))))
        assert isinstance(ticket, bytes)
        return ticket

    def redeem(self, ticket: bytes, shape: Shape, dtype: DType, known_origins: tuple[Origin, ...]) -> Node:
        """Never raises, which would hang a pool whose thread is unpickling: an array that is gone raises when used."""
        node = Node(ops.INPUT, (), shape, dtype)
        try:
            with self._lock:
                connection = self._ready()
                node.attr = handle = Handle(self._lease)
                command = messages.Redeem(ticket, handle.id, Slot(NAMES[dtype], node.size))
                if not known_origins:
                    connection.post(command)
                elif connection.ask(command) == {"is_lost": True}:  # as after a restart while it was on its way
                    node.attr = Handle(Lease("is not in this daemon, and its name no longer has that value"))
        except Exception as error:  # noqa: BLE001
            node.attr = Handle(Lease(f"could not be taken over from another process: {error!r}"))
        node.attr.origins = known_origins
        return node

    def ask(self, command: Command) -> Answer:
        with self._lock:
            return self._ready().ask(command)

    def explain(self, nodes: Sequence[Node]) -> tuple[list[Placement], list[Node]]:
        """Where each group that `nodes` still need would run, and the nodes of their graph."""
        with self._lock:
            if not (roots := self._roots(nodes)):
                return [], []
            connection = self._ready()
            planned = self._planner.plan(traced := self._trace(roots))
            inputs = [self._id(node) for node in traced.inputs if type(node.attr) is Handle]
            answer = connection.ask(messages.Explain(connection.plan_id(planned), inputs))
            assert isinstance(answer, list)
            return answer, graph.toposort(roots)


session = Session()
