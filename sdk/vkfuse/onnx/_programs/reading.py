"""Reads several arrays with one request, which also carries whatever waits in the outbox."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse._client import loans, transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle, handle_of
from vkfuse._client.loans import Loan
from vkfuse._client.replies import Expected
from vkfuse._client.ring import Room
from vkfuse._client.waiting import Waits, finish
from vkfuse._core import runs, tape
from vkfuse._core.tracing import tracing
from vkfuse_plan.copying import copy_bytes
from vkfuse_plan.dtypes import DType
from vkfuse_plan.errors import LimitExceeded
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.limits import CHUNK_NBYTES, INLINE_NBYTES, TRANSFER_ALIGNMENT
from vkfuse_plan.wire.messages import MAX_COLLECTED, Collect, Read, Span

# An array that has elements, and where its bytes go.
_Wanted: TypeAlias = tuple[Handle, NDArray[Any]]


def handle_in_daemon(node: Node) -> Handle:
    """Of a node that has been evaluated. The caller has the lock."""
    runs.id_of(node := runs.stored(node))  # which recovers an array that a restart has lost, or raises
    return handle_of(node)


class Reading:
    """The caller has the lock for `add` and `send`, and waits for the rest without it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lent: list[tuple[Handle, NDArray[Any], Loan]] = []
        self._copied: list[_Wanted] = []
        # Where each of those begins in a room of the ring, and where the last ends.
        self._starts = [0]

    def add(self, handle: Handle, shape: Shape, dtype: DType) -> NDArray[Any]:
        """The array that will have its values."""
        out, connection = np.empty(shape, dtype), self._connection
        if out.nbytes >= loans.LEAST_NBYTES and connection.may_share and (lent := connection.loans.lend(shape, dtype)):
            self._lent.append((handle, *lent))
            return lent[0]
        self._copied.append((handle, out))
        self._starts.append(self._starts[-1] + out.nbytes + -out.nbytes % TRANSFER_ALIGNMENT)
        return out

    def send(self) -> Waits[None]:
        connection, copied, nbytes, room = self._connection, self._copied, self._starts[-1], None
        parts = [(x.id, Span(0, out.nbytes, connection.share(loan.segment, x.lease))) for x, out, loan in self._lent]
        # A reply has the bytes of only one read.
        needs_room = (len(copied) + len(parts) > 1 or nbytes > INLINE_NBYTES) and 0 < nbytes <= CHUNK_NBYTES
        if needs_room and (room := connection.ring.take(nbytes, connection.lane)) is not None:
            for (handle, out), start in zip(copied, self._starts):  # noqa: B905
                parts.append((handle.id, Span(room.span.offset + start, out.nbytes)))
        collected, small, large = None, [], []
        if parts:
            commands = [Collect(parts[at : at + MAX_COLLECTED]) for at in range(0, len(parts), MAX_COLLECTED)]
            collected = connection.request(*commands, place=room.place if room else None)
            if self._lent:
                connection.sharing.append(collected)
        for handle, out in copied if room is None else ():
            if out.nbytes <= INLINE_NBYTES:
                small.append((connection.request(Read(handle.id, 0, out.nbytes)), out))
            else:
                large.append((handle, out))
        if connection.outbox:
            connection.post()
        return self._receive(collected, room, small, large)

    def _receive(
        self, collected: Expected | None, room: Room | None, small: list[tuple[Expected, Any]], large: list[_Wanted]
    ) -> Waits[None]:
        try:
            yield from collected or ()
            if room is not None:
                for (_, out), start in zip(self._copied, self._starts):  # noqa: B905
                    copy_bytes(transfers.bytes_of(out), room.bytes[start : start + out.nbytes])
        except LimitExceeded:
            if not self._lent:
                raise
            self._connection.loans.close()  # the daemon may have had no descriptor left for a segment
            large = [*[each[:2] for each in self._lent], *(self._copied if room else large)]
        finally:
            if room is not None:
                room.leave()
            for _, _, loan in self._lent:
                loan.is_being_filled = collected is None or collected.reply is None
        for expected, out in small:
            transfers.fill(out, (yield from expected))
        for handle, out in large:
            yield from transfers.download(self._connection, handle, out)


def read_together(arrays: Sequence[vf.Array]) -> list[NDArray[Any]]:
    if tape.tapes or tracing.get() is not None:  # they have their say in each read
        return [each.numpy() for each in arrays]
    nodes, outs = [each.node for each in arrays], list[NDArray[Any]]()

    def send(connection: Connection) -> Waits[None]:
        reading = Reading(connection)
        for x in nodes:
            outs.append(reading.add(handle_in_daemon(x), x.shape, x.dtype) if x.size else np.empty(x.shape, x.dtype))
        return reading.send()

    finish(runs.using([each for each in nodes if each.size], send))
    return outs
