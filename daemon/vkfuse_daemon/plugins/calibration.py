"""How much work the CPU finishes in the time of one trip to the device. Under `auto`, less stays on the CPU."""

import contextlib
import hashlib
import logging
import math
import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from vkfuse_plan import graph, ops, plan
from vkfuse_plan.dtypes import FLOAT32
from vkfuse_plan.fusion import lowering
from vkfuse_plan.fusion.planner import make_plan
from vkfuse_plan.fusion.traces import trace
from vkfuse_providers.spec import HostBytes, Provider, Steps

log = logging.getLogger("vkfuse")

_TRIES = 9
_SAMPLE_SIZE = 1 << 15
# NumPy's call for a step costs about as much as this many elements do.
_LEAST_STEP = 256
# A product does about this many multiplications in the time of one elementwise step.
_PRODUCTS_PER_STEP = 16


class Calibration(msgspec.Struct, frozen=True):
    round_trip_s: float
    cpu_work_per_s: float

    @property
    def small_work(self) -> int:
        return round(min(max(self.round_trip_s * self.cpu_work_per_s, 1 << 14), 1 << 22))


def work_of(group: plan.Group) -> int:
    """In steps times elements."""
    if isinstance(group, plan.Pattern):
        return sum(work_of(call.group) for call in lowering.lower(group).calls)
    sizes = [max(math.prod(shape), _LEAST_STEP) for _, shape in group.leaves()]
    if isinstance(group, plan.MatmulGroup):
        return sum(sizes) + math.prod(group.shape) * group.k // _PRODUCTS_PER_STEP
    return sum(sizes) * (max(sizes).bit_length() if isinstance(group, plan.SortGroup) else 1)


def _best_s(provider: Provider[Any], steps: Callable[[], Steps]) -> float:
    times = []
    for _ in range(_TRIES):
        began = time.perf_counter()
        for awaited in steps():
            while awaited is not None and not awaited.done():
                if provider.has_work:
                    provider.submit()
                provider.collect()
                os.sched_yield()
        times.append(time.perf_counter() - began)
    return min(times)


def _measure(device: Provider[Any], host: Provider[Any]) -> Calibration:
    x = graph.Node(ops.INPUT, (), (_SAMPLE_SIZE,), FLOAT32)
    sample = graph.apply("add", graph.apply("exp", graph.apply("multiply", x, x)), x)
    (call,) = make_plan(trace([sample])).plan.calls
    task, zeros = host.prepare(call.group), HostBytes(memoryview(bytearray(x.nbytes)))
    there, source, target = device.allocate(x.nbytes), host.allocate(x.nbytes), host.allocate(x.nbytes)

    def round_trip() -> Steps:
        yield from device.upload(there, 0, zeros)
        yield from device.download(there, 0, zeros)

    try:
        host.host_bytes(source)[:] = zeros.bytes
        cpu_s = _best_s(host, lambda: task([source], [target], []))
        return Calibration(_best_s(device, round_trip), work_of(call.group) / cpu_s)
    finally:
        device.free(there)
        host.free(source)
        host.free(target)


def calibrate(device: Provider[Any], host: Provider[Any], cache_dir: Path) -> Calibration:
    """Measured once for each machine, provider and device."""
    identity = "\n".join((platform.node(), device.name, device.device, host.device))
    path = cache_dir / "placement" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=Calibration)
    measured = _measure(device, host)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(measured))
    except OSError as error:
        log.warning("the calibration could not be cached: %s", error)
    return measured
