"""The powers of two that bring whole images into float16's range, by the rule that pack.comp has for single lines."""

import math

from vkfuse_plan.dtypes import FLOAT32
from vkfuse_plan.graph import Node, apply, cast, reduce, where

_MAX_SIZE, _MIN_SCALED = 2.0**40, 2.0**-15


def scales_over(x: Node, axes: tuple[int, ...]) -> Node:
    """Zero where the elements along `axes` do not fit."""
    sizes = apply("abs", cast(x, FLOAT32))
    largest, least = reduce("max", sizes, axes), reduce("min", where(apply("equal", sizes, 0), math.inf, sizes), axes)
    scale = apply("exp2", apply("subtract", 14, apply("floor", apply("log2", largest))))
    fits = apply("bitwise_and", apply("less", largest, _MAX_SIZE), apply("greater", largest, 1 / _MAX_SIZE))
    fits = apply("bitwise_and", fits, apply("greater_equal", apply("multiply", least, scale), _MIN_SCALED))
    return where(fits, scale, cast(apply("equal", largest, 0), FLOAT32))
