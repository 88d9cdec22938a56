"""The norms of optimised transformer files, which take the sums in front of them too."""

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.norms import layer_normalization, rms_normalization
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.values import Operators


def _total(x: Array, skip: Array, bias: Array | None) -> Array:
    total = widened(x) + skip
    return total if bias is None else total + bias


def skip_layer_normalization(
    x: Array, skip: Array, gamma: Array, beta: Array | None = None, bias: Array | None = None, *,
    epsilon: float = 1e-12, output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    total = _total(x, skip, bias)
    y, *statistics = layer_normalization(total, gamma, beta, epsilon=epsilon, output_count=output_count)
    return (cast(y, x.dtype), *statistics, cast(total, x.dtype))[:output_count]


def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12, output_count: int = 1
) -> tuple[Array, ...]:
    total = _total(x, skip, bias)
    y, factor = rms_normalization(total, gamma, epsilon=epsilon, output_count=2)
    return (y, vf.zeros_like(factor), factor, cast(total, x.dtype))[:output_count]


def embed_layer_normalization(
    ids: Array, segment_ids: Array | None, words: Array, positions: Array, segments: Array | None, gamma: Array,
    beta: Array, mask: Array | None = None, position_ids: Array | None = None, *, epsilon: float = 1e-12,
    mask_index_type: int = 1, output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    batch, length = ids.shape
    if position_ids is None and length > positions.shape[0]:
        raise ValueError(f"EmbedLayerNormalization: {length} tokens, but only {positions.shape[0]} positions")
    total = widened(nn.embedding(ids, words))
    total = total + (positions[:length] if position_ids is None else nn.embedding(position_ids, positions))
    if segment_ids is not None and segments is not None:
        total = total + nn.embedding(segment_ids, segments)
    (y,) = layer_normalization(total, gamma, beta, epsilon=epsilon)
    counts = vf.zeros(batch, vf.int32) if mask is None else vf.sum(mask == 1, axis=1, dtype=vf.int32)
    return (cast(y, words.dtype), counts, cast(total, words.dtype))[:output_count]


OPERATORS: Operators = {
    "com.microsoft.EmbedLayerNormalization": {1: embed_layer_normalization},
    "com.microsoft.SkipLayerNormalization": {1: skip_layer_normalization},
    "com.microsoft.SkipSimplifiedLayerNormalization": {1: skip_simplified_layer_normalization},
}
