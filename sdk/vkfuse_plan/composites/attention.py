"""`softmax(query @ key.mT, axis=-1) @ value`, with the scales and masks that models put between those steps.

The arrays are queries (..., L, E), keys (..., S, E), values (..., S, V), masks (..., L, S) and `bounds` more of
(..., L, 1), all with the same leading lengths. Each mask in turn is added to the scores, or if it holds bools, replaces
by `fill` those where it is false. After that, the first bound hides the keys from that place on, and the second those
before it. Every step but the softmax rounds to the dtype `steps`. The result has `dtype`, and the last `head_axes` of
its leading axes come after the queries', as the next layer reads them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.composites import Composite, Example, Normal, Recogniser, Use
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import BOOL, DTYPES, FLOAT32, INT32, NAMES, DType, DTypeName
from vkfuse_plan.expressions import idioms
from vkfuse_plan.expressions.attention import MAX_MASKS, Zeroed, spelt_in
from vkfuse_plan.expressions.idioms import under
from vkfuse_plan.expressions.refs import ref_to
from vkfuse_plan.expressions.softmax import softmax_of
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape

Float: TypeAlias = Literal["float64", "float32", "float16", "bfloat16"]
T = TypeVar("T")

# Casts and copies of the result; and from the longest spelling down to its first product.
_MAX_COPIES, _MAX_STEPS = 3, 26 + 2 * MAX_MASKS


def axes_of_result(rank: int, head_axes: int) -> list[int]:
    first = rank - 2 - head_axes
    return [*range(first), rank - 2, *range(first, rank - 2), rank - 1]


def parted(others: Sequence[T], bounds: int) -> tuple[Sequence[T], Sequence[T]]:
    """The masks and the bounds."""
    count = max(len(others) - bounds, 0)
    return others[:count], others[count:]


def _widens_to(dtype: DType, wanted: DType) -> bool:
    return wanted in (dtype, dtypes.working(dtype))


def _shape(
    query: ArrayType, key: ArrayType, value: ArrayType, *others: ArrayType, query_scale: ArrayType | None = None,
    key_scale: ArrayType | None = None, scale: ArrayType | None = None, divisor: ArrayType | None = None,
    fill: ArrayType | None = None, bounds: Literal[0, 1, 2], zeroed: Zeroed, steps: Float, dtype: Float, head_axes: int,
) -> list[ArrayType]:  # fmt: skip
    if min(len(each.shape) for each in (query, key, value)) < 2:
        raise ValueError(f"attention: takes matrices, not {query.shape}, {key.shape} and {value.shape}")
    (*batch, length, width), count, (masks, limits) = query.shape, key.shape[-2], parted(others, bounds)
    shapes = [each.shape for each in (key, value, *others)]
    wanted = [(*batch, count, width), (*batch, count, value.shape[-1]), *[(*batch, length, count)] * len(masks)]
    if shapes != wanted + [(*batch, length, 1)] * bounds or (bounds and count >= 1 << 31):
        raise ValueError(f"attention: queries of {query.shape} do not fit keys, values, masks and bounds of {shapes}")
    if len(masks) > MAX_MASKS or not 0 <= head_axes <= len(batch):
        raise ValueError(f"attention: takes up to {MAX_MASKS} masks, and moves only leading axes")
    numbers = [each for each in (query_scale, key_scale, scale, divisor, fill) if each is not None]
    floats = [query, key, value, *(mask for mask in masks if mask.dtype != BOOL)]
    if (
        any(each.dtype != DTYPES[steps] for each in numbers)
        or not all(_widens_to(each, DTYPES[steps]) for each in (DTYPES[dtype], *(x.dtype for x in floats)))
        or any(each.dtype != INT32 for each in limits)
        or (fill is None and any(mask.dtype == BOOL for mask in masks))
    ):
        raise TypeError(f"attention: computes in {steps}, with bounds in int32, and a mask of bools needs a fill")
    shape = (*batch, length, value.shape[-1])
    return [ArrayType(tuple(shape[axis] for axis in axes_of_result(len(shape), head_axes)), DTYPES[dtype])]


def _scaled(x: Node, op: str, number: Node | None) -> Node:
    return x if number is None else graph.apply(op, x, number)


def scores_of(
    query: Node, key: Node, *others: Node, query_scale: Node | None = None, key_scale: Node | None = None,
    scale: Node | None = None, divisor: Node | None = None, fill: Node | None = None, bounds: int,
) -> Node:  # fmt: skip
    """In the dtype of the queries and keys."""
    masks, limits = parted(others, bounds)
    scores = graph.matmul(_scaled(query, "multiply", query_scale), graph.transpose(_scaled(key, "multiply", key_scale)))
    scores = _scaled(_scaled(scores, "multiply", scale), "divide", divisor)
    for mask in masks:
        if fill is not None and mask.dtype == BOOL:
            scores = graph.where(mask, scores, fill)
        else:
            scores = graph.apply("add", scores, graph.cast(mask, scores.dtype))
    for comparison, limit in zip(("less", "greater_equal"), limits, strict=False):
        scores = graph.where(graph.apply(comparison, graph.positions(key.shape[-2], INT32), limit), scores, -math.inf)
    return scores


def weights_are_narrow(inputs: Sequence[DTypeName], dtype: DTypeName) -> bool:
    """Whether a kernel may round the weights to `dtype`, given those of the queries, keys and values."""
    return dtypes.is_narrow(DTYPES[dtype]) and all(each == dtype for each in inputs)


def _one_or_less(dtype: DType) -> Node:
    """An inexact tie, which the oracle takes for 1 within one rounding: a kernel may round weights at any scale."""
    tie = graph.constant(1 - float(dtypes.finfo_of(dtype).eps) / 4, FLOAT32)
    return graph.cast(graph.cast(graph.apply("multiply", tie, 1.0), dtype), FLOAT32)


def _define(
    query: Node, key: Node, value: Node, *others: Node, zeroed: Zeroed, steps: Float, dtype: Float, head_axes: int,
    rounds_weights: bool = False, **of_scores: Any,
) -> list[Node]:  # fmt: skip
    rank, held = len(query.shape), DTYPES[steps]
    scores = scores_of(graph.cast(query, held), graph.cast(key, held), *others, **of_scores)
    weights = softmax_of(graph.cast(scores, dtypes.working(held)), (rank - 1,), is_masked=zeroed == "hidden")
    if zeroed == "undefined":
        weights = graph.where(graph.apply("isnan", weights), 0, weights)
    if rounds_weights:
        weights = graph.cast(graph.apply("multiply", weights, _one_or_less(DTYPES[dtype])), DTYPES[dtype])
    result = graph.cast(graph.matmul(graph.cast(weights, held), graph.cast(value, held)), DTYPES[dtype])
    return [graph.move_axis(result, rank - 2, rank - 2 - head_axes)]


def _formula(*arrays: Node, dtype: Float, **keywords: Any) -> list[Node]:
    rounds_weights = weights_are_narrow([NAMES[each.dtype] for each in arrays[:3]], dtype)
    return _define(*arrays, dtype=dtype, rounds_weights=rounds_weights, **keywords)


class _Call(NamedTuple):
    arrays: Sequence[Node]
    keywords: dict[str, Any]
    # The first step, which must have no other use.
    source: Node
    # The ways in which its steps count the matrices.
    batches: list[Shape]


def _call_in(last: Node, context: idioms.Context) -> _Call | None:
    if isinstance(use := last.attr, Use) and use.composite is ATTENTION:
        arrays, numbers = use.bound(last.args)
        keywords = numbers | dict(use.options)
        return None if keywords["head_axes"] else _Call(arrays, keywords, last, [arrays[0].shape[:-2]])
    if last.op != ops.MATMUL or (found := spelt_in(last, context)) is None:
        return None
    queries, keys = found.product.args
    options = {"bounds": len(found.bounds), "zeroed": found.zeroed, "steps": NAMES[last.dtype]}
    arrays = queries, graph.transpose(keys), last.args[1], *found.masks, *found.bounds
    return _Call(arrays, found.numbers | options, found.product, [found.batch, queries.shape[:-2], last.shape[:-2]])


def _as_stored(node: Node) -> Node:
    """Without the copies and the widening that strides and the kernel's loads can do."""
    while (inner := under(ref_to(node), ops.CAST)) and _widens_to(inner[0].node.dtype, node.dtype):
        node = graph.broadcast_to(graph.view(*inner[0]), node.shape)
    return node


def _operand(node: Node, name: str, keywords: dict[str, Any]) -> Node:
    """Exporters scale the queries and the keys after they have split the heads, where no epilogue reaches."""
    node = _as_stored(node)
    for x, by in idioms.scalings(ref_to(node)) if NAMES[node.dtype] == keywords["steps"] else ():
        if not by.divides and name not in keywords:
            keywords[name] = by.number
            return _as_stored(graph.broadcast_to(x, node.shape))
    return node


def _before_repeating(x: Node) -> Iterator[Shape]:
    """Heads that several others share are broadcast along a new axis, and then copied into one with the old."""
    if (copy := ref_to(_as_stored(x)).node).op == ops.CAST and copy.shape[-2:] == x.shape[-2:] and copy.size == x.size:
        yield copy.shape[:-2]


def _is_same_order(a: Layout, b: Layout) -> bool:
    return a.offset == b.offset and layout.collapse(a.shape, [a.strides]) == layout.collapse(b.shape, [b.strides])


def _find(node: Node, context: idioms.Context) -> Node | None:
    """Also for a call of the composite, which takes in the casts and copies on either side."""
    ref = ref_to(node)
    for _ in range(_MAX_COPIES):
        if (inner := under(ref, ops.CAST)) and _widens_to(ref.node.dtype, inner[0].node.dtype):
            ref = inner[0]
    if ref.node.size != node.size or (call := _call_in(ref.node, context)) is None:
        return None
    if call.source is not node and not context.is_private(call.source, node, _MAX_STEPS):
        return None
    batch = max([*call.batches, *_before_repeating(call.arrays[2])], key=len)
    query, key, value, *others = (graph.reshape(each, (*batch, *each.shape[-2:])) for each in call.arrays)
    whole, keywords = layout.dense((*query.shape[:-1], value.shape[-1])), call.keywords
    for head_axes in range(len(batch) + 1):
        if _is_same_order(ref.layout, layout.permuted(whole, axes_of_result(len(whole.shape), head_axes))):
            arrays = _operand(query, "query_scale", keywords), _operand(key, "key_scale", keywords), _as_stored(value)
            keywords |= {"dtype": NAMES[node.dtype], "head_axes": head_axes}
            return ATTENTION(*arrays, *map(_as_stored, others), **keywords)[0]
    return None


def _examples(normal: Normal) -> Iterator[Example]:
    plain: dict[str, Any] = {"bounds": 0, "zeroed": "none", "steps": "float32", "dtype": "float32", "head_axes": 0}
    yield "one head", [normal(70, 9), normal(131, 9), normal(131, 70)], plain | {"divisor": np.float32(3)}
    heads = [normal(2, 3, 33, 32), normal(2, 3, 65, 32), normal(2, 3, 65, 32)]
    scales = {"query_scale": np.float32(0.4), "key_scale": np.array(0.5, np.float32)}
    yield "a bias", [*heads, normal(2, 3, 33, 65)], plain | {"zeroed": "undefined", "head_axes": 1, **scales}
    narrow = [normal(2, 5, 80, dtype="float16") for _ in range(3)]
    masking = {"zeroed": "hidden", "scale": np.float32(0.1), "fill": np.float32(-np.inf)}
    yield "float16, with hidden rows", [*narrow, normal(2, 5, 5) > 0.5], plain | masking
    ends = np.arange(1, 41, dtype=np.int32).reshape(40, 1)
    in_halves = {"bounds": 2, "steps": "float16", "dtype": "float16", "scale": np.float16(0.3)}
    yield "a window", [*(normal(40, 12, dtype="float16") for _ in range(3)), ends, ends - 9], plain | in_halves


_RECOGNISER = Recogniser((ops.MATMUL, ops.CAST, ops.COMPOSITE), _find, takes_narrow=True)
ATTENTION: Composite = Composite("attention", _shape, _define, (), _RECOGNISER, _examples, _formula)
