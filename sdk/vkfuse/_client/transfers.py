"""An array's bytes to the daemon and back: inline, through the ring, or straight from where they lie.

These take the session's lock only to send, so copying and waiting hold up no other thread.
"""

# Or those of inner functions would be worked out at each call.
from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._client import lanes
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle
from vkfuse._client.replies import GONE, Expected
from vkfuse._client.ring import Room
from vkfuse._client.segment import Segment, address_of
from vkfuse._client.session import session
from vkfuse._client.waiting import Waits, pauses
from vkfuse_plan.copying import copy_bytes
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.limits import CHUNK_NBYTES, MAX_SEGMENTS, MAX_SPAN_NBYTES
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire.messages import Command, Given, Read, Span, Upload

# A smaller upload waits to travel with the run that needs it.
_POST_UPLOAD_NBYTES = 1 << 20
# Other lanes may keep their room in the ring for as long as their work takes. After this, a transfer goes round it.
_PATIENCE_S = 0.05
_MAX_UNTRIED = MAX_SEGMENTS // 8


def bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _segment_of(array: NDArray[Any]) -> Segment | None:
    """For an array from `host_empty`."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, Segment) and not base.is_lent else None


def _spare(nbytes: int) -> NDArray[np.uint8]:
    return np.ndarray(nbytes, np.uint8, Segment.create(nbytes))


def _before_sharing(connection: Connection, *trial: Command) -> Waits[None]:
    """Only a few transfers may name a segment at once, and those that wait for long work must not be all of them.

    So beside several others, one first waits for `trial`, which needs no segment, in its own lane.
    """
    with session.lock:
        if connection.may_share and len(connection.sharing) < _MAX_UNTRIED:
            return
        connection.enter(lanes.current())
        expected = connection.request(*trial)
    yield from expected


def _through_segment(
    connection: Connection, handle: Handle, array: NDArray[Any], first: int, command: Callable[[int, Span], Command]
) -> Waits[None]:
    """`array` lies in a segment, and is the part from byte `first` on."""
    segment, nbytes = _segment_of(array), array.nbytes
    assert segment is not None
    offset, starts = address_of(array) - address_of(np.frombuffer(segment, np.uint8)), range(0, nbytes, MAX_SPAN_NBYTES)
    for pause_s in pauses():
        with session.lock:
            if not connection.is_alive:
                raise GONE.exception()
            if connection.may_share:
                session.ready()  # which releases the segments that have had to make way
                segment_id = connection.share(segment, handle.lease)
                spans = [Span(offset + at, min(MAX_SPAN_NBYTES, nbytes - at), segment_id) for at in starts]
                expected = connection.request(*map(command, [first + at for at in starts], spans))
                connection.sharing.append(expected)
                break
        yield pause_s
    yield from expected


def _in_place(
    connection: Connection, handle: Handle, array: NDArray[Any], command: Callable[[int, Span], Command]
) -> Waits[None]:
    """For the caller's own array, which the daemon must have finished with however this ends."""
    lane = lanes.current()
    try:
        yield from _through_segment(connection, handle, array, 0, command)
    except BaseException:
        _outwait(connection, lane)
        raise


def _outwait(connection: Connection, lane: lanes.Lane) -> None:
    with session.lock:
        if not connection.is_alive:
            return
        connection.enter(lane)
        expected = connection.request()
    expected.replies.wait(expected)


def _room(connection: Connection, nbytes: int) -> Waits[Room | None]:
    lane, began, waits = lanes.current(), math.inf, pauses()
    while (room := connection.ring.take(nbytes, lane)) is None:
        own, expected, now = connection.ring.oldest(lane), None, time.monotonic()
        # A ring that has long been stuck is not waited for again by each transfer, once the daemon has been asked.
        is_stuck = began < now and now > min(began, connection.ring.last_taken_at) + _PATIENCE_S
        began = min(began, now)
        with session.lock:
            if not connection.is_alive or (own is None and is_stuck):
                return None
            connection.enter(lane)
            if own is None:
                connection.probe()
            else:
                expected = own.receipt if own.receipt and own.receipt.reply is None else connection.request()
        yield expected or next(waits)
        if own is None:
            connection.replies.take_in_all()
    return room


def upload_inline(connection: Connection, handle: Handle, values: NDArray[Any]) -> None:
    """The caller has the lock."""
    connection.outbox.append(Upload(handle.id, Slot(NAMES[values.dtype], values.size), 0, values.tobytes()))


def given(values: NDArray[Any]) -> Given:
    """For a run that brings them itself."""
    return Given(Slot(NAMES[values.dtype], values.size), values.tobytes())


def upload(connection: Connection, handle: Handle, values: NDArray[Any]) -> Waits[None]:
    """`values` is C-contiguous, and may be changed afterwards."""
    slot, raw = Slot(NAMES[values.dtype], values.size), bytes_of(values)

    def command(start: int, span: Span) -> Upload:
        return Upload(handle.id, slot, start, span)

    if _segment_of(values) is not None:
        yield from _before_sharing(connection)
        return (yield from _in_place(connection, handle, values, command))
    for start in range(0, len(raw), CHUNK_NBYTES):
        part = raw[start : start + CHUNK_NBYTES]
        if (room := (yield from _room(connection, len(part)))) is None:
            yield from _before_sharing(connection)
            copy_bytes((spare := _spare(len(part))).data, part)
            yield from _through_segment(connection, handle, spare, start, command)
            continue
        try:
            copy_bytes(room.bytes, part)
            commands = (command(start, room.span),)
            with session.lock:
                connection.enter(lanes.current())
                if len(raw) >= _POST_UPLOAD_NBYTES:
                    room.place.receipt = connection.request(*commands, place=room.place)
                else:
                    room.place.departure = connection.departure
                    connection.outbox += commands
        finally:
            room.leave()
    return None


def fill(out: NDArray[Any], answer: object) -> None:
    """`answer` is that of a read of at most INLINE_NBYTES."""
    assert isinstance(answer, bytes)
    bytes_of(out)[:] = answer


def download(connection: Connection, handle: Handle, out: NDArray[Any]) -> Waits[None]:
    """`out` is C-contiguous, and has elements. The daemon fills one part while another is copied out."""
    raw = bytes_of(out)
    asked: deque[tuple[int, Room, Expected]] = deque()

    def command(start: int, span: Span) -> Read:
        return Read(handle.id, start, span)

    def collect() -> Waits[None]:
        start, room, expected = asked[0]
        yield from expected
        copy_bytes(raw[start : start + len(room.bytes)], room.bytes)
        asked.popleft()[1].leave()

    if _segment_of(out) is not None:
        yield from _before_sharing(connection, Read(handle.id, 0, 1))
        return (yield from _in_place(connection, handle, out, command))
    try:
        for start in range(0, len(raw), CHUNK_NBYTES):
            nbytes = min(CHUNK_NBYTES, len(raw) - start)
            while (room := connection.ring.take(nbytes, lanes.current())) is None and asked:
                yield from collect()
            if (room := room or (yield from _room(connection, nbytes))) is None:
                yield from _before_sharing(connection, Read(handle.id, 0, 1))
                yield from _through_segment(connection, handle, spare := _spare(nbytes), start, command)
                copy_bytes(raw[start : start + nbytes], spare.data)
                continue
            with session.lock:
                connection.enter(lanes.current())
                asked.append((start, room, connection.request(command(start, room.span), place=room.place)))
        while asked:
            yield from collect()
    finally:
        for _, room, _ in asked:
            room.leave()
    return None
