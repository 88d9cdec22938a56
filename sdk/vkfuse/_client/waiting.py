"""Work that waits for the daemon is a generator, which never yields while it has the session's lock.

So other threads go on meanwhile, and the same code serves calls that block, time out or are awaited.
"""

import math
import time
from collections.abc import Generator, Iterator
from typing import TypeAlias, TypeVar

from vkfuse._client import lanes
from vkfuse._client.replies import Expected

T = TypeVar("T")
# It yields a reply that it needs, or the seconds of a pause.
Waits: TypeAlias = Generator[Expected | float, None, T]

_FIRST_PAUSE_S, _LAST_PAUSE_S = 0.0005, 0.05


def pauses() -> Iterator[float]:
    """For what no reply announces."""
    pause_s = _FIRST_PAUSE_S
    while True:
        yield pause_s
        pause_s = min(2 * pause_s, _LAST_PAUSE_S)


def checked_timeout(name: str, timeout_s: float | None) -> float:
    if timeout_s is None:
        return math.inf
    if isinstance(timeout_s, bool) or not hasattr(timeout_s, "__float__"):
        raise TypeError(f"{name}: timeout_s is a number of seconds or None, not a {type(timeout_s).__name__}")
    if not (seconds := float(timeout_s)) >= 0:
        raise ValueError(f"{name}: timeout_s must be at least 0, not {seconds}")
    return seconds


def wait_for(awaited: Expected | float, timeout_s: float = math.inf, until: float | None = None) -> None:
    """Blocks for one thing that such work yields. The timeout ends at `until`, if it has begun earlier."""
    if until is None:
        until = time.monotonic() + timeout_s
    try:
        if isinstance(awaited, float):
            time.sleep(max(0, min(awaited, until - time.monotonic())))
            is_late = time.monotonic() >= until
        else:
            awaited.replies.wait(awaited, until)
            is_late = awaited.reply is None and not awaited.is_settled
        if is_late:
            raise TimeoutError(f"the daemon has not finished within {timeout_s:g} s: the work goes on")
    except BaseException:  # also Ctrl-C, an alarm's handler or gevent's timeout
        lanes.leave()
        raise


def finish(waits: Waits[T], timeout_s: float = math.inf) -> T:
    until = time.monotonic() + timeout_s
    try:
        while True:
            wait_for(next(waits), timeout_s, until)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        waits.close()
