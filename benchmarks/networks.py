"""The networks of the rows that run one. `nn` is `vkfuse.nn`, `torch.nn.functional` or `NumpyLayers`."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.data import Values, uniform

CLASSES = 1000
# The ranges of a batch norm's arguments, in their order.
STATISTICS = {"mean": (-0.1, 0.1), "var": (0.5, 1.5), "gain": (0.5, 1.0), "bias": (-0.1, 0.1)}
_STAGES = 4
ENCODER_LAYERS, ENCODER_HEADS = 6, 12
PRODUCTS_A_LAYER = 6
BATCH_NORM_EPS = 1e-5
# NumPy has no erf. Straight lines between these are within 1e-8 of it.
_ERF_KNOTS = 1 << 16


def _kernel(*shape: int, seed: int) -> Values:
    """Scaled so that values keep their size from layer to layer."""
    reach = math.sqrt(6 / math.prod(shape[1:]))
    return uniform(shape, -reach, reach, seed=seed)


def perceptron_weights(widths: Sequence[int]) -> list[list[Values]]:
    pairs = enumerate(itertools.pairwise(widths), 1)
    return [[_kernel(out, into, seed=seed), uniform((out,), -0.1, 0.1, seed=seed)] for seed, (into, out) in pairs]


def perceptron_loss(nn: Any, layers: Sequence[Sequence[Any]], x: Any, labels: Any) -> Any:
    for layer in layers[:-1]:
        x = nn.relu(nn.linear(x, *layer))
    return nn.cross_entropy(nn.linear(x, *layers[-1]), labels)


def resnet_weights(width: int) -> dict[str, Values]:
    """ResNet-18 has a `width` of 64."""
    kernels = {"stem": (width, 3, 7, 7)}
    for stage in range(_STAGES):
        out, into = width << stage, width << max(stage - 1, 0)
        kernels |= {f"{stage}.{block}.{half}": (out, out, 3, 3) for block in range(2) for half in range(2)}
        kernels[f"{stage}.0.0"] = (out, into, 3, 3)
        if stage:
            kernels[f"{stage}.0.shortcut"] = (out, into, 1, 1)
    return classifier_weights(kernels, width << _STAGES - 1)


def classifier_weights(kernels: Mapping[str, tuple[int, ...]], features: int) -> dict[str, Values]:
    """Convolutions of these shapes, a batch norm for each, and a head."""
    seeds = itertools.count(1)
    weights = {name: _kernel(*shape, seed=next(seeds)) for name, shape in kernels.items()}
    for (name, shape), (statistic, bounds) in itertools.product(kernels.items(), STATISTICS.items()):
        weights[f"{name}.{statistic}"] = uniform(shape[:1], *bounds, seed=next(seeds))
    head = _kernel(CLASSES, features, seed=next(seeds))
    return weights | {"head": head, "head.bias": uniform((CLASSES,), -0.1, 0.1, seed=next(seeds))}


def convolved(nn: Any, weights: Mapping[str, Any], name: str, x: Any, stride: int = 1) -> Any:
    y = nn.conv2d(x, weights[name], None, stride, weights[name].shape[-1] // 2)
    return nn.batch_norm(y, *(weights[f"{name}.{statistic}"] for statistic in STATISTICS))


def resnet(nn: Any, weights: Mapping[str, Any], x: Any) -> Any:
    def layer(name: str, x: Any, stride: int = 1) -> Any:
        return convolved(nn, weights, name, x, stride)

    x = nn.max_pool2d(nn.relu(layer("stem", x, 2)), 3, 2, 1)
    for stage, block in itertools.product(range(_STAGES), range(2)):
        name, stride = f"{stage}.{block}", 2 if stage and not block else 1
        y = layer(f"{name}.1", nn.relu(layer(f"{name}.0", x, stride)))
        x = nn.relu(y + (x if stride == 1 else layer(f"{name}.shortcut", x, stride)))
    return nn.linear(x.mean((2, 3)), weights["head"], weights["head.bias"])


def linear_weights(shapes: Mapping[str, tuple[int, int]], layers: int) -> dict[str, Values]:
    seeds, weights = itertools.count(1), {}
    for layer, (name, shape) in itertools.product(range(layers), shapes.items()):
        weights[f"{layer}.{name}"] = _kernel(*shape, seed=next(seeds)) / 2
        weights[f"{layer}.{name}.bias"] = uniform(shape[:1], -0.1, 0.1, seed=next(seeds))
    return weights


def encoder_weights(width: int, layers: int = ENCODER_LAYERS) -> dict[str, Values]:
    """MiniLM has a `width` of 384."""
    shapes = dict.fromkeys(["query", "key", "value", "out"], (width, width))
    return linear_weights(shapes | {"up": (4 * width, width), "down": (width, 4 * width)}, layers)


def encoder_layer(
    nn: Any, weights: Mapping[str, Any], layer: int, x: Any, normalize: Callable[[str, Any], Any], approximate: str
) -> Any:
    batch, length, width = x.shape

    def linear(name: str, x: Any) -> Any:
        return nn.linear(x, weights[f"{layer}.{name}"], weights[f"{layer}.{name}.bias"])

    parts = [linear(name, x) for name in ("query", "key", "value")]
    heads = [each.reshape(batch, length, ENCODER_HEADS, -1).swapaxes(1, 2) for each in parts]
    attended = nn.scaled_dot_product_attention(*heads).swapaxes(1, 2).reshape(batch, length, width)
    x = normalize(f"{layer}.attended", x + linear("out", attended))
    return normalize(f"{layer}.fed", x + linear("down", nn.gelu(linear("up", x), approximate=approximate)))


def encoder(nn: Any, weights: Mapping[str, Any], x: Any) -> Any:
    for layer in range(ENCODER_LAYERS):
        x = encoder_layer(nn, weights, layer, x, lambda _, y: nn.layer_norm(y, y.shape[-1:]), "tanh")
    return x


@functools.cache
def _erf_table() -> tuple[Values, Values]:
    knots = np.linspace(-6, 6, _ERF_KNOTS)
    return knots, np.array(list(map(math.erf, knots)))


def _windows(x: Values, side: int, stride: int, padding: int, fill: float) -> Values:
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    return sliding_window_view(padded, (side, side), (2, 3))[:, :, ::stride, ::stride]


class NumpyLayers:
    """The layers that the networks need, in the dtype of their input. `embedding` gives float64."""

    @staticmethod
    def relu(x: Values) -> Any:
        return np.maximum(x, 0)

    @staticmethod
    def embedding(ids: Values, table: Values) -> Any:
        return table[ids].astype(np.float64)

    @staticmethod
    def linear(x: Values, weight: Values, bias: Values | float = 0) -> Any:
        return x @ weight.astype(x.dtype, copy=False).T + bias

    @staticmethod
    def gelu(x: Values, approximate: Literal["none", "tanh"]) -> Any:
        if approximate == "none":
            return x / 2 * (1 + np.interp(x / math.sqrt(2), *_erf_table()))
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    @staticmethod
    def layer_norm(
        x: Values, _: tuple[int], gain: Values | float = 1, bias: Values | float = 0, eps: float = 1e-5
    ) -> Any:
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gain + bias

    @staticmethod
    def scaled_dot_product_attention(query: Values, key: Values, value: Values, is_causal: bool = False) -> Any:
        shares = np.exp(query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1]))
        shares = np.tril(shares) if is_causal else shares
        return shares / shares.sum(-1, keepdims=True) @ value

    @staticmethod
    def conv2d(x: Values, weight: Values, _: None, stride: int, padding: int) -> Any:
        windows = _windows(x, weight.shape[-1], stride, padding, 0)
        return np.moveaxis(np.tensordot(windows, weight, ([1, 4, 5], [1, 2, 3])), 3, 1)

    @staticmethod
    def batch_norm(x: Values, *statistics: Values) -> Any:
        mean, var, gain, bias = (each.astype(x.dtype)[:, None, None] for each in statistics)
        return (x - mean) / np.sqrt(var + BATCH_NORM_EPS) * gain + bias

    @staticmethod
    def max_pool2d(x: Values, side: int, stride: int, padding: int) -> Any:
        return _windows(x, side, stride, padding, -np.inf).max((4, 5))
