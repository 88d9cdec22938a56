"""The covariance of the columns of `x`, which is cast to `dtype` as it is read. Kernels build on its parts."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vkfuse_plan import dtypes, graph, ops, plan
from vkfuse_plan.composites import Composite, Example, Gradients, Normal, Recogniser, check_floats
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions import idioms, refs
from vkfuse_plan.expressions.terms import Term, call, where
from vkfuse_plan.graph import Node, Operand, apply, reduce
from vkfuse_plan.plan import NanPolicy


def _shape(
    x: ArrayType, weights: ArrayType | None = None, *, dtype: DType, ddof: float, nan_policy: NanPolicy
) -> list[ArrayType]:
    check_floats("covariance", dtype, weights)
    if dtypes.kind_of(x.dtype) == "c" or not math.isfinite(ddof):
        raise ValueError(f"covariance: takes real numbers and a finite ddof, not {x.dtype} and {ddof}")
    return [ArrayType(x.shape[1:] * 2, dtype)]


class Centring(NamedTuple):
    """What covariance needs before its product: `(x - centre) - error` has weighted mean zero down each column."""

    centre: Node
    error: Node
    # One weight a row, as a column, zero where a row is omitted. None if all rows count once.
    weights: Node | None
    divisor: Node


def _total(x: Node) -> Node:
    return reduce("sum", x, (0,))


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
        counted = reduce("min", apply("bitwise_invert", apply("isnan", x)), (1,), keepdims=True)
        column = graph.where(counted, column, 0)
    divisor = apply("maximum", apply("subtract", graph.reshape(_total(column), ()), ddof), 0)
    return Centring(*_weighted_centre(x, column, counted), column, divisor)


def _shrink(squares: Node, count: Node) -> Node:
    """1, or if a column's sum of squares nears overflow, a power of two that makes each sum smaller than its mean."""
    is_near = apply("greater", squares, float(dtypes.finfo_of(squares.dtype).max) / 4)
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


def _define(x: Node, weights: Node | None = None, *, dtype: DType, ddof: float, nan_policy: NanPolicy) -> list[Node]:
    x = graph.cast(x, dtype)
    if nan_policy == "pairwise":
        return [_pairwise_covariance(x, weights, ddof)]
    centre, error, column, _ = parts = centring(x, weights, ddof, nan_policy)
    shrink, divisor = shrinking(x, parts)
    centred = apply("multiply", apply("subtract", apply("subtract", x, centre), error), shrink)
    if column is not None and nan_policy == "omit":
        centred = graph.where(column, centred, 0)
    weighted = centred if column is None else apply("multiply", centred, column)
    return [apply("divide", mirror_upper(_gram(weighted, centred)), divisor)]


def _whole_rows(grad: Term, out: Term, x: Term, weights: Term | None, ddof: float) -> tuple[Term, Term]:
    """The mean's own gradient cancels, since the weighted, centred columns add up to zero."""
    centre, error, _, divisor = centring(x.node, None if weights is None else weights.node, ddof, "propagate")
    spread, scaled = x - Term(centre) - Term(error), grad / Term(divisor)
    pulled = spread @ (scaled + scaled.mT)
    by_weight = 0.5 * (spread * pulled).reduce("sum", 1) - (scaled * out).reduce("sum", 0, 1)
    return pulled if weights is None else pulled * weights, by_weight


def _pairs(grad: Term, out: Term, x: Term, weights: Term | None, ddof: float) -> tuple[Term, Term]:
    """`means[i, j]` is the mean of column `i` over the rows that also have column `j`."""
    is_missing = ~call("isfinite", x)
    present = (~is_missing).like(x)
    counts, filled = present if weights is None else present * weights, where(is_missing, 0, x)
    total = counts.reduce("sum", 0)
    spread = where(is_missing, 0, filled - (filled * counts).reduce("sum", 0) / where(total > 0, total, 1))
    pairs = counts.mT @ present
    is_defined = pairs > max(ddof, 0)
    means = (spread * counts).mT @ present / where(is_defined, pairs, 1)
    scaled = where(is_defined, grad / where(is_defined, pairs - ddof, 1), 0)
    both = scaled + scaled.mT
    pulled, shift = spread @ both, present @ (both * means)
    rest = present @ (scaled * (means * means.mT - where(is_defined, out, 0)))
    by_weight = (spread * (0.5 * pulled - shift) + present * rest).reduce("sum", 1)
    return where(is_missing, 0, (pulled - shift) * counts), by_weight


def _gradient(
    grad: Term, results: Sequence[Term], given: Term, *counts: Term, dtype: DType, ddof: float, nan_policy: NanPolicy
) -> Gradients:
    (out,), rows = results, given.shape[0]
    x, weights = given.like(out), counts[0].reshape(rows, 1) if counts else None
    if nan_policy == "omit":
        is_omitted = call("isnan", x).reduce("max", 1)
        kept = (~is_omitted).like(x) if weights is None else where(is_omitted, 0, weights)
        found = _whole_rows(grad, out, where(is_omitted, 0, x), kept, ddof)
        by_x, by_weight = (where(is_omitted, 0, each) for each in found)
    else:
        by_x, by_weight = (_pairs if nan_policy == "pairwise" else _whole_rows)(grad, out, x, weights, ddof)
    return {0: by_x.like(given), 1: by_weight.reshape(rows)}


def _scaled_products(node: Node, context: idioms.Context) -> Iterator[tuple[Node, Node, idioms.Scale]]:
    """Each way to read `node` as `a @ b` scaled by a number, which may stand on the product or on either side."""
    if node.op == ops.MATMUL:
        a, b = node.args
        yield from ((plain, b, scale) for plain, scale in idioms.scalings(refs.ref_to(a)))
        yield from ((a, plain, scale) for plain, scale in idioms.scalings(refs.ref_to(b)))
    for product, scale in idioms.scalings(refs.ref_to(node)):
        if context.sole(product, ops.MATMUL):
            yield product.args[0], product.args[1], scale


def _find(node: Node, context: idioms.Context) -> Node | None:
    for a, b, scale in _scaled_products(node, context) if len(node.shape) == 2 else ():
        if not idioms.is_transpose(a, b):
            continue
        if (found := idioms.centred(b)) is not None and found[1] == (0,):
            x = idioms.uncast(found[0])
        elif (found := idioms.centred(a)) is not None and found[1] == (1,):
            x = graph.transpose(idioms.uncast(found[0]))
        else:
            continue
        for ddof in (1, 0):
            divisor = x.shape[0] - ddof
            if divisor and context.equals(scale.number, divisor if scale.divides else 1 / divisor):
                return COVARIANCE(x, dtype=node.dtype, ddof=float(ddof), nan_policy="propagate")[0]
    return None


def _examples(normal: Normal) -> Iterator[Example]:
    usual, gaps = {"dtype": dtypes.FLOAT32, "ddof": 1.0, "nan_policy": "propagate"}, normal(101, 7)
    gaps[::9, 2] = gaps[::7, 5] = np.nan
    yield "columns far from zero", [normal(501, 19) + 1000], usual
    yield "integers, with ddof 0", [normal(33, 3, dtype="int32")], usual | {"ddof": 0.0, "dtype": dtypes.FLOAT64}
    yield "weights and omitted rows", [gaps, abs(normal(101)) + 1], usual | {"nan_policy": "omit"}
    yield "pairs with gaps", [gaps], usual | {"ddof": 2.0, "nan_policy": "pairwise"}


_RECOGNISER = Recogniser(("multiply", "divide", ops.MATMUL), _find)
COVARIANCE = Composite("covariance", _shape, _define, [_gradient], _RECOGNISER, _examples, group=plan.CovarianceGroup)
