"""A group that the GPU takes apart still reads and writes its own arrays, however deep the parts are nested."""

import numpy as np
import pytest
from support.oracle import kinds, normal, read, wide

import vkfuse as vf

X = normal(6, 8)


@pytest.fixture(scope="module", autouse=True)
def _staged(start_module_daemon):
    start_module_daemon("vulkan", variants="fusion=staged")


def test_a_lookup_keeps_its_table():
    table, index = normal(20), np.arange(48).reshape(6, 8) % 20
    result = vf.take(vf.asarray(table), index) - vf.asarray(X).max(1, keepdims=True)
    assert kinds(result) == ["rowwise"]
    np.testing.assert_array_equal(read("vulkan", result), table[index] - X.max(1, keepdims=True))


def test_rows_inside_a_composite_write_its_output():
    step, product = read("vulkan", vf.power_step(X, X.T)), wide(X) @ X.T
    np.testing.assert_allclose(step, product / np.linalg.norm(product, axis=0), atol=1e-5)
