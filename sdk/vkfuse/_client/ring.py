"""The segment that ordinary arrays are copied through."""

from collections import deque

from vkfuse._client.segment import Segment
from vkfuse_plan.limits import SEGMENT_NBYTES
from vkfuse_plan.wire.messages import Span

_ALIGNMENT = 256


class Ring:
    def __init__(self) -> None:
        self.segment = Segment.create(SEGMENT_NBYTES)
        self._bytes = memoryview(self.segment)
        # What the daemon may still touch, oldest first: (the serial of the request that names it, start, end).
        self._busy: deque[tuple[int, int, int]] = deque()

    def is_empty(self, settled: int) -> bool:
        while self._busy and self._busy[0][0] <= settled:
            self._busy.popleft()
        return not self._busy

    def take(self, nbytes: int, serial: int, settled: int) -> Span | None:
        """Room for request `serial`, given that those up to `settled` are done. None if there is none yet."""
        busy, start = self._busy, 0
        if not self.is_empty(settled):
            tail, head = busy[0][1], busy[-1][2]
            if head > tail and head + nbytes > SEGMENT_NBYTES:
                head = 0
            if head <= tail < head + nbytes:
                return None
            start = head
        busy.append((serial, start, start + -(-nbytes // _ALIGNMENT) * _ALIGNMENT))
        return Span(start, nbytes)

    def keep_until(self, serial: int) -> None:
        """The span that was taken last went with this request, or an earlier one."""
        self._busy[-1] = (serial, *self._busy[-1][1:])

    @property
    def oldest_serial(self) -> int:
        return self._busy[0][0]

    def __getitem__(self, span: Span) -> memoryview:
        return self._bytes[span.offset : span.offset + span.nbytes]
