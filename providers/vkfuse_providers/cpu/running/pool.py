"""Worker processes, for work that could not be stopped on a thread, holds the GIL, or may crash.

Arrays are copied through a socket. Shared memory has no huge pages on most machines, and touching it costs more.
"""

import contextlib
import mmap
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from vkfuse_plan.errors import Error
from vkfuse_providers.cpu.memory import Bytes
from vkfuse_providers.cpu.turns import NOTICE_S, Turns, checkpoint
from vkfuse_providers.helper_process import Channel, HelperProcess
from vkfuse_providers.spec import Stoppable
from vkfuse_settings import Settings
from vkfuse_settings.processes import describe_ending

# How often a worker's memory is read, while each has a core.
_WATCH_S = 0.005
# About as long as a worker takes to start.
_PATIENCE_S = 0.25
_NICENESS = 5
_IDLE_S = 5.0
# What a worker may keep between groups, uncounted: at most this, and this share of the memory limit.
_KEPT_NBYTES, _KEPT_SHARE = 64 << 20, 1 / 32


class _Worker(HelperProcess):
    def __init__(self, kept_nbytes: int) -> None:
        # Or glibc gives a group's memory back, and the next one spends a third of its time touching fresh pages.
        malloc = {"MALLOC_MMAP_THRESHOLD_": str(kept_nbytes // 2), "MALLOC_TRIM_THRESHOLD_": str(kept_nbytes)}
        try:
            super().__init__("vkfuse_providers.cpu.worker", str(os.getpid()), env=os.environ | malloc)
        except OSError as error:
            raise Error(f"the daemon could not start a worker process: {error}") from None
        # The event loop and short groups get a core first. A sandbox may not allow it.
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.process.pid, os.nice(0) + _NICENESS)
        self.end.setblocking(False)
        self.is_ready = False
        self.idle_since = 0.0

    @property
    def private_nbytes(self) -> int:
        if self.process.returncode is not None:
            return 0
        _, resident, shared, *_ = Path(f"/proc/{self.process.pid}/statm").read_bytes().split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)


def _ending(status: int) -> Exception:
    if status == -signal.SIGKILL:
        return Error("the worker process that ran this was killed, perhaps for lack of memory on the machine")
    return Error(f"the worker process that ran this {describe_ending(status)}: the daemon's log may say more")


class Workers:
    """`run` blocks, so each group calls it on a thread of its own. The kernel shares the cores out among workers."""

    def __init__(self, settings: Settings, cores: int, limit_nbytes: int) -> None:
        self._settings = settings
        self._cores = cores
        self._kept_nbytes = min(_KEPT_NBYTES, int(_KEPT_SHARE * limit_nbytes))
        # BLAS's threads spin while they wait for each other. Several sets at once take many times as long as in turn.
        self._all_cores = Turns(1)
        self._changed = threading.Condition()
        self._idle: list[_Worker] = []
        self._queue: deque[Stoppable] = deque()
        self._moved_at = 0.0
        self.busy_count = 0

    @property
    def count(self) -> int:
        return self.busy_count + len(self._idle)

    def _take(self, work: Stoppable) -> _Worker | None:
        """None where a new one is to start: while cores are free, or if no group has ended for a while."""
        with self._changed:
            if not self._queue:
                self._moved_at = time.monotonic()
            self._queue.append(work)
            try:
                while True:
                    left_s = self._moved_at + _PATIENCE_S - time.monotonic()
                    if self._queue[0] is work and (self._idle or self.busy_count < self._cores or left_s <= 0):
                        break
                    self._changed.wait(left_s if self._queue[0] is work else NOTICE_S)
                    work.raise_if_stopped()
            finally:
                self._queue.remove(work)
                self._changed.notify_all()
            self.busy_count += 1
            self._moved_at = time.monotonic()
            return self._idle.pop() if self._idle else None

    @contextlib.contextmanager
    def _lent(self, work: Stoppable) -> Iterator[_Worker]:
        worker, done = self._take(work), []
        try:
            if worker is not None and worker.process.poll() is not None:
                worker.end_now()
                worker = None
            yield (worker := worker or _Worker(self._kept_nbytes))
            worker.idle_since, done = time.monotonic(), [worker]
        except BaseException as error:
            status = None if worker is None else worker.end_now()
            if status is not None and isinstance(error, ConnectionError):
                raise _ending(status) from None
            raise
        finally:
            with self._changed:
                self.busy_count -= 1
                self._idle += done
                self._changed.notify_all()
        self._retire(lambda each: time.monotonic() - each.idle_since > _IDLE_S)

    def _retire(self, is_spare: Callable[[_Worker], bool]) -> None:
        with self._changed:
            spare = list(filter(is_spare, self._idle))
            self._idle = [each for each in self._idle if each not in spare]
        for worker in spare:
            worker.end_now()

    def run(
        self,
        work: Stoppable,
        job: object,
        inputs: Iterable[memoryview],
        outputs: Sequence[Bytes],
        takes: Callable[[int], None],
        *,
        needs_all_cores: bool,
    ) -> None:
        """`takes` is told by how much the worker has grown. The worker ends if that raises, or `work` is stopped."""
        with self._lent(work) as worker, contextlib.ExitStack() as turns:
            polled, base_nbytes, watch_at = select.poll(), None, time.monotonic() + _WATCH_S

            def wait(event: int) -> None:
                nonlocal watch_at
                work.raise_if_stopped()
                checkpoint()
                pause_s = min(_WATCH_S * max(1, self.busy_count / self._cores), NOTICE_S)
                if base_nbytes is not None and (now := time.monotonic()) >= watch_at:
                    takes(worker.private_nbytes - base_nbytes)
                    watch_at = now + pause_s
                polled.register(worker.end, event)
                polled.poll(1000 * pause_s)

            channel = Channel(worker.end, wait)
            if not worker.is_ready:
                channel.send(self._settings)
                worker.is_ready = channel.receive()
            if needs_all_cores:
                turns.enter_context(self._all_cores.taken_by(work, is_long=True, pause=worker.paused))
            base_nbytes = worker.private_nbytes
            channel.send(job)
            for piece in inputs:
                channel.write(piece)
            failure, trace = channel.receive()
            for output in () if failure else outputs:
                channel.read_into(output.data)
        if failure:
            (error := failure.exception()).add_note(f"In the worker process:\n{trace}")
            raise error

    def trim(self) -> None:
        """One is kept unless it has grown large, so that a call after a pause need not wait for a start."""
        self._retire(lambda each: each is not self._idle[-1] or each.private_nbytes > _KEPT_NBYTES)

    def close(self) -> None:
        self._retire(lambda _: True)
