"""Running totals along an axis."""

from collections.abc import Callable

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import along, as_axis
from vkfuse.onnx._operators.tensors.precision import widened
from vkfuse.onnx._operators.values import Known, Operators


def _running(name: str, scan: Callable[..., Array]) -> Callable[..., Array]:
    def operator(x: Array, axis: Known, *, exclusive: int = 0, reverse: int = 0) -> Array:
        at = as_axis(name, axis.item(), x.ndim)
        order = along(at, slice(None, None, -1 if reverse else 1))
        totals = scan(x[order], axis=at, dtype=x.dtype, include_initial=bool(exclusive))
        return totals[along(at, slice(x.shape[at]))][order]

    return operator


def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    """Each round doubles the terms that an element holds. One shift for all would lose the small prefixes."""
    running, reach = vf.moveaxis(widened(x), axis, 0), 1
    while reach < running.shape[0]:
        running = vf.concat([running[:reach], vf.logaddexp(running[:-reach], running[reach:])])
        reach *= 2
    return vf.moveaxis(running, 0, axis).astype(x.dtype, copy=False)


OPERATORS: Operators = {
    "CumProd": {26: _running("CumProd", vf.cumulative_prod)},
    "CumSum": {11: _running("CumSum", vf.cumulative_sum)},
    "LogCumSumExp": {29: log_cum_sum_exp},
}
