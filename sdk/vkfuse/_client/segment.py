"""The shared memory through which large arrays travel."""

import fcntl
import mmap
import os
from collections import deque

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.limits import SEGMENT_NBYTES
from vkfuse_plan.messages import Span

_ALIGNMENT = 256


class Segment:
    """A sealed memfd used as a ring. Only the pages that get touched cost memory."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("vkfuse", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self.fd, SEGMENT_NBYTES)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        self._bytes = np.frombuffer(mmap.mmap(self.fd, SEGMENT_NBYTES), np.uint8)
        # What the daemon may still touch, oldest first: (the serial of the request that names it, start, end).
        self._busy: deque[tuple[int, int, int]] = deque()

    def take(self, nbytes: int, serial: int, settled: int) -> Span | None:
        """Room for request `serial`, given that those up to `settled` are done. None if there is none yet."""
        busy = self._busy
        while busy and busy[0][0] <= settled:
            busy.popleft()
        start = 0
        if busy:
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

    def __getitem__(self, span: Span) -> NDArray[np.uint8]:
        return self._bytes[span.offset : span.offset + span.nbytes]
