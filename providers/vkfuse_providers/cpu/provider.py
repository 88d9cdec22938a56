"""The entry points of the `cpu` provider."""

import functools
import os
import platform
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from vkfuse_plan import plan
from vkfuse_plan.copying import copy_bytes
from vkfuse_providers.cpu.blocks import Threads
from vkfuse_providers.cpu.memory import Bytes, HostMemory
from vkfuse_providers.cpu.running.placement import Place, Running
from vkfuse_providers.cpu.tasks import Builder, Started
from vkfuse_providers.spec import Awaited, Change, HostBytes, InPlace, Preparer, Promiser, Provider, Steps, Task
from vkfuse_providers.tuning import Choices, Timed, Tuner
from vkfuse_settings import Settings

_INLINE_COPY_NBYTES = 4 << 20
# A variant is timed twice, since the first run faults pages in, and up to this often while that takes little time.
_MAX_TIMINGS, _TIMING_S = 5, 0.05


def _processor() -> str:
    """Machines that share a home folder share its profiles."""
    with Path("/proc/cpuinfo").open(errors="replace") as lines:
        return next((line for line in lines if line.startswith(("model name", "CPU part"))), platform.machine())


def _time(run: Callable[[], Steps], _lasting: object) -> Timed:
    """The least time, which is the one that other clients disturbed least."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MAX_TIMINGS and sum(times) < _TIMING_S):
        began = time.perf_counter()
        yield from run()
        times.append(time.perf_counter() - began)
        yield None
    return min(times)


class CpuProvider(Provider[Bytes]):
    name = "cpu"
    extra_dtypes = ("bfloat16",)

    def __init__(self, settings: Settings | None = None, place: Place | None = None) -> None:
        """A worker process gives its own `place`, and so builds no `Running`."""
        settings, cores = settings or Settings(), len(os.sched_getaffinity(0))
        self._settings, self._cores = settings, cores
        self.device = f"CPU ({cores} threads)"
        identity = f"{self.device} {_processor()} NumPy {np.__version__}"
        self._tuner = Tuner[Bytes](settings, identity, self.compile, _time)
        self._memory = self.ledger = HostMemory(settings)
        self._helpers = ThreadPoolExecutor(cores, "vkfuse-block")
        self.builder = Builder(self._memory, Threads(self._helpers, cores), place or self._running.place)

    @functools.cached_property
    def _running(self) -> Running:
        return Running(self._settings, self._memory, self._cores)

    def allocate(self, nbytes: int) -> Bytes:
        return self._memory.allocate(nbytes)

    def free(self, buffer: Bytes) -> None:
        self._memory.free(buffer)

    def host_bytes(self, buffer: Bytes) -> memoryview:
        return buffer.data

    def _copy(self, target: memoryview, source: memoryview) -> Steps:
        if len(source) <= _INLINE_COPY_NBYTES:
            copy_bytes(target, source)
        else:
            yield self._running.turns.threads.submit(copy_bytes, target, source)

    def upload(self, buffer: Bytes, start: int, data: HostBytes) -> Steps:
        return self._copy(buffer.data[start : start + len(data.bytes)], data.bytes)

    def download(self, buffer: Bytes, start: int, out: HostBytes) -> Steps:
        return self._copy(out.bytes, buffer.data[start : start + len(out.bytes)])

    def _tuned(self, group: plan.Group) -> Task[Bytes]:
        return self._tuner.task(group, functools.partial(self.builder.task, group))

    def _without_variants(self, group: plan.Group) -> Task[Bytes]:
        return self.builder.task(group, Choices())

    fused_elementwise = fused_reduction = matmul_epilogue = rowwise = convolution = scan = sort = composite = _tuned
    fused_matmul = channels_last_convolution = _tuned
    assign = scatter = concat = host = fused_fft = _without_variants

    def in_place(self, group: plan.Group, pairs: InPlace) -> Task[Bytes]:
        build = functools.partial(self.builder.task, group, pairs=pairs)
        is_write = isinstance(group, plan.AssignGroup | plan.ScatterGroup)
        return build(Choices()) if is_write else self._tuner.task_in_place(group, build)

    def in_worker(self, group: plan.Group, prepare: Preparer) -> Task[Bytes]:
        start, _ = self._running.in_worker(group, prepare)
        return Started(start, Choices(), None)  # only running a plugin's code tells what it takes

    def promiser(self, changes: Sequence[Change]) -> Promiser:
        return self._running.promiser(changes)

    def wait_for_room(self, nbytes: int) -> Generator[Awaited | None, None, bool]:
        return self._running.wait_for_room(nbytes)

    def trim(self) -> None:
        self._memory.trim()
        self._running.trim()

    def counters(self) -> dict[str, int]:
        return {
            "pooled_bytes": self._memory.spare_nbytes,
            "host_bytes": self._memory.live_nbytes,
            "scratch_bytes": self._memory.busy_nbytes,
            "workers": self._running.workers.count,
            **self._tuner.profiles.counters(),
        }

    def close(self) -> None:
        self._running.close()
        self._helpers.shutdown(cancel_futures=True)
