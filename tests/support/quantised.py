"""Weights as programs unpack them, for NumPy and vkfuse alike. Each function's result is (outputs, inputs)."""

import numpy as np


def of_bytes(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def _scaled(steps, zeros, scales):
    blocks = steps.reshape(*scales.shape, -1).astype(scales.dtype)
    return ((blocks - zeros) * scales[..., None]).reshape(len(steps), -1)


def by_row(xp, steps, scales):
    return steps.astype(scales.dtype) * scales


def by_column(xp, steps, scales):
    return (steps.astype(scales.dtype) * scales).T


def with_zero_points(xp, steps, scales, zeros):
    return _scaled(steps, zeros.astype(scales.dtype)[..., None], scales)


def shifted(xp, packed, scales, bits=4):
    fields = (packed[..., None] >> xp.arange(0, 8, bits, dtype=xp.uint8)) & (2**bits - 1)
    return _scaled(fields, 2 ** (bits - 1), scales)


def stacked(xp, packed, scales):
    return _scaled(xp.stack([packed >> 4, packed & 15], axis=-1), 7.5, scales)


def signed(xp, packed, scales):
    """In two's complement."""
    fields = (packed[..., None] << (4 - xp.arange(0, 8, 4, dtype=xp.uint8))).astype(xp.int8) >> 4
    return _scaled(fields, 0, scales)


def packed_down_columns(xp, packed, scales):
    fields = (packed[:, None] >> xp.arange(0, 8, 4, dtype=xp.uint8)[:, None]) & 15
    blocks = fields.reshape(len(scales), -1, packed.shape[1]).astype(scales.dtype)
    return ((blocks - 8) * scales[:, None]).reshape(-1, packed.shape[1]).T
