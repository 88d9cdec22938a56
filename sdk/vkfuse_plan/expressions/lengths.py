"""Euclidean lengths that neither overflow nor flush to zero on the way."""

import math

from vkfuse_plan import dtypes, graph
from vkfuse_plan.graph import Node, apply, reduce

# Above this length, what has flushed to zero is too little to matter. Below it, no sum scaled up by `_FAR` overflows.
_LEAST_PLAIN_LENGTH = 2.0**-33
_FAR = 2.0**96


def euclidean_length(x: Node, axes: tuple[int, ...], eps: Node | None = None) -> Node:
    """`sqrt(sum(x ** 2) + eps)` in the working dtype, with the axes kept.

    The squares of float32 may overflow or flush to zero. So, as in Blue's algorithm, they are also summed scaled down
    and scaled up. The three sums share one pass over memory, where scaling by the largest value would take two.
    """

    def root(factor: float) -> Node:
        def scaled(node: Node) -> Node:
            return node if factor == 1 else apply("multiply", node, factor)

        total = reduce("sum", apply("square", scaled(wide)), axes, keepdims=True)
        found = apply("sqrt", total if eps is None else apply("add", total, scaled(scaled(eps))))
        return found if factor == 1 else apply("multiply", found, 1 / factor)

    wide = graph.cast(x, dtypes.working(x.dtype))
    plain = root(1)
    if wide.dtype != dtypes.FLOAT32 or not dtypes.squares_may_leave(x.dtype, wide.dtype):
        return plain
    bounded = graph.where(apply("equal", plain, math.inf), root(1 / _FAR), plain)
    return graph.where(apply("less", plain, _LEAST_PLAIN_LENGTH), root(_FAR), bounded)
