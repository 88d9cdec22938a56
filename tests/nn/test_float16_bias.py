"""A float16 layer adds its bias to the product before anything is rounded."""

import numpy as np
import pytest
from support.oracle import assert_same, read, whole, wide

import vkfuse as vf
from vkfuse import nn


def as_convolution(x, weight, bias):
    return nn.conv2d(x.T[:, :, None], weight[:, :, None, None], bias)[:, :, 0].T


def as_transposed(x, weight, bias):
    """In phases, so that the sums are stored before they meet the bias."""
    taps = vf.broadcast_to(weight.T[:, :, None], (*weight.T.shape, 2))
    return nn.conv_transpose1d(x.T, taps, bias, 2)[:, 1::2].T


LAYERS = pytest.mark.parametrize("layer", [nn.linear, as_convolution, as_transposed])


@LAYERS
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 2), (70, 64, 40), (128, 1024, 128)])
@pytest.mark.parametrize(("total", "bias"), [(4096, -4096), (65536, -60000)], ids=["cancels", "overflows"])
def test_a_product_that_float16_cannot_hold(provider, layer, rows, inputs, outputs, total, bias):
    x, weight = whole(rows, inputs, dtype=np.float16), whole(outputs, inputs, dtype=np.float16) % 2
    x[:, 0], weight[:, 0] = 256, total / 256
    expected = (wide(x) @ wide(weight).T + bias).astype(np.float16)
    y = layer(vf.asarray(x), vf.asarray(weight), vf.asarray(np.full(outputs, bias, np.float16)))
    assert_same(read(provider, y), expected)


@LAYERS
@pytest.mark.parametrize("is_fused", [True, False])
def test_the_gradients_are_float16(provider, layer, is_fused):
    x, weight, bias, slopes = (whole(*shape, dtype=np.float16) for shape in [(5, 4), (3, 4), (3,), (5, 3)])
    with vf.fusion(is_fused):
        found = vf.grad(lambda given: (layer(*given) * slopes).sum())((x, weight, bias))
        for actual, expected in zip(found, [slopes @ weight, slopes.T @ x, slopes.sum(0)], strict=True):
            assert_same(actual, expected)
