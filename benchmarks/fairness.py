"""Small calls from one client while another keeps seconds of large work queued."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event

import numpy as np

import vkfuse as vf
from benchmarks import formulas, oracles
from benchmarks.cases import Bench, Case, NotMeasured, gpu_limits, on_provider
from benchmarks.data import uniform

_QUEUED_S = 2.0
_MAX_CALLS = 500


def _products(length: int) -> Callable[[], vf.Array]:
    a = vf.asarray(uniform((length, length)))
    return lambda: a @ a


def _chains(length: int) -> Callable[[], vf.Array]:
    x = vf.asarray(uniform((length * length * 4,)))
    return lambda: formulas.chain(vf, x)


def _hog(prepare: Callable[[int], Callable[[], vf.Array]], length: int, queued_s: float, is_busy: Event) -> None:
    work = prepare(length)
    for _ in range(3):
        began = time.perf_counter()
        vf.eval(work())
        vf.sync()
    count = round(queued_s / (time.perf_counter() - began)) + 1
    while True:
        for _ in range(count):
            vf.eval(work())
            is_busy.set()
        vf.sync()


def fairness(bench: Bench) -> Iterator[Case]:
    x, length = uniform((1024,)), bench.length(8192 if bench.has_gpu_sizes else 1024, axes=2)
    total, context = oracles.total(None, x[None] + 1), multiprocessing.get_context("spawn")
    lasting_s = 25 * bench.timer.round_s

    def percentile(prepare: Callable[[int], Callable[[], vf.Array]]) -> float:
        array, times, pauses = vf.asarray(x), list[float](), np.random.default_rng(0)
        total.check(np.array(float((array + 1).sum()), np.float32))
        is_busy = context.Event()
        hog = context.Process(target=_hog, args=(prepare, length, min(_QUEUED_S, lasting_s), is_busy))
        hog.start()
        try:
            while hog.is_alive() and not is_busy.wait(0.1):
                pass
            end = time.perf_counter() + bench.timer.rounds * lasting_s
            while not times or (len(times) < _MAX_CALLS and time.perf_counter() < end):
                time.sleep(pauses.uniform(0, 0.01))  # or calls would fall into step with the submissions
                began = time.perf_counter()
                answer = float((array + 1).sum())
                times.append(time.perf_counter() - began)
                total.check(np.array(answer, np.float32))
            if not hog.is_alive():
                raise NotMeasured(f"the client with the large work exited with status {hog.exitcode}")
        finally:
            hog.kill()
            hog.join()
        return float(np.percentile(times, 99))

    limits = gpu_limits(0.015)
    for name, prepare in ((f"products of {length}", _products), (f"chains of {4 * length**2} values", _chains)):
        measure = on_provider()(functools.partial(percentile, prepare))
        yield Case(f"p99 of small calls beside {name}", measure, [], limits=limits)
