"""How a provider takes its time without holding up the daemon's one event loop.

Whatever might take long returns `Steps`, usually as a generator: it yields None to let other clients have a turn, or a
future to be resumed once that is done.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeAlias


class Latch:
    """A light future without a value, for work that ends on the daemon's own thread."""

    __slots__ = ("_callbacks",)

    def __init__(self) -> None:
        self._callbacks: list[Callable[[Latch], object]] | None = []

    def done(self) -> bool:
        return self._callbacks is None

    def add_done_callback(self, callback: Callable[["Latch"], object]) -> None:
        if self._callbacks is None:
            callback(self)
        else:
            self._callbacks.append(callback)

    def open(self) -> None:
        callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            callback(self)


class Verdict(Latch):
    """The steps of a check may return one in place of waiting. It opens once `error` says what the check found.

    Work that depends on the check goes on meanwhile, so it must be safe on any values. Clients wait for it to read.
    """

    __slots__ = ("error",)

    def __init__(self) -> None:
        super().__init__()
        self.error: Exception | None = None


class Stoppable(Future[Any]):
    """The future of one client's long work. If that client goes, the daemon calls `stop`, and waits for the future."""

    is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True

    def raise_if_stopped(self) -> None:
        """For the work to call now and then."""
        if self.is_stopped:
            raise CancelledError


Awaited: TypeAlias = Future[Any] | Latch
Steps: TypeAlias = Iterable[Awaited | None]
