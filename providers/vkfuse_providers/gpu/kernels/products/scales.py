"""The powers of two that bring rows of float32 into float16's range, for products in halves.

Each row's largest element lands between 2^14 and 2^15. A scale of zero sends the row's tiles to the float32 kernel.
"""

import math

from vkfuse_plan.dtypes import FLOAT32
from vkfuse_plan.graph import Node, apply, cast, reduce, where

# Within this of 1, two scales and a sum multiply without overflow or underflow.
_MAX_SIZE = 2.0**40
# From this size on, a high and a low half hold 21 bits of a scaled element, and two low halves are 2^-20 of a product.
_MIN_SCALED = 2.0**-15


def _scale(largest: Node, least: Node | None = None) -> Node:
    scale = apply("exp2", apply("subtract", 14, apply("floor", apply("log2", largest))))
    fits = apply("bitwise_and", apply("less", largest, _MAX_SIZE), apply("greater", largest, 1 / _MAX_SIZE))
    if least is not None:
        fits = apply("bitwise_and", fits, apply("greater_equal", apply("multiply", least, scale), _MIN_SCALED))
    return where(fits, scale, cast(apply("equal", largest, 0), FLOAT32))


def row_scales(x: Node) -> Node:
    """Along the last axis. Any element may meet a far larger one in the other operand, so all must keep their bits."""
    sizes, axes = apply("abs", x), (len(x.shape) - 1,)
    return _scale(reduce("max", sizes, axes), reduce("min", where(apply("equal", sizes, 0), math.inf, sizes), axes))


def centred_scales(x: Node, centre: Node) -> Node:
    """Of the columns of `x - centre`. What their smallest elements lose is below 2^-50 of a correlation each."""
    above, below = apply("subtract", reduce("max", x, (0,)), centre), apply("subtract", centre, reduce("min", x, (0,)))
    # Twice, as the centre's rounding error is taken off too.
    return _scale(apply("multiply", apply("maximum", above, below), 2))
