"""Attention by its definition, a block of queries at a time, for dtypes and devices that its kernels do not serve."""

import itertools
import math
from typing import Any

from vkfuse_plan import layout, plan
from vkfuse_plan.composites import defined
from vkfuse_plan.composites.attention import ATTENTION
from vkfuse_plan.dtypes import ROWS, working_name
from vkfuse_plan.fusion import lowering
from vkfuse_plan.layout import Layout
from vkfuse_providers.gpu.codegen.program import Compute, Program
from vkfuse_providers.gpu.kernels.composites.attention_dispatches import Operands
from vkfuse_providers.gpu.kernels.elementwise import write_region

# With fewer scores a block would not keep each processor busy, and more blocks would take long to plan.
_NBYTES_A_CORE, _USUAL_BLOCKS = 1 << 20, 64
# For a device that does not tell.
_FEW_CORES = 16
# The scores and the weights of a block are in memory together.
_COPIES = 2


def _block_queries(program: Program, group: plan.CompositeGroup) -> int:
    _, (query, key, *_), _, options, _ = group.signature()
    settings: dict[str, Any] = dict(options)
    row_nbytes = key.shape[-2] * ROWS[working_name(settings["steps"])].itemsize
    busy_nbytes = (program.machine.cores.count or _FEW_CORES) * _NBYTES_A_CORE
    wanted_nbytes = max(busy_nbytes, math.prod(query.shape[:-1]) * row_nbytes // _USUAL_BLOCKS)
    return max(1, min(wanted_nbytes, program.machine.spare_nbytes // _COPIES) // row_nbytes)


def needs_blocks(program: Program, group: plan.CompositeGroup) -> bool:
    return math.prod(group.signature().arrays[0].shape[:-1]) > _block_queries(program, group)


def in_blocks(program: Program, group: plan.CompositeGroup, output: int, compute: Compute) -> None:
    (_, arrays, numbers, options, _), out = group.signature(), Operands.of(group, output).out
    rows, named = arrays[0].shape[:-1], {name: lowering.as_node(step) for name, step in numbers.items()}
    lengths, scratch = layout.block_shape(rows, size=_block_queries(program, group)), list[int]()

    def part(whole: Layout, starts: tuple[int, ...]) -> Layout:
        """From `starts` on along its first axes."""
        shape = [min(length, n - start) for start, length, n in zip(starts, lengths, rows, strict=False)]
        offset = whole.offset + sum(start * step for start, step in zip(starts, whole.strides, strict=False))
        return Layout((*shape, *whole.shape[len(starts) :]), whole.strides, offset)

    for starts in itertools.product(*(range(0, n, length) for n, length in zip(rows, lengths, strict=True))):
        nodes = []
        for number, each in enumerate(arrays):
            whole = Layout(each.shape, each.load.strides, each.load.offset)
            shape, steps, offset = part(whole, starts[:-1] if number in (1, 2) else starts)
            nodes.append(lowering.as_node(plan.Load(each.load.dtype, each.load.operand, offset, steps), shape))
        (block,) = defined(ATTENTION.define, nodes, named, dict(options) | {"head_axes": 0})
        with program.reusing(scratch):
            compute(program, [(block, slot := program.new_slot(block.nbytes))])
            values = plan.Load(out.dtype, slot, 0, layout.dense(block.shape).strides)
            write_region(program, values, part(Layout((*rows, block.shape[-1]), out.strides), starts), output)
