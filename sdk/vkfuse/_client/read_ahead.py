"""A jitted function whose result is read at once, call after call, gets that read sent along with the call."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from vkfuse._client import lanes, transfers
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Handle, Lease
from vkfuse._client.replies import Expected
from vkfuse._client.ring import Room
from vkfuse_plan.limits import INLINE_NBYTES
from vkfuse_plan.wire.messages import Read

# A wrong guess costs a transfer, and makes the next call wait for this one's result.
_LEAST_STREAK = 2
_MAX_NBYTES = 4 << 20


class Habit:
    """Which of a function's results has been read at once, in how many calls in a row."""

    place = streak = 0


class Call:
    """A lane's last request. If a read went with it, `expected` brings the bytes or says that they are in `room`."""

    __slots__ = ("connection", "expected", "habit", "ids", "lease", "place", "room", "streak")

    def __init__(self, connection: Connection, lease: Lease, habit: Habit, ids: Sequence[int]) -> None:
        self.connection, self.lease, self.habit, self.ids = connection, lease, habit, ids
        self.place, self.streak, habit.streak = habit.place, habit.streak, 0
        self.expected: Expected | None = None
        self.room: Room | None = None

    def send(self, sizes: Sequence[int]) -> None:
        """The outbox ends in its run, whose results have these numbers of bytes. The caller has the lock."""
        connection, place = self.connection, self.place
        nbytes = sizes[place] if self.streak >= _LEAST_STREAK and place < len(sizes) else 0
        if 0 < nbytes <= INLINE_NBYTES:
            self.expected = connection.request(Read(self.ids[place], 0, nbytes))
        elif 0 < nbytes <= _MAX_NBYTES and (room := connection.ring.take(nbytes, connection.lane)) is not None:
            self.room, self.expected = room, connection.request(Read(self.ids[place], 0, room.span), place=room.place)
        else:
            connection.post()
        connection.lane.last_call = self

    def fill(self, out: NDArray[Any]) -> None:
        """Once `expected` is settled."""
        assert self.expected is not None
        answer = self.expected.answer()
        if self.room is None:
            transfers.fill(out, answer)
        else:
            transfers.bytes_of(out)[:] = self.room.bytes


def claim(handle: Handle) -> Call | None:
    """For an array that is about to be read: the call that has asked for it already."""
    lane = lanes.current()
    call: Call | None = lane.last_call
    lane.last_call = None
    if call is None or call.lease is not handle.lease or handle.id not in call.ids:
        return None
    if call.connection.replies.loss is not None:  # as in a child, whose lease is its parent's
        return None
    place, habit = call.ids.index(handle.id), call.habit
    habit.place, habit.streak = place, call.streak + 1 if place == call.place else 1
    return call if place == call.place and call.expected is not None else None
