"""Attention, and the steps that all its forms share. Between them, arrays are (batch, heads, length, width)."""

import math
from typing import Literal

import vkfuse as vf
from vkfuse._array import Array, wrap
from vkfuse.nn._activations import normalized_exponentials
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.values import Operators, dtype_of
from vkfuse_plan import dtypes

# A window that is as good as none, and leaves room in int32.
_FAR = 1 << 30


def split_heads(x: Array, heads: int) -> Array:
    """From (batch, length, heads * width). An array that has its heads already stays."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"attention: an input of shape {x.shape} does not divide into {heads} heads")
    return vf.swapaxes(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 1, 2)


def joined_heads(x: Array) -> Array:
    batch, heads, length, width = x.shape
    return vf.swapaxes(x, 1, 2).reshape(batch, length, heads * width)


def after_past(past: Array | None, new: Array) -> Array:
    return new if past is None else vf.concat([past, new], axis=2)


def shared_product(a: Array, b: Array) -> Array:
    """`a @ b`, where heads of `a` share one of `b`."""
    (batch, heads, length, width), shared = a.shape, b.shape[1]
    if heads % shared:
        raise ValueError(f"attention: {heads} heads of queries do not divide among {shared} of keys and values")
    if heads == shared:
        return vf.matmul(widened(a), widened(b))
    grouped = widened(a).reshape(batch, shared, heads // shared, length, width)
    return vf.matmul(grouped, widened(b)[:, :, None]).reshape(batch, heads, length, b.shape[3])


def scores_of(q: Array, k: Array, scale: float | None) -> Array:
    return shared_product(q, k.mT) * (q.shape[3] ** -0.5 if scale is None else scale)


def capped(scores: Array, softcap: float) -> Array:
    return vf.tanh(scores / softcap) * softcap if softcap else scores


def admitted(scores: Array, is_seen: Array) -> Array:
    return vf.where(is_seen, scores, -math.inf)


def windowed(scores: Array, offset: Array | int, left: int, right: int) -> Array:
    """Query `i` sees the keys from `left` before `offset + i` to `right` after it. A side of -1 has no limit."""
    if left < 0 and right < 0:
        return scores
    queries, keys = (vf.arange(n, dtype=vf.int32) for n in scores.shape[2:])
    scores = scores if left < 0 else admitted(scores, keys >= queries[:, None] + (offset - min(left, _FAR)))
    return scores if right < 0 else admitted(scores, keys < queries[:, None] + (offset + min(right, _FAR) + 1))


def for_batch(counts: Array) -> Array:
    return counts.astype(vf.int32).reshape(counts.size, 1, 1, 1)


def first_keys(scores: Array, counts: Array) -> Array:
    """Whether each key is among the first `counts` of its batch."""
    return vf.arange(scores.shape[3], dtype=vf.int32) < for_batch(counts)


def weights_of(scores: Array) -> Array:
    """A query that sees no key gives zeros."""
    return wrap(normalized_exponentials(scores.node, (3,), is_masked=True), scores)


def _masked(scores: Array, mask: Array) -> Array:
    """Keys past the end of the mask are hidden."""
    is_bool = mask.dtype == vf.bool
    mask = mask if is_bool else cast(mask, scores.dtype)
    if mask.ndim and mask.shape[-1] < scores.shape[3]:
        rest = vf.full((*mask.shape[:-1], scores.shape[3] - mask.shape[-1]), not is_bool and -math.inf, mask.dtype)
        mask = vf.concat([mask, rest], axis=-1)
    mask = vf.broadcast_to(mask, scores.shape)
    return admitted(scores, mask) if is_bool else scores + mask


def attention(
    query: Array, key: Array, value: Array, attn_mask: Array | None = None, past_key: Array | None = None,
    past_value: Array | None = None, nonpad_kv_seqlen: Array | None = None, *, is_causal: int = 0,
    kv_num_heads: int = 0, left_window_size: int = -1, q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0, right_window_size: int = -1, scale: float | None = None,
    softcap: float = 0.0, softmax_precision: Literal[1, 10, 11, 16] = 1, output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    q = split_heads(query, q_num_heads)
    k, v = (
        after_past(past_key, split_heads(key, kv_num_heads)),
        after_past(past_value, split_heads(value, kv_num_heads)),
    )
    raw = scores_of(q, k, scale)
    scores = limited = capped(raw, softcap)
    if attn_mask is not None:
        scores = _masked(scores, attn_mask)
    offset: Array | int = 0 if past_key is None else past_key.shape[2]
    if nonpad_kv_seqlen is not None:
        scores, offset = (
            admitted(scores, first_keys(scores, nonpad_kv_seqlen)),
            for_batch(nonpad_kv_seqlen) - q.shape[2],
        )
    scores = windowed(scores, offset, left_window_size, 0 if is_causal else right_window_size)
    # A precision below that of the scores is met by theirs.
    weights = cast(weights_of(cast(scores, dtypes.result_type(scores.dtype, dtype_of(softmax_precision)))), raw.dtype)
    y = cast(shared_product(weights, v), query.dtype)
    shown = cast((raw, limited, scores, weights)[qk_matmul_output_mode], query.dtype)
    return (y if query.ndim == 4 else joined_heads(y), k, v, shown)[:output_count]


OPERATORS: Operators = {"Attention": {23: attention}}
