"""What a call of a jitted function costs the client, which tests all that the function read before it submits."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

import vkfuse as vf
from benchmarks import oracles
from benchmarks.cases import Bench, Case, NotMeasured
from benchmarks.data import uniform

_LAYERS = 150
_CALLS_A_ROUND = 16


class _Layer:
    """Adds one, by way of two arrays and a number."""

    def __init__(self, size: int) -> None:
        self.weight, self.bias, self.gain = vf.asarray(np.ones(size, np.float32)), vf.full(size, 0.5), 2.0

    def __call__(self, x: vf.Array) -> vf.Array:
        return x * self.weight + self.bias * self.gain


class _Model:
    def __init__(self, size: int) -> None:
        self.layers = [_Layer(size) for _ in range(_LAYERS)]

    def __call__(self, x: vf.Array) -> vf.Array:
        for layer in self.layers:
            x = layer(x)
        return x


def jit_calls(bench: Bench) -> Iterator[Case]:
    values = uniform((16,))

    def cpu_seconds(make: Callable[[], Callable[[vf.Array], vf.Array]], additions: int) -> float:
        """Of this thread alone, since the daemon takes longer over the model than its client does."""
        function, x, traces, times = make(), vf.asarray(values), list[None](), []

        @vf.jit
        def jitted(x: vf.Array) -> vf.Array:
            traces.append(None)
            return function(x)

        oracles.additions(values, additions).check(jitted(x).numpy())
        for _ in range(4 * bench.timer.rounds):
            start = time.thread_time()
            for _ in range(_CALLS_A_ROUND):
                jitted(x)
            times.append((time.thread_time() - start) / _CALLS_A_ROUND)
            vf.sync()
        if len(traces) != 1:
            raise NotMeasured(f"the function was traced {len(traces)} times")
        return statistics.median(times)

    yield Case("the client's time for a jitted x + 1", functools.partial(cpu_seconds, lambda: lambda x: x + 1, 1), [])
    name = f"the client's time for a jitted model of {2 * _LAYERS} arrays"
    yield Case(name, functools.partial(cpu_seconds, lambda: _Model(len(values)), _LAYERS), [])
