"""Norms and transforms whose intermediate values would leave their dtype's range, against NumPy in float64."""

import numpy as np
import pytest
from support.oracle import assert_product, assert_same, assert_within, kinds, normal, read, wide

import vkfuse as vf

SCALES = np.float32([1e-36, 1e-22, 1e-11, 1, 3e18, 1e25, 1e36])


def at_each_scale(length):
    return (abs(normal(len(SCALES), length)) + 0.1) * SCALES[:, None]


@pytest.mark.parametrize("order", [2, 3, 20, -2, 0.9])
def test_a_norm_of_any_size(provider, order):
    x = at_each_scale(20)
    expected = np.linalg.norm(wide(x) / SCALES[:, None], order, 1) * SCALES
    assert_within(read(provider, vf.linalg.norm(x, order, 1)), expected, 2e-6 * expected)


def test_a_long_norm_is_one_pass(provider):
    x = normal(100_000)
    for scale in SCALES[1:-1]:
        length, expected = vf.linalg.norm(vf.asarray(x) * scale), np.linalg.norm(wide(x * scale))
        assert len(kinds(length)) == 1
        assert_within(length, expected, 1e-6 * expected)


@pytest.mark.providers("cpu")
def test_a_complex_norm_of_any_size(provider):
    x = at_each_scale(20) * np.complex64(1 + 2j)
    expected = np.linalg.norm(x.astype(np.complex128), axis=1)
    assert_within(vf.linalg.norm(x, axis=1), expected, 1e-6 * expected)


@pytest.mark.parametrize("order", [2, 3, -2])
def test_norms_of_special_values(provider, order):
    x = np.float32([[0, 0], [0, 1], [np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [np.nan, np.inf]])
    with np.errstate(all="ignore"):
        assert_within(vf.linalg.norm(x, order, 1), np.linalg.norm(x, order, 1), 1e-6)


@pytest.mark.parametrize("order", [2, 3])
def test_the_gradient_of_a_norm_of_any_size(provider, order):
    x = at_each_scale(20)
    shares = wide(x) / np.linalg.norm(wide(x), order, 1, keepdims=True)
    assert_within(vf.grad(lambda v: vf.linalg.norm(v, order, 1).sum())(x), shares ** (order - 1), 2e-6)


def test_a_power_step_of_any_size(provider):
    a, b = abs(normal(9, 20)) + 0.1, at_each_scale(20).T
    product = wide(a) @ wide(b)
    expected = product / np.linalg.norm(product, axis=0)
    assert_product(read(provider, vf.power_step(a, b)), expected, expected)
    slopes = normal(9, len(SCALES))
    by_a = [vf.grad(lambda a: (vf.power_step(a, b.astype(a.dtype)) * slopes).sum())(x) for x in (a, wide(a))]
    assert_within(by_a[0], by_a[1].numpy(), 1e-6)


@pytest.mark.providers("cpu")
def test_the_determinant_of_bytes(provider):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 20), np.uint8)
    np.testing.assert_allclose(vf.linalg.det(pixels).numpy(), np.linalg.det(pixels), 1e-12, strict=True)


def test_a_layer_norm_that_overflows_is_nan_and_not_zero(provider):
    assert_same(vf.nn.layer_norm(np.float32([1e25, -1e25, 0]), 3), np.full(3, np.nan, np.float32))
