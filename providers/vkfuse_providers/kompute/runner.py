"""Running kp's sequences on a thread, without the GIL.

kp's binding cannot start a recorded sequence without waiting for it, and never releases the GIL. Kompute itself has
`evalAsync` and `evalAwait`, and the binding's library exports them, so they are called there.
"""

import ctypes
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import kp

log = logging.getLogger("vkfuse")

# kp::Sequence::evalAsync() and kp::Sequence::evalAwait(uint64_t)
_START, _AWAIT = "_ZN2kp8Sequence9evalAsyncEv", "_ZN2kp8Sequence9evalAwaitEm"
_FOREVER = (1 << 64) - 1


class _Counts(ctypes.Structure):
    _fields_ = (("functions", ctypes.c_void_p), ("owners", ctypes.c_int))


class _SharedPointer(ctypes.Structure):
    """libstdc++'s. The padding makes ctypes expect it in memory, where C++ returns it."""

    _fields_ = (("target", ctypes.c_void_p), ("counts", ctypes.POINTER(_Counts)), ("padding", ctypes.c_void_p))


def _call(method: Any, sequence: Any, *arguments: int) -> None:
    # pybind11 keeps the address of the C++ object just after Python's header.
    this = ctypes.c_void_p.from_address(id(sequence) + object.__basicsize__)
    # Each method returns one more owner of the sequence. `sequence` is another, and only this thread counts them.
    method(this, *map(ctypes.c_uint64, arguments)).counts.contents.owners -= 1


class Runner:
    """Calls take effect in their order. Making a sequence's fence and destroying it each take a quarter millisecond."""

    def __init__(self, *, is_async: bool) -> None:
        library = ctypes.CDLL(kp.__file__)
        self.is_async = is_async and hasattr(library, _START) and hasattr(library, _AWAIT)
        if self.is_async:
            self._start, self._await = library[_START], library[_AWAIT]
            self._start.restype = self._await.restype = _SharedPointer
        elif is_async:
            log.warning(
                "this build of kp hides evalAsync, so every submission stops the daemon: scripts/run builds one"
            )
        self._thread = ThreadPoolExecutor(1, "vkfuse-kp")

    def start(self, sequence: Any) -> Future[Any]:
        """Its last run must have been handed to `finish`."""
        return (
            self._thread.submit(_call, self._start, sequence) if self.is_async else self._thread.submit(sequence.eval)
        )

    def finish(self, sequence: Any) -> Future[Any]:
        return (
            self._thread.submit(_call, self._await, sequence, _FOREVER) if self.is_async else self._thread.submit(int)
        )

    def settle(self) -> None:
        self._thread.submit(int).result()

    def close(self) -> None:
        self._thread.shutdown()
