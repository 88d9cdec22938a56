"""A process that is timed from outside: `python -m benchmarks.worker JOB LIBRARY DEVICE FILE.npy`.

It prints a line with the seconds that its first job took. For each number of seconds that it then reads, it works that
long and prints how many jobs it did. When its input ends, it replaces the file with its last result.
"""

import importlib
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import formulas


def _normalize(library: str, xp: Any, device: str, x: Any) -> Callable[[], Any]:
    """From a host array to a host array."""
    if library == "vkfuse":
        return lambda: xp.image_normalize(xp.asarray(x)).numpy()
    if library == "torch":
        return lambda: formulas.normalize_torch(xp, xp.from_numpy(x).to(device)).cpu().numpy()
    return lambda: formulas.normalize_numpy(xp, x)


def _chain(library: str, xp: Any, device: str, x: Any) -> Callable[[], Any]:
    """From a resident array to a host array. Nothing has been compiled yet."""
    if library == "vkfuse":
        array = xp.asarray(x)
        xp.sync()
        return lambda: formulas.chain(xp, array).numpy()
    tensor = xp.from_numpy(x).to(device)
    compiled = xp.compile(lambda each: formulas.chain(xp, each), fullgraph=True)
    return lambda: compiled(tensor).cpu().numpy()


def main(job_name: str, library: str, device: str, path: str) -> None:
    prepare = {"normalize": _normalize, "chain": _chain}[job_name]
    job = prepare(library, importlib.import_module(library), device, np.load(path))
    start = time.perf_counter()
    result = job()
    print(time.perf_counter() - start, flush=True)
    for line in sys.stdin:
        end, count = time.perf_counter() + float(line), 0
        while time.perf_counter() < end or not count:
            result = job()
            count += 1
        print(count, flush=True)
    np.save(path, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
