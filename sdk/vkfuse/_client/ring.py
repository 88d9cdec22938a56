"""The segment that ordinary arrays are copied through. Any thread may take room in it, and needs no lock."""

import math
import time
import weakref

from vkfuse._client.lanes import Lane
from vkfuse._client.replies import Expected, Replies
from vkfuse._client.segment import Segment
from vkfuse_plan.limits import SEGMENT_NBYTES
from vkfuse_plan.wire.messages import Span

_ALIGNMENT = 256


class Departure:
    """Stands for the next request, and gets its serial when that is sent."""

    serial: float = math.inf


class Place:
    """Bytes that are busy while someone has their `Room`, and until the request that names them is done."""

    __slots__ = ("departure", "end", "lane", "receipt", "room", "start", "taken_at")

    def __init__(self, start: int, nbytes: int, lane: Lane) -> None:
        self.start, self.end = start, start + -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        # Only the number: a lane may have a room, which must go when its thread or task does.
        self.lane, self.taken_at = lane.number, time.monotonic()
        self.room: weakref.ref[Room] | None = None
        self.departure: Departure | None = None
        # That request's reply, if it has one.
        self.receipt: Expected | None = None

    @property
    def is_held(self) -> bool:
        return (room := self.room) is not None and room() is not None


class Room:
    __slots__ = ("__weakref__", "bytes", "place", "span")

    def __init__(self, place: Place, memory: memoryview) -> None:
        self.place, self.bytes, self.span = place, memory, Span(place.start, len(memory))
        place.room = weakref.ref(self)

    def leave(self) -> None:
        """Dropping it does the same, but a traceback may keep it."""
        self.place.room = None


class Ring:
    def __init__(self, replies: Replies) -> None:
        self.segment = Segment.create(SEGMENT_NBYTES)
        self._bytes = memoryview(self.segment)
        self._replies = replies
        # Those that may be busy, by start, and how far the daemon had come when the others were left out.
        self._places: tuple[Place, ...] = ()
        self._progress = replies.progress

    def _is_busy(self, place: Place) -> bool:
        return place.is_held or (place.departure is not None and not self._replies.is_done(place.departure.serial))

    def take(self, nbytes: int, lane: Lane) -> Room | None:
        """The first room that is free."""
        while True:
            busy = before = self._places
            index, start = len(busy), busy[-1].end if busy else 0
            if self._progress is not self._replies.progress or start + nbytes > SEGMENT_NBYTES:
                self._progress = self._replies.progress
                busy, index, start = tuple(filter(self._is_busy, before)), 0, 0
                for place in busy:
                    if place.start - start >= nbytes:
                        break
                    index, start = index + 1, place.end
                if start + nbytes > SEGMENT_NBYTES:
                    return None
            room = Room(Place(start, nbytes, lane), self._bytes[start : start + nbytes])
            after = (*busy[:index], room.place, *busy[index:])
            if self._places is before:  # nothing is allocated from here on, so no destructor lets another thread in
                self._places = after
                return room

    @property
    def last_taken_at(self) -> float:
        return max([each.taken_at for each in self._places], default=math.inf)

    def oldest(self, lane: Lane) -> Place | None:
        """Of the places that are busy only until a request of this lane is done."""
        own = [each for each in self._places if each.lane == lane.number and not each.is_held and self._is_busy(each)]
        return min(own, key=lambda each: each.departure.serial if each.departure else 0, default=None)
