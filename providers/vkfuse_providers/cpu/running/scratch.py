"""The memory that running groups need beside their arrays. It counts against the same limit."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.cpu.memory import HostMemory, HostPromise
from vkfuse_providers.cpu.turns import NOTICE_S
from vkfuse_providers.spec import Stoppable

# Less than this is not counted, so that a daemon that is full can still run small groups.
UNCOUNTED_NBYTES = 4 << 20
# A group goes ahead of one that waits for this many times as much, unless only such groups are in that one's way.
_OVERTAKING = 4


class Crowded(Exception):
    """There would be room for this much, but for the scratch of other groups."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Scratch:
    """For the threads that run groups, since it waits."""

    def __init__(self, memory: HostMemory) -> None:
        self._memory = memory
        self._changed = threading.Condition()
        # What each group that waits has asked for, in the order of arrival.
        self._queue: dict[Stoppable, int] = {}
        # What each running group took when it went ahead of one.
        self._ahead: dict[Stoppable, int] = {}

    @property
    def room_nbytes(self) -> int:
        """The most that one group could have."""
        return self._memory.limit_nbytes - self._memory.live_nbytes + self._memory.drawn_nbytes

    def promise(self, nbytes: int) -> HostPromise:
        """For the event loop, which has queued for the room first."""
        return HostPromise(self._memory, nbytes, self._wake)

    def _wake(self) -> None:
        if self._queue:
            with self._changed:
                self._changed.notify_all()

    def _check(self, nbytes: int) -> None:
        if nbytes > (room_nbytes := self.room_nbytes):
            raise OutOfMemory(
                f"{nbytes} bytes of working memory do not fit in host_memory_limit: "
                f"arrays leave {max(room_nbytes, 0)} of {self._memory.limit_nbytes}"
            )

    def _may_have(self, nbytes: int, work: Stoppable) -> bool:
        first, first_nbytes = next(iter(self._queue.items()))
        room_nbytes = self._memory.room_nbytes
        may_overtake = _OVERTAKING * nbytes <= first_nbytes and first_nbytes > room_nbytes + sum(self._ahead.values())
        return nbytes <= room_nbytes and (work is first or may_overtake)

    def _wait_for(self, nbytes: int, work: Stoppable) -> None:
        self._queue[work] = nbytes
        try:
            self._check(nbytes)
            while not self._may_have(nbytes, work):
                self._changed.wait(NOTICE_S)
                work.raise_if_stopped()
                self._check(nbytes)
            if work is not next(iter(self._queue)):
                self._ahead[work] = nbytes
        finally:
            del self._queue[work]
            self._changed.notify_all()

    @contextlib.contextmanager
    def reserved(self, nbytes: int, work: Stoppable) -> Iterator[Callable[[int], None]]:
        """Waits for other groups to give theirs back. Raises OutOfMemory if that is no help.

        It gives a function that is told what the group really takes. That never waits, but may raise Crowded too.
        """
        held_nbytes = 0

        def grow_to(total_nbytes: int) -> None:
            nonlocal held_nbytes
            if total_nbytes > max(held_nbytes, UNCOUNTED_NBYTES):
                with self._changed:
                    self._check(total_nbytes)
                    if total_nbytes - held_nbytes > self._memory.room_nbytes:
                        raise Crowded(total_nbytes)
                    self._memory.add_scratch(total_nbytes - held_nbytes)
                    held_nbytes = total_nbytes

        if nbytes > UNCOUNTED_NBYTES:
            with self._changed:
                self._wait_for(nbytes, work)
                self._memory.add_scratch(held_nbytes := nbytes)
        try:
            yield grow_to
        finally:
            if held_nbytes:
                with self._changed:
                    self._memory.add_scratch(-held_nbytes)
                    self._ahead.pop(work, None)
                    self._changed.notify_all()
