"""Threads that build kernels: plans take turns at them, and a build that nobody waits for any more is stopped."""

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor

from vkfuse_providers.spec import Stoppable


class Build(Future[None]):
    """Its work may have to stop at any time, and then raises."""

    def __init__(self, work: Callable[["Build"], None]) -> None:
        super().__init__()
        self._work: Callable[[Build], None] | None = work
        self._lock = threading.Lock()
        self._interrupt: Callable[[], object] | None = None
        self.waiter_count = 0
        self.is_stopped = False

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            self._raise_if_stopped()
            assert work is not None
            work(self)
        except Exception as error:  # noqa: BLE001 - those who wait raise it
            self.set_exception(error)
        else:
            self.set_result(None)

    def _raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise CancelledError

    @contextlib.contextmanager
    def stopped_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """For a part of the work that `interrupt` can end from another thread."""
        with self._lock:
            self._raise_if_stopped()
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None

    def leave(self) -> None:
        """One of those who wait does so no more."""
        self.waiter_count -= 1
        if not self.waiter_count:
            self.abandon()

    def abandon(self) -> None:
        with self._lock:
            self.is_stopped = True
            if self._interrupt is not None:
                self._interrupt()


class Wait(Stoppable):
    """One client's wait for a build that others may want too. Stopping it ends only the wait."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        build.add_done_callback(lambda _: self._end(build.exception()))

    def _end(self, error: BaseException | None) -> None:
        with contextlib.suppress(InvalidStateError):
            if error is None:
                self.set_result(None)
            else:
                self.set_exception(error)

    def stop(self) -> None:
        self._end(CancelledError())


class Builders:
    def __init__(self) -> None:
        # glslang links all files of one call into one shader, so several are compiled side by side.
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "vkfuse-compile")
        self._waiting: queue.PriorityQueue[tuple[int, int, Build]] = queue.PriorityQueue()
        self._numbers = itertools.count()
        self._round = 0
        self._running: set[Build] = set()

    def start(self, build: Build, place: int) -> None:
        """`place` is the build's among those of its plan. A round has one build of each plan."""
        self._waiting.put((self._round + place, next(self._numbers), build))
        self._pool.submit(self._run_next)

    def _run_next(self) -> None:
        self._round, _, build = self._waiting.get()
        self._running.add(build)
        build.run()
        self._running.remove(build)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for build in self._running.copy():
            build.abandon()
        self._pool.shutdown()
