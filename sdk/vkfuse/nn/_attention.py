"""Attention, as a product, a softmax and a product."""

import math

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse.nn._activations import normalized_exponentials
from vkfuse.nn._arguments import Operands
from vkfuse.nn._layers import dropped
from vkfuse.random import Generator
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.graph import Node, apply

_NAME = "scaled_dot_product_attention"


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


def _masked(scores: Node, mask: Node) -> Node:
    if layout.broadcast_shapes(mask.shape, scores.shape) != scores.shape:
        raise ValueError(f"{_NAME}: attn_mask {mask.shape} does not broadcast to the scores, {scores.shape}")
    if mask.dtype == dtypes.BOOL:
        return graph.where(mask, scores, -math.inf)
    if dtypes.kind_of(mask.dtype) != "f":
        raise TypeError(f"{_NAME}: attn_mask holds bools that admit keys or floats that are added, not {mask.dtype}")
    return apply("add", scores, graph.cast(mask, scores.dtype))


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
    if batch is None or layout.broadcast_shapes(batch, v.shape[:-2]) is None:
        raise ValueError(f"{_NAME}: the leading axes of {_shapes(q, k, v)} could not be broadcast together")
    factor = given.number("scale", max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = apply("multiply", graph.matmul(q, graph.transpose(k)), factor)
    mask = None if attn_mask is None else asarray(attn_mask)
    if mask is not None:
        scores = _masked(scores, mask.node)
    if is_causal:
        queries, keys = (graph.positions(n, dtypes.INT32) for n in scores.shape[-2:])
        scores = _masked(scores, apply("less_equal", keys, graph.reshape(queries, (queries.size, 1))))
    weights = normalized_exponentials(scores, (len(scores.shape) - 1,), is_masked=True)
    if isinstance(dropout_p, Array) or dropout_p:
        weights = dropped(weights, given.share("dropout_p", dropout_p), rng)
    result = given.result(graph.matmul(weights, v))
    return wrap(result.node, result, mask)
