"""Scans, block by block. Floats run in double precision, as in reductions."""

import numpy as np

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import DTYPES
from vkfuse_providers.cpu.blocks import Block, Threads, block_shape, blocks, cuts, registers, shape_of
from vkfuse_providers.cpu.expression import Bound, Program
from vkfuse_providers.cpu.kernels.reductions import widest
from vkfuse_providers.cpu.turns import checkpoint

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
# From this many lines side by side, a call for each step along them is quicker than NumPy's loop down each line.
_MANY_LINES = 256


class Scan:
    def __init__(self, group: plan.ScanGroup, threads: Threads, block_size: int) -> None:
        self._group = group
        self._threads = threads
        self._body = Program(group.body, group.shape)
        self._lengths = block_shape(group.shape, size=block_size)

    def __call__(self, bound: Bound) -> None:
        group, axis, (name,) = self._group, self._group.axis, self._group.body.dtypes
        body, out, ufunc = self._body.bind(bound), bound.output(0, name, group.shape), _UFUNCS[group.op]
        dtype = widest(DTYPES[name]) if group.op in ("sum", "prod") else DTYPES[name]
        lengths = self._lengths

        def run(lines: Block) -> None:
            carried = None
            for part in cuts(group.shape[axis], lengths[axis]):
                checkpoint()
                block = (*lines[:axis], part, *lines[axis:])
                (terms,), running = body(block), registers.get(-1, shape_of(block), dtype)
                running[...] = terms
                steps = np.moveaxis(running, axis, 0)
                if carried is not None:
                    ufunc(carried, steps[:1], out=steps[:1])
                if axis < len(block) - 1 and steps[0].size >= _MANY_LINES:
                    for before, step in zip(steps, steps[1:], strict=False):  # noqa: RUF007
                        ufunc(before, step, out=step)
                else:
                    ufunc.accumulate(steps, 0, dtype, out=steps)
                carried = steps[-1:].copy()
                out[block] = running

        self._threads.each(run, blocks(layout.kept(group.shape, (axis,)), layout.kept(lengths, (axis,))))
