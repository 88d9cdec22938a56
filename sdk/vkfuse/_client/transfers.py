"""An array's bytes to the daemon and back: inline, through the ring, or straight from where they lie."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._client import reentry
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Lease
from vkfuse._client.segment import Segment, address_of
from vkfuse_plan.copying import copy_bytes
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.errors import DaemonLost
from vkfuse_plan.limits import CHUNK_NBYTES, INLINE_NBYTES, MAX_SPAN_NBYTES
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire.messages import Read, Span, Sync, Upload

# A smaller upload waits to travel with the run that needs it.
_POST_UPLOAD_NBYTES = 1 << 20


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _in_place(connection: Connection, lease: Lease, array: NDArray[Any]) -> Iterator[tuple[int, Span]] | None:
    """For an array from `host_empty`: each part's start, and the span that it is."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    if not isinstance(base, Segment):
        return None
    segment_id, nbytes = connection.share(base, lease), array.nbytes
    offset = address_of(array) - address_of(np.frombuffer(base, np.uint8))
    starts = range(0, nbytes, MAX_SPAN_NBYTES)
    return ((start, Span(offset + start, min(MAX_SPAN_NBYTES, nbytes - start), segment_id)) for start in starts)


def _spare(nbytes: int) -> NDArray[np.uint8]:
    return np.ndarray(nbytes, np.uint8, Segment.create(nbytes))


def _reserve(connection: Connection, nbytes: int) -> Span:
    """Room in the ring for a command of the next request."""
    while (span := connection.ring.take(nbytes, connection.serial + 1, connection.settled)) is None:
        connection.advance(connection.ring.oldest_serial)
    return span


def upload(connection: Connection, lease: Lease, array_id: int, values: NDArray[Any]) -> None:
    """`values` is C-contiguous, and may be changed once this returns."""
    slot, raw, ring = Slot(NAMES[values.dtype], values.size), _bytes_of(values), connection.ring
    if len(raw) <= INLINE_NBYTES:
        connection.outbox.append(Upload(array_id, slot, 0, raw.tobytes()))
    elif (parts := _in_place(connection, lease, values)) is not None:
        connection.ask(*(Upload(array_id, slot, start, span) for start, span in parts))
    elif reentry.transferring.locked():
        copy_bytes((spare := _spare(len(raw))).data, raw)
        upload(connection, lease, array_id, spare.view(values.dtype))
    else:
        with reentry.transferring:
            for start in range(0, len(raw), CHUNK_NBYTES):
                part = raw[start : start + CHUNK_NBYTES]
                span = _reserve(connection, len(part))
                copy_bytes(ring[span], part)
                connection.outbox.append(Upload(array_id, slot, start, span))
                ring.keep_until(connection.serial + 1)
                if len(raw) >= _POST_UPLOAD_NBYTES:
                    connection.post(wants_reply=True)


def download(connection: Connection, lease: Lease, array_id: int, out: NDArray[Any]) -> None:
    """`out` is C-contiguous."""
    raw = _bytes_of(out)
    if len(raw) <= INLINE_NBYTES:
        answer = connection.ask(Read(array_id, 0, len(raw)))
        assert isinstance(answer, bytes)
        raw[:] = answer
    elif (parts := _in_place(connection, lease, out)) is not None:
        try:
            connection.ask(*(Read(array_id, start, span) for start, span in parts))
        except DaemonLost:
            raise
        except BaseException:
            connection.ask(Sync())  # or the daemon would write to `out` after the caller has it back
            raise
    elif reentry.transferring.locked():
        download(connection, lease, array_id, spare := _spare(len(raw)))
        copy_bytes(raw, spare.data)
    else:
        with reentry.transferring:
            _download_through_ring(connection, array_id, raw)


def _download_through_ring(connection: Connection, array_id: int, raw: memoryview) -> None:
    # The daemon fills one half of the ring while the other is copied out. Nothing else may be in it.
    ring = connection.ring
    while len(raw) > CHUNK_NBYTES and not ring.is_empty(connection.settled):
        connection.advance(ring.oldest_serial)
    asked: list[tuple[int, int, Span]] = []
    for start in range(0, len(raw), CHUNK_NBYTES):
        nbytes = min(CHUNK_NBYTES, len(raw) - start)
        # A part that has arrived is not yet free: it has to be copied out.
        span = ring.take(nbytes, connection.serial + 1, asked[0][0] - 1) if asked else _reserve(connection, nbytes)
        assert span is not None
        ring.keep_until(serial := connection.post(Read(array_id, start, span), wants_reply=True))
        asked.append((serial, start, span))
        while asked and (len(asked) == 2 or start + CHUNK_NBYTES >= len(raw)):
            serial, first, span = asked.pop(0)
            connection.wait(serial)
            copy_bytes(raw[first : first + span.nbytes], ring[span])
