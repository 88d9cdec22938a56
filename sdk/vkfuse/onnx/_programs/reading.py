"""Reads several arrays with one request, which also carries whatever waits in the outbox."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse._client import transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle, handle_of
from vkfuse._client.replies import Expected
from vkfuse._client.ring import Room
from vkfuse._client.waiting import Waits, finish
from vkfuse._core import runs, tape
from vkfuse._core.tracing import tracing
from vkfuse_plan.graph import Node
from vkfuse_plan.limits import CHUNK_NBYTES, INLINE_NBYTES, TRANSFER_ALIGNMENT
from vkfuse_plan.wire.messages import Read, Span

# An array that has elements, and where its bytes go.
Wanted = tuple[Handle, NDArray[Any]]


def handle_in_daemon(node: Node) -> Handle:
    """Of a node that has been evaluated. The caller has the lock."""
    runs.id_of(node := runs.stored(node))  # which recovers an array that a restart has lost, or raises
    return handle_of(node)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % TRANSFER_ALIGNMENT


def _from_reply(expected: Expected, out: NDArray[Any]) -> Waits[None]:
    transfers.fill(out, (yield from expected))


def _from_room(expected: Expected, room: Room, wanted: Sequence[Wanted]) -> Waits[None]:
    try:
        yield from expected
        start = 0
        for _, out in wanted:
            transfers.bytes_of(out)[:] = room.bytes[start : start + out.nbytes]
            start += _padded(out.nbytes)
    finally:
        room.leave()


def _one_by_one(connection: Connection, small: Sequence[Waits[None]], large: Sequence[Wanted]) -> Waits[None]:
    for each in small:
        yield from each
    for handle, out in large:
        yield from transfers.download(connection, handle, out)


def request_values(connection: Connection, wanted: Sequence[Wanted]) -> Waits[None]:
    """The caller has the lock, and waits for the rest without it."""
    nbytes = 0
    for _, out in wanted:
        nbytes += _padded(out.nbytes)
    # A reply has the bytes of only one read.
    needs_room = (len(wanted) > 1 or nbytes > INLINE_NBYTES) and nbytes <= CHUNK_NBYTES
    if needs_room and (room := connection.ring.take(nbytes, connection.lane)) is not None:
        reads, start = [], room.span.offset
        for handle, out in wanted:
            reads.append(Read(handle.id, 0, Span(start, out.nbytes)))
            start += _padded(out.nbytes)
        return _from_room(connection.request(*reads, place=room.place), room, wanted)
    small = [
        _from_reply(connection.request(Read(handle.id, 0, out.nbytes)), out)
        for handle, out in wanted
        if out.nbytes <= INLINE_NBYTES
    ]
    if connection.outbox:
        connection.post()
    return _one_by_one(connection, small, [each for each in wanted if each[1].nbytes > INLINE_NBYTES])


def read_together(arrays: Sequence[vf.Array]) -> list[NDArray[Any]]:
    if tape.tapes or tracing.get() is not None:  # they have their say in each read
        return [each.numpy() for each in arrays]
    outs = [np.empty(each.shape, each.dtype) for each in arrays]
    filled = [(each.node, out) for each, out in zip(arrays, outs, strict=True) if out.size]

    def send(connection: Connection) -> Waits[None]:
        return request_values(connection, [(handle_in_daemon(node), out) for node, out in filled])

    finish(runs.using([node for node, _ in filled], send))
    return outs
