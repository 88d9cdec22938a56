"""The norms of optimised transformer files, which take the sums in front of them too."""

from collections.abc import Callable

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.norms import layer_normalization, rms_normalization
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.layers.quantizing import dequantize_linear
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


def _embedded(
    rows: Callable[[int, Array], Array], tables: tuple[Array, Array, Array | None], ids: Array,
    position_ids: Array | None, segment_ids: Array | None,
) -> Array:  # fmt: skip
    """The sum for words, positions and segments. `rows` makes floats of what was read from the table with a number."""
    (words, positions, segments), length = tables, ids.shape[1]
    if position_ids is None and length > positions.shape[0]:
        raise ValueError(f"EmbedLayerNormalization: {length} tokens, but only {positions.shape[0]} positions")
    total = rows(0, nn.embedding(ids, words))
    total = total + rows(1, positions[:length] if position_ids is None else nn.embedding(position_ids, positions))
    return total if segment_ids is None or segments is None else total + rows(2, nn.embedding(segment_ids, segments))


def _counts(ids: Array, mask: Array | None) -> Array:
    return vf.zeros(ids.shape[0], vf.int32) if mask is None else vf.sum(mask == 1, axis=1, dtype=vf.int32)


def embed_layer_normalization(
    ids: Array, segment_ids: Array | None, words: Array, positions: Array, segments: Array | None, gamma: Array,
    beta: Array, mask: Array | None = None, position_ids: Array | None = None, *, epsilon: float = 1e-12,
    mask_index_type: int = 1, output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    total = _embedded(lambda _, x: widened(x), (words, positions, segments), ids, position_ids, segment_ids)
    (y,) = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return (cast(y, words.dtype), _counts(ids, mask), cast(total, words.dtype))[:output_count]


def quantized_embed_layer_normalization(
    ids: Array, segment_ids: Array | None, words: Array, positions: Array, segments: Array | None, gamma: Array,
    beta: Array, mask: Array | None, *parameters: Array, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> tuple[Array, Array]:  # fmt: skip
    """The five arrays of weights have a scale each, and then a zero point each."""

    def real(number: int, x: Array) -> Array:
        return dequantize_linear(x, parameters[number], parameters[5 + number])

    total = _embedded(real, (words, positions, segments), ids, None, segment_ids)
    return layer_normalization(total, real(3, gamma), real(4, beta), epsilon=epsilon)[0], _counts(ids, mask)


OPERATORS: Operators = {
    "com.microsoft.EmbedLayerNormalization": {1: embed_layer_normalization},
    "com.microsoft.QEmbedLayerNormalization": {1: quantized_embed_layer_normalization},
    "com.microsoft.SkipLayerNormalization": {1: skip_layer_normalization},
    "com.microsoft.SkipSimplifiedLayerNormalization": {1: skip_simplified_layer_normalization},
}
