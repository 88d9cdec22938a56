"""A weighted sum of each window, in the precision and the order that give SciPy's answer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vkfuse._array import Array, wrap
from vkfuse._conversion import asarray
from vkfuse._functions import namespace as xp
from vkfuse._functions.products import as_number
from vkfuse.ndimage._arguments import Table, by_parts
from vkfuse_plan import dtypes, graph
from vkfuse_plan.composites.windows import NEGLIGIBLE, WINDOW_SUM, Order
from vkfuse_plan.dtypes import DType, kind_of
from vkfuse_plan.expressions.borders import Border
from vkfuse_plan.layout import Shape

# Well within these, float32 holds a factor to its full precision.
_TINY, _HUGE = 1e-36, 1e36


def fits_float32(value: Any) -> bool:
    """Whether rounding an image, weights or a number to float32 is within a float32 result's tolerance."""
    if isinstance(value, Array):
        return np.can_cast(dtypes.usual(value.dtype), dtypes.FLOAT32)
    size = abs(value)
    is_lost = (size > 0) & (size < _TINY) | (size > _HUGE) & (size < math.inf)
    return not (is_lost if type(is_lost) is bool else is_lost.any())


def _symmetries(weights: Any) -> tuple[Any, Any]:
    """Whether they are symmetric, and antisymmetric. SciPy's own test would take any tiny weights for symmetric."""
    half, flat = weights.size // 2, weights.reshape(-1)
    slack = NEGLIGIBLE * abs(flat).max().clip(None, 1)
    return (abs(flat[:half] - flat[:half:-1]) <= slack).all(), (abs(flat[:half] + flat[:half:-1]) <= slack).all()


class Weights:
    """Real weights, and what decides how they are summed. That is worked out once, so a filter may keep its own."""

    def __init__(self, values: Table) -> None:
        self.values = values if isinstance(values, Array) else values.astype(np.float64)
        self.fit_float32 = fits_float32(self.values)

    @functools.cached_property
    def whole_gain(self) -> float:
        """The sum of their magnitudes, if they are known to be whole numbers."""
        if isinstance(self.values, Array) or (self.values != self.values.round()).any():
            return math.inf
        return float(np.abs(self.values).sum())

    @functools.cached_property
    def line_order(self) -> Order | None:
        """The order in which SciPy adds a filter along one line. None if only the daemon can tell."""
        if self.values.size % 2 == 0:
            return "last_first"
        if isinstance(self.values, Array):
            return None
        with np.errstate(invalid="ignore"):
            is_even, is_odd = _symmetries(self.values)
        return "symmetric" if is_even else "antisymmetric" if is_odd else "last_first"


class Sums:
    """The passes of one filter, each of which gives `dtype`. Weights that several share are uploaded once."""

    def __init__(self, dtype: DType, cval: Any = 0) -> None:
        self._dtype, self._cval = dtype, cval
        self._resident: dict[tuple[Weights, DType], Array] = {}

    def _working(self, x: Array, weights: Weights, cval: Any, dtype: DType, divisor: int | None) -> DType:
        if dtype == dtypes.FLOAT32 and weights.fit_float32 and fits_float32(x) and fits_float32(cval):
            return dtypes.FLOAT32
        if dtype == dtypes.FLOAT64 or divisor or kind_of(x.dtype) == "f" or isinstance(cval, Array):
            return dtypes.FLOAT64
        largest = max(256.0**x.dtype.itemsize, abs(float(cval)))
        is_exact = float(cval).is_integer() and largest * weights.whole_gain <= 2**24
        return dtypes.FLOAT32 if is_exact else dtypes.FLOAT64

    def _of_real(
        self, x: Array, cval: Any, dtype: DType, *,
        weights: Weights, size: Shape, before: Shape, border: Border, is_line: bool, divisor: int | None,
    ) -> Array:  # fmt: skip
        cval = cval if border == "constant" else 0
        working = self._working(x, weights, cval, dtype, divisor)
        if (table := self._resident.get((weights, working))) is None:
            table = self._resident[weights, working] = asarray(weights.values, working)
        arrays = graph.cast(x.node, dtypes.working(x.dtype)), graph.reshape(table.node, size)
        numbers = {"outside": as_number("ndimage: cval", cval, working)}
        numbers |= {"divisor": graph.constant(divisor, working)} if divisor else {}

        def summed(order: Order) -> Array:
            (node,) = WINDOW_SUM(
                *arrays, **numbers, before=before, border=border, order=order, dtype=dtypes.NAMES[dtype]
            )
            return wrap(node, x, table, cval)

        if not is_line:
            return summed("sparse")
        # Pairs would give resident weights the wrong gradient, and a float does not depend on the last bit.
        if working == dtypes.FLOAT32 or (isinstance(weights.values, Array) and kind_of(dtype) == "f"):
            return summed("raster")
        if weights.line_order is not None:
            return summed(weights.line_order)
        is_even, is_odd = _symmetries(table)
        return xp.where(is_even, summed("symmetric"), xp.where(is_odd, summed("antisymmetric"), summed("last_first")))

    def window(
        self, x: Array, weights: Weights, size: Shape, before: Shape, border: Border,
        *, is_line: bool = False, divisor: int | None = None,
    ) -> Array:  # fmt: skip
        """SciPy adds the terms of its filters along one line in an order of their own, and leaves none out."""
        if not x.ndim:
            return self.window(x[None], weights, (1,), (0,), border).reshape(())
        of_real: Callable[[Array, Any, DType], Array] = functools.partial(
            self._of_real, weights=weights, size=size, before=before, border=border, is_line=is_line, divisor=divisor
        )
        return by_parts(of_real, x, self._cval, self._dtype)

    def line(
        self, x: Array, weights: Weights, axis: int, border: Border, lead: int | None = None, divisor: int | None = None
    ) -> Array:
        """Without a `lead`, the window is centred."""
        size, before = [1] * x.ndim, [0] * x.ndim
        size[axis], before[axis] = weights.values.size, weights.values.size // 2 if lead is None else lead
        return self.window(x, weights, tuple(size), tuple(before), border, is_line=True, divisor=divisor)
