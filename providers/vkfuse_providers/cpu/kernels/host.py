"""Decompositions, by NumPy. A stack is taken in parts, since NumPy copies all that it is given, widened."""

import itertools
import math

import numpy as np

from vkfuse_plan import plan
from vkfuse_plan.composites import routines
from vkfuse_plan.dtypes import DTYPES, ROWS, kind_of
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Block, Threads, block_count, block_shape, blocks
from vkfuse_providers.cpu.expression import Bound
from vkfuse_providers.cpu.kernels.products import FEW_RESULTS

# By the start of its name, about how many times as long as a determinant a routine takes.
_EFFORTS = {"eigh": 6, "eigvalsh": 3, "eig": 32, "svd": 8, "qr": 2, "inv": 2, "": 1}


class Stack:
    """A group as `size` matrices. `effort` is about the multiplications that one takes."""

    def __init__(self, group: plan.HostGroup) -> None:
        self._group = group
        self._routine = routine = routines.ROUTINES[group.routine]
        operands = [(each.shape, DTYPES[each.load.dtype]) for each in group.operands]
        _, self._results = routines.signature(group.routine, operands)
        self._shape = self._results[0][: len(self._results[0]) - len(routine.results[0])]
        self._cores = [shape[-len(letters) :] for (shape, _), letters in zip(operands, routine.operands, strict=True)]
        self.size = math.prod(self._shape)
        taken, given = sum(map(math.prod, self._cores)), group.result.size // self.size
        self._lengths = block_shape(self._shape, size=2 * BLOCK_SIZE // max(taken, given))
        self.part_count = block_count(self._shape, self._lengths)
        # What NumPy counts as one matrix's results. QR's first step gives only a factor for each reflection.
        sizes = [math.prod(shape) // self.size for shape in self._results]
        counted = min(self._cores[0]) if group.routine.startswith("qr") else max(sizes)
        self.holds_gil = math.prod(self._lengths) * counted <= FEW_RESULTS
        # In doubles: NumPy computes in those, whatever it is given.
        width = 2 if kind_of(operands[0][1]) == "c" else 1
        taken, given = taken * width, given * (2 if ROWS[group.result.dtype].kind == "c" else 1)
        times = next(effort for start, effort in _EFFORTS.items() if group.routine.startswith(start))
        # Small matrices take longer for their size.
        rows, columns = (n + 8 for n in (*self._cores[0], 1)[:2])
        self.effort = times * width * min(rows, columns) * max(rows * columns * width, taken, given)
        self.scratch_nbytes = 8 * (1 + math.prod(self._lengths)) * (taken + given)

    def run(self, threads: Threads, bound: Bound) -> None:
        group, routine = self._group, self._routine
        operands = [
            np.broadcast_to(bound.array(each.load, each.shape), self._shape + core)
            for each, core in zip(group.operands, self._cores, strict=True)
        ]
        out = bound.output(0, group.result.dtype, (group.result.size,))
        parts = np.split(out, list(itertools.accumulate(map(math.prod, self._results[:-1]))))
        outs = list(map(np.reshape, parts, self._results))

        def run_part(part: Block) -> None:
            if group.routine.startswith("svd") and not np.isfinite(operands[0][part]).all():
                # LAPACK may never return.
                raise np.linalg.LinAlgError(routine.failure)
            results = routine.compute(*(each[part] for each in operands))
            for target, result in zip(outs, results if isinstance(results, tuple) else (results,), strict=True):
                target[part] = result

        threads.each(run_part, blocks(self._shape, self._lengths))
