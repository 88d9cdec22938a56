"""Host buffers. Large ones are reused, since touching fresh pages costs more than most arithmetic on them."""

import threading
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.errors import OutOfMemory
from vkfuse_settings import Settings
from vkfuse_settings.cgroups import allowed_nbytes

Bytes: TypeAlias = NDArray[np.uint8]

_POOLED_FROM_NBYTES = 256 << 10
# Arrays may reach this far into what scratch has taken, so that one large group cannot fail all small calls.
_BESIDE_SCRATCH_NBYTES = 16 << 20
_LINE_NBYTES = 64
_MAX_POOLED_BUFFERS = 8
_USABLE_SHARE = 0.8


def aligned(nbytes: int) -> Bytes:
    """At the start of a cache line. NumPy's own arrays are not, and then every wide load straddles two."""
    whole = np.empty(nbytes + _LINE_NBYTES, np.uint8)
    start = -whole.ctypes.data % _LINE_NBYTES
    return whole[start : start + nbytes]


class HostPromise:
    """It is as scratch to everyone else: they wait for it, but for the little that may reach into scratch."""

    def __init__(self, memory: "HostMemory", nbytes: int, on_end: Callable[[], None]) -> None:
        memory.check_room(nbytes)
        self._memory, self._on_end = memory, on_end
        self._most_nbytes = self.left_nbytes = nbytes
        memory.promised_nbytes += nbytes

    def draw(self, is_drawing: bool, /) -> None:
        self._memory.drawing = self if is_drawing else None

    def add(self, nbytes: int) -> None:
        nbytes = min(nbytes, self._most_nbytes - self.left_nbytes)
        self.left_nbytes += nbytes
        self._memory.promised_nbytes += nbytes
        self._memory.drawn_nbytes -= nbytes

    def end(self) -> None:
        self._memory.promised_nbytes -= self.left_nbytes
        self._memory.drawn_nbytes -= self._most_nbytes - self.left_nbytes
        self._on_end()


class HostMemory:
    """The event loop allocates and frees. The threads that run groups add their scratch."""

    def __init__(self, settings: Settings) -> None:
        usable_nbytes = int(_USABLE_SHARE * allowed_nbytes())
        self._own_limit_nbytes = self.limit_nbytes = settings.host_memory_limit or usable_nbytes
        # For this and a device that shares the machine's memory, together.
        self._joint_limit_nbytes = max(usable_nbytes, (settings.host_memory_limit or 0) + (settings.memory_limit or 0))
        self.live_nbytes = self.scratch_nbytes = 0
        # What is left of all promises, and what their runs have of the live bytes.
        self.promised_nbytes = self.drawn_nbytes = 0
        # That of the run whose turn it is.
        self.drawing: HostPromise | None = None
        self._spare: list[Bytes] = []
        self._spare_lock = threading.Lock()

    @property
    def spare_nbytes(self) -> int:
        with self._spare_lock:
            return sum(buffer.size for buffer in self._spare)

    @property
    def busy_nbytes(self) -> int:
        """What running work will give back, or turn into arrays."""
        return self.scratch_nbytes + self.promised_nbytes

    @property
    def room_nbytes(self) -> int:
        return self.limit_nbytes - self.live_nbytes - self.busy_nbytes

    def check_room(self, nbytes: int) -> None:
        # Linux would grant the request, and kill the daemon when the pages are touched.
        if self.live_nbytes - self.drawn_nbytes + nbytes > self.limit_nbytes or (
            nbytes >= _POOLED_FROM_NBYTES and nbytes > self.room_nbytes + _BESIDE_SCRATCH_NBYTES
        ):
            raise self._refusal(nbytes)

    def allocate(self, nbytes: int) -> Bytes:
        if self.drawing is not None and nbytes <= self.drawing.left_nbytes:
            self.drawing.add(-nbytes)
        elif nbytes >= _POOLED_FROM_NBYTES or self.live_nbytes + nbytes > self.limit_nbytes:
            self.check_room(nbytes)
        buffer = np.empty(nbytes, np.uint8) if nbytes < _POOLED_FROM_NBYTES else self._reuse(nbytes)
        self.live_nbytes += nbytes
        return buffer

    def _refusal(self, nbytes: int) -> OutOfMemory:
        used = f"{self.live_nbytes + self.busy_nbytes} of {self.limit_nbytes} in use"
        running = f", {self.busy_nbytes} of them by work that is running" if self.busy_nbytes else ""
        shared = "; the GPU has the rest of the machine's memory" * (self.limit_nbytes < self._own_limit_nbytes)
        return OutOfMemory(f"{nbytes} bytes do not fit in host_memory_limit: {used}{running}{shared}")

    def _reuse(self, nbytes: int) -> Bytes:
        with self._spare_lock:
            for index, buffer in enumerate(self._spare):
                if buffer.size == nbytes:
                    return self._spare.pop(index)
        # What is spare never adds to the peak: as much is given back as is now taken.
        self._give_back(nbytes)
        return aligned(nbytes)

    def _give_back(self, nbytes: int) -> None:
        with self._spare_lock:
            while self._spare and nbytes > 0:
                nbytes -= self._spare.pop(0).size

    def add_scratch(self, nbytes: int) -> None:
        """Callers take turns."""
        self.scratch_nbytes += nbytes
        self._give_back(self.spare_nbytes - self.room_nbytes)

    def device_room_nbytes(self) -> int:
        return self._joint_limit_nbytes - self.live_nbytes - self.busy_nbytes

    def note_device(self, nbytes: int) -> None:
        self.limit_nbytes = min(self._own_limit_nbytes, self._joint_limit_nbytes - nbytes)
        self._give_back(self.spare_nbytes - self.room_nbytes)

    def free(self, buffer: Bytes) -> None:
        self.live_nbytes -= buffer.size
        if self.drawing is not None:
            self.drawing.add(buffer.size)
        if buffer.size >= _POOLED_FROM_NBYTES:
            with self._spare_lock:
                self._spare.append(buffer)
                del self._spare[:-_MAX_POOLED_BUFFERS]

    def trim(self) -> None:
        self._give_back(self.spare_nbytes)
