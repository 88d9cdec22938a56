"""From a group and the chosen variants to a task."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from vkfuse_plan import lowering, plan
from vkfuse_providers.cpu import host, products, sorting, writes
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Threads, block_shape, blocks
from vkfuse_providers.cpu.convolution import Convolution
from vkfuse_providers.cpu.covariance import covariance
from vkfuse_providers.cpu.expression import Bound, collapsed
from vkfuse_providers.cpu.memory import Bytes, HostMemory
from vkfuse_providers.cpu.reductions import Reduction
from vkfuse_providers.cpu.rows import Rowwise
from vkfuse_providers.cpu.scans import Scan
from vkfuse_providers.spec import Steps, Task
from vkfuse_providers.tuning import Choices

_Compute = Callable[[Bound], None]

# Below this many elements times steps, handing a group to another thread takes longer than running it.
_INLINE_WORK = 4 * BLOCK_SIZE


@dataclass(frozen=True)
class _NumpyTask:
    compute: _Compute
    executor: ThreadPoolExecutor | None
    choices: Choices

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
    choices: Choices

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


def _work(group: plan.Group) -> int:
    work = sum(math.prod(shape) for _, shape in group.leaves())
    match group:
        case plan.MatmulGroup(n=columns) | plan.CovarianceGroup(columns=columns):
            return work * (1 + min(columns, 1024) // 16)
        case plan.ConvolutionGroup():
            return work + math.prod(group.shape) * group.k // min(group.shape[2], 16)
        case plan.SortGroup():
            return work * group.shape[-1].bit_length()
        case plan.HostGroup():
            return host.work(group)
    return work


def _usual_block_size(group: plan.Group, thread_count: int) -> int:
    """Python's part of a block holds the GIL, so a long group takes larger ones, as long as each thread has several."""
    size = max(math.prod(shape) for _, shape in group.leaves())
    return 2 * BLOCK_SIZE if size >= 8 * thread_count * BLOCK_SIZE else BLOCK_SIZE


def _elementwise(group: plan.ElementwiseGroup, threads: Threads, block_size: int) -> _Compute:
    program = collapsed(group.body, group.shape)
    lengths = block_shape(program.shape, size=block_size)
    return lambda bound: threads.each(program.bind(bound).store, blocks(program.shape, lengths))


def _lowered(group: plan.Group, choices: Choices) -> lowering.Lowered | None:
    """The groups that run in place of this one, if any do. A rowwise one among them makes the choice for itself."""
    if not isinstance(group, plan.Pattern):
        return None
    if isinstance(group, plan.RowwiseGroup) or (
        isinstance(group, plan.CovarianceGroup) and group.nan_policy != "pairwise"
    ):
        return None if choices.pick("fusion", "fused") == "fused" else lowering.lower(group)
    return lowering.lower(group, rowwise=True)


@dataclass(frozen=True)
class Builder:
    memory: HostMemory
    threads: Threads
    # Where a long group waits for its blocks.
    runners: ThreadPoolExecutor

    def task(self, group: plan.Group, choices: Choices) -> Task[Bytes]:
        if (lowered := _lowered(group, choices)) is not None:
            return _Staged(self.memory, lowered, [self.task(call.group, choices) for call in lowered.calls], choices)
        return _NumpyTask(self._compute(group, choices), self.runners if _work(group) > _INLINE_WORK else None, choices)

    def _compute(self, group: plan.Group, choices: Choices) -> _Compute:
        def threads() -> Threads:
            count = self.threads.count
            counts = {"one": 1, "half": count // 2, "all": count}
            return self.threads.at_most(counts[choices.pick("cpu_threads", "all")])

        def block_size() -> int:
            usual = f"{_usual_block_size(group, self.threads.count) >> 10}k"
            return int(choices.pick("cpu_block", usual).removesuffix("k")) << 10

        match group:
            case plan.ElementwiseGroup():
                return _elementwise(group, threads(), block_size())
            case plan.ReductionGroup():
                return Reduction(group, threads(), block_size())
            case plan.RowwiseGroup():
                return Rowwise(group, threads(), block_size())
            case plan.ScanGroup():
                return Scan(group, threads(), block_size())
            case plan.MatmulGroup():
                return products.Matmul(group, threads())
            case plan.ConvolutionGroup():
                return Convolution(group, threads())
            case plan.CovarianceGroup():
                return functools.partial(covariance, group, threads())
            case plan.SortGroup():
                return functools.partial(sorting.sort, group, threads())
            case plan.AssignGroup():
                return functools.partial(writes.assign, group)
            case plan.ScatterGroup():
                return functools.partial(writes.scatter, group)
            case plan.ConcatGroup():
                return functools.partial(writes.concat, group)
        assert isinstance(group, plan.HostGroup)
        return functools.partial(host.run, group)
