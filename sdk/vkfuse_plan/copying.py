"""Copying large blocks of memory. One thread moves a fraction of what the bus to a GPU can take."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

_MIN_SHARE_NBYTES = 2 << 20
_MAX_THREADS = 8


@functools.lru_cache(maxsize=1)
def _helpers(_pid: int) -> ThreadPoolExecutor:
    """Keyed by the process, since a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(_MAX_THREADS - 1, "vkfuse-copy")


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """`target[:] = source`, for flat views of bytes."""
    nbytes = len(source)
    if nbytes < 2 * _MIN_SHARE_NBYTES:
        target[:] = source
        return
    share = -(-nbytes // min(nbytes // _MIN_SHARE_NBYTES, len(os.sched_getaffinity(0)), _MAX_THREADS))
    into, out_of = np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8)
    futures = []
    try:
        for start in range(share, nbytes, share):
            part = slice(start, start + share)
            try:
                futures.append(_helpers(os.getpid()).submit(np.copyto, into[part], out_of[part]))
            except RuntimeError:  # the interpreter is shutting down, and starts no more threads
                np.copyto(into[part], out_of[part])
        np.copyto(into[:share], out_of[:share])
    finally:
        wait(futures)
    for future in futures:
        future.result()
