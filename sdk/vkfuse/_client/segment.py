"""The shared memory through which large arrays travel."""

import fcntl
import mmap
import os
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.limits import SEGMENT_NBYTES
from vkfuse_plan.messages import Span

if TYPE_CHECKING:
    from vkfuse._client.lease import Handle

_ALIGNMENT = 256
# Devices import host memory in whole units of up to this size.
_GRANULE_NBYTES = 64 << 10


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Segment(mmap.mmap):
    """A mapped memfd, sealed so that the daemon can map it too. Only the pages that get touched cost memory."""

    fd: int
    # Its name in the daemon, once a connection has shared it.
    handle: "Handle | None" = None

    @classmethod
    def create(cls, nbytes: int) -> Self:
        nbytes = -(-nbytes // _GRANULE_NBYTES) * _GRANULE_NBYTES
        fd = os.memfd_create("vkfuse", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(fd, nbytes)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            segment = cls(fd, nbytes)
        except BaseException:
            os.close(fd)
            raise
        segment.fd = fd
        weakref.finalize(segment, os.close, fd)
        return segment


def locate(array: NDArray[Any]) -> tuple[Segment, int] | None:
    """The segment that a contiguous array lies in, and its offset there."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return (base, _address(array) - _address(np.frombuffer(base, np.uint8))) if isinstance(base, Segment) else None


class Ring:
    """The segment that ordinary arrays are copied through."""

    def __init__(self) -> None:
        self.segment = Segment.create(SEGMENT_NBYTES)
        self._bytes = memoryview(self.segment)
        # What the daemon may still touch, oldest first: (the serial of the request that names it, start, end).
        self._busy: deque[tuple[int, int, int]] = deque()

    def is_empty(self, settled: int) -> bool:
        while self._busy and self._busy[0][0] <= settled:
            self._busy.popleft()
        return not self._busy

    def take(self, nbytes: int, serial: int, settled: int) -> Span | None:
        """Room for request `serial`, given that those up to `settled` are done. None if there is none yet."""
        busy, start = self._busy, 0
        if not self.is_empty(settled):
            tail, head = busy[0][1], busy[-1][2]
            if head > tail and head + nbytes > SEGMENT_NBYTES:
                head = 0
            if head <= tail < head + nbytes:
                return None
            start = head
        busy.append((serial, start, start + -(-nbytes // _ALIGNMENT) * _ALIGNMENT))
        return Span(start, nbytes)

    @property
    def oldest_serial(self) -> int:
        return self._busy[0][0]

    def __getitem__(self, span: Span) -> memoryview:
        return self._bytes[span.offset : span.offset + span.nbytes]
