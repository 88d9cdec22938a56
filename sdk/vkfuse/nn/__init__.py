"""Layers and losses as functions, with the names, argument order and layouts of `torch.nn.functional`."""

# isort: off
from vkfuse._functions.elementwise import tanh
from vkfuse.nn._activations import gelu, log_softmax, relu, sigmoid, silu, softmax
from vkfuse.nn._attention import scaled_dot_product_attention
from vkfuse.nn._convolutions import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from vkfuse.nn._layers import dropout, embedding, linear
from vkfuse.nn._losses import cross_entropy, mse_loss
from vkfuse.nn._norms import batch_norm, group_norm, layer_norm
from vkfuse.nn._pooling import (
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d,
    max_pool2d, max_pool3d,
)  # fmt: skip
from vkfuse.nn._resizing import interpolate

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "batch_norm", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "cross_entropy", "dropout", "embedding", "gelu", "group_norm", "interpolate", "layer_norm", "linear", "log_softmax",
    "max_pool1d", "max_pool2d", "max_pool3d", "mse_loss", "relu", "scaled_dot_product_attention", "sigmoid", "silu",
    "softmax", "tanh",
]  # fmt: skip
