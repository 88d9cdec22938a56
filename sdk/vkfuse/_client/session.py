"""The process's arrays in the daemon: upload, evaluate, read, release, and carry them across a fork."""

import atexit
import contextlib
import dataclasses
import itertools
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._client.connection import Connection
from vkfuse._client.link import reach_daemon
from vkfuse_plan import graph, layout, messages, ops
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.errors import ArrayLost, DaemonLost, Error
from vkfuse_plan.graph import Node
from vkfuse_plan.limits import CHUNK_NBYTES, INLINE_NBYTES
from vkfuse_plan.messages import Answer, Command, Placement, Span
from vkfuse_plan.plan import Slot
from vkfuse_plan.planner import Planner, trace
from vkfuse_settings import RuntimeDir, Settings, load_settings

_RELEASE_DELAY_S = 0.1
# A small upload waits to travel with the run that needs it.
_POST_UPLOAD_NBYTES = 1 << 20
_POST_COMMANDS = 64
_MAX_RELEASES = 1 << 16
_READS_IN_FLIGHT = 3

fusion_switch: ContextVar[bool | None] = ContextVar("fusion", default=None)


class Lease:
    """The arrays held in one daemon. It outlives a fork, and ends when that daemon is lost."""

    def __init__(self) -> None:
        self.ids = itertools.count()
        self.count = 0
        self.dropped: deque[int] = deque()
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.is_awake = False


class Handle:
    """One array in the daemon, released when the last node that refers to it goes."""

    __slots__ = ("id", "lease", "owner")

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.id = next(lease.ids)
        # The user's array, while there is one. Without it, only lazy graphs keep the data resident.
        self.owner: weakref.ref[Any] | None = None
        lease.count += 1

    def __del__(self) -> None:
        # This runs at any point in any thread, so it takes no lock.
        lease = self.lease
        lease.dropped.append(self.id)
        if not lease.is_awake:
            lease.is_awake = True
            lease.wake.put(None)


def _stored(node: Node) -> Node:
    """The node whose bytes are `node`'s: a reshape needs no copy."""
    if node.op == ops.VIEW and node.attr == layout.dense(node.shape) and node.args[0].size == node.size:
        return node.args[0]
    return node


class Session:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._planner = Planner()
        self._settings = Settings()
        self._connection: Connection | None = None
        self._lease = Lease()
        self._was_lost = False
        self._heir: Connection | None = None
        os.register_at_fork(before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child)
        atexit.register(self.close)

    def _connect(self, settings: Settings) -> Connection:
        runtime = RuntimeDir(settings.runtime_dir)
        try:
            link = reach_daemon(runtime, settings, after_loss=self._was_lost)
        except BaseException:
            runtime.close()
            raise
        return Connection(runtime, link, settings.provider)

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
            self._start_releasing()
        self._queue_releases(self._connection)
        return self._connection

    def _queue_releases(self, connection: Connection) -> None:
        dropped = self._lease.dropped
        while dropped:
            ids = [dropped.popleft() for _ in range(min(len(dropped), _MAX_RELEASES))]
            self._lease.count -= len(ids)
            connection.outbox.append(messages.Release(ids))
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
        if self._connection is None or self._lease.count == len(self._lease.dropped):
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
        handle: Handle = node.attr
        if handle.lease is not self._lease:
            raise ArrayLost(f"a {node.dtype} array of shape {node.shape} was only in a daemon that has gone")
        return handle.id

    def upload(self, values: NDArray[Any]) -> Node:
        """A snapshot of a C-contiguous array of a supported dtype."""
        node = Node(ops.INPUT, (), values.shape, values.dtype)
        if values.size == 0:
            return node
        slot, raw = Slot(NAMES[values.dtype], values.size), values.reshape(-1).view(np.uint8)
        with self._lock:
            connection = self._ready()
            node.attr = handle = Handle(self._lease)
            if raw.size <= INLINE_NBYTES:
                connection.outbox.append(messages.Upload(handle.id, slot, 0, raw.tobytes()))
            else:
                for start in range(0, raw.size, CHUNK_NBYTES):
                    part = raw[start : start + CHUNK_NBYTES]
                    span = connection.reserve(part.size)
                    connection.segment[span][:] = part
                    connection.outbox.append(messages.Upload(handle.id, slot, start, span))
                    if raw.size >= _POST_UPLOAD_NBYTES:
                        connection.post(wants_reply=True)
            if len(connection.outbox) >= _POST_COMMANDS:
                connection.post()
        return node

    def _is_fused(self) -> bool:
        chosen = fusion_switch.get()
        return self._settings.fusion if chosen is None else chosen

    @staticmethod
    def _roots(nodes: Sequence[Node]) -> list[Node]:
        return [root for root in map(_stored, nodes) if root.op != ops.INPUT and 0 not in root.shape]

    def _queue_run(self, connection: Connection, roots: list[Node]) -> None:
        traced = trace(roots, fused=self._is_fused())
        planned = self._planner.plan(traced)
        inputs = [self._id(node) for node in traced.inputs]
        scalars = [scalar.tobytes() for scalar in traced.scalars]
        stored = [(weakref.ref(traced.nodes[number]), slot) for number, slot in planned.stored]
        outputs: list[tuple[int, int]] = []
        run = messages.Run(connection.plan_id(planned), inputs, scalars, outputs)
        connection.outbox.append(run)
        # Each evaluated node drops its graph. Whatever is still there when its turn comes is wanted by someone.
        del traced
        handles: dict[int, Handle] = {}
        for reference, slot in stored:
            if (node := reference()) is not None:
                if slot not in handles:
                    handles[slot] = Handle(self._lease)
                    outputs.append((slot, handles[slot].id))
                node.become(ops.INPUT, (), handles[slot])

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

    def read(self, node: Node, out: NDArray[Any]) -> None:
        """Fill a C-contiguous array of the node's size and dtype."""
        if out.size == 0:
            return
        raw = out.reshape(-1).view(np.uint8)
        with self._lock:
            connection = self._ready()
            node = _stored(node)
            if node.op != ops.INPUT:
                self._queue_run(connection, [node])
            array_id = self._id(node)
            if raw.size <= INLINE_NBYTES:
                answer = connection.ask(messages.Read(array_id, 0, raw.size))
                assert isinstance(answer, bytes)
                raw.data[:] = answer
                return
            asked: deque[tuple[int, int, Span]] = deque()
            for start in range(0, raw.size, CHUNK_NBYTES):
                span = connection.reserve(min(CHUNK_NBYTES, raw.size - start))
                connection.outbox.append(messages.Read(array_id, start, span))
                asked.append((connection.post(wants_reply=True), start, span))
                while asked and (len(asked) == _READS_IN_FLIGHT or start + CHUNK_NBYTES >= raw.size):
                    serial, first, span = asked.popleft()
                    connection.wait(serial)
                    raw[first : first + span.nbytes] = connection.segment[span]

    def ask(self, command: Command) -> Answer:
        with self._lock:
            return self._ready().ask(command)

    def explain(self, nodes: Sequence[Node]) -> tuple[list[Placement], list[Node]]:
        """Where each group that `nodes` still need would run, and the nodes of their graph."""
        with self._lock:
            if not (roots := self._roots(nodes)):
                return [], []
            connection = self._ready()
            planned = self._planner.plan(trace(roots, fused=self._is_fused()))
            answer = connection.ask(messages.Explain(connection.plan_id(planned)))
            assert isinstance(answer, list)
            return answer, graph.toposort(roots)


session = Session()
