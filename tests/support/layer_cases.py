"""Calls of `vf.nn` as text, to be run on any library that has the same functions.

`x(...)` is a normal array and `p(...)` a positive one; gradients are taken of both. `fixed(...)` is positive and
constant, `labels(n, ...)` holds integers below `n`, and `mask(...)` bools.
"""

import numpy as np

from support import layers
from support.oracle import quietly
from vkfuse import nn

NAMES = sorted(set(nn.__all__) - {"dropout"})

# Every new shader takes a third of a second, so the GPU providers get the calls that reach kernels in different ways.
ON_EVERY_PROVIDER = [
    "silu(gelu(linear(relu(x(2, 9, 12)), x(7, 12), x(7))))",
    "sigmoid(x(3, 5)) * tanh(x(5)) + gelu(x(3, 5), approximate='tanh')",
    "softmax(x(5, 12), -1)",
    "layer_norm(x(3, 4, 10), (10,), x(10), x(10))",
    "group_norm(x(2, 6, 3, 4), 3, x(6), x(6))",
    "batch_norm(x(4, 3, 5, 2), fixed(3), fixed(3), x(3), x(3), training=True)",
    "batch_norm(conv2d(x(2, 6, 9, 8), x(10, 3, 3, 2), None, 2, (1, 2), (1, 2), 2), fixed(10), fixed(10), x(10), x(10))",
    "conv2d(x(2, 3, 6, 7), x(6, 1, 3, 3), x(6), padding=1, groups=3)",
    "max_pool2d(x(2, 3, 7, 8), 3, 2, 1)",
    "avg_pool2d(x(2, 3, 7, 8), (2, 3), 2, 1, count_include_pad=False)",
    "adaptive_avg_pool2d(x(2, 3, 7, 5), (3, 2))",
    "conv_transpose1d(conv1d(x(2, 3, 9), x(4, 3, 3), x(4), 1, 2, 2), x(4, 2, 4), x(2), 2, 1)",
    "conv_transpose2d(x(2, 4, 3, 4), x(4, 3, 3, 2), x(6), (2, 3), (1, 0), (1, 2), 2)",
    "conv_transpose3d(conv3d(x(2, 2, 4, 3, 4), x(3, 2, 3, 2, 2), x(3), (2, 1, 1), 1), x(3, 2, 2, 2, 1), x(2), 2)",
    "adaptive_avg_pool1d(avg_pool1d(max_pool1d(x(2, 3, 17), 3, 2, 1), 3, 1, 1), 4)",
    "adaptive_avg_pool3d(avg_pool3d(max_pool3d(x(1, 2, 6, 7, 8), 2), 2, 1, 1), (3, None, 2))",
    "interpolate(interpolate(x(1, 2, 3, 4), scale_factor=2), (7, 5), mode='bilinear')",
    "embedding(labels(6, 2, 5), x(6, 4))",
    "scaled_dot_product_attention(x(2, 6, 8), x(2, 7, 8), x(2, 7, 8), is_causal=True)",
    "cross_entropy(x(9, 5), labels(5, 9)) + mse_loss(x(4, 3), x(4, 3))",
]
ALL = [
    *ON_EVERY_PROVIDER,
    *(f"{name}(x(4, 5) * 5)" for name in ("relu", "sigmoid", "tanh", "gelu", "silu")),
    *(f"{name}(x(3, 4, 5), {dim})" for name in ("softmax", "log_softmax") for dim in (0, 1, -1)),
    "softmax(x(2, 20000), 1)",
    "log_softmax(x(3, 1), 1)",
    "softmax(x(6, 4).T * 30, 1)",
    "linear(x(5), x(3, 5), x(3))",
    "linear(x(2, 5), x(5))",
    "linear(x(0, 5), x(3, 5), x(3))",
    "layer_norm(x(3, 4, 5), (4, 5), x(4, 5), eps=0.1)",
    "layer_norm(x(2, 17000), (17000,))",
    "group_norm(x(3, 4), 1)",
    "group_norm(x(2, 4, 5), 4, x(4))",
    "batch_norm(x(6, 3), fixed(3), fixed(3), eps=0.01)",
    "batch_norm(x(600, 3), None, None, x(3), training=True)",
    "conv2d(x(3, 5, 5), x(2, 3, 5, 5))",
    "conv2d(x(1, 2, 6, 7), x(3, 2, 2, 4), padding='same', dilation=3)",
    "conv2d(x(2, 4, 8, 9), x(8, 4, 1, 1), x(8), 2)",
    "conv2d(x(2, 2, 11, 10), x(5, 2, 2, 3), None, (3, 4), 4, (2, 1))",
    "conv2d(x(2, 5, 4, 3).swapaxes(1, 3), x(2, 3, 3, 4).swapaxes(0, 3), None, 1, 1)",
    "conv1d(x(4, 10), x(6, 2, 4), padding='same', groups=2)",
    "conv3d(x(4, 5, 4, 6), x(6, 2, 2, 3, 1), x(6), (1, 2, 3), (2, 0, 1), (3, 1, 1), 2)",
    "conv3d(x(0, 2, 3, 3, 3), x(2, 2, 2, 2, 2))",
    "conv_transpose1d(x(3, 5), x(3, 2, 3), None, 2, 4, 1, 1, 3)",
    "conv_transpose1d(x(1, 3, 5), x(3, 2, 16), x(2), 8, 4, 7)",
    "conv_transpose2d(x(2, 4, 3, 4), x(4, 1, 4, 2), x(4), 2, (1, 0), 1, 4)",
    "conv_transpose2d(x(3, 5, 4), x(3, 2, 3, 3), padding=1)",
    "conv_transpose3d(x(2, 4, 3, 2, 3), x(4, 3, 3, 2, 2), x(6), (3, 1, 2), (2, 0, 1), (2, 0, 1), 2, (2, 1, 1))",
    "max_pool1d(x(3, 30), 18, 5, 4, 1, True)",
    "max_pool3d(x(2, 5, 6, 7), 3, 2, 1, (1, 2, 1), True)",
    "avg_pool1d(x(2, 3, 10), 4, 3, 2, True, False)",
    "avg_pool3d(x(2, 4, 6, 2), 2)",
    "avg_pool3d(x(1, 2, 5, 6, 7), 3, 2, 1, True, False)",
    "adaptive_avg_pool3d(x(2, 4, 6, 3), 1)",
    "max_pool2d(x(2, 6, 8), 2)",
    "max_pool2d(x(1, 2, 9, 10), (3, 2), (2, 3), 1, 2, True)",
    "max_pool2d(x(1, 2, 11, 9), 5, 1, 2)",
    "max_pool2d(x(1, 2, 11, 10), 5, 3)",
    "max_pool2d(x(1, 1, 5, 5), 2, 2, 1, ceil_mode=True)",
    "avg_pool2d(x(2, 6, 8), 2)",
    "avg_pool2d(x(1, 2, 7, 7), 2)",
    "avg_pool2d(x(1, 2, 8, 9), 3, 2, 1, True)",
    "avg_pool2d(x(1, 2, 8, 9), 3, 3, 0, True, False)",
    "avg_pool2d(x(1, 2, 12, 9), (6, 5), 2, 2, divisor_override=3)",
    "adaptive_avg_pool2d(x(2, 3, 7, 7), 1)",
    "adaptive_avg_pool2d(x(3, 4, 6), (7, None))",
    "interpolate(x(1, 2, 5, 7), (8, 3))",
    "interpolate(x(1, 2, 5, 7), scale_factor=(3, 1.7))",
    "interpolate(x(1, 2, 5, 7), (4, 9), mode='nearest-exact')",
    "interpolate(x(2, 2, 5, 7), scale_factor=1.5, mode='bilinear')",
    "interpolate(x(2, 2, 5, 7), (1, 12), mode='bilinear', align_corners=True)",
    "interpolate(x(2, 2, 9), 4, mode='linear')",
    "interpolate(x(1, 2, 3, 2, 3), scale_factor=2, mode='trilinear')",
    "embedding(labels(3), x(3, 4))",
    "scaled_dot_product_attention(x(2, 3, 4, 5), x(2, 3, 6, 5), x(2, 3, 6, 2), x(4, 6), scale=0.3)",
    "scaled_dot_product_attention(x(2, 9, 5), x(2, 2, 5), x(2, 2, 3), mask(9, 2))",
    "scaled_dot_product_attention(x(1, 6, 4, 5), x(1, 2, 3, 5), x(1, 2, 3, 5), enable_gqa=True)",
    "mse_loss(x(3, 4), x(3, 4), reduction='none')",
    "mse_loss(x(3, 4), x(3, 4), reduction='sum')",
    "cross_entropy(x(5), labels(5))",
    "cross_entropy(x(12, 4), labels(4, 12), fixed(4), ignore_index=2, label_smoothing=0.2)",
    "cross_entropy(x(2, 4, 3, 5), labels(4, 2, 3, 5), ignore_index=0, reduction='none')",
    "cross_entropy(x(3, 4, 2), p(3, 4, 2), fixed(4), label_smoothing=0.1)",
    "cross_entropy(x(3, 4), p(3, 4), reduction='sum')",
]


class Case:
    """The arrays of a call. They hold float32's values in float64."""

    def __init__(self, text):
        self._text = text
        rng = np.random.default_rng(list(text.encode()))
        self.variables, self._constants = [], []

        def maker(made, draw):
            return lambda *shape: (made.append(np.asarray(draw(*shape))), made[-1])[1]

        def floats(made, low=None):
            draw = rng.standard_normal if low is None else lambda shape: rng.uniform(low, 2, shape)
            return maker(made, lambda *shape: draw(shape).astype(np.float32).astype(np.float64))

        makers = {"x": floats(self.variables), "p": floats(self.variables, 0.5), "fixed": floats(self._constants, 0.5)}
        makers["labels"] = maker(self._constants, lambda n, *shape: rng.integers(0, n, shape))
        makers["mask"] = maker(self._constants, lambda *shape: rng.random(shape) < 0.5)
        self._evaluate(layers, makers)

    def _evaluate(self, library, makers):
        def called(function):
            def call(*args, **options):
                result = function(*args, **options)
                return result[0] if isinstance(result, tuple) else result

            return call

        with quietly():
            return eval(self._text, {name: called(getattr(library, name)) for name in NAMES} | makers)

    def run(self, library, variables, convert=np.asarray):
        """`convert` makes the library's array of a constant."""
        given, constants = iter(variables), map(convert, self._constants)
        makers = dict.fromkeys(["x", "p"], lambda *_: next(given))
        return self._evaluate(library, makers | dict.fromkeys(["fixed", "labels", "mask"], lambda *_: next(constants)))
