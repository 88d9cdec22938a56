"""Host buffers. Large ones are reused, since touching fresh pages costs more than most arithmetic on them."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.errors import OutOfMemory
from vkfuse_settings.cgroups import allowed_nbytes

Bytes: TypeAlias = NDArray[np.uint8]

_POOLED_FROM_NBYTES = 256 << 10
_LINE_NBYTES = 64
_MAX_POOLED_BUFFERS = 8
_USABLE_SHARE = 0.8


def aligned(nbytes: int) -> Bytes:
    """At the start of a cache line. NumPy's own arrays are not, and then every wide load straddles two."""
    whole = np.empty(nbytes + _LINE_NBYTES, np.uint8)
    start = -whole.ctypes.data % _LINE_NBYTES
    return whole[start : start + nbytes]


class HostMemory:
    def __init__(self, limit_nbytes: int | None) -> None:
        self._limit = limit_nbytes or int(_USABLE_SHARE * allowed_nbytes())
        self.live_nbytes = 0
        self._spare: list[Bytes] = []

    @property
    def spare_nbytes(self) -> int:
        return sum(buffer.size for buffer in self._spare)

    def allocate(self, nbytes: int) -> Bytes:
        # Linux would grant the request, and kill the daemon when the pages are touched.
        if self.live_nbytes + nbytes > self._limit:
            raise OutOfMemory(
                f"{nbytes} bytes do not fit in host_memory_limit: {self.live_nbytes} of {self._limit} in use"
            )
        buffer = self._reuse(nbytes) if nbytes >= _POOLED_FROM_NBYTES else np.empty(nbytes, np.uint8)
        self.live_nbytes += nbytes
        return buffer

    def _reuse(self, nbytes: int) -> Bytes:
        for index, buffer in enumerate(self._spare):
            if buffer.size == nbytes:
                return self._spare.pop(index)
        # What is spare never adds to the peak: as much is given back as is now taken.
        wanted = nbytes
        while self._spare and wanted > 0:
            wanted -= self._spare.pop(0).size
        return aligned(nbytes)

    def free(self, buffer: Bytes) -> None:
        self.live_nbytes -= buffer.size
        if buffer.size >= _POOLED_FROM_NBYTES:
            self._spare.append(buffer)
            del self._spare[:-_MAX_POOLED_BUFFERS]

    def trim(self) -> None:
        self._spare.clear()
