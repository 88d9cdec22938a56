"""Decompositions and FFTs, by NumPy."""

import math

import numpy as np

from vkfuse_plan import plan, routines
from vkfuse_providers.cpu.expression import Bound


def work(group: plan.HostGroup) -> int:
    """Roughly, the multiplications that it takes."""
    elements = max(group.result.size, *(math.prod(each.shape) for each in group.operands))
    return elements * (16 if routines.ROUTINES[group.routine].is_fft else 4 * min(group.operands[0].shape[-2:]))


def run(group: plan.HostGroup, bound: Bound) -> None:
    routine = routines.ROUTINES[group.routine]
    operands = [bound.array(each.load, each.shape) for each in group.operands]
    if group.routine.startswith("svd") and not np.isfinite(operands[0]).all():
        raise np.linalg.LinAlgError("SVD did not converge: the matrix holds NaN or infinity")  # LAPACK may never return
    results = routine.compute(*operands, **({"n": group.n, "norm": group.norm} if routine.is_fft else {}))
    out, start = bound.output(0, group.result.dtype, (group.result.size,)), 0
    for result in results if isinstance(results, tuple) else (results,):
        out[start : start + result.size].reshape(result.shape)[...] = result
        start += result.size
