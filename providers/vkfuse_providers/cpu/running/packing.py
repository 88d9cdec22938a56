"""What a worker is sent of a group's inputs: not the whole of a large array, if the group reads little of it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.layout import Layout, Shape
from vkfuse_providers.cpu.blocks import block_shape, blocks
from vkfuse_providers.cpu.expression import Bound
from vkfuse_providers.cpu.memory import Bytes

_PIECE_SIZE = 1 << 18


class Packed:
    """`group` is the same work on inputs of `sizes` bytes, which `pieces` makes from the real ones."""

    def __init__(self, group: plan.Group) -> None:
        by_input = defaultdict[int, dict[tuple[plan.Load, Shape], None]](dict)
        for step, shape in group.leaves():
            if isinstance(step, plan.Load):
                distinct = tuple(n if stride else 1 for n, stride in zip(shape, step.strides, strict=True))
                by_input[step.operand][step, distinct] = None
        self.sizes = [0] * group.input_count
        self._reads: list[tuple[plan.Load, Shape]] = []
        moved: dict[plan.Load | plan.Scalar, plan.Load] = {}
        for number, reads in sorted(by_input.items()):
            dtype = next(iter(reads))[0].dtype
            end = 1 + max(layout.extent(Layout(shape, load.strides, load.offset))[1] for load, shape in reads)
            size = sum(math.prod(shape) for _, shape in reads)
            if 2 * size < end and len({load for load, _ in reads}) == len(reads):
                end = 0
                for load, shape in reads:
                    pairs = zip(layout.dense(shape).strides, load.strides, strict=True)
                    moved[load] = plan.Load(dtype, number, end, tuple(new if old else 0 for new, old in pairs))
                    end += math.prod(shape)
                self._reads += reads
            else:
                self._reads.append((plan.Load(dtype, number, 0, (1,)), (end,)))
            self.sizes[number] = end * ROWS[dtype].itemsize
        self.group = plan.with_arguments(group, lambda step: moved.get(step, step)) if moved else group

    def pieces(self, inputs: Sequence[Bytes]) -> Iterator[memoryview]:
        """The bytes of all inputs, end to end."""
        for load, shape in self._reads:
            values = Bound(inputs, (), ()).array(load, shape)
            for block in blocks(shape, block_shape(shape, size=_PIECE_SIZE)):
                yield np.ascontiguousarray(values[block]).reshape(-1).view(np.uint8).data
