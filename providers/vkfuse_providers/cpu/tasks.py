"""From a group and the chosen variants to a task."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vkfuse_plan import plan
from vkfuse_plan.fusion import lowering
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Threads, block_shape, blocks
from vkfuse_providers.cpu.expression import Bound, collapsed
from vkfuse_providers.cpu.kernels import host, products, sorting, transforms, writes
from vkfuse_providers.cpu.kernels.attention import Attention
from vkfuse_providers.cpu.kernels.convolution import Convolution
from vkfuse_providers.cpu.kernels.covariance import covariance
from vkfuse_providers.cpu.kernels.reductions import Reduction
from vkfuse_providers.cpu.kernels.rows import Rowwise
from vkfuse_providers.cpu.kernels.scans import Scan
from vkfuse_providers.cpu.kernels.windows import Windows
from vkfuse_providers.cpu.memory import Bytes, HostMemory
from vkfuse_providers.cpu.running.costs import cost_of
from vkfuse_providers.cpu.running.placement import Compute, Place, Start, is_long
from vkfuse_providers.spec import Declined, InPlace, Steps, Task
from vkfuse_providers.tuning import Choices

# The threads of one group together take no more scratch than this share of the limit, unless one alone does.
_SCRATCH_SHARE = 1 / 8


@dataclass(frozen=True)
class Started:
    """The task of a group that has been given its place."""

    start: Start
    choices: Choices
    scratch: Sequence[int] | None

    def __call__(self, inputs: Sequence[Bytes], outputs: Sequence[Bytes], scalars: Sequence[bytes], /) -> Steps:
        running = self.start(Bound(inputs, outputs, scalars))
        return () if running is None else (running,)


@dataclass(frozen=True)
class _Staged:
    """A composite or a rowwise group as the groups of its definition."""

    memory: HostMemory
    lowered: lowering.Lowered
    tasks: list["Started | _Staged"]
    choices: Choices

    @property
    def scratch(self) -> Sequence[int]:
        most_nbytes = max([sum(task.scratch or ()) for task in self.tasks], default=0)
        return [*(slot.nbytes for slot in self.lowered.temporaries), most_nbytes]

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


def _usual_block_size(group: plan.Group, thread_count: int) -> int:
    """Python's part of a block holds the GIL, so a long group takes larger ones, as long as each thread has several."""
    size = max(math.prod(shape) for _, shape in group.leaves())
    # Reducing a block takes many small calls besides those on its elements.
    is_reduced = isinstance(group, plan.ReductionGroup | plan.RowwiseGroup)
    factors, blocks_each = ((4, 2), 2) if is_reduced else ((2,), 4)
    return BLOCK_SIZE * next((n for n in factors if size >= n * blocks_each * thread_count * BLOCK_SIZE), 1)


def _elementwise(group: plan.ElementwiseGroup, threads: Threads, block_size: int, pairs: InPlace) -> Compute:
    program = collapsed(group.body, group.shape)
    program.spare(pairs)
    lengths = block_shape(program.shape, size=block_size)
    return lambda bound: threads.each(program.bind(bound).store, blocks(program.shape, lengths))


def _lowered(group: plan.Group, choices: Choices) -> lowering.Lowered | None:
    """The groups that run in place of this one, if any do. A rowwise one among them makes the choice for itself."""
    if not isinstance(group, plan.Pattern) or isinstance(group, plan.ChannelsLastGroup):
        return None
    if transforms.is_transform(group) or group.kind == "true_positions":
        return None
    if group.kind in ("rowwise", "attention", "window_sum", "window_rank") or (
        isinstance(group, plan.CovarianceGroup) and group.nan_policy != "pairwise"
    ):
        return None if choices.pick("fusion", "fused") == "fused" else lowering.lower(group)
    return lowering.lower(group, rowwise=True)


def _in_worker(choices: Choices, provider: Any, group: plan.Group) -> Task[Bytes]:
    builder: Builder = provider.builder
    return builder.task(group, choices)


@dataclass(frozen=True)
class Builder:
    memory: HostMemory
    threads: Threads
    place: Place

    def task(self, group: plan.Group, choices: Choices, pairs: InPlace = ()) -> Started | _Staged:
        if (lowered := _lowered(group, choices)) is not None:
            if pairs:
                raise Declined("it runs as several groups")
            return _Staged(self.memory, lowered, [self.task(call.group, choices) for call in lowered.calls], choices)
        cost, threads = cost_of(group, self.threads.count, in_place=bool(pairs)), self.threads
        if pairs and is_long(cost, self.threads.count):
            raise Declined("it takes so long that the copy hardly counts")
        if cost.parts is not None:
            fitting = int(_SCRATCH_SHARE * self.memory.limit_nbytes) // max(cost.scratch_nbytes, 1)
            threads = threads.at_most(min(cost.parts, fitting))
            cost = cost._replace(scratch_nbytes=threads.count * cost.scratch_nbytes)
        compute = self._compute(group, choices, threads, pairs)
        start, scratch_nbytes = self.place(group, compute, cost, functools.partial(_in_worker, choices))
        return Started(start, choices, (scratch_nbytes,))

    def _compute(self, group: plan.Group, choices: Choices, most: Threads, pairs: InPlace) -> Compute:
        def threads() -> Threads:
            count = self.threads.count
            counts = {"one": 1, "half": count // 2, "all": count}
            return most.at_most(counts[choices.pick("cpu_threads", "all")])

        def block_size() -> int:
            usual = f"{_usual_block_size(group, self.threads.count) >> 10}k"
            return int(choices.pick("cpu_block", usual).removesuffix("k")) << 10

        match group:
            case plan.ElementwiseGroup():
                return _elementwise(group, threads(), block_size(), pairs)
            case plan.ReductionGroup():
                return Reduction(group, threads(), block_size(), pairs)
            case plan.RowwiseGroup():
                return Rowwise(group, threads(), block_size())
            case plan.ScanGroup():
                return Scan(group, threads(), block_size())
            case plan.MatmulGroup():
                return products.Matmul(group, threads(), pairs)
            case plan.ConvolutionGroup():
                return Convolution(group, threads(), pairs)
            case plan.CovarianceGroup():
                return functools.partial(covariance, group, threads())
            case plan.CompositeGroup(name="window_sum" | "window_rank"):
                return functools.partial(Windows(group), threads())
            case plan.CompositeGroup(name="true_positions"):
                return functools.partial(writes.true_positions, group)
            case plan.CompositeGroup():
                return functools.partial(Attention(group), threads())
            case plan.SortGroup():
                return functools.partial(sorting.sort, group, threads())
            case plan.AssignGroup():
                return functools.partial(writes.assign, group)
            case plan.ScatterGroup():
                return functools.partial(writes.scatter, group)
            case plan.ConcatGroup():
                return functools.partial(writes.concat, group)
            case _ if transforms.is_transform(group):
                return functools.partial(transforms.Lines(group).run, most)
        assert isinstance(group, plan.HostGroup)
        return functools.partial(host.Stack(group).run, most)
