"""Finding work that keeps something each time it is repeated."""

import gc
import os
import resource
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from vkfuse_providers.conformance.bench import Bench, Fault

_ROUNDS = 4
# For each measure, the growth in a round that logs, caches and allocators can explain.
_ALLOWED = {"bytes of Python's memory": 32 << 10, "resident bytes": 1 << 20}


def _measures(bench: Bench) -> dict[str, int]:
    bench.settle()
    bench.provider.trim()
    gc.collect()
    counters = bench.provider.counters()
    counted = counters.get("device_bytes", 0) + counters.get("host_bytes", 0)
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    return {
        "bytes by its own counters": counted - counters.get("pooled_bytes", 0) * ("device_bytes" in counters),
        "bytes of NumPy arrays": sum(each.size for each in arrays.traces),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "bytes of Python's memory": tracemalloc.get_traced_memory()[0],
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
    }


def check_leaks(bench: Bench, work: Callable[[], object]) -> None:
    """Pools and caches fill and then stay full. A leak grows in every one of several batches of rounds."""
    was_tracing = tracemalloc.is_tracing()
    gc.freeze()  # or each collection would search all that the process has imported
    tracemalloc.start()
    try:
        before = _measures(bench)
        growing = dict.fromkeys(before, 0)
        for _ in range(6):
            for _ in range(_ROUNDS):
                work()
            after = _measures(bench)
            growth = {name: (after[name] - before[name]) // _ROUNDS for name in growing}
            growing = {name: n for name, n in growth.items() if n > _ALLOWED.get(name, 0)}
            if not growing:
                return
            before = after
    finally:
        gc.unfreeze()
        if not was_tracing:
            tracemalloc.stop()
    raise Fault("each round leaks " + " and ".join(f"{n:,} {name}" for name, n in growing.items()))
