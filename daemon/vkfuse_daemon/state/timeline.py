"""Where the daemon's time went: totals by stage, and the latest spans."""

import time
from collections import deque

from vkfuse_daemon.state.lane import Lane, Mark

_MAX_SPANS = 1 << 13


class Timeline:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("compile", "upload", "compute", "download", "migrate", "store"), 0.0)
        self._spans: deque[tuple[int, int, str, str, float, float]] = deque(maxlen=_MAX_SPANS)

    def add(self, lane: Lane, stage: str, mark: Mark, label: str = "") -> None:
        """The time since `mark`. Waits for a turn or for the device are part of the span, but not of the total."""
        now, (began, origin) = time.monotonic(), mark
        self.seconds[stage] += now - began - (lane.clock_origin - origin)
        self._spans.append((lane.client.uid, lane.client.link.pid, stage, label, began, now))

    def spans(self, uid: int) -> list[tuple[int, str, str, float, float]]:
        """The pid, stage, label, beginning and end of each of a user's."""
        return [span[1:] for span in self._spans if span[0] == uid]
