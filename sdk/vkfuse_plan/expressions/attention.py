"""Reading attention back from its steps, as the operands of the composite."""

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.dtypes import FLOAT32, INT32, INT64
from vkfuse_plan.expressions import idioms
from vkfuse_plan.expressions.idioms import Context, Equals, under
from vkfuse_plan.expressions.refs import Ref, ref_to
from vkfuse_plan.expressions.softmax import softmax_in
from vkfuse_plan.graph import Node

# The rows of weights that are zeros and not NaN: none, those whose scores are all -inf, or all that would be NaN.
Zeroed: TypeAlias = Literal["none", "hidden", "undefined"]

MAX_MASKS = 3
# For `keys < x` and the like: whether it gives the first key that is seen or their end, and what x is short of that.
_BOUNDS = {"less": (False, 0), "less_equal": (False, 1), "greater_equal": (True, 0), "greater": (True, 1)}
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal"}


class Spelt(NamedTuple):
    """The leading axes of the arrays may count the same matrices in different ways."""

    product: Node
    masks: tuple[Node, ...]
    numbers: dict[str, Node]
    bounds: tuple[Node, ...] = ()
    zeroed: Zeroed = "none"
    # The leading axes of the softmax.
    batch: layout.Shape = ()


def _is_regrouped(ref: Ref) -> bool:
    """Whether `ref` reads the matrices of its node in their order, however its leading axes count them."""
    shape, own = ref.layout.shape, ref.node.shape
    return shape[-2:] == own[-2:] and ref.layout == layout.dense(shape) and math.prod(shape) == ref.node.size


def _ungrouped(ref: Ref) -> Ref:
    """Models part the heads from the batch, or join them, around the steps that need it."""
    return ref_to(ref.node) if _is_regrouped(ref) else ref


def _choices(ref: Ref) -> Iterator[tuple[Ref, Ref, bool, Node]]:
    """Each way to read `ref` as scores where a condition is true, or false, and a number elsewhere."""
    if choice := under(ref, "where"):
        for is_true, scores, other in (True, choice[1], choice[2]), (False, choice[2], choice[1]):
            if (fill := idioms.number_in(other)) is not None:
                yield scores, choice[0], is_true, fill


def _steps_down(ref: Ref) -> Iterator[tuple[Ref, Node, Node | None]]:
    """Each way to read `ref` as scores and a mask, with its fill."""
    for scores, bias in idioms.either_way(ref, "add"):
        yield scores, graph.view(*bias), None
    for scores, (node, seen_as), is_true, fill in _choices(ref):
        yield scores, graph.view(node if is_true else graph.apply("bitwise_invert", node), seen_as), fill


def _scores_in(ref: Ref, equals: Equals, room: int = MAX_MASKS) -> Spelt | None:
    for product, numbers in (
        (ref, {}),
        *((ref_to(x), {"divisor" if by.divides else "scale": by.number}) for x, by in idioms.scalings(ref)),
    ):
        if product.node.op == ops.MATMUL and _is_regrouped(product):
            return Spelt(product.node, (), numbers)
    for scores, mask, fill in _steps_down(ref) if room else ():
        if (found := _scores_in(scores, equals, room - 1)) is None:
            continue
        mask = graph.broadcast_to(mask, ref.layout.shape)
        known = found.numbers.get("fill", fill)
        if fill is None or known is None or known is fill or (equals(known, -math.inf) and equals(fill, -math.inf)):
            return Spelt(found.product, (*found.masks, mask), found.numbers | ({"fill": fill} if fill else {}))
    return None


def _counts_keys(ref: Ref, equals: Equals) -> bool:
    """Whether it is each key's place. `arange` multiplies by its step, adds its start and casts."""
    if ref.node.dtype in (INT32, INT64) and (inner := under(ref, ops.CAST)):
        ref = inner[0]
    for op, neutral in ("add", 0), ("multiply", 1):
        if (inner := under(ref, op)) and equals(inner[1].node, neutral):
            ref = inner[0]
    _, strides, offset = ref.layout
    return ref.node.op == ops.POSITION and strides[-1:] == (1,) and not any((offset, *strides[:-1]))


def _bound(x: Ref, short_by: int) -> Node:
    """In int32, and no larger than the axes along which it varies."""
    shape, strides, offset = x.layout
    lengths = [n if step else 1 for n, step in zip(shape, strides, strict=True)]
    node = graph.view(x.node, layout.strided(lengths, strides, offset))
    if node.dtype == INT32 and not short_by:
        return node
    clipped = graph.apply("minimum", graph.apply("maximum", node, -1), 2**31 - 2)
    return graph.cast(graph.apply("add", clipped, short_by), INT32)


def _bounds_in(condition: Ref, is_true: bool, context: Context) -> list[tuple[bool, Node]] | None:
    """If the keys where `condition` is as `is_true` lie between bounds: each, and whether it is a start."""
    op = condition.node.op
    if op == "bitwise_invert" and (operands := under(condition, op)):
        return _bounds_in(operands[0], not is_true, context)
    if (choice := under(condition, "where")) and (ones := under(choice[1], ops.CAST)):  # `tril` of those
        is_same = context.equals(ones[0].node, 1) and context.equals(choice[2].node, 0)
        return _bounds_in(choice[0], is_true, context) if is_same else None
    if op == ("bitwise_and" if is_true else "bitwise_or") and (operands := under(condition, op)):
        first, second = (_bounds_in(each, is_true, context) for each in operands)
        return first and second and first + second
    if op in _BOUNDS and (operands := under(condition, op)):
        for (keys, x), comparison in (operands, op), (operands[::-1], _MIRRORED[op]):
            if x.node.dtype in (INT32, INT64) and not any(x.layout.strides[-1:]) and _counts_keys(keys, context.equals):
                is_start, short_by = _BOUNDS[comparison]
                return [(is_start == is_true, context.once(_bound, x, short_by))]
    return None


def _bounded(ref: Ref, context: Context) -> tuple[Ref, tuple[Node, ...]]:
    """The scores under the last steps that hide keys by their place, and the ends and starts of what those leave."""
    found: list[tuple[bool, Node]] = []
    shape = (*ref.layout.shape[:-1], 1)
    while len(found) < MAX_MASKS and ref.layout.shape[-1] < 1 << 31:
        for scores, condition, is_true, fill in _choices(ref):
            if (bounds := _bounds_in(condition, is_true, context)) and context.equals(fill, -math.inf):
                ref, found = scores, found + bounds
                break
        else:
            break
    ends, starts = ([node for is_start, node in found if is_start == wanted] for wanted in (False, True))
    if starts and not ends:
        ends = [graph.constant(2**31 - 1, INT32)]
    sides = [(op, nodes) for op, nodes in (("minimum", ends), ("maximum", starts)) if nodes]
    return ref, tuple(
        graph.broadcast_to(functools.reduce(functools.partial(graph.apply, op), nodes), shape) for op, nodes in sides
    )


def _uncast(ref: Ref, source: object) -> Ref:
    inner = under(ref, ops.CAST)
    return _ungrouped(inner[0]) if inner and inner[0].node.dtype == source else ref


def _weights_in(ref: Ref, equals: Equals) -> tuple[Ref, Zeroed] | None:
    """The scores, if `ref` is their softmax along the last axis. That of narrow scores may be taken in float32."""
    dtype, choice = ref.node.dtype, under(ref, "where")
    is_cleaned = bool(choice) and under(choice[0], "isnan") == choice[2:] and equals(choice[1].node, 0)
    ref = _uncast(choice[2] if is_cleaned else ref, FLOAT32)
    found = softmax_in(ref, equals)
    if found is None or found.axes != (len(ref.layout.shape) - 1,):
        return None
    scores = _uncast(_ungrouped(found.x), dtype)
    if scores.node.dtype != dtype:
        return None
    return scores, "undefined" if is_cleaned else "hidden" if found.is_masked else "none"


def spelt_in(last: Node, context: Context) -> Spelt | None:
    """The rest of an attention, if the product `last` is that of its weights and its values."""
    if dtypes.working(last.dtype) != FLOAT32:
        return None
    if (weights := _weights_in(_ungrouped(ref_to(last.args[0])), context.equals)) is None:
        return None
    ref, bounds = _bounded(weights[0], context)
    found = _scores_in(ref, context.equals)
    return found and found._replace(bounds=bounds, zeroed=weights[1], batch=ref.layout.shape[:-2])
