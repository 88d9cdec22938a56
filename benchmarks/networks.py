"""The networks of the rows that run one. `nn` is `vkfuse.nn`, `torch.nn.functional` or `NumpyLayers`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.data import Values, uniform

CLASSES = 1000
# The ranges of a batch norm's arguments, in their order.
_STATISTICS = {"mean": (-0.1, 0.1), "var": (0.5, 1.5), "gain": (0.5, 1.0), "bias": (-0.1, 0.1)}
_STAGES = 4
ENCODER_LAYERS, ENCODER_HEADS = 6, 12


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
    seeds = itertools.count(1)
    weights = {name: _kernel(*shape, seed=next(seeds)) for name, shape in kernels.items()}
    for (name, shape), (statistic, bounds) in itertools.product(kernels.items(), _STATISTICS.items()):
        weights[f"{name}.{statistic}"] = uniform(shape[:1], *bounds, seed=next(seeds))
    head = _kernel(CLASSES, width << _STAGES - 1, seed=next(seeds))
    return weights | {"head": head, "head.bias": uniform((CLASSES,), -0.1, 0.1, seed=next(seeds))}


def resnet(nn: Any, weights: Mapping[str, Any], x: Any) -> Any:
    def convolved(name: str, x: Any, stride: int = 1) -> Any:
        y = nn.conv2d(x, weights[name], None, stride, weights[name].shape[-1] // 2)
        return nn.batch_norm(y, *(weights[f"{name}.{statistic}"] for statistic in _STATISTICS))

    x = nn.max_pool2d(nn.relu(convolved("stem", x, 2)), 3, 2, 1)
    for stage, block in itertools.product(range(_STAGES), range(2)):
        name, stride = f"{stage}.{block}", 2 if stage and not block else 1
        y = convolved(f"{name}.1", nn.relu(convolved(f"{name}.0", x, stride)))
        x = nn.relu(y + (x if stride == 1 else convolved(f"{name}.shortcut", x, stride)))
    return nn.linear(x.mean((2, 3)), weights["head"], weights["head.bias"])


def encoder_weights(width: int) -> dict[str, Values]:
    """MiniLM has a `width` of 384."""
    shapes = dict.fromkeys(["query", "key", "value", "out"], (width, width))
    shapes |= {"up": (4 * width, width), "down": (width, 4 * width)}
    seeds, weights = itertools.count(1), {}
    for layer, (name, shape) in itertools.product(range(ENCODER_LAYERS), shapes.items()):
        weights[f"{layer}.{name}"] = _kernel(*shape, seed=next(seeds)) / 2
        weights[f"{layer}.{name}.bias"] = uniform(shape[:1], -0.1, 0.1, seed=next(seeds))
    return weights


def encoder(nn: Any, weights: Mapping[str, Any], x: Any) -> Any:
    batch, length, width = x.shape

    def linear(name: str, x: Any) -> Any:
        return nn.linear(x, weights[name], weights[f"{name}.bias"])

    for layer in range(ENCODER_LAYERS):
        parts = [linear(f"{layer}.{name}", x) for name in ("query", "key", "value")]
        heads = [each.reshape(batch, length, ENCODER_HEADS, -1).swapaxes(1, 2) for each in parts]
        attended = nn.scaled_dot_product_attention(*heads).swapaxes(1, 2).reshape(batch, length, width)
        x = nn.layer_norm(x + linear(f"{layer}.out", attended), (width,))
        hidden = nn.gelu(linear(f"{layer}.up", x), approximate="tanh")
        x = nn.layer_norm(x + linear(f"{layer}.down", hidden), (width,))
    return x


def _windows(x: Values, side: int, stride: int, padding: int, fill: float) -> Values:
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    return sliding_window_view(padded, (side, side), (2, 3))[:, :, ::stride, ::stride]


class NumpyLayers:
    """What `resnet` and `encoder` need, in the dtype of its input."""

    @staticmethod
    def relu(x: Values) -> Any:
        return np.maximum(x, 0)

    @staticmethod
    def linear(x: Values, weight: Values, bias: Values) -> Any:
        return x @ weight.T + bias

    @staticmethod
    def gelu(x: Values, approximate: Literal["tanh"]) -> Any:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    @staticmethod
    def layer_norm(x: Values, _: tuple[int]) -> Any:
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    @staticmethod
    def scaled_dot_product_attention(query: Values, key: Values, value: Values) -> Any:
        shares = np.exp(query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1]))
        return shares / shares.sum(-1, keepdims=True) @ value

    @staticmethod
    def conv2d(x: Values, weight: Values, _: None, stride: int, padding: int) -> Any:
        windows = _windows(x, weight.shape[-1], stride, padding, 0)
        return np.moveaxis(np.tensordot(windows, weight, ([1, 4, 5], [1, 2, 3])), 3, 1)

    @staticmethod
    def batch_norm(x: Values, *statistics: Values) -> Any:
        mean, var, gain, bias = (each.astype(x.dtype)[:, None, None] for each in statistics)
        return (x - mean) / np.sqrt(var + 1e-5) * gain + bias

    @staticmethod
    def max_pool2d(x: Values, side: int, stride: int, padding: int) -> Any:
        return _windows(x, side, stride, padding, -np.inf).max((4, 5))
