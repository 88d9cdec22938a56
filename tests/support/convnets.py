"""Small convolutional networks on any library with the functions of `vf.nn`. All their values are exact in float16."""

import itertools
import math

import numpy as np

import vkfuse as vf
from support import layers
from support.oracle import whole, wide


class Layers:
    """`given` makes an array of `xp` from weights, which are mostly zeros so that sums stay small."""

    def __init__(self, nn, xp, given):
        self.nn, self.xp, self.given, self._rng = nn, xp, given, np.random.default_rng(0)

    def whole(self, *shape, share=1.0):
        return self.given(self._rng.choice([-1, 1, 2], shape) * (self._rng.random(shape) < share))

    def conv(self, x, filters, taps=3, stride=1, groups=1, dilation=1):
        shape = (filters, x.shape[1] // groups, taps, taps)
        w = self.whole(*shape, share=4 / math.prod(shape[1:]))
        y = self.nn.conv2d(x, w, self.whole(filters), stride, taps // 2 * dilation, dilation, groups)
        return self.xp.clip(y, -5, 6)

    def spread(self, x, filters, taps):
        w = self.whole(x.shape[1], filters, taps, taps, share=4 / x.shape[1])
        return self.xp.clip(self.nn.conv_transpose2d(x, w, self.whole(filters), 2), -5, 6)


def resnet(make, x, width):
    x = make.nn.max_pool2d(make.nn.relu(make.conv(x, width, 7, 2)), 3, 2, 1)
    x = make.nn.relu(make.conv(make.nn.relu(make.conv(x, width)), width) + x)
    y = make.conv(make.nn.relu(make.conv(x, 2 * width, 3, 2)), 2 * width)
    return make.nn.relu(y + make.conv(x, 2 * width, 1, 2)).max(axis=(2, 3))


def mobilenet(make, x, width):
    x, wide = make.conv(x, width, 3, 2), 3 * width
    y = make.conv(make.conv(x, wide, 1), wide, 3, groups=wide)
    gate = make.conv(y.max(axis=(2, 3), keepdims=True), wide, 1) > 0
    x = make.conv(y * gate, width, 1) + x
    x = make.conv(make.conv(x, wide, 5, 2, groups=width), width, 1)
    return make.nn.avg_pool2d(x, x.shape[2:], divisor_override=1)


def unet(make, x, width):
    nn, top = make.nn, make.conv(x, width)
    middle = make.conv(nn.max_pool2d(top, 2), width)
    bottom = make.conv(nn.avg_pool2d(middle, 2), 2 * width)
    x = make.conv(make.xp.concat([nn.interpolate(bottom, scale_factor=2), middle], axis=1), width)
    x = make.xp.concat([top, nn.interpolate(make.xp.round(x), scale_factor=2, mode="bilinear")], axis=1)
    return make.conv(make.conv(x, width), 2, 1)


def _shuffled(x):
    batch, channels, *size = x.shape
    return x.reshape(batch, 2, channels // 2, *size).swapaxes(1, 2).reshape(x.shape)


# What else may stand between two convolutions.
STEPS = {
    "wide pooling": lambda make, x: make.nn.max_pool2d(x, 5, 1, 2),
    "pooling past the edge": lambda make, x: make.nn.avg_pool2d(x, 2, 2, 1, True, divisor_override=2),
    "uneven resizing": lambda make, x: make.nn.interpolate(x, size=(5, 13)),
    "padding": lambda make, x: make.xp.pad(x, ((0, 0), (0, 0), (0, 1), (2, 1))),
    "a crop and a flip": lambda make, x: x[1:, :, 1:-1, ::-1],
    "some channels": lambda make, x: x[:, 4:22],
    "two halves": lambda make, x: x[:, :18] * x[:, 18:],
    "side by side": lambda make, x: make.xp.concat([x, -x], axis=3),
    "a transposed convolution": lambda make, x: make.spread(x, 20, 3),
    "one in phases": lambda make, x: make.spread(x, 20, 2),
    "a shuffle": lambda make, x: _shuffled(x),
}


def one_layer(images, filters, *, reads_last, writes_last, **options):
    """One convolution with a bias and a residual, in the given orders."""
    x, w, bias = whole(*images) // 4, whole(*filters) // 4, whole(filters[0])
    expected = layers.conv2d(wide(x), wide(w), bias, **options)
    residual = whole(*expected.shape, seed=1)

    def given(values, is_last=False):
        if is_last:
            return vf.asarray(values.transpose(0, 2, 3, 1).astype(np.float16, order="C")).transpose(0, 3, 1, 2)
        return vf.asarray(values.astype(np.float16))

    y = vf.nn.conv2d(given(x, reads_last), given(w), given(bias), **options) + given(residual, writes_last)
    if not writes_last:
        return y, expected + residual
    return y.transpose(0, 2, 3, 1).copy(), (expected + residual).transpose(0, 2, 3, 1)


_WIDE = [
    ((3, 36, 13, 11), (68, 36, 3, 3), {"padding": 1}),
    ((2, 38, 9, 10), (42, 19, 5, 3), {"padding": (2, 1), "stride": (2, 1), "dilation": (1, 2), "groups": 2}),
]


def wide_layers(orders=((True, True), (True, False), (False, True))):
    """Layers for tiles, with channels that align and that do not."""
    for (images, filters, options), (reads_last, writes_last) in itertools.product(_WIDE, orders):
        found, expected = one_layer(images, filters, reads_last=reads_last, writes_last=writes_last, **options)
        group = vf.explain(found).groups[0]
        assert ("channels last" in group.summary, "channels_last" in group.kind) == (reads_last, writes_last)
        yield found, expected
