"""Rowwise groups. A block holds whole rows, so they stay in the cache from one reduction to the next."""

import math
from typing import Any

import numpy as np

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import DTYPES
from vkfuse_providers.cpu.blocks import Block, Threads, block_shape, blocks
from vkfuse_providers.cpu.expression import Bound, Program, Values
from vkfuse_providers.cpu.kernels.reductions import REDUCERS, Accumulator


class Rowwise:
    def __init__(self, group: plan.RowwiseGroup, threads: Threads, block_size: int) -> None:
        self._group = group
        self._threads = threads
        self._result_dtypes = group.result_dtypes
        self._body = Program(group.stored, group.shape, group.body.outputs[: len(group.reduces)], group.axes)
        self._row = tuple(n if axis in group.axes else 1 for axis, n in enumerate(group.shape))
        rows = block_shape(layout.kept(group.shape, group.axes, keepdims=True), size=block_size // math.prod(self._row))
        self._lengths = tuple(map(max, rows, self._row))
        self._outputs = list(zip(group.stored.dtypes, group.stored_shapes, strict=True))
        self._first = tuple(slice(1 if axis in group.axes else None) for axis in range(len(group.shape)))
        wanted = list(zip([each.op for each in group.reduces], group.body.outputs, strict=False))
        # A variance finds the mean on its way.
        self._reducers = [REDUCERS["centre" if op == "mean" and ("var", term) in wanted else op] for op, term in wanted]

    def __call__(self, bound: Bound) -> None:
        group, body, length = self._group, self._body.bind(bound), math.prod(self._row)
        outputs = [bound.output(index, dtype, shape) for index, (dtype, shape) in enumerate(self._outputs)]

        def run(block: Block) -> None:
            summaries: dict[tuple[Accumulator, int], Any] = {}

            def reduce(number: int, terms: Values) -> Values:
                each, dtype = group.reduces[number], self._result_dtypes[number]
                accumulator, result = self._reducers[number]
                if (key := (accumulator, group.body.outputs[number])) not in summaries:
                    if terms.ndim < len(block) or any(terms.shape[axis] < group.shape[axis] for axis in group.axes):
                        terms = np.broadcast_to(terms, np.broadcast_shapes(terms.shape, self._row))
                    summaries[key] = accumulator.of(terms, group.axes)
                return np.asarray(result(summaries[key], length, each.ddof, DTYPES[dtype]), dtype)

            targets = [output[block] for output in outputs]
            values = body.aimed(block, targets, reduce=reduce)
            for target, value, per_row in zip(targets, values, group.per_row, strict=True):
                if value is not target:
                    target[...] = value[self._first] if per_row and value.ndim else value

        self._threads.each(run, blocks(group.shape, self._lengths))
