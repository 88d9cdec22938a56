"""The process's arrays in the daemon: upload, evaluate, read, release, and carry them across a fork."""

import atexit
import contextlib
import dataclasses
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

from vkfuse._client import transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle, Lease
from vkfuse._client.link import reach_daemon
from vkfuse_plan import graph, history, layout, messages, ops
from vkfuse_plan.dtypes import DTYPES, NAMES, DType
from vkfuse_plan.errors import ArrayLost, DaemonLost, Error, NotPublished, OutOfMemory, TracingError
from vkfuse_plan.graph import Node, Unknown
from vkfuse_plan.layout import Shape
from vkfuse_plan.messages import Answer, Command, Placement
from vkfuse_plan.plan import Slot
from vkfuse_plan.planner import Planned, Planner, Trace, trace
from vkfuse_settings import RuntimeDir, Settings, load_settings

_RELEASE_DELAY_S = 0.1
_POST_COMMANDS = 64
_MAX_RELEASES = 1 << 16

T = TypeVar("T")

fusion_switch: ContextVar[bool | None] = ContextVar("fusion", default=None)


def stored(node: Node) -> Node:
    """The node whose bytes are `node`'s: a reshape needs no copy."""
    if node.op == ops.VIEW and node.attr == layout.dense(node.shape) and node.args[0].size == node.size:
        return node.args[0]
    return node


@dataclasses.dataclass
class Replay:
    """A traced graph that is run many times, with its latest plan and the slot of each root there."""

    traced: Trace
    planned: Planned | None = None
    slots: Sequence[int] = ()


class Session:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._planner = Planner()
        self._settings = Settings()
        self._connection: Connection | None = None
        self._lease = Lease()
        self.memory_limit: int | None = None
        self._was_lost = False
        self._heir: Connection | None = None
        os.register_at_fork(before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        # Until multiprocessing has had its own turn, its queues may still have arrays to send.
        util = sys.modules.get("multiprocessing.util")
        if util is None or util.is_exiting():
            self.close()
        else:
            util.Finalize(None, self.close, exitpriority=-1000)

    def _connect(self, settings: Settings) -> Connection:
        runtime = RuntimeDir(settings.runtime_dir, settings.group)
        try:
            link = reach_daemon(runtime, settings, after_loss=self._was_lost)
        except BaseException:
            runtime.close()
            raise
        return Connection(runtime, link, settings)

    def _ready(self) -> Connection:
        """The live connection, with pending releases in its outbox. The caller holds the lock."""
        if self._connection is not None and not self._connection.is_alive:
            self.close()
            self._was_lost = True
        if self._connection is None:
            self._settings = load_settings()
            try:
                self._connection = self._connect(self._settings)
            except DaemonLost:
                if not self._settings.autostart:
                    raise
                self._connection = self._connect(self._settings)  # the daemon that we reached was just leaving
            self._was_lost = False
            self.memory_limit = self._connection.memory_limit
            self._start_releasing()
        self._queue_releases(self._connection)
        return self._connection

    def _queue_releases(self, connection: Connection) -> None:
        dropped = self._lease.dropped
        while dropped:
            ids = dropped[:_MAX_RELEASES]
            connection.outbox.append(messages.Release(ids))
            del dropped[: len(ids)]
            if len(ids) == _MAX_RELEASES:
                connection.post()

    def _start_releasing(self) -> None:
        threading.Thread(target=self._release_when_idle, args=(self._lease,), name="vkfuse", daemon=True).start()

    def _release_when_idle(self, lease: Lease) -> None:
        while lease is self._lease:
            lease.wake.get()
            time.sleep(_RELEASE_DELAY_S)
            lease.is_awake = False
            with self._lock, contextlib.suppress(Error):
                if lease is self._lease and self._connection is not None:
                    self._queue_releases(self._connection)
                    if self._connection.outbox:
                        self._connection.post()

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
        if self._connection is None or not self._lease.live_count:
            return
        try:
            self._queue_releases(self._connection)
            self._heir = self._connect(dataclasses.replace(self._settings, autostart=False))
            self._connection.ask(messages.Bequeath(self._heir.token))
        except Error:  # the child will raise ArrayLost for what it could not inherit
            self._drop_heir()

    def _drop_heir(self) -> None:
        if self._heir is not None:
            self._heir.close()
            self._heir = None

    def _in_parent(self) -> None:
        self._drop_heir()
        self._lock.release()

    def _in_child(self) -> None:
        self._lock = threading.RLock()
        if self._connection is not None:
            self._connection.disown()
        self._connection, self._heir = self._heir, None
        if self._connection is None:
            self._lease = Lease()
        else:
            self._lease.wake, self._lease.is_awake = queue.SimpleQueue(), False
            self._start_releasing()

    def _id(self, node: Node) -> int:
        handle: Handle | Unknown = node.attr
        if isinstance(handle, Unknown):
            raise TracingError(
                "this value depends on the arguments of a function under jit, so it cannot be read or leave it other "
                "than as a result: use vf.where for a branch, ** 0.5 or np.sqrt for math.sqrt, and fixed shapes"
            )
        return handle.id if handle.lease is self._lease else self._recover(node)

    def _recover(self, node: Node) -> int:
        """The id of an array from an earlier daemon, if the very same value is on disk."""
        lost: Handle = node.attr
        if lost.stored_as is not None:
            with contextlib.suppress(NotPublished):
                found: Handle | None = self.lookup(lost.stored_as[0]).attr
                if found is not None and found.stored_as == lost.stored_as:
                    node.attr, found.owner = found, lost.owner
                    return found.id
        raise ArrayLost(f"a {node.dtype} array of shape {node.shape} was only in a daemon that has gone")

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

    def _queue_run(self, connection: Connection, roots: list[Node]) -> tuple[Trace, dict[int, Node]]:
        """Returns the trace without its nodes, and the nodes that now stand for the run's results, by number."""
        traced = self._trace(roots)
        planned = self._planner.plan(traced)
        inputs = [self._id(node) for node in traced.inputs]
        scalars = [scalar.tobytes() for scalar in traced.scalars]
        written = [(number, weakref.ref(traced.nodes[number]), slot) for number, slot in planned.stored]
        outputs: list[tuple[int, int]] = []
        run = messages.Run(connection.plan_id(planned), inputs, scalars, outputs)
        connection.outbox.append(run)
        history.mark(traced.nodes)
        # Each evaluated node drops its graph. Whatever is still there when its turn comes is wanted by someone.
        traced.nodes.clear()
        handles: dict[int, Handle] = {}
        evaluated = {}
        for number, reference, slot in written:
            if (node := reference()) is not None:
                if slot not in handles:
                    handles[slot] = Handle(self._lease)
                    outputs.append((slot, handles[slot].id))
                node.become(ops.INPUT, (), handles[slot])
                evaluated[number] = node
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
            if lazy := self._roots(inputs):
                self._queue_run(connection, lazy)
            ids, planned = [self._id(stored(node)) for node in inputs], replay.planned
            if planned is None or not planned.suits(scalars):
                planned = self._planner.plan(replay.traced._replace(scalars=scalars))
                replay.slots, replay.planned = list(map(dict(planned.stored).__getitem__, roots)), planned
            handles = {slot: Handle(self._lease) for slot in replay.slots}
            outputs = [(slot, handle.id) for slot, handle in handles.items()]
            run = messages.Run(connection.plan_id(planned), ids, [scalar.tobytes() for scalar in scalars], outputs)
            connection.outbox.append(run)
            connection.post()
            return [
                Node(ops.INPUT, (), *rows[x][2:4], handles[slot]) for x, slot in zip(roots, replay.slots, strict=True)
            ]

    def _use(self, node: Node, use: Callable[[Connection, Node], T]) -> T:
        """Call `use` with a resident node that has the bytes of `node`, which is evaluated if need be."""
        with self._lock:
            connection = self._ready()
            node, undo = stored(node), None
            if node.op != ops.INPUT:
                undo = self._queue_run(connection, [node])
            try:
                return use(connection, node)
            except OutOfMemory:
                if undo is not None:  # so that the call can be tried again when there is room
                    history.restore(*undo)
                raise

    def read(self, node: Node, out: NDArray[Any]) -> None:
        """Fill a C-contiguous array of the node's size and dtype."""
        if out.size:
            self._use(node, lambda connection, x: transfers.download(connection, self._lease, self._id(x), out))

    def publish(self, name: str, node: Node, *, persist: bool, is_public: bool) -> None:
        details = NAMES[node.dtype], node.shape, persist, is_public

        def send(connection: Connection, x: Node) -> None:
            answer = connection.ask(messages.Publish(name, self._id(x), *details))
            assert isinstance(answer, dict)
            if persist:
                x.attr.stored_as = name, answer["version"]

        if node.size:
            self._use(node, send)
        else:
            self.ask(messages.Publish(name, None, *details))

    def lookup(self, name: str) -> Node:
        with self._lock:
            connection, handle = self._ready(), Handle(self._lease)
            found = connection.ask(messages.Lookup(name, handle.id))
        assert isinstance(found, dict)
        handle.stored_as, shape = (name, found["version"]) if found["version"] else None, tuple(found["shape"])
        return Node(ops.INPUT, (), shape, DTYPES[found["dtype"]], None if 0 in shape else handle)

    def lend(self, node: Node) -> bytes:
        ticket = self._use(node, lambda connection, x: connection.ask(messages.Lend(self._id(x))))
        assert isinstance(ticket, bytes)
        return ticket

    def redeem(self, ticket: bytes, shape: Shape, dtype: DType) -> Node:
        """Never raises, which would hang a pool whose thread is unpickling: an array that is gone raises when used."""
        node = Node(ops.INPUT, (), shape, dtype, Handle(Lease()))
        with self._lock, contextlib.suppress(Error):
            connection = self._ready()
            node.attr = handle = Handle(self._lease)
            connection.outbox.append(messages.Redeem(ticket, handle.id, Slot(NAMES[dtype], node.size)))
            connection.post()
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
