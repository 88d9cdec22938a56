"""The `cpu` provider's own functions. Its forms of NumPy's give NumPy's bits."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import erf
from support.oracle import assert_ulps, quietly, wide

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


def test_erf_of_float32_in_every_binade():
    sizes = np.arange(0, np.float32(np.inf).view(np.int32) + 1, 1021, np.int32).view(np.float32)
    x = np.concatenate([sizes, -sizes, np.float32([np.inf, -np.inf, np.nan])])
    with quietly():
        FUNCTIONS["erf"](x, out=(out := np.empty_like(x)))
    assert_ulps(out, erf(wide(x)))
    assert np.array_equal(np.signbit(out[:-1]), np.signbit(x[:-1]))
    assert np.nanmax(np.abs(out)) == 1 and (np.abs(out[np.abs(x) > 4.2]) == 1).all()


def test_erf_of_float32_without_vector_instructions():
    """NumPy then calls the C library's tanh, which is less exact than its own."""
    code = """if True:
        import numpy as np
        from scipy import special
        from vkfuse_providers.cpu.erf import erf
        for start in range(*np.float32([2**-6, 2**-1]).view(np.int32), 1 << 18):
            x = np.arange(start, start + (1 << 18), 3, np.int32).view(np.float32)
            erf(x, out := np.empty_like(x))
            assert (abs(out - special.erf(x.astype(float))) <= 4 * np.spacing(out)).all()
    """
    features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", ()))
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"NPY_DISABLE_CPU_FEATURES": features}, check=True)
