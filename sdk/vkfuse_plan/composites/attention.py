"""`softmax(query @ key.mT, axis=-1) @ value`, with the scales and masks that models put between those steps.

The arrays are queries (..., L, E), keys (..., S, E), values (..., S, V) and masks (..., L, S), with the same leading
lengths. Each mask in turn is added to the scores, or if it holds bools, replaces by `fill` those where it is false.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.composites import Composite, Example, Normal, Recogniser
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import BOOL, FLOAT32
from vkfuse_plan.expressions import idioms
from vkfuse_plan.expressions.idioms import Equals, under
from vkfuse_plan.expressions.refs import Ref, ref_to
from vkfuse_plan.expressions.softmax import softmax_in, softmax_of
from vkfuse_plan.graph import Node

# The rows of weights that are zeros and not NaN: none, those whose scores are all -inf, or all that would be NaN.
Zeroed: TypeAlias = Literal["none", "hidden", "undefined"]

_MAX_MASKS = 3
# From the longest spelling down to its first product.
_MAX_STEPS = 16 + _MAX_MASKS


def _heads_swapped(rank: int) -> list[int]:
    return [*range(rank - 3), rank - 2, rank - 3, rank - 1]


def _shape(
    query: ArrayType, key: ArrayType, value: ArrayType, *masks: ArrayType, query_scale: ArrayType | None = None,
    key_scale: ArrayType | None = None, scale: ArrayType | None = None, divisor: ArrayType | None = None,
    fill: ArrayType | None = None, zeroed: Zeroed, swaps_heads: bool,
) -> list[ArrayType]:  # fmt: skip
    """With `swaps_heads` the result is (..., L, heads, V), as the next layer reads it."""
    (*batch, length, width), count = query.shape, key.shape[-2]
    shapes = [each.shape for each in (key, value, *masks)]
    if shapes != [(*batch, count, width), (*batch, count, value.shape[-1]), *[(*batch, length, count)] * len(masks)]:
        raise ValueError(f"attention: queries of {query.shape} do not fit keys, values and masks of {shapes}")
    if len(masks) > _MAX_MASKS or (swaps_heads and not batch):
        raise ValueError(f"attention: takes up to {_MAX_MASKS} masks, and swaps heads only if there are some")
    numbers = [each for each in (query_scale, key_scale, scale, divisor, fill) if each is not None]
    if (
        any(dtypes.working(each.dtype) != FLOAT32 for each in (query, key, value))
        or any(each.dtype != FLOAT32 for each in (*numbers, *(mask for mask in masks if mask.dtype != BOOL)))
        or (fill is None and any(mask.dtype == BOOL for mask in masks))
    ):
        raise TypeError("attention: computes in float32, and a mask of bools needs a fill")
    shape = (*batch, length, value.shape[-1])
    return [ArrayType(tuple(shape[axis] for axis in _heads_swapped(len(shape))) if swaps_heads else shape, FLOAT32)]


def _scaled(x: Node, op: str, number: Node | None) -> Node:
    x = graph.cast(x, FLOAT32)
    return x if number is None else graph.apply(op, x, number)


def _define(
    query: Node, key: Node, value: Node, *masks: Node, query_scale: Node | None = None, key_scale: Node | None = None,
    scale: Node | None = None, divisor: Node | None = None, fill: Node | None = None, zeroed: Zeroed, swaps_heads: bool,
) -> list[Node]:  # fmt: skip
    keys = graph.transpose(_scaled(key, "multiply", key_scale))
    scores = graph.matmul(_scaled(query, "multiply", query_scale), keys)
    scores, rank = _scaled(_scaled(scores, "multiply", scale), "divide", divisor), len(query.shape)
    for mask in masks:
        scores = graph.where(mask, scores, fill) if fill and mask.dtype == BOOL else graph.apply("add", scores, mask)
    weights = softmax_of(scores, (rank - 1,), is_masked=zeroed == "hidden")
    if zeroed == "undefined":
        weights = graph.where(graph.apply("isnan", weights), 0, weights)
    result = graph.matmul(weights, graph.cast(value, FLOAT32))
    return [graph.move_axis(result, rank - 3, rank - 2) if swaps_heads else result]


class _Scores(NamedTuple):
    product: Node
    masks: tuple[Node, ...]
    numbers: dict[str, Node]


def _is_regrouped(ref: Ref) -> bool:
    """Whether `ref` reads the matrices of its node in their order, however its leading axes count them."""
    shape, own = ref.layout.shape, ref.node.shape
    return shape[-2:] == own[-2:] and ref.layout == layout.dense(shape) and math.prod(shape) == ref.node.size


def _with_heads(ref: Ref) -> Ref:
    """Models that multiply with `bmm` part the heads from the batch only for a mask, which needs them apart."""
    return ref_to(ref.node) if len(ref.node.shape) > len(ref.layout.shape) and _is_regrouped(ref) else ref


def _steps_down(ref: Ref) -> Iterator[tuple[Ref, Node, Node | None]]:
    """Each way to read `ref` as scores and a mask, with its fill."""
    for scores, bias in idioms.either_way(ref, "add"):
        yield scores, graph.view(*bias), None
    if choice := under(ref, "where"):
        (node, seen_as), chosen, other = choice
        if (fill := idioms.number_in(other)) is not None:
            yield chosen, graph.view(node, seen_as), fill
        if (fill := idioms.number_in(chosen)) is not None:
            yield other, graph.view(graph.apply("bitwise_invert", node), seen_as), fill


def _scores_in(ref: Ref, equals: Equals, room: int = _MAX_MASKS) -> _Scores | None:
    for product, numbers in (
        (ref, {}),
        *((ref_to(x), {"divisor" if by.divides else "scale": by.number}) for x, by in idioms.scalings(ref)),
    ):
        if product.node.op == ops.MATMUL and _is_regrouped(product):
            return _Scores(product.node, (), numbers)
    for scores, mask, fill in _steps_down(ref) if room else ():
        if (found := _scores_in(scores, equals, room - 1)) is None:
            continue
        mask = graph.broadcast_to(mask, ref.layout.shape)
        known = found.numbers.get("fill", fill)
        if fill is None or known is None or known is fill or (equals(known, -math.inf) and equals(fill, -math.inf)):
            return _Scores(found.product, (*found.masks, mask), found.numbers | ({"fill": fill} if fill else {}))
    return None


def _as_stored(node: Node) -> Node:
    """Without the copies and the widening that strides and the kernel's loads can do."""
    while (inner := under(ref_to(node), ops.CAST)) and dtypes.working(inner[0].node.dtype) == FLOAT32:
        if node.dtype not in (FLOAT32, inner[0].node.dtype):
            break
        node = graph.broadcast_to(graph.view(*inner[0]), node.shape)
    return node


def _operand(node: Node, name: str, numbers: dict[str, Node]) -> Node:
    """Exporters scale the queries and the keys after they have split the heads, where no epilogue reaches."""
    node = _as_stored(node)
    for x, by in idioms.scalings(ref_to(node)) if node.dtype == FLOAT32 else ():
        if not by.divides:
            numbers[name] = by.number
            return _as_stored(graph.broadcast_to(x, node.shape))
    return node


def _weights_in(ref: Ref, equals: Equals) -> tuple[Ref, Zeroed] | None:
    """The scores, if `ref` is their softmax along the last axis."""
    choice = under(ref, "where")
    is_cleaned = bool(choice) and under(choice[0], "isnan") == choice[2:] and equals(choice[1].node, 0)
    found = softmax_in(choice[2] if is_cleaned else ref, equals)
    if found is None or found.axes != (len(ref.layout.shape) - 1,):
        return None
    return found.x, "undefined" if is_cleaned else "hidden" if found.is_masked else "none"


def _find(node: Node, context: idioms.Context) -> Node | None:
    swaps_heads = node.op == ops.CAST
    last, seen_as = ref_to(node.args[0] if swaps_heads else node)
    if last.op != ops.MATMUL or not node.dtype == last.dtype == FLOAT32:
        return None
    if (weights := _weights_in(_with_heads(ref_to(last.args[0])), context.equals)) is None:
        return None
    *batch, length, _ = (ref := _with_heads(weights[0])).layout.shape
    if swaps_heads:
        whole = layout.dense((*batch, length, last.shape[-1]))
        if not batch or seen_as != layout.permuted(whole, _heads_swapped(len(whole.shape))):
            return None
    scores = _scores_in(ref, context.equals)
    if scores is None or not context.is_private(scores.product, node, _MAX_STEPS):
        return None
    (queries, keys), numbers = scores.product.args, scores.numbers
    query, key, value = (
        each if each.shape[:-2] == tuple(batch) else graph.reshape(each, (*batch, *each.shape[-2:]))
        for each in (queries, graph.transpose(keys), last.args[1])
    )
    arrays = _operand(query, "query_scale", numbers), _operand(key, "key_scale", numbers), _as_stored(value)
    return ATTENTION(*arrays, *scores.masks, **numbers, zeroed=weights[1], swaps_heads=swaps_heads)[0]


def _examples(normal: Normal) -> Iterator[Example]:
    plain: dict[str, Any] = {"zeroed": "none", "swaps_heads": False}
    yield "one head", [normal(70, 9), normal(131, 9), normal(131, 70)], plain | {"divisor": np.float32(3)}
    heads = [normal(2, 3, 33, 32), normal(2, 3, 65, 32), normal(2, 3, 65, 32)]
    scales = {"query_scale": np.float32(0.4), "key_scale": np.array(0.5, np.float32)}
    yield "a bias", [*heads, normal(2, 3, 33, 65)], {"zeroed": "undefined", "swaps_heads": True, **scales}
    narrow = [normal(2, 5, 80, dtype="float16") for _ in range(3)]
    masking = {"zeroed": "hidden", "scale": np.float32(0.1), "fill": np.float32(-np.inf)}
    yield "float16, with hidden rows", [*narrow, normal(2, 5, 5) > 0.5], plain | masking


ATTENTION = Composite("attention", _shape, _define, (), Recogniser((ops.MATMUL, ops.CAST), _find), _examples)
