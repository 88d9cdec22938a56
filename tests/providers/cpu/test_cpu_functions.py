"""The `cpu` provider's own forms of NumPy's functions give NumPy's bits."""

import numpy as np
import pytest

from vkfuse_providers.cpu.functions import FUNCTIONS

SHAPE = (70, 101)


def _any_bits(dtype, *shape):
    rng, dtype = np.random.default_rng(shape), np.dtype(dtype)
    return rng.integers(2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize), dtype=np.uint8).view(dtype)[
        ..., 0
    ]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64", "complex64", "complex128"])
def test_where_on_strided_and_broadcast_operands(dtype):
    whole, row, mixed = _any_bits(dtype, *SHAPE[::-1]).T, _any_bits(dtype, 1, SHAPE[1]), _any_bits(bool, *SHAPE)
    for operands in [(mixed, whole, row), (mixed[:, :1], row[0, 0, ...], whole[::-1]), (mixed, row, row[:, :1])]:
        FUNCTIONS["where"](*operands, out=(out := np.empty(SHAPE, dtype)))
        assert out.tobytes() == np.where(*operands).tobytes()


@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("number", [0.0, -0.0, 1.0, np.nan])
def test_an_extreme_with_one_number(name, number):
    x, y = np.tile(np.float32([-np.inf, -1, -0.0, 0, 2, np.nan]), 50), np.array(number, np.float32)
    FUNCTIONS[name](x, y, out=(out := np.empty_like(x)))
    assert out.tobytes() == getattr(np, name)(x, y).tobytes()
