"""Rough estimates of what a group takes, by which it is given to the event loop, a thread or a worker process."""

import math
from typing import NamedTuple

from vkfuse_plan import plan
from vkfuse_plan.dtypes import DTYPES, DTypeName, kind_of
from vkfuse_providers.cpu.kernels import attention, covariance, host, products, sorting, transforms, windows, writes
from vkfuse_providers.cpu.kernels.reductions import widest

# On one core: a step of an expression for one element, and a multiplication in a product of float32 matrices.
_STEP_S, _MULTIPLICATION_S = 0.5e-9, 0.03e-9
# Sorting, for each element and each doubling of the row: values in vector registers, indices, and complex numbers.
_VECTOR_SORT_S, _SORT_S, _COMPLEX_SORT_S = 0.6e-9, 3e-9, 50e-9
# Less than this is not worth another thread.
_SHARE_S = 0.0005
# The OpenBLAS in NumPy's wheels is built for this many.
_MAX_BLAS_CALLERS = 64
# A unit of `host.effort`.
_EFFORT_S = 0.1e-9
# A decomposition that takes less gains little from BLAS's threads, and would mostly be waiting for a worker.
_SHORT_DECOMPOSITION_S = 0.02


class Cost(NamedTuple):
    # On one core.
    seconds: float
    # For each thread that works on it, apart from blocks that fit the cache.
    scratch_nbytes: int = 0
    # The longest call that cannot be stopped, where that grows with the arrays.
    step_s: float = 0.0
    # The most threads that it has a use for, where each needs that scratch.
    parts: int | None = None
    holds_gil: bool = False
    # Only BLAS could share it among threads, and that has them only in a worker.
    needs_blas_threads: bool = False


def _multiplication_s(name: DTypeName) -> float:
    dtype = DTYPES[name]
    if kind_of(dtype) not in "fc":  # BLAS has no integers
        return 2 * _STEP_S
    return _MULTIPLICATION_S * {"float32": 1, "complex64": 4, "complex128": 8}.get(name, 2)


def _sort_s(group: plan.SortGroup) -> float:
    dtype = DTYPES[group.x.dtype]
    if kind_of(dtype) == "c":
        return _COMPLEX_SORT_S
    is_selection = 16 * group.keep < group.shape[-1]
    return _VECTOR_SORT_S if is_selection or (sorting.sorts_values(group) and dtype.itemsize > 2) else _SORT_S


def cost_of(group: plan.Group, cores: int, *, in_place: bool = False) -> Cost:
    def worth(seconds: float) -> int:
        return min(cores, _MAX_BLAS_CALLERS, 1 + int(seconds / _SHARE_S))

    untouched = getattr(group, "base", None) if in_place else None
    seconds = _STEP_S * sum(math.prod(shape) for step, shape in group.leaves() if step is not untouched)
    match group:
        case plan.MatmulGroup():
            seconds += math.prod(group.shape) * group.k * _multiplication_s(group.a.dtype)
            return Cost(seconds, products.scratch_nbytes(group, worth(seconds)), parts=worth(seconds))
        case plan.ConvolutionGroup():
            seconds += _STEP_S * math.prod(group.shape) * group.k / min(group.w.shape[1], 16)
            return Cost(seconds, parts=worth(seconds))
        case plan.CovarianceGroup(rows=rows, columns=columns):
            seconds = 4 * seconds + columns**2 * (rows * _multiplication_s(group.dtype) / 2 + 10 * _STEP_S)
            is_narrow = covariance.is_narrow(group)
            nbytes = 8 * columns * (columns * (3 if is_narrow else 1) + min(rows, 1024))
            return Cost(seconds, nbytes, parts=worth(seconds) if is_narrow else None)
        case plan.CompositeGroup(name="attention"):
            kernel = attention.Attention(group)
            seconds += math.prod(kernel.shape) * (
                kernel.multiplications * _MULTIPLICATION_S + 8 * kernel.scores * _STEP_S
            )
            return Cost(seconds, kernel.scratch_nbytes, parts=worth(seconds))
        case plan.CompositeGroup(name="window_sum" | "window_rank"):
            sliding = windows.Windows(group)
            return Cost(seconds := sliding.steps * _STEP_S, sliding.scratch_nbytes, parts=worth(seconds))
        case plan.SortGroup():
            length = sorting.length_sorted_at_once(group)
            each_s = _sort_s(group) * length.bit_length()
            return Cost(math.prod(group.shape) * each_s, sorting.scratch_nbytes(group), length * each_s, group.rows)
        case plan.ScatterGroup(base=base) if group.combine == "add":
            wide = widest(DTYPES[base.dtype])
            if in_place and writes.adds_sparsely(group):
                return Cost(40 * seconds, 64 * math.prod(group.updates))
            if wide == base.dtype:
                return Cost(4 * seconds)
            return Cost(4 * seconds + 2 * _STEP_S * math.prod(group.shape), wide.itemsize * math.prod(group.shape))
        case _ if transforms.is_transform(group):
            lines = transforms.Lines(group)
            each_s = _EFFORT_S * lines.effort
            seconds += lines.size * each_s
            return Cost(seconds, lines.scratch_nbytes, each_s, min(lines.part_count, worth(seconds)))
        case plan.HostGroup():
            stack = host.Stack(group)
            each_s = _EFFORT_S * stack.effort
            seconds, is_long = seconds + stack.size * each_s, each_s > _SHORT_DECOMPOSITION_S
            parts = 1 if is_long or stack.holds_gil else min(stack.part_count, worth(seconds))
            return Cost(seconds, stack.scratch_nbytes, each_s, parts, stack.holds_gil, needs_blas_threads=is_long)
    return Cost(seconds)
