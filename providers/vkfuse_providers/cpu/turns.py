"""Running groups on threads, where long ones take turns at the cores and any can be stopped between two blocks."""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from vkfuse_plan.errors import drop_frames
from vkfuse_plan.limits import MAX_CLIENTS
from vkfuse_providers.spec import Stoppable

# What is entered for as long as a group has to wait for its turn.
Pause: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]

TURN_S = 0.02
# How soon a thread that is waiting notices that its work was stopped.
NOTICE_S = 0.2
_NEW_GROUPS_PER_CORE = 4


class _Current(threading.local):
    # The work that this thread does or helps with, and its place in the turns unless it only helps.
    work: Stoppable | None = None
    place: "_Place | None" = None


current = _Current()


def checkpoint() -> None:
    """Kernels call this between blocks. It raises if the work was stopped, and may wait for its next turn."""
    if (work := current.work) is not None:
        work.raise_if_stopped()
        if (place := current.place) is not None and time.monotonic() - place.since > TURN_S:
            place.wait_for_turn(work)


class _Cores:
    """Gives each free core to the waiting group that has had the least time."""

    def __init__(self, count: int) -> None:
        self._lock = threading.Lock()
        self._count = self._free_count = count
        self._waiting: list[tuple[float, int, threading.Event]] = []
        self._arrivals = itertools.count()
        # The time that a newcomer counts as having had, so that it neither waits for the others nor keeps them out.
        self.level_s = 0.0

    def _hand_out(self) -> None:
        while self._free_count and self._waiting:
            had_s, _, granted = heapq.heappop(self._waiting)
            self._free_count, self.level_s = self._free_count - 1, max(self.level_s, had_s)
            granted.set()

    def take(self, had_s: float, work: Stoppable, pause: Pause, *, gives_one_back: bool) -> None:
        """If it raises, the caller has no core."""
        entry = had_s, next(self._arrivals), threading.Event()
        with self._lock:
            heapq.heappush(self._waiting, entry)
            self._free_count += gives_one_back
            self._hand_out()
        with contextlib.nullcontext() if entry[2].is_set() else pause():
            while not entry[2].wait(NOTICE_S):
                with self._lock:
                    if work.is_stopped and entry in self._waiting:
                        self._waiting.remove(entry)
                        heapq.heapify(self._waiting)
                        work.raise_if_stopped()

    def give_back(self, turn_s: float) -> None:
        with self._lock:
            # Or a stream of groups that each end in their first turn would keep out those that need a second.
            self.level_s += turn_s / (len(self._waiting) + self._count - self._free_count)
            self._free_count += 1
            self._hand_out()


class _Place:
    """One group's standing with the cores. `leave_newcomers` ends the first turn, which needs no core."""

    def __init__(self, cores: _Cores, leave_newcomers: Callable[[], object], pause: Pause) -> None:
        self._cores = cores
        self._pause = pause
        self._leave_newcomers = leave_newcomers
        self._had_s = 0.0
        self.has_core = False
        self.since = time.monotonic()

    def wait_for_turn(self, work: Stoppable) -> None:
        self._leave_newcomers()
        had_core, self.has_core = self.has_core, False
        self._had_s = self._had_s + time.monotonic() - self.since if had_core else self._cores.level_s
        self._cores.take(self._had_s, work, self._pause, gives_one_back=had_core)
        self.has_core, self.since = True, time.monotonic()


class Turns:
    def __init__(self, cores: int) -> None:
        self._cores = _Cores(cores)
        # More than cores, so that a short group need not wait. Not all, since the loop competes with them for the GIL.
        self._newcomers = threading.Semaphore(_NEW_GROUPS_PER_CORE * cores)
        # A client runs one group at a time, and a thread is made only when none is idle.
        self.threads = ThreadPoolExecutor(MAX_CLIENTS, "vkfuse-group")
        self._unfinished: set[Stoppable] = set()

    def start(self, function: Callable[[Stoppable], object]) -> Stoppable:
        """Calls `function` on a thread, with the future that this returns."""

        def run() -> None:
            try:
                function(work)
            except BaseException as error:  # noqa: BLE001 - the future carries it
                # Its frames hold the future and the arrays: a cycle, which would keep gigabytes until a collection.
                drop_frames(error, "On its thread")
                work.set_exception(error)
            else:
                work.set_result(None)
            finally:
                self._unfinished.remove(work)

        self._unfinished.add(work := Stoppable())
        self.threads.submit(run)
        return work

    @contextlib.contextmanager
    def taken_by(self, work: Stoppable, *, is_long: bool, pause: Pause = contextlib.nullcontext) -> Iterator[None]:
        """Inside, `checkpoint` is for `work`. Work that is known to be long waits for a turn from the start."""
        with contextlib.ExitStack() as first_turn:
            if not is_long:
                first_turn.enter_context(self._newcomers)
            place = _Place(self._cores, first_turn.close, pause)
            current.work, current.place = work, place
            try:
                if is_long:
                    place.wait_for_turn(work)
                yield
            finally:
                current.work = current.place = None
                if place.has_core:
                    self._cores.give_back(time.monotonic() - place.since)

    def close(self) -> None:
        for work in self._unfinished.copy():
            work.stop()
        self.threads.shutdown()
