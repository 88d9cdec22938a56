"""A weighted sum of each window, in the precision and the order that give SciPy's answer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, wrap
from vkfuse._conversion import asarray
from vkfuse._functions import namespace as xp
from vkfuse._functions.products import as_number
from vkfuse.ndimage._arguments import Table, by_parts, joined
from vkfuse_plan import dtypes, graph
from vkfuse_plan.composites.windows import NEGLIGIBLE, WINDOW_SUM, Order
from vkfuse_plan.dtypes import DType, kind_of
from vkfuse_plan.expressions.borders import Border
from vkfuse_plan.layout import Shape

# Well within these, float32 holds a factor to its full precision.
_TINY, _HUGE = 1e-36, 1e36


def fits_float32(*values: Any) -> bool:
    """Whether rounding these images, weights and numbers to float32 is within a float32 result's tolerance."""
    for each in values:
        if isinstance(each, Array):
            if not np.can_cast(dtypes.usual(each.dtype), dtypes.FLOAT32):
                return False
        else:
            sizes = np.abs(np.asarray(each, np.float64))
            if ((sizes > 0) & (sizes < _TINY) | (sizes > _HUGE) & (sizes < np.inf)).any():
                return False
    return True


def _is_exact_in_float32(x: Array, weights: Table, cval: Any) -> bool:
    if kind_of(x.dtype) == "f" or isinstance(weights, Array) or isinstance(cval, Array):
        return False
    largest = max(256.0**x.dtype.itemsize, abs(cval))
    return bool(largest * np.abs(weights).sum() <= 2**24 and cval % 1 == 0 and (weights % 1 == 0).all())


def _symmetries(weights: Any) -> tuple[Any, Any]:
    """Whether they are symmetric, and antisymmetric. SciPy's own test would take any tiny weights for symmetric."""
    half, flat = weights.size // 2, weights.reshape(-1)
    slack = NEGLIGIBLE * abs(flat).max().clip(None, 1)
    return (abs(flat[:half] - flat[:half:-1]) <= slack).all(), (abs(flat[:half] + flat[:half:-1]) <= slack).all()


def _real_sum(
    x: Array, weights: Table, before: Shape, border: Border, cval: Any, dtype: DType, is_line: bool, divisor: int | None
) -> Array:
    cval = cval if border == "constant" else 0
    if not isinstance(weights, Array):
        weights = weights.astype(np.float64)
    is_narrow = dtype == dtypes.FLOAT32 and fits_float32(x, weights, cval)
    is_narrow = is_narrow or (dtype != dtypes.FLOAT64 and not divisor and _is_exact_in_float32(x, weights, cval))
    working = dtypes.FLOAT32 if is_narrow else dtypes.FLOAT64
    table, numbers = asarray(weights, working), {"outside": as_number("ndimage: cval", cval, working)}
    numbers |= {"divisor": graph.constant(divisor, working)} if divisor else {}

    def summed(order: Order) -> Array:
        image = graph.cast(x.node, dtypes.working(x.dtype))
        options = {"before": before, "border": border, "order": order, "dtype": dtypes.NAMES[dtype]}
        return wrap(WINDOW_SUM(image, table.node, **numbers, **options)[0], x, table, cval)

    if not is_line:
        return summed("sparse")
    # With pairs, a float's gradient would give each weight its partner's share.
    if is_narrow or (isinstance(weights, Array) and kind_of(dtype) == "f"):
        return summed("raster")
    if weights.size % 2 == 0:
        return summed("last_first")
    if isinstance(weights, Array):
        is_even, is_odd = _symmetries(table)
        return xp.where(is_even, summed("symmetric"), xp.where(is_odd, summed("antisymmetric"), summed("last_first")))
    with np.errstate(invalid="ignore"):
        is_even, is_odd = _symmetries(weights)
    return summed("symmetric" if is_even else "antisymmetric" if is_odd else "last_first")


def window_sum(
    x: Array, weights: Table, before: Shape, border: Border, cval: Any, dtype: DType,
    *, is_line: bool = False, divisor: int | None = None,
) -> Array:  # fmt: skip
    """SciPy adds the terms of its filters along one line in an order of their own, and leaves none out."""

    def with_real(weights: Table) -> Array:
        def of_part(x: Array, cval: Any, dtype: DType) -> Array:
            return _real_sum(x, weights, before, border, cval, dtype, is_line, divisor)

        return by_parts(of_part, x, cval, dtype)

    if not x.ndim:
        line = window_sum(x[None], weights.reshape(1), (0,), border, cval, dtype, is_line=is_line, divisor=divisor)
        return line.reshape(())
    if kind_of(weights.dtype) != "c":
        return with_real(weights)
    first, second = with_real(weights.real), with_real(weights.imag)
    return joined(first.real - second.imag, first.imag + second.real)


def line_sum(
    x: Array, weights: Table, axis: int, lead: int, border: Border, cval: Any, dtype: DType, divisor: int | None = None
) -> Array:
    size, before = [1] * x.ndim, [0] * x.ndim
    size[axis], before[axis] = weights.size, lead
    return window_sum(x, weights.reshape(size), tuple(before), border, cval, dtype, is_line=True, divisor=divisor)


def centred_sum(x: Array, weights: NDArray[Any], axis: int, border: Border, cval: Any, dtype: DType) -> Array:
    return line_sum(x, weights, axis, weights.size // 2, border, cval, dtype)
