"""How a call's arrays get to the daemon: with its run, through the ring beside its run, or as arrays of their own."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from vkfuse._client import lanes, transfers
from vkfuse._client.connection import Connection
from vkfuse._client.replies import GONE
from vkfuse._client.ring import Room
from vkfuse._client.session import session
from vkfuse._core import runs
from vkfuse.onnx._programs.program import Source
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.graph import Node
from vkfuse_plan.limits import CHUNK_NBYTES, INLINE_NBYTES, TRANSFER_ALIGNMENT
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire.messages import Given, Run, Span

# A larger array is uploaded by itself, so that the device takes it while the next is being copied.
_MAX_GIVEN_NBYTES = 1 << 20


class Inputs:
    """The arguments that have `nodes` are arrays in the daemon, and the others are given with the run."""

    __slots__ = ("_arguments", "_connection", "_room", "_spans", "nodes")

    def __init__(self, arguments: Sequence[Any], sources: Sequence[Source], may_be_given: Collection[Source]) -> None:
        self._arguments, self.nodes, self._spans = arguments, dict[int, Node](), dict[int, Span]()
        self._room: Room | None = None
        starts, end = {}, 0
        for source in sources:
            if type(x := arguments[number := source[1]]) is not np.ndarray:
                self.nodes[number] = x.node
            elif (nbytes := x.nbytes) > INLINE_NBYTES:
                if nbytes < _MAX_GIVEN_NBYTES and end + nbytes <= CHUNK_NBYTES // 2 and source in may_be_given:
                    starts[number], end = end, end + nbytes + -nbytes % TRANSFER_ALIGNMENT
                else:
                    self.nodes[number] = runs.upload(x)
        if starts:
            self._copy_to_ring(starts, end)

    def _copy_to_ring(self, starts: dict[int, int], nbytes: int) -> None:
        with session.lock:
            self._connection = session.ready()
        self._room = room = self._connection.ring.take(nbytes, lanes.current())
        for number, start in starts.items():
            x = self._arguments[number]
            if room is None:
                self.nodes[number] = runs.upload(x)
            else:
                room.bytes[start : start + x.nbytes] = transfers.bytes_of(x)
                self._spans[number] = Span(room.span.offset + start, x.nbytes)

    def given(self, number: int) -> Given:
        x = self._arguments[number]
        return Given(Slot(NAMES[x.dtype], x.size), self._spans.get(number) or x.tobytes())

    def queue(self, connection: Connection, run: Run) -> None:
        """The caller has the lock."""
        if (room := self._room) is not None and connection is not self._connection:
            raise GONE.exception()
        connection.outbox.append(run)
        if room is not None:
            room.place.departure = connection.departure
            room.leave()
