"""Names for what this process holds in the daemon, given back when they are dropped."""

import itertools
import queue
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, final

from vkfuse_plan.attributes import Source
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout

# From an array to a view of it: a layout, or "real" or "imag".
Step: TypeAlias = Layout | str


class Origin(NamedTuple):
    """Leaf number `leaf` of one value of a user's name, and the way from there."""

    owner: int
    name: str
    version: str
    leaf: int
    steps: tuple[Step, ...] = ()


class Lease:
    """The arrays held in one daemon. It outlives a fork, and ends when that daemon is lost."""

    def __init__(self, loss: str = "was only in a daemon that has gone") -> None:
        # What became of its arrays, if they are not the session's.
        self.loss = loss
        self.ids = itertools.count()
        self.live_count = 0
        self.dropped: list[int] = []
        # Not empty while the background thread has work coming.
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        # Not empty while it is to cut its usual pause short.
        self.haste: queue.SimpleQueue[None] = queue.SimpleQueue()
        # What the background thread is to do besides giving names back.
        self.chore: Callable[[], None] | None = None

    def rouse(self) -> None:
        if self.wake.empty():
            self.wake.put(None)

    def hasten(self) -> None:
        if self.haste.empty():
            self.haste.put(None)
        self.rouse()


# No daemon holds these: they are NumPy's small arrays as arguments of jitted calls, and travel with their runs.
ARGUMENTS = Lease()


@final
class Handle(Source):
    """One array or segment in the daemon, released when the last reference to it goes."""

    __slots__ = ("abandoned", "id", "lease", "origins", "owner", "values", "was_waited_for")

    def __init__(self, lease: Lease) -> None:
        self.id = next(lease.ids)
        # The user's array, while there is one. Without it, only lazy graphs keep the data resident.
        self.owner: weakref.ref[Any] | None = None
        # Where on disk it can be found again after a restart.
        self.origins: tuple[Origin, ...] = ()
        # The values of an array that is only in this process, which are uploaded when a plan first needs them.
        self.values: Any = None
        # Whether a run has been held back in case this was about to be dropped.
        self.was_waited_for = False
        # What a read that timed out or was cancelled has left for the next.
        self.abandoned: Any = None
        self.lease = lease
        lease.live_count += 1

    def __del__(self) -> None:
        # This runs at any point in any thread, so it takes no lock.
        lease: Lease | None = getattr(self, "lease", None)
        if lease is None or lease is ARGUMENTS:  # without one, Ctrl-C struck before __init__ had run
            return
        lease.live_count -= 1
        lease.dropped.append(self.id)
        if lease.wake.empty():
            lease.wake.put(None)


def handle_of(resident: Node) -> Handle:
    assert type(resident.attr) is Handle
    return resident.attr
