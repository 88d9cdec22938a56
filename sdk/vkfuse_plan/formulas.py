"""The four named patterns, written in primitives.

They run in place of a pattern that a provider declines and when fusion is off. Providers also build on their parts.
"""

import math
from typing import NamedTuple

import numpy as np

from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node, Operand, apply, reduce
from vkfuse_plan.plan import NanPolicy

# Above this length, what has flushed to zero is too little to matter. Below it, no sum scaled up by `_FAR` overflows.
_LEAST_PLAIN_LENGTH = 2.0**-33
_FAR = 2.0**96


class Centring(NamedTuple):
    """What covariance needs before its product: `(x - centre) - error` has weighted mean zero down each column."""

    centre: Node
    error: Node
    # One weight a row, as a column, zero where a row is omitted. None if all rows count once.
    weights: Node | None
    divisor: Node


def _total(x: Node) -> Node:
    return reduce("sum", x, (0,))


def _unless_nan(x: Node) -> Node:
    return apply("bitwise_invert", apply("isnan", x))


def _weighted_centre(x: Node, weights: Node, counted: Operand) -> tuple[Node, Node]:
    def mean(values: Node) -> Node:
        return apply("divide", _total(graph.where(counted, apply("multiply", values, weights), 0)), total)

    total = _total(weights)
    centre = mean(x)
    return centre, mean(apply("subtract", x, centre))


def centring(x: Node, weights: Node | None, ddof: float, nan_policy: NanPolicy) -> Centring:
    rows = x.shape[0]
    if weights is None and nan_policy == "propagate":
        divisor = graph.constant(max(rows - ddof, 0), x.dtype)
        return Centring(reduce("centre", x, (0,)), reduce("centre_error", x, (0,)), None, divisor)
    column = graph.constant(1, x.dtype) if weights is None else graph.reshape(weights, (rows, 1))
    counted: Operand = True
    if nan_policy == "omit":
        counted = reduce("min", _unless_nan(x), (1,), keepdims=True)
        column = graph.where(counted, column, 0)
    divisor = apply("maximum", apply("subtract", graph.reshape(_total(column), ()), ddof), 0)
    return Centring(*_weighted_centre(x, column, counted), column, divisor)


def _shrink(squares: Node, count: Node) -> Node:
    """1, or if a column's sum of squares nears overflow, a power of two that makes each sum smaller than its mean."""
    is_near = apply("greater", squares, float(np.finfo(squares.dtype).max) / 4)
    halvings = apply("ceil", apply("divide", apply("log2", apply("maximum", count, 1)), 2))
    return graph.where(reduce("max", is_near, (0,)), apply("pow", 2, apply("subtract", -1, halvings)), 1)


def _weighted_squares(centred: Node, weights: Node) -> Node:
    return _total(graph.where(weights, apply("multiply", apply("square", centred), weights), 0))


def shrinking(x: Node, parts: Centring) -> tuple[Node, Node]:
    """A factor for the centred values, so that their product overflows only if the result does, and its divisor."""
    if parts.weights is None:
        squares = apply("multiply", reduce("var", x, (0,)), x.shape[0])
    else:
        squares = _weighted_squares(apply("subtract", x, parts.centre), parts.weights)
    shrink = _shrink(squares, parts.divisor)
    return shrink, apply("multiply", apply("multiply", parts.divisor, shrink), shrink)


def mirror_upper(square: Node) -> Node:
    """The symmetric matrix with `square`'s upper triangle."""
    n = square.shape[0]
    index = graph.positions(n, dtypes.INT32)
    return graph.where(apply("less_equal", graph.reshape(index, (n, 1)), index), square, graph.transpose(square))


def _gram(a: Node, b: Node) -> Node:
    return graph.matmul(graph.transpose(a), b)


def _pairwise_covariance(x: Node, weights: Node | None, ddof: float) -> Node:
    # Each pair has its own rows and so its own means. Centring on each column's overall mean first keeps the
    # correction for that small.
    present = apply("isfinite", x)
    weight = graph.constant(1, x.dtype) if weights is None else graph.reshape(weights, (x.shape[0], 1))
    counts = graph.where(present, weight, 0)
    centre, error = _weighted_centre(x, counts, present)
    centred = graph.where(present, apply("subtract", apply("subtract", x, centre), error), 0)
    shrink = _shrink(_weighted_squares(centred, counts), reduce("max", _total(counts), (0,)))
    centred = apply("multiply", centred, shrink)
    weighted = centred if weights is None else apply("multiply", centred, weight)
    mask = graph.cast(present, x.dtype)
    pairs, sums = _gram(mask if weights is None else counts, mask), _gram(weighted, mask)
    correction = apply("divide", apply("multiply", sums, graph.transpose(sums)), pairs)
    divisor = apply("subtract", pairs, ddof)
    result = apply("divide", apply("subtract", _gram(weighted, centred), correction), divisor)
    result = apply("divide", result, apply("square", shrink))
    return mirror_upper(graph.where(apply("greater", divisor, 0), result, float("nan")))


def covariance(x: Node, weights: Node | None, dtype: DType, ddof: float, nan_policy: NanPolicy) -> Node:
    x = graph.cast(x, dtype)
    if nan_policy == "pairwise":
        return _pairwise_covariance(x, weights, ddof)
    centre, error, column, _ = parts = centring(x, weights, ddof, nan_policy)
    shrink, divisor = shrinking(x, parts)
    centred = apply("multiply", apply("subtract", apply("subtract", x, centre), error), shrink)
    if column is not None and nan_policy == "omit":
        centred = graph.where(column, centred, 0)
    weighted = centred if column is None else apply("multiply", centred, column)
    return apply("divide", mirror_upper(_gram(weighted, centred)), divisor)


def image_normalize(x: Node, dtype: DType, axes: tuple[int, ...], numbers: dict[str, Node]) -> Node:
    """`numbers` holds any of eps, gain, bias and gamma."""
    x = graph.cast(x, dtype)
    centre, error, spread = (reduce(name, x, axes, keepdims=True) for name in ("centre", "centre_error", "var"))
    if "eps" in numbers:
        spread = apply("add", spread, numbers["eps"])
    scale = apply("divide", 1, apply("sqrt", spread))
    result = apply("multiply", apply("subtract", apply("subtract", x, centre), error), scale)
    if "gain" in numbers:
        result = apply("multiply", result, numbers["gain"])
    if "bias" in numbers:
        result = apply("add", result, numbers["bias"])
    if "gamma" in numbers:
        result = apply("pow", apply("maximum", result, 0), numbers["gamma"])
    return result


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
    if x.dtype != dtypes.FLOAT32:
        return plain
    bounded = graph.where(apply("equal", plain, math.inf), root(1 / _FAR), plain)
    return graph.where(apply("less", plain, _LEAST_PLAIN_LENGTH), root(_FAR), bounded)


def power_step(a: Node, b: Node, eps: Node) -> Node:
    product = graph.matmul(a, b)
    return apply("divide", product, euclidean_length(product, (0,), eps))


def explained_variance(q: Node, g: Node) -> Node:
    return _total(apply("multiply", q, graph.matmul(g, q)))


def expand(node: Node) -> Node:
    """A pattern node in primitives. Any other node as it is."""
    match node.op:
        case ops.COVARIANCE:
            return covariance(node.args[0], node.args[1] if node.args[1:] else None, node.dtype, *node.attr)
        case ops.IMAGE_NORMALIZE:
            axes, names = node.attr
            return image_normalize(node.args[0], node.dtype, axes, dict(zip(names, node.args[1:], strict=True)))
        case ops.POWER_STEP:
            return power_step(*node.args)
        case ops.EXPLAINED_VARIANCE:
            return explained_variance(*node.args)
    return node
