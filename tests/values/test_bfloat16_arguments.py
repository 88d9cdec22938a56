"""bfloat16 as an argument: by its name, as a ufunc's dtype, and as the ends of a range."""

import subprocess
import sys

import numpy as np
import pytest

import vkfuse as vf

BF16 = vf.bfloat16


def test_its_name_is_known_before_its_library_has_been_imported():
    program = """
import os, numpy as np, vkfuse as vf
x = vf.ones(2)
for call in (
    lambda: vf.linspace(0, 1, 0, dtype="bfloat16"),
    lambda: x.astype("bfloat16", casting="same_kind"),
    lambda: x.sum(dtype="bfloat16"),
    lambda: np.mean(x, dtype="bfloat16"),
    lambda: np.add(x, 1, dtype="bfloat16"),
):
    if os.fork() == 0:
        os._exit(call().dtype != vf.bfloat16)
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_ufunc_computes_in_it_as_it_does_in_float16(provider):
    wide, x = vf.asarray([257.0, 9.0]), vf.asarray([1, 2], BF16)
    for found, wanted in [
        (np.sqrt(wide, dtype=BF16), [16, 3]),
        (np.subtract(wide, 256, dtype=BF16), [0, -247]),
        (np.degrees(x, dtype=BF16), [57.25, 114.5]),
        (np.add(x, 0.5, casting="no"), [1.5, 2.5]),
        (np.add(x, x.astype(vf.float16), dtype=BF16), [2, 4]),
    ]:
        assert (found.dtype, found.tolist()) == (BF16, wanted)
    with pytest.raises(TypeError, match="'no'"):
        np.add(x, x.astype(vf.float16), casting="no")


def test_ranges_between_its_numbers_are_divided_evenly(provider):
    values = np.random.default_rng(0).standard_normal(999).astype(BF16)
    x, wide = vf.asarray(values), values.astype(np.float32)
    wanted = np.histogram(wide, 300, (wide.min(), wide.max()))
    for ends in ((x.min(), x.max()), (values.min(), values.max())):
        for found, each in zip(np.histogram(x, 300, ends), wanted, strict=True):
            np.testing.assert_array_equal(found.numpy(), each, strict=True)
    assert vf.linspace(BF16.type(0), BF16.type(1024), 1025).tolist() == list(range(1025))


def test_it_is_taken_in_either_byte_order(provider):
    x = vf.asarray(np.array([1, 2.5], BF16).astype(BF16.newbyteorder()))
    assert (x.dtype, x.tolist()) == (BF16, [1, 2.5])
