"""Rotary position embeddings."""

from typing import Literal

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.attention import joined_heads, split_heads
from vkfuse.onnx._operators.layers.precision import rounded_once
from vkfuse.onnx._operators.values import Operators


@rounded_once
def rotated(x: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """`x` is (batch, heads, length, width), and the others (batch, length, pairs). What lies after the pairs stays."""
    pairs, axis = cos.shape[-1], -1 if interleaved else -2
    if 2 * pairs > x.shape[3]:
        raise ValueError(f"RotaryEmbedding: heads of width {x.shape[3]} have fewer than {pairs} pairs")
    apart = x[..., : 2 * pairs].reshape(*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs)))
    cos, sin = (vf.expand_dims(each[:, None], axis) for each in (cos, sin))
    # Each element meets its partner through a flipped view, so the whole is one elementwise step.
    signs = vf.arange(-1, 2, 2, dtype=x.dtype).reshape((2,) if interleaved else (2, 1))
    turned = (apart * cos + vf.flip(apart, axis) * (sin * signs)).reshape(*x.shape[:3], 2 * pairs)
    return turned if 2 * pairs == x.shape[3] else vf.concat([turned, x[..., 2 * pairs :]], axis=-1)


def rotary_embedding(
    x: Array, cos: Array, sin: Array, position_ids: Array | None = None, *, interleaved: int = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:  # fmt: skip
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if cos.shape != sin.shape or 2 * cos.shape[-1] != width:
        raise ValueError(f"RotaryEmbedding: caches of {cos.shape} and {sin.shape} must end in half of {width}")
    if position_ids is not None:
        cos, sin = nn.embedding(position_ids, cos), nn.embedding(position_ids, sin)
    y = rotated(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else joined_heads(y)


def microsoft_rotary_embedding(
    x: Array, position_ids: Array, cos: Array, sin: Array, *, interleaved: int = 0, is_packed_batching: Literal[0] = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0, scale: Literal[1] = 1,
) -> Array:  # fmt: skip
    """A lone position is that of the first token."""
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + vf.arange(x.shape[-2])
    if rotary_embedding_dim:
        cos, sin = cos[:, : rotary_embedding_dim // 2], sin[:, : rotary_embedding_dim // 2]
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(
        x, cos, sin, position_ids, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=2 * cos.shape[1]
    )


OPERATORS: Operators = {
    "RotaryEmbedding": {23: rotary_embedding},
    "com.microsoft.RotaryEmbedding": {1: microsoft_rotary_embedding},
}
