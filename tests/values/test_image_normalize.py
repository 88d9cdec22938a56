"""`image_normalize` against its formula."""

import numpy as np
import pytest
from support.oracle import ULP, VARIANCE, assert_same, assert_within, kinds, normal, quietly, read, whole, wide

import vkfuse as vf


def reference(x, axis=(-2, -1), eps=1e-6, gain=1, bias=0):
    """The values, and their bound: the variance's tolerance halved by the root, and a few roundings."""
    x = wide(x)
    with quietly():
        scaled = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps) * gain
    # The mean may be out by 1e-6 of the spread. Of the magnitudes, as for a plain mean, would allow far more.
    return scaled + bias, (VARIANCE / 2 + 8 * ULP) * abs(scaled) + 1e-6 * abs(gain) + 4 * ULP * abs(bias)


def check(provider, x, view="x", **options):
    result = vf.image_normalize(eval(view, {"x": vf.asarray(x)}), **options)
    assert kinds(result) == ["image_normalize"]
    assert_within(read(provider, result), *reference(eval(view), **options))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1, 1), (-2, -1)), ((37, 41), (-2, -1)), ((6, 32, 32), (-2, -1)), ((2, 301, 517), (-2, -1)),
        ((3001, 3, 3), (-2, -1)), ((2, 45, 47, 3), (1, 2)), ((4, 3, 17, 19), (0, 2, 3)), ((501, 7), 0), ((1003,), None),
    ],
    ids=str,
)  # fmt: skip
def test_any_rank_and_axes(provider, shape, axis):
    check(provider, normal(*shape) * 3 + 1, axis=axis, gain=np.float64(0.5), bias=-2)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, bool])
def test_small_integers_give_float32(provider, dtype):
    check(provider, whole(3, 33, 35, dtype=dtype))


def test_a_view(provider):
    check(provider, normal(35, 33, 3), "x.T[:, ::-1, 1:]")


def test_a_small_spread_about_a_large_mean(provider):
    check(provider, 1e4 + normal(2, 301, 517) / 100)


def test_a_flat_image_gives_the_bias(provider):
    assert_same(
        read(provider, vf.image_normalize(np.full((37, 41), 77.7, np.float32), bias=3)), np.full((37, 41), 3, "f")
    )


def test_nan_and_infinity_spoil_only_their_own_image(provider):
    x = normal(6, 32, 32)
    x[1, 3, 4], x[4, 31, 31] = np.nan, np.inf
    check(provider, x)


def test_gamma_applies_after_clamping_at_zero(provider):
    x = normal(6, 32, 32)
    linear, bound = reference(x, bias=0.5)
    expected = linear.clip(0) ** 2.2
    bound = (linear + bound).clip(0) ** 2.2 - expected + 16 * ULP * expected
    assert_within(read(provider, vf.image_normalize(x, bias=0.5, gamma=2.2)), expected, bound)


def test_numbers_may_be_resident_arrays(provider):
    x, numbers = normal(6, 32, 32), vf.asarray(np.float32([0.5, 2, -1]))
    result = vf.image_normalize(x, eps=numbers[0], gain=numbers.max(), bias=numbers[2])
    assert_within(read(provider, result), *reference(x, eps=0.5, gain=2, bias=-1))


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4)], ids=str)
def test_no_pixels(provider, shape):
    assert_same(read(provider, vf.image_normalize(normal(*shape))), normal(*shape))
