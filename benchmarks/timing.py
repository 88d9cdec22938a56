"""The median of several warm rounds, each of many evaluations and one wait."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Timer:
    rounds: int
    round_s: float

    def seconds(self, step: Callable[[], object], wait: Callable[[], object] = lambda: None) -> float:
        """The time of one `step`, which has run before. A round that ends early only sizes the next."""
        count = 1
        times: list[float] = []
        while len(times) < self.rounds:
            start = time.perf_counter()
            for _ in range(count):
                step()
            wait()
            elapsed_s = time.perf_counter() - start
            if elapsed_s >= self.round_s:
                times.append(elapsed_s / count)
            else:
                count = min(30 * count, math.ceil(1.15 * count * self.round_s / elapsed_s))
        return statistics.median(times)
