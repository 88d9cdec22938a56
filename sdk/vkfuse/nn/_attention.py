"""Attention and its gradient, neither of which keeps all the scores."""

import math
from collections.abc import Sequence
from typing import Any

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse._core.tape import with_gradient
from vkfuse.nn._activations import normalized_exponentials
from vkfuse.nn._arguments import Operands
from vkfuse.nn._layers import dropped
from vkfuse.random import Generator
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.composites.attention import ATTENTION, scores_of
from vkfuse_plan.composites.attention_gradient import ATTENTION_GRADIENT, weights_and_slopes
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions.terms import Term, summed_to
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape

_NAME = "scaled_dot_product_attention"
# A block of the backward pass has about so many scores, or else so many queries.
_BLOCK_SCORES, _BLOCK_QUERIES = 1 << 22, 256


def _shared_out(x: Node, heads: int) -> Node:
    """Each head of keys or values, repeated for the heads of queries that share it."""
    if len(x.shape) < 3 or not x.shape[-3] or heads % x.shape[-3]:
        raise ValueError(f"{_NAME}: {heads} heads of queries do not divide among the heads of {x.shape}")
    *batch, own, length, width = x.shape
    apart = graph.reshape(x, (*batch, own, 1, length, width))
    repeated = graph.broadcast_to(apart, (*batch, own, heads // own, length, width))
    return graph.reshape(repeated, (*batch, heads, length, width))


def _shapes(q: Node, k: Node, v: Node) -> str:
    return f"query {q.shape}, key {k.shape} and value {v.shape}"


def _mask_of(mask: Node, shape: Shape, dtype: DType) -> Node:
    if layout.broadcast_shapes(mask.shape, shape) != shape:
        raise ValueError(f"{_NAME}: attn_mask {mask.shape} does not broadcast to the scores, {shape}")
    if dtypes.kind_of(mask.dtype) not in "bf":
        raise TypeError(f"{_NAME}: attn_mask holds bools that admit keys or floats that are added, not {mask.dtype}")
    return mask if mask.dtype == dtypes.BOOL else graph.cast(mask, dtype)


def _gradients(
    grad: Node, q: Node, k: Node, v: Node, others: Sequence[Node], keywords: dict[str, Any]
) -> tuple[Term, Term, Term]:
    """A block of queries at a time. Each waits for the sums of the one before, so only one has scores at once."""
    length, of_queries = q.shape[-2], []
    count = min(-(-length * (k.size // k.shape[-1]) // _BLOCK_SCORES), -(-length // _BLOCK_QUERIES))
    sums = [graph.full(each.shape, 0, each.dtype) for each in (k, v)]
    for block in range(count):
        start, stop = block * length // count, (block + 1) * length // count
        own_grad, own_q, *own_others = (Term(each).part(-2, start, stop).node for each in (grad, q, *others))
        part, *sums = ATTENTION_GRADIENT(own_grad, *sums, own_q, k, v, *own_others, **keywords)
        of_queries.append(part)
    return Term(graph.concat(of_queries, len(q.shape) - 2) if count > 1 else part), Term(sums[0]), Term(sums[1])


def _attended(q: Node, k: Node, v: Node, biases: list[Node], others: list[Node], keywords: dict[str, Any]) -> Node:
    """`biases` has the mask if it is added, as it was given. It is also the first of `others`."""

    def gradient(grad: Node, _: Node, q: Node, k: Node, v: Node, scale: Node, *biases: Node) -> list[Node]:
        arrays = [*(graph.broadcast_to(each, others[0].shape) for each in biases), *others[len(biases) :]]
        named: dict[str, Any] = keywords | {"scale": scale}
        of_q, of_k, of_v = _gradients(grad, q, k, v, arrays, named)
        of_scale = summed_to((of_q * Term(q)).node, ())
        of_biases = [summed_to(weights_and_slopes(grad, q, k, v, *arrays, **named)[1].node, x.shape) for x in biases]
        return [(of_q * Term(scale)).node, (of_k * Term(scale)).node, of_v.node, of_scale, *of_biases]

    name = dtypes.NAMES[q.dtype]
    (result,) = ATTENTION(q, k, v, *others, **keywords, zeroed="hidden", steps=name, dtype=name, head_axes=0)
    if 0 in (*q.shape, *v.shape):  # then it is the definition, which has a gradient of its own
        return result
    return with_gradient(result, [q, k, v, keywords["scale"], *biases], gradient)


def scaled_dot_product_attention(
    query: Like, key: Like, value: Like, attn_mask: "Like | None" = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False, *, rng: Generator | None = None,
) -> Array:  # fmt: skip
    """`softmax(query @ key.mT * scale + mask) @ value`. A query that may see no key gives zeros."""
    given = Operands(_NAME, query, key=key, value=value)
    q, k, v = given.x, given.needed("key", given.working), given.needed("value", given.working)
    if min(len(q.shape), len(k.shape), len(v.shape)) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"{_NAME}: {_shapes(q, k, v)} must be (..., L, E), (..., S, E) and (..., S, V)")
    if enable_gqa and len(q.shape) > 2:
        k, v = _shared_out(k, q.shape[-3]), _shared_out(v, q.shape[-3])
    batch = layout.broadcast_shapes(q.shape[:-2], k.shape[:-2])
    if batch is None or (whole := layout.broadcast_shapes(batch, v.shape[:-2])) is None:
        raise ValueError(f"{_NAME}: the leading axes of {_shapes(q, k, v)} could not be broadcast together")
    factor = given.number("scale", max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    length, count, mask = q.shape[-2], k.shape[-2], None if attn_mask is None else asarray(attn_mask)
    masks = [] if mask is None else [_mask_of(mask.node, (*batch, length, count), q.dtype)]
    biases = [each for each in masks if each.dtype != dtypes.BOOL]
    keywords: dict[str, Any] = {"scale": factor, "bounds": 1 if is_causal else 0}
    if len(biases) < len(masks):
        keywords["fill"] = graph.constant(-math.inf, q.dtype)
    others = [graph.broadcast_to(each, (*whole, length, count)) for each in masks]
    if is_causal:
        ends = graph.view(graph.positions(length + 1, dtypes.INT32), layout.strided((length, 1), (1, 0), 1))
        others.append(graph.broadcast_to(ends, (*whole, length, 1)))
    q, k, v = (graph.broadcast_to(each, (*whole, *each.shape[-2:])) for each in (q, k, v))
    if isinstance(dropout_p, Array) or dropout_p:
        weights = normalized_exponentials(scores_of(q, k, *others, **keywords), (len(q.shape) - 1,), is_masked=True)
        result = given.result(graph.matmul(dropped(weights, given.share("dropout_p", dropout_p), rng), v))
    else:
        result = given.result(_attended(q, k, v, biases, others, keywords))
    return wrap(result.node, result, mask)
