"""A process that is timed from outside: `python -m benchmarks.worker JOB LIBRARY DEVICE FILE.npy`.

It prints a line with the seconds that its first job took. For each number of seconds that it then reads, it works that
long and prints how many jobs it did. When its input ends, it replaces the file with its last result.
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import formulas

WIDTH_VARIABLE = "BENCHMARK_RESNET_WIDTH"
# In JSON: the ONNX file's path, and the model's sizes.
MODEL_VARIABLE = "BENCHMARK_MODEL"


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


def _resnet(library: str, xp: Any, device: str, x: Any) -> Callable[[], Any]:
    """From host images to host logits. vkfuse finds the weights in the daemon, and PyTorch needs its own."""
    from benchmarks import networks  # not at the top, since the other jobs are timed from the start of the process

    if library == "vkfuse":
        weights = {name: xp.lookup(name) for name in xp.published()}
        model = xp.jit(lambda images: networks.resnet(xp.nn, weights, images))
        return lambda: model(x).numpy()
    xp.backends.cudnn.allow_tf32 = False
    made = networks.resnet_weights(int(os.environ[WIDTH_VARIABLE]))
    weights = {name: xp.from_numpy(each).to(device) for name, each in made.items()}
    return lambda: networks.resnet(xp.nn.functional, weights, xp.from_numpy(x).to(device)).cpu().numpy()


def _embed(library: str, _: Any, device: str, x: Any) -> Callable[[], Any]:
    """From token ids on the host to a vector for each."""
    import json
    from pathlib import Path

    from benchmarks.models import architectures, runtimes

    path, sizes = json.loads(os.environ[MODEL_VARIABLE])
    model = runtimes.embedder(library, device, architectures.Bert(**sizes), Path(path))
    return lambda: model(x)


def main(job_name: str, library: str, device: str, path: str) -> None:
    prepare = {"normalize": _normalize, "chain": _chain, "resnet": _resnet, "embed": _embed}[job_name]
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
