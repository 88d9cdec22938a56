"""The filters of images: a weighted sum of the window round each element, and the element of some rank in it.

A window has the rank of the image, and starts `before` its own element. `border` says what lies beyond the image, and
`outside` is the number for a constant one.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.composites import Composite, Example, Gradients, Normal, check_floats
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import DTYPES, DType, DTypeName, kind_of
from vkfuse_plan.expressions import borders, ordering
from vkfuse_plan.expressions.borders import Border
from vkfuse_plan.expressions.terms import Term, call, summed_to, where
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.limits import MAX_RANK, MAX_WINDOW_REACH

# The order in which float64 terms are added. It decides the integer that a sum is truncated to, so these are SciPy's.
#   raster         C order
#   sparse         the same, without the taps whose weights are no larger than NEGLIGIBLE
#   last_first     the last tap, then the others
#   symmetric      the middle tap, then from the ends inwards each pair's sum times the weight of its first
#   antisymmetric  the same with each pair's difference
Order = Literal["raster", "sparse", "last_first", "symmetric", "antisymmetric"]
PAIRINGS = {"symmetric": "add", "antisymmetric": "subtract"}
NEGLIGIBLE = 2.0**-52
# The rank of a window's largest element.
HIGHEST = -1


def schedule(order: str, taps: int) -> tuple[int | None, int]:
    """The tap that a sum starts with, if any, and how many from the first on follow it."""
    if order in PAIRINGS:
        return taps // 2, taps // 2
    return (taps - 1, taps - 1) if order == "last_first" else (None, taps)


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The first and the last value in a sort."""
    if kind_of(dtype) in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == dtypes.BOOL else (-np.inf, np.nan)


def truncated_to(dtype: DType) -> DType:
    """What C casts a float to on its way to `dtype`. From there, what an integer cannot hold wraps round."""
    return (
        dtypes.INT32
        if kind_of(dtype) in "biu" and dtype.itemsize < 4
        else dtypes.INT64
        if dtype == np.uint32
        else dtype
    )


def _check(name: str, x: ArrayType, size: Shape, before: Shape, *types: DType) -> None:
    if not 0 < len(x.shape) == len(size) == len(before) <= MAX_RANK // 2:
        raise ValueError(f"{name}: takes 1 to {MAX_RANK // 2} axes and a window along each, not {x.shape} and {size}")
    for n, taps, lead in zip(x.shape, size, before, strict=True):
        if not 0 <= lead < taps:
            raise ValueError(f"{name}: a window of {taps} cannot start {lead} before its own element")
        if taps > 1 and n + taps > MAX_WINDOW_REACH // 2:
            raise ValueError(f"{name}: an axis and its window must be shorter than {MAX_WINDOW_REACH // 2} together")
    if math.prod(size) > MAX_WINDOW_REACH // 2:
        raise ValueError(f"{name}: a window must have at most {MAX_WINDOW_REACH // 2} elements, not {size}")
    for dtype in x.dtype, *types:
        if kind_of(dtype) == "c" or dtypes.working(dtype) != dtype:
            raise TypeError(f"{name}: takes integers, float32 and float64, not {dtype}")


def _sum_shape(
    x: ArrayType, weights: ArrayType, *, outside: ArrayType, divisor: ArrayType | None = None,
    before: tuple[int, ...], border: Border, order: Order, dtype: DTypeName,
) -> list[ArrayType]:  # fmt: skip
    """It is computed in the dtype of the weights, and cast to `dtype`."""
    _check("window_sum", x, weights.shape, before, DTYPES[dtype])
    check_floats("window_sum", weights.dtype, outside, divisor)
    if dtype == "bool":
        raise TypeError("window_sum: gives numbers, not bool")
    taps = math.prod(weights.shape)
    is_in_line = weights.dtype == dtypes.FLOAT64 and taps == max(weights.shape)
    if order not in ("raster", "sparse") and (not is_in_line or (order in PAIRINGS and taps % 2 == 0)):
        raise ValueError(f"window_sum: weights of {weights.shape} in {weights.dtype} have no {order} order")
    return [ArrayType(x.shape, DTYPES[dtype])]


def _in_order(windows: Node, weights: Node, order: Order) -> Term:
    def term(number: int, pairing: str | None = None) -> Term:
        value, weight = Term(borders.tap(windows, number)), Term(graph.view(weights, layout.Layout((), (), number)))
        if pairing:
            value = call(pairing, value, Term(borders.tap(windows, weights.size - 1 - number)))
        return _weighted(value, weight, order)

    first, count = schedule(order, weights.size)
    terms = [term(first)] if first is not None else []
    terms += [term(number, PAIRINGS.get(order)) for number in range(count)]
    return sum(terms[1:], terms[0])


def _weighted(values: Term, weights: Term, order: Order) -> Term:
    product = call("multiply", values, weights)
    return where(call("abs", weights) > NEGLIGIBLE, product, 0) if order == "sparse" else product


def _define_sum(
    x: Node, weights: Node, *, outside: Node, divisor: Node | None = None,
    before: Shape, border: Border, order: Order, dtype: DTypeName,
) -> list[Node]:  # fmt: skip
    if not x.size:
        return [graph.full(x.shape, 0, DTYPES[dtype])]
    rank, is_whole = len(x.shape), kind_of(DTYPES[dtype]) != "f"
    windows = borders.windows(graph.cast(x, weights.dtype), weights.shape, before, border, outside)
    if weights.dtype == dtypes.FLOAT64 and (is_whole or order in PAIRINGS):
        total = _in_order(windows, weights, order).node
        total = total if divisor is None else graph.apply("divide", total, divisor)
    else:
        terms = _weighted(Term(windows), Term(weights), order)
        terms = terms if divisor is None else terms / Term(divisor)  # so that a mean does not overflow
        total = graph.reduce("sum", terms.node, tuple(range(rank, 2 * rank)))
    return [graph.cast(graph.cast(total, truncated_to(DTYPES[dtype])), DTYPES[dtype])]


def _sum_gradient(
    grad: Term, results: Sequence[Term], x: Term, weights: Term, *, outside: Term, divisor: Term | None = None,
    before: Shape, border: Border, order: Order, dtype: DTypeName,
) -> Gradients:  # fmt: skip
    size, working, found = weights.shape, weights.node.dtype, Gradients()
    grad, zero, rank = grad.like(weights), graph.constant(0, working), len(size)
    if divisor is not None:
        grad = grad / divisor
        found["divisor"] = -Term(summed_to((grad * results[0].like(weights)).node, ()))
    strides, after = layout.dense(size).strides, tuple(n - 1 - lead for n, lead in zip(size, before, strict=True))
    flipped = graph.view(weights.node, layout.strided(size, [-step for step in strides], weights.node.size - 1))
    (spread,) = WINDOW_SUM(
        borders.padded(grad.node, size, before, "constant", zero), flipped, outside=zero, before=after,
        border="constant", order="sparse" if order == "sparse" else "raster", dtype=dtypes.NAMES[working],
    )  # fmt: skip
    if kind_of(x.node.dtype) == "f":
        found[0] = Term(borders.unpadded(spread, size, before, border)).like(x)
    if border == "constant":
        nothing, one = graph.full(x.shape, 0, working), graph.constant(1, working)
        is_outside = Term(borders.padded(nothing, size, before, border, one)) > 0
        found["outside"] = Term(summed_to(where(is_outside, Term(spread), 0).node, ()))
    windows = Term(borders.windows(x.like(weights).node, size, before, border, outside.node))
    found[1] = (grad.reshape(*x.shape, *[1] * rank) * windows).reduce("sum", *range(rank)).reshape(*size)
    return found


def _sum_examples(normal: Normal) -> Iterator[Example]:
    plain = {"outside": np.float32(0.5), "before": (0, 1, 3), "border": "constant", "order": "sparse"}
    yield "images", [normal(2, 9, 11), normal(1, 3, 4)], plain | {"dtype": "float32"}
    wide = {"outside": np.float64(0), "divisor": np.float64(0.01), "before": (2, 0), "border": "mirror"}
    arrays = [normal(2, 12), normal(5, 1, dtype="float64")]
    yield "pairs, truncated", arrays, wide | {"order": "symmetric", "dtype": "int16"}


def _rank_shape(
    x: ArrayType, footprint: ArrayType | None = None, *, outside: ArrayType,
    size: tuple[int, ...], before: tuple[int, ...], border: Border, rank: int,
) -> list[ArrayType]:  # fmt: skip
    """Among the taps where `footprint` is true. NaN is highest, and a rank past them gives the highest value."""
    _check("window_rank", x, size, before)
    if outside.dtype != x.dtype or footprint not in (None, ArrayType(size, dtypes.BOOL)):
        raise TypeError(f"window_rank: takes an outside of {x.dtype}, and a footprint of {size} bools")
    if not HIGHEST <= rank < math.prod(size):
        raise ValueError(f"window_rank: a window of {size} has no rank {rank}")
    return [x]


def _define_rank(
    x: Node, footprint: Node | None = None, *, outside: Node, size: Shape, before: Shape, border: Border, rank: int
) -> list[Node]:
    if not x.size:
        return [graph.full(x.shape, 0, x.dtype)]
    windows = borders.windows(x, size, before, border, outside)
    if footprint is not None:
        windows = graph.where(footprint, windows, graph.constant(extremes(x.dtype)[rank != HIGHEST], x.dtype))
    if rank in (0, HIGHEST):
        name = "max" if rank else "nanmin" if kind_of(x.dtype) == "f" else "min"
        return [graph.reduce(name, windows, tuple(range(len(size), 2 * len(size))))]
    ranked = Term(ordering.sort(graph.reshape(windows, (x.size, math.prod(size))), 1))
    return [ranked.part(1, rank, rank + 1).reshape(*x.shape).node]


def _rank_examples(normal: Normal) -> Iterator[Example]:
    median = {"outside": np.float32(0), "size": (3, 3), "before": (1, 1), "border": "reflect", "rank": 4}
    yield "a median", [normal(9, 11)], median
    largest = {"outside": np.True_, "size": (2, 5, 1), "before": (0, 3, 0), "border": "constant", "rank": HIGHEST}
    yield "a dilation", [normal(5, 3, 4) > 1, normal(2, 5, 1) > 0], largest


WINDOW_SUM = Composite("window_sum", _sum_shape, _define_sum, [_sum_gradient], examples=_sum_examples)
WINDOW_RANK = Composite("window_rank", _rank_shape, _define_rank, examples=_rank_examples)
