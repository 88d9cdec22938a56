"""Rough estimates of what a group takes, by which it is given to the event loop, a thread or a worker process."""

import math
from typing import NamedTuple

from vkfuse_plan import plan, routines
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_providers.cpu import host, products, sorting
from vkfuse_providers.cpu.reductions import widest

# On one core: a step of an expression for one element, and a multiplication in a product of float32 matrices.
_STEP_S, _MULTIPLICATION_S = 0.5e-9, 0.03e-9
# Sorting a key or an index, for each doubling of the row.
_SORT_S, _ARGSORT_S = 0.5e-9, 2e-9
# A unit of `host.effort`.
_EFFORT_S = 0.1e-9


class Cost(NamedTuple):
    # On one core.
    seconds: float
    # For each thread that works on it, apart from blocks that fit the cache.
    scratch_nbytes: int = 0
    # The longest call that cannot be stopped, where that grows with the arrays.
    step_s: float = 0.0
    # How many threads can each need that scratch.
    parts: int = 1
    holds_gil: bool = False


def _multiplication_s(name: DTypeName) -> float:
    dtype = DTYPES[name]
    if dtype.kind not in "fc":  # BLAS has no integers
        return 2 * _STEP_S
    return _MULTIPLICATION_S * {"float32": 1, "complex64": 4, "complex128": 8}.get(name, 2)


def cost_of(group: plan.Group, cores: int) -> Cost:
    seconds = _STEP_S * sum(math.prod(shape) for _, shape in group.leaves())
    match group:
        case plan.MatmulGroup():
            seconds += math.prod(group.shape) * group.k * _multiplication_s(group.a.dtype)
            return Cost(seconds, products.scratch_nbytes(group))
        case plan.ConvolutionGroup():
            return Cost(seconds + _STEP_S * math.prod(group.shape) * group.k / min(group.shape[2], 16))
        case plan.CovarianceGroup(rows=rows, columns=columns):
            row_s = columns**2 * _multiplication_s(group.dtype)
            step_s = min(rows, 1024) * row_s / cores + 20 * _STEP_S * columns**2
            return Cost(4 * seconds + rows * row_s + step_s, (32 * columns + 16 * min(rows, 1024)) * columns, step_s)
        case plan.SortGroup():
            length = sorting.length_sorted_at_once(group)
            each_s = (_SORT_S if sorting.sorts_values(group) else _ARGSORT_S) * length.bit_length()
            return Cost(math.prod(group.shape) * each_s, sorting.scratch_nbytes(group), length * each_s, group.rows)
        case plan.ScatterGroup(base=base) if group.combine == "add":
            wide = widest(DTYPES[base.dtype])
            return Cost(4 * seconds, (wide != base.dtype) * wide.itemsize * math.prod(group.shape))
        case plan.HostGroup():
            stack, is_fft = host.Stack(group), routines.ROUTINES[group.routine].is_fft
            each_s, parts = _EFFORT_S * stack.effort, stack.part_count if is_fft else 1
            # NumPy keeps the GIL through a decomposition whose results have few elements.
            return Cost(seconds + stack.size * each_s, stack.scratch_nbytes, each_s, parts, holds_gil=not is_fft)
    return Cost(seconds)
