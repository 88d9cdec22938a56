"""Timing a task on a device that others are using too."""

import math
from collections.abc import Callable

from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.spec import Steps
from vkfuse_providers.tuning import Timed

# Long beside a submission's fixed cost, and short for a client that has to sit it out.
_ROUND_S = 0.002
_MAX_REPEATS = 32


def _round(stream: Stream, run: Callable[[], Steps], repeats: int) -> Timed:
    """Each step has its submissions to itself. Other clients have their turns in between."""
    steps, seconds = (awaited for _ in range(repeats) for awaited in run()), 0.0
    try:
        while True:
            stream.drain()
            before = sum(stream.seconds.values())
            is_over = next(steps, steps) is steps
            stream.drain()
            seconds += sum(stream.seconds.values()) - before
            yield None
            if is_over:
                return seconds / repeats
    finally:
        steps.close()


def device_seconds(stream: Stream, run: Callable[[], Steps]) -> Timed:
    """The least of three rounds. The first also warms the task up and sizes the others."""
    best = math.inf
    for _ in range(3):
        repeats = min(max(round(_ROUND_S / max(best, 1e-6)), 1), _MAX_REPEATS)
        best = min(best, (yield from _round(stream, run, repeats)))
    return best
