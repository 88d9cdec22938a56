"""The attention operators of optimised transformer files."""

from typing import Literal

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array, wrap
from vkfuse.onnx._operators.layers.attention import (
    admitted,
    after_past,
    capped,
    first_keys,
    for_batch,
    joined_heads,
    scores_of,
    shared_product,
    split_heads,
    weights_of,
    windowed,
)
from vkfuse.onnx._operators.layers.microsoft_quantized import matmul_integer_to_float
from vkfuse.onnx._operators.layers.precision import cast
from vkfuse.onnx._operators.layers.rotary import rotated
from vkfuse.onnx._operators.values import Known, Operators, Unsupported, integers
from vkfuse_plan.expressions import indexed


def _is_seen(scores: Array, mask: Array) -> Array:
    """A vector has the ends of the keys that count, and then perhaps their starts. Other masks have 0 for padding."""
    batch = scores.shape[0]
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.shape == (batch,):
        return first_keys(scores, mask)
    if mask.shape == (2 * batch,):
        return first_keys(scores, mask[:batch]) & ~first_keys(scores, mask[batch:])
    raise Unsupported(f"attention: a mask of shape {mask.shape} for a batch of {batch} is not supported")


def _attended(
    q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, past: int, mask_filter_value: float,
    scale: float, unidirectional: int,
) -> Array:  # fmt: skip
    scores = scores_of(q, k, scale or None)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = scores + vf.where(_is_seen(scores, mask), vf.zeros((), scores.dtype), mask_filter_value)
    if unidirectional and q.shape[2] > 1:
        scores = windowed(scores, past, -1, 0)
    return joined_heads(cast(shared_product(nn.softmax(scores, -1), v), q.dtype))


def _self_attention(
    projected: Array, widths: tuple[int, ...], heads: int, mask: Array | None, past: Array | None, bias: Array | None,
    mask_filter_value: float, scale: float, unidirectional: int, output_count: int,
) -> tuple[Array, ...]:  # fmt: skip
    q_width, k_width, _ = widths or (projected.shape[-1] // 3,) * 3
    parts = slice(q_width), slice(q_width, q_width + k_width), slice(q_width + k_width, None)
    q, k, v = (split_heads(projected[..., each], heads) for each in parts)
    if past is not None:
        k, v = after_past(past[0], k), after_past(past[1], v)
    y = _attended(q, k, v, mask, bias, k.shape[2] - q.shape[2], mask_filter_value, scale, unidirectional)
    return (y,) if output_count == 1 else (y, vf.stack([k, v]))


def attention(
    x: Array, weights: Array, bias: Array | None = None, mask_index: Array | None = None, past: Array | None = None,
    attention_bias: Array | None = None, *, num_heads: int, do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0, past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: tuple[int, ...] = (), rotary_embedding_dim: int = 0, scale: float = 0.0, unidirectional: int = 0,
    output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    return _self_attention(
        nn.linear(x, weights.mT, bias), qkv_hidden_sizes, num_heads, mask_index, past, attention_bias,
        mask_filter_value, scale, unidirectional, output_count,
    )  # fmt: skip


def quantized_attention(
    x: Array, weights: Array, bias: Array, x_scale: Array, weight_scale: Array, mask_index: Array | None = None,
    x_zero_point: Array | None = None, weight_zero_point: Array | None = None, past: Array | None = None, *,
    num_heads: int, do_rotary: Literal[0] = 0, mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0, scale: float = 0.0, unidirectional: int = 0, output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return _self_attention(
        projected, (), num_heads, mask_index, past, None, mask_filter_value, scale, unidirectional, output_count
    )


def multi_head_attention(
    query: Array, key: Array | None = None, value: Array | None = None, bias: Array | None = None,
    key_padding_mask: Array | None = None, attention_bias: Array | None = None, past_key: Array | None = None,
    past_value: Array | None = None, *, num_heads: int, mask_filter_value: float = -10000.0, scale: float = 0.0,
    unidirectional: int = 0, output_count: Literal[1, 2, 3] = 1,
) -> tuple[Array, ...]:  # fmt: skip
    """Packed inputs are (batch, length, heads, 2 or 3, width). Keys that have their heads have their bias too."""
    if key is None:
        q, k, v = (vf.swapaxes(query[:, :, :, part], 1, 2) for part in range(3))
    elif value is None:
        q, k, v = split_heads(query, num_heads), vf.swapaxes(key[:, :, :, 0], 1, 2), vf.swapaxes(key[:, :, :, 1], 1, 2)
    else:
        q, k, v = (split_heads(each, num_heads) for each in (query, key, value))
    if bias is not None:
        width = num_heads * q.shape[3]
        q = q + bias[:width].reshape(num_heads, 1, -1)
        if key is None or key.ndim != 4:
            k = k + bias[width : 2 * width].reshape(num_heads, 1, -1)
            v = v + bias[2 * width :].reshape(num_heads, 1, -1)
    k, v, past = after_past(past_key, k), after_past(past_value, v), 0 if past_key is None else past_key.shape[2]
    y = _attended(q, k, v, key_padding_mask, attention_bias, past, mask_filter_value, scale, unidirectional)
    return (y, k, v)[:output_count]


def _cached(past: Array | None, new: Array, starts: Array, length: int) -> Array:
    """`length` places: the past up to `starts`, which may differ within the batch, then `new`, then zeros."""

    def rows(x: Array, index: Array) -> Array:
        return wrap(indexed.take_along(x.node, vf.clip(index, 0, x.shape[2] - 1).node, 2, check=False), x, index)

    places = vf.arange(length, dtype=vf.int32).reshape(1, 1, length, 1)
    present = vf.where((places >= starts) & (places < starts + new.shape[2]), rows(new, places - starts), 0)
    return present if past is None or not past.shape[2] else vf.where(places < starts, rows(past, places), present)


def _weights_beside(scores: Array, sink: Array) -> Array:
    """Softmax with one more score for each head, which has no value."""
    largest = vf.maximum(vf.max(scores, axis=-1, keepdims=True), sink)
    powers = vf.exp(scores - largest)
    return powers / (vf.sum(powers, axis=-1, keepdims=True) + vf.exp(sink - largest))


def group_query_attention(
    query: Array, key: Array | None, value: Array | None, past_key: Array | None, past_value: Array | None,
    seqlens_k: Array, total_sequence_length: Known, cos_cache: Array | None = None, sin_cache: Array | None = None,
    position_ids: Array | None = None, attention_bias: Array | None = None, head_sink: Array | None = None, *,
    num_heads: int, kv_num_heads: int, causal: Literal[1] = 1, do_rotary: int = 0, local_window_size: int = -1,
    qk_output: Literal[0] = 0, rotary_interleaved: int = 0, scale: float = 0.0, smooth_softmax: int = 0,
    softcap: float = 0.0, k_quant_type: Literal["NONE"] = "NONE", v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0, sliding_window_cache: Literal[0] = 0, output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    """`seqlens_k` has the place of each sequence's last token. Only a first prompt is padded, on the right."""
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = packed[:, :num_heads], packed[:, num_heads:-kv_num_heads], packed[:, -kv_num_heads:]
    else:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    (total,), length, counts = integers(total_sequence_length), q.shape[2], seqlens_k + 1
    starts = for_batch(vf.zeros_like(counts) if total == length else counts - length)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("GroupQueryAttention: do_rotary needs cos_cache and sin_cache")
        if position_ids is None or total == length:
            first = starts[:, 0, 0] if position_ids is None else position_ids[:1, :1]
            position_ids = first + vf.arange(length, dtype=first.dtype)
        cos, sin = nn.embedding(position_ids, cos_cache), nn.embedding(position_ids, sin_cache)
        q, k = rotated(q, cos, sin, rotary_interleaved), rotated(k, cos, sin, rotary_interleaved)
    capacity = total if past_key is None else max(total, past_key.shape[2])
    k, v = _cached(past_key, k, starts, capacity), _cached(past_value, v, starts, capacity)
    scores = capped(scores_of(q, k[:, :, :total], scale or None), softcap)
    if attention_bias is not None:
        scores = scores + attention_bias[..., :total]
    scores = windowed(admitted(scores, first_keys(scores, counts)), starts, max(local_window_size - 1, -1), 0)
    if head_sink is not None:
        weights = _weights_beside(scores, cast(head_sink, scores.dtype).reshape(num_heads, 1, 1))
    else:
        weights = _weights_beside(scores, vf.zeros((), scores.dtype)) if smooth_softmax == 1 else weights_of(scores)
    return (joined_heads(cast(shared_product(weights, v[:, :, :total]), query.dtype)), k, v)[:output_count]


OPERATORS: Operators = {
    "com.microsoft.Attention": {1: attention},
    "com.microsoft.GroupQueryAttention": {1: group_query_attention},
    "com.microsoft.MultiHeadAttention": {1: multi_head_attention},
    "com.microsoft.QAttention": {1: quantized_attention},
}
