"""The entry points of the `cpu` provider."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from vkfuse_plan import lowering, plan
from vkfuse_plan.copying import copy_bytes
from vkfuse_providers.cpu import host, products, sorting, writes
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Threads, block_shape, blocks
from vkfuse_providers.cpu.convolution import Convolution
from vkfuse_providers.cpu.expression import Bound, collapsed
from vkfuse_providers.cpu.memory import Bytes, HostMemory
from vkfuse_providers.cpu.reductions import Reduction
from vkfuse_providers.cpu.rows import Rowwise
from vkfuse_providers.cpu.scans import Scan
from vkfuse_providers.spec import HostBytes, Provider, Steps, Task

# Below this many elements times steps, handing a group to another thread takes longer than running it.
_INLINE_WORK = 4 * BLOCK_SIZE
_INLINE_COPY_NBYTES = 4 << 20


@dataclass(frozen=True)
class _NumpyTask:
    compute: Callable[[Bound], None]
    executor: ThreadPoolExecutor | None

    def _quietly(self, bound: Bound) -> None:
        with np.errstate(all="ignore"):
            self.compute(bound)

    def __call__(self, inputs: Sequence[Bytes], outputs: Sequence[Bytes], scalars: Sequence[bytes], /) -> Steps:
        bound = Bound(inputs, outputs, scalars)
        if self.executor is None:
            self._quietly(bound)
        else:
            yield self.executor.submit(self._quietly, bound)


@dataclass(frozen=True)
class _Staged:
    """A pattern as the groups of its formula."""

    memory: HostMemory
    lowered: lowering.Lowered
    tasks: list[Task[Bytes]]

    def __call__(self, inputs: Sequence[Bytes], outputs: Sequence[Bytes], scalars: Sequence[bytes], /) -> Steps:
        buffers = [*inputs, *outputs]
        try:
            for slot in self.lowered.temporaries:
                buffers.append(self.memory.allocate(slot.nbytes))
            for call, task in zip(self.lowered.calls, self.tasks, strict=True):
                ins, outs = [buffers[i] for i in call.inputs], [buffers[i] for i in call.outputs]
                yield from task(ins, outs, [scalars[i] for i in call.scalars])
        finally:
            for buffer in buffers[len(inputs) + len(outputs) :]:
                self.memory.free(buffer)


class CpuProvider(Provider[Bytes]):
    name = "cpu"

    def __init__(self, limit_nbytes: int | None = None) -> None:
        self._memory = HostMemory(limit_nbytes)
        self._threads = Threads()
        # More runners than cores, so that a short group need not wait behind other clients' long ones.
        self._runners = ThreadPoolExecutor(4 * self._threads.count, "vkfuse-group")
        self.device = f"CPU ({self._threads.count} threads)"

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
            yield self._runners.submit(copy_bytes, target, source)

    def upload(self, buffer: Bytes, start: int, data: HostBytes) -> Steps:
        return self._copy(buffer.data[start : start + len(data.bytes)], data.bytes)

    def download(self, buffer: Bytes, start: int, out: HostBytes) -> Steps:
        return self._copy(out.bytes, buffer.data[start : start + len(out.bytes)])

    def _task(self, group: plan.Group, compute: Callable[[Bound], None]) -> Task[Bytes]:
        work = sum(math.prod(shape) for _, shape in group.leaves())
        if isinstance(group, plan.MatmulGroup | plan.CovarianceGroup):
            work *= 1 + min(group.n if isinstance(group, plan.MatmulGroup) else group.columns, 1024) // 16
        elif isinstance(group, plan.ConvolutionGroup):
            work += math.prod(group.shape) * group.k // min(group.shape[2], 16)
        elif isinstance(group, plan.SortGroup):
            work *= group.shape[-1].bit_length()
        elif isinstance(group, plan.HostGroup):
            work = host.work(group)
        return _NumpyTask(compute, self._runners if work > _INLINE_WORK else None)

    def _staged(self, group: plan.Pattern) -> Task[Bytes]:
        lowered = lowering.lower(group, rowwise=True)
        return _Staged(self._memory, lowered, [self.prepare(call.group) for call in lowered.calls])

    def fused_elementwise(self, group: plan.ElementwiseGroup) -> Task[Bytes]:
        program = collapsed(group.body, group.shape)
        lengths = block_shape(program.shape)
        return self._task(
            group, lambda bound: self._threads.each(program.bind(bound).store, blocks(program.shape, lengths))
        )

    def fused_reduction(self, group: plan.ReductionGroup) -> Task[Bytes]:
        return self._task(group, Reduction(group, self._threads))

    def matmul_epilogue(self, group: plan.MatmulGroup) -> Task[Bytes]:
        return self._task(group, products.Matmul(group, self._threads))

    def rowwise(self, group: plan.RowwiseGroup) -> Task[Bytes]:
        return self._task(group, Rowwise(group, self._threads))

    def convolution(self, group: plan.ConvolutionGroup) -> Task[Bytes]:
        return self._task(group, Convolution(group, self._threads))

    def covariance(self, group: plan.CovarianceGroup) -> Task[Bytes]:
        if group.nan_policy == "pairwise":
            return self._staged(group)
        return self._task(group, functools.partial(products.covariance, group, self._threads))

    def image_normalize(self, group: plan.ImageNormalizeGroup) -> Task[Bytes]:
        return self._staged(group)

    def power_step(self, group: plan.PowerStepGroup) -> Task[Bytes]:
        return self._staged(group)

    def explained_variance(self, group: plan.ExplainedVarianceGroup) -> Task[Bytes]:
        return self._staged(group)

    def assign(self, group: plan.AssignGroup) -> Task[Bytes]:
        return self._task(group, functools.partial(writes.assign, group))

    def scan(self, group: plan.ScanGroup) -> Task[Bytes]:
        return self._task(group, Scan(group, self._threads))

    def scatter(self, group: plan.ScatterGroup) -> Task[Bytes]:
        return self._task(group, functools.partial(writes.scatter, group))

    def concat(self, group: plan.ConcatGroup) -> Task[Bytes]:
        return self._task(group, functools.partial(writes.concat, group))

    def sort(self, group: plan.SortGroup) -> Task[Bytes]:
        return self._task(group, functools.partial(sorting.sort, group, self._threads))

    def host(self, group: plan.HostGroup) -> Task[Bytes]:
        return self._task(group, functools.partial(host.run, group))

    def trim(self) -> None:
        self._memory.trim()

    def counters(self) -> dict[str, int]:
        return {"pooled_bytes": self._memory.spare_nbytes, "host_bytes": self._memory.live_nbytes}

    def close(self) -> None:
        self._runners.shutdown(cancel_futures=True)
        self._threads.close()
