"""The convolution kernels, on whole numbers, whose sums are exact in any order."""

import math

import numpy as np
import pytest
from support import layers
from support.effort import pick
from support.oracle import assert_product, assert_same, assert_ulps, kinds, normal, read, runner, whole, wide

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import wrap
from vkfuse_plan import graph, ops
from vkfuse_plan.expressions.convolution import convolve
from vkfuse_plan.plan import Window


@pytest.mark.parametrize(
    ("images", "filters", "options"),
    [
        pytest.param((3, 30, 13, 12), (130, 30, 3, 3), {"padding": 1}, id="ragged tiles and two folds"),
        pytest.param((1, 3, 23, 23), (16, 3, 7, 7), {"stride": 2, "padding": 3}, id="odd terms"),
        pytest.param((2, 600, 4, 4), (12, 300, 3, 3), {"groups": 2}, id="split terms"),
        pytest.param((3, 5, 21, 20), (5, 1, 3, 3), {"groups": 5, "padding": 1}, id="depthwise"),
        pytest.param((1, 40, 5, 5), (2, 40, 3, 3), {}, id="few filters and two folds"),
        pytest.param((1, 500, 3, 3), (1, 500, 3, 3), {}, id="one long sum"),
    ],
)
def test_bias_residual_and_relu_are_applied_in_the_one_group(provider, images, filters, options):
    x, w, bias = whole(*images), whole(*filters), whole(filters[0])
    expected = layers.conv2d(wide(x), wide(w), bias, **options)
    residual = whole(*expected.shape, seed=1)
    y = nn.relu(nn.conv2d(x, w, bias, **options) + residual)
    assert kinds(y) == ["convolution"]
    assert_same(read(provider, y), np.maximum(expected + residual, 0).astype(np.float32))


def _by_definition(x, w, windows, size):
    out = np.zeros((len(x), *w.shape[:2], *size))
    for *index, down, along in np.ndindex(*size, *w.shape[3:]):
        taps = zip(index, (down, along), windows, strict=True)
        places = [divmod(o * each.stride + t * each.dilation - each.padding, each.spacing) for o, t, each in taps]
        if all(not between and 0 <= at < n for (at, between), n in zip(places, x.shape[3:], strict=True)):
            out[(..., *index)] += np.einsum("ngc,goc->ngo", x[..., places[0][0], places[1][0]], w[..., down, along])
    return out.astype(np.float32)


@pytest.mark.parametrize("filters", [2, 6])
def test_random_windows_with_spaced_and_cropped_images(provider, filters):
    rng = np.random.default_rng(filters)
    for _ in range(20 if provider == "cpu" else pick(quick=5, thorough=20)):
        x, w = whole(2, 2, 3, *rng.integers(2, 7, 2)), whole(2, filters, 3, *rng.integers(2, 4, 2))
        windows = [Window(*rng.integers([1, -2, 1, 1], [4, 6, 4, 4]).tolist()) for _ in range(2)]
        size = tuple(rng.integers(2, 7, 2).tolist())
        y = wrap(convolve(vf.asarray(x).node, vf.asarray(w).node, windows, size))
        assert_same(read(provider, y), _by_definition(x, w, windows, size))


@pytest.mark.both_gpus
@pytest.mark.parametrize(
    ("images", "filters", "options", "dtype"),
    [
        ((2, 11, 38, 44), (11, 1, 3, 3), {"padding": 1}, np.float16),
        ((2, 11, 37, 45), (11, 1, 5, 2), {"padding": (2, 3), "dilation": (2, 3)}, np.float16),
        ((3, 5, 74, 64), (10, 1, 3, 5), {"padding": (1, 2), "stride": 2}, np.float32),
        ((2, 33, 1, 501), (33, 1, 1, 7), {"padding": (0, 3)}, np.float32),
    ],
)
def test_large_depthwise_layers(provider, images, filters, options, dtype):
    """A GPU gives each thread a patch of so many outputs."""
    x, w, bias = whole(*images, dtype=dtype), whole(*filters, dtype=dtype), whole(filters[0], dtype=dtype)
    x[0, 0, 0, -1], x[1, 2, -1, 0], options = np.nan, np.inf, {**options, "groups": images[1]}
    for view in (lambda x: x, lambda x: x[:, :, ::-1, ::-1]):
        with np.errstate(invalid="ignore"):
            expected = layers.conv2d(wide(view(x)), wide(w), bias, **options)
        residual = whole(*expected.shape, dtype=dtype, seed=1)
        y = nn.conv2d(view(vf.asarray(x)), w, bias, **options) + residual
        assert_same(read(provider, y), (expected + residual).astype(dtype))


@pytest.mark.parametrize("filters", [2, 6])
def test_padding_is_zero_whatever_the_images_hold(provider, filters):
    x, w = whole(1, 3, 6, 6), abs(whole(filters, 3, 3, 3)) + 1
    x[0, 0, 0, 0], x[0, 2, 5, 5] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = layers.conv2d(wide(x), wide(w), padding=1)
    assert_same(read(provider, nn.conv2d(x, w, padding=1)), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_floats(provider, dtype):
    x, w = whole(2, 8, 7, 7, dtype=dtype), whole(9, 8, 3, 3, dtype=dtype)
    y = read(runner(provider, dtype), nn.conv2d(x, w, padding=1))
    assert_same(y, layers.conv2d(wide(x), wide(w), padding=1).astype(dtype))


def test_a_long_sum_of_like_terms_keeps_its_tolerance(provider):
    x, w = abs(normal(2, 70000, 2, 2)) + 3, np.full((6, 70000, 2, 1), 0.1, np.float32)
    expected = layers.conv2d(wide(x), wide(w))
    assert_product(read(provider, nn.conv2d(x, w)), expected, expected)


@pytest.mark.providers("cpu")
def test_images_and_filters_past_one_panel(provider):
    for images, filters in (((2, 8, 260, 250), (3, 8, 3, 3)), ((3, 90, 30, 30), (2, 90, 15, 15))):
        x, w = whole(*images), whole(*filters)
        assert_same(nn.conv2d(x, w, padding=1), layers.conv2d(x, w, padding=1))


def _terms(y):
    """How many elements the convolutions and reductions behind `y` take in."""
    nodes = graph.toposort([y.node])
    products = sum(each.size * math.prod(each.args[1].shape[2:]) for each in nodes if each.op == ops.CONVOLUTION)
    return products + sum(each.args[0].size for each in nodes if each.op in ops.REDUCERS)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(
    ("layer", "most"),
    [
        (lambda m, x: m.conv2d(x, whole(4, 2, 8, 8), stride=8), 4),
        (lambda m, x: m.conv2d(x, whole(4, 1, 4, 3), stride=(2, 1), padding=(3, 1), groups=2), 12),
        (lambda m, x: m.avg_pool2d(x, 20, divisor_override=1), 2),
        (lambda m, x: m.avg_pool2d(x, (8, 5), (4, 7), 2, True, divisor_override=1), 3),
    ],
)
def test_a_strided_windows_gradient_costs_no_more_than_the_windows_over_each_element(provider, layer, most):
    x = whole(2, 2, 25, 27)
    weights = whole(*layer(nn, x).shape, seed=1)
    gradient = vf.grad(lambda x: (layer(nn, x) * weights).sum())(x)
    assert _terms(gradient) < 2 * most * x.size
    for seed in range(3):  # the layer is linear, and the gradient is its transpose
        other = whole(*x.shape, seed=seed)
        assert (wide(gradient.numpy()) * other).sum() == (layer(layers, wide(other)) * weights).sum()


def test_the_groups_of_one_axis_and_of_transposes(provider):
    x, bias = whole(2, 4, 9), whole(4)
    assert kinds(nn.relu(nn.conv1d(x, whole(4, 4, 3), bias))) == ["convolution"]
    assert kinds(nn.relu(nn.conv_transpose1d(x, whole(4, 4, 3), bias, 2))) == ["convolution"]
    phased = nn.conv_transpose1d(x, vf.asarray(whole(4, 4, 8)), bias, 4, 2)
    assert kinds(nn.relu(phased)) == ["elementwise", "convolution", "elementwise", "elementwise"]


def test_a_large_layer_with_a_batch_norm_whose_numbers_change(provider):
    """The GPU takes the roots once for each channel, and keeps them for as long as they hold."""
    x, w, mean = vf.asarray(whole(3, 7, 161, 157)), vf.asarray(whole(7, 1, 1, 2)), vf.asarray(whole(7))
    product = layers.conv2d(wide(x), wide(w), groups=7) - wide(mean)[:, None, None]
    spreads = 2.0 ** np.arange(7)
    variance = vf.asarray(np.float32(spreads**2))
    for eps in (0.0, 0.0, 0.0, 3.0, 3.0):
        y = nn.batch_norm(nn.conv2d(x, w, groups=7), mean, variance, eps=eps)
        assert_ulps(read(provider, y), product / np.sqrt(spreads**2 + eps)[:, None, None])
