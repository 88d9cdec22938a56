"""An array's bytes to the daemon and back: inline, through the ring, or straight from where they lie."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._client.connection import Connection
from vkfuse._client.lease import Lease
from vkfuse._client.segment import locate
from vkfuse_plan.copying import copy_bytes
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.limits import CHUNK_NBYTES, INLINE_NBYTES, MAX_SPAN_NBYTES
from vkfuse_plan.messages import Read, Span, Sync, Upload
from vkfuse_plan.plan import Slot

# A smaller upload waits to travel with the run that needs it.
_POST_UPLOAD_NBYTES = 1 << 20


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _in_place(connection: Connection, lease: Lease, array: NDArray[Any]) -> Iterator[tuple[int, Span]] | None:
    """For an array from `host_empty`: each part's start, and the span that it is."""
    if (found := locate(array)) is None:
        return None
    segment_id, offset, nbytes = connection.share(found[0], lease), found[1], array.nbytes
    starts = range(0, nbytes, MAX_SPAN_NBYTES)
    return ((start, Span(offset + start, min(MAX_SPAN_NBYTES, nbytes - start), segment_id)) for start in starts)


def upload(connection: Connection, lease: Lease, array_id: int, values: NDArray[Any]) -> None:
    """`values` is C-contiguous, and may be changed once this returns."""
    slot, raw = Slot(NAMES[values.dtype], values.size), _bytes_of(values)
    if len(raw) <= INLINE_NBYTES:
        connection.outbox.append(Upload(array_id, slot, 0, raw.tobytes()))
    elif (parts := _in_place(connection, lease, values)) is not None:
        connection.outbox += [Upload(array_id, slot, start, span) for start, span in parts]
        connection.wait(connection.post(wants_reply=True))
    else:
        for start in range(0, len(raw), CHUNK_NBYTES):
            part = raw[start : start + CHUNK_NBYTES]
            span = connection.reserve(len(part))
            copy_bytes(connection.ring[span], part)
            connection.outbox.append(Upload(array_id, slot, start, span))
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
            connection.outbox += [Read(array_id, start, span) for start, span in parts]
            connection.wait(connection.post(wants_reply=True))
        except KeyboardInterrupt:
            connection.ask(Sync())  # or the daemon would write to `out` after the caller has it back
            raise
    elif len(raw) <= CHUNK_NBYTES:
        span = connection.reserve(len(raw))
        connection.ask(Read(array_id, 0, span))
        copy_bytes(raw, connection.ring[span])
    else:
        # The daemon fills one half of the ring while the other is copied out. Nothing else may be in it.
        connection.empty_ring()
        asked: deque[tuple[int, int, Span]] = deque()
        for start in range(0, len(raw), CHUNK_NBYTES):
            span = connection.reserve(min(CHUNK_NBYTES, len(raw) - start))
            connection.outbox.append(Read(array_id, start, span))
            asked.append((connection.post(wants_reply=True), start, span))
            while asked and (len(asked) == 2 or start + CHUNK_NBYTES >= len(raw)):
                serial, first, span = asked.popleft()
                connection.wait(serial)
                copy_bytes(raw[first : first + span.nbytes], connection.ring[span])
