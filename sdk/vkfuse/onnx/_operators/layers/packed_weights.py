"""Weights of a few bits each, packed into bytes, with a scale and a zero point for each block of a row."""

from typing import Literal

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.limits import Typed, limited
from vkfuse.onnx._operators.values import Operators, Unsupported


def _unpacked(packed: Array, bits: int) -> Array:
    """The fields of the bytes along the last axis, the lowest bits first."""
    fields = (packed[..., None] >> vf.arange(0, 8, bits, dtype=vf.uint8)) & ((1 << bits) - 1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


def _zero_points(given: Array | None, scales: Array, bits: int) -> Array:
    """In the shape and the dtype of `scales`. Bytes are packed, and without any it is the middle of the range."""
    if given is None:
        return vf.full(scales.shape, 1 << bits - 1, scales.dtype)
    if given.dtype != vf.uint8:
        return cast(given, scales.dtype).reshape(scales.shape)
    *rows, blocks = scales.shape
    return _unpacked(given.reshape(*rows, -(-blocks * bits // 8)), bits)[..., :blocks].astype(scales.dtype)


def matmul_nbits(
    a: Array, b: Array, scales: Array, zero_points: Array | None = None, g_idx: Array | None = None,
    bias: Array | None = None, *, K: int, N: int, block_size: int, bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0, weight_prepacked: Literal[0] = 0,
) -> Array:  # fmt: skip
    """`accuracy_level` is the least that the model accepts, and `a` is never quantised."""
    blocks = -(-K // max(block_size, 1))
    if b.size * 8 != N * blocks * block_size * bits or scales.size != N * blocks:
        raise ValueError(
            f"MatMulNBits: B {b.shape} and scales {scales.shape} do not hold {N} rows of {blocks} blocks of "
            f"{block_size} numbers of {bits} bits"
        )
    # A whole number of steps is exact in any float, so its product with a scale is rounded once without widening.
    are_whole = zero_points is None or zero_points.dtype == vf.uint8
    scales = (scales if are_whole and scales.dtype == a.dtype else widened(scales)).reshape(N, blocks)
    zeros = _zero_points(zero_points, scales, bits)
    steps = _unpacked(b.reshape(N, blocks, -1), bits).astype(scales.dtype)
    if g_idx is None:
        weights = ((steps - zeros[..., None]) * scales[..., None]).reshape(N, -1)[:, :K]
    else:
        weights = (steps.reshape(N, -1)[:, :K] - zeros[:, g_idx[:K]]) * scales[:, g_idx[:K]]
    return nn.linear(a, cast(weights, a.dtype), bias)


def _blocks_in_rows(table: Typed, *_: object, quantize_axis: int = 1, **__: object) -> None:
    is_along_rows = table.shape is None or (len(table.shape) > 1 and quantize_axis in (-1, len(table.shape) - 1))
    if not is_along_rows or (table.dtype is not None and table.dtype != vf.uint8):
        raise Unsupported("of anything but a table of uint8 with blocks along its last axis")


@limited(_blocks_in_rows)
def gather_block_quantized(
    table: Array, indices: Array, scales: Array, zero_points: Array | None = None, *, bits: Literal[2, 4, 8] = 4,
    block_size: int = 128, gather_axis: Literal[0] = 0, quantize_axis: int = 1,
) -> Array:  # fmt: skip
    """Only the rows that are asked for are unpacked. An index that is out of range gives zeros."""
    n, width = table.shape[0], table.shape[-1] * 8 // bits
    if block_size < 1 or scales.shape != (*table.shape[:-1], -(-width // block_size)):
        raise ValueError(f"GatherBlockQuantized: scales {scales.shape} do not fit blocks of {block_size} in {width}")
    rows, blocks = vf.clip(indices, -n, n - 1), vf.arange(width) // block_size
    own_scales = widened(scales[rows])
    zeros = _zero_points(None if zero_points is None else zero_points[rows], own_scales, bits)
    y = (_unpacked(table[rows], bits).astype(zeros.dtype) - zeros[..., blocks]) * own_scales[..., blocks]
    return cast(vf.where((rows == indices).reshape(*rows.shape, *[1] * (table.ndim - 1)), y, 0), scales.dtype)


OPERATORS: Operators = {
    "com.microsoft.GatherBlockQuantized": {1: gather_block_quantized},
    "com.microsoft.MatMulNBits": {1: matmul_nbits},
}
