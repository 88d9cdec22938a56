"""The models' sizes, their weights, and their eager code. `nn` is `torch.nn.functional` or `NumpyLayers`.

The eager code uses PyTorch's fused layers and no modules, so it makes fewer calls than `transformers` would. No
sentence is padded, so it needs no mask. `depth` is the number of products that lie one after another.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks import networks
from benchmarks.data import Values, uniform
from benchmarks.networks import ENCODER_HEADS

Weights = Mapping[str, Any]


def _tables(width: int, **rows: int) -> dict[str, Values]:
    return {name: uniform((count, width), -0.1, 0.1, seed=count) for name, count in rows.items()}


def _norms(width: int, names: Sequence[str]) -> dict[str, Values]:
    noise = uniform((len(names), 2, width), -0.1, 0.1)
    gains = {f"{name}.gain": 1 + each[0] for name, each in zip(names, noise, strict=True)}
    return gains | {f"{name}.bias": each[1] for name, each in zip(names, noise, strict=True)}


def _layer_norm(nn: Any, weights: Weights, name: str, x: Any, eps: float) -> Any:
    return nn.layer_norm(x, x.shape[-1:], weights[f"{name}.gain"], weights[f"{name}.bias"], eps)


@dataclass(frozen=True)
class Bert:
    layers: int
    width: int
    vocabulary: int = 30522

    POSITIONS, EPS = 512, 1e-12

    @property
    def depth(self) -> int:
        return networks.PRODUCTS_A_LAYER * self.layers

    def weights(self) -> dict[str, Values]:
        norms = ["embeddings", *(f"{layer}.{name}" for layer in range(self.layers) for name in ("attended", "fed"))]
        tables = _tables(self.width, words=self.vocabulary, positions=self.POSITIONS, types=2)
        return networks.encoder_weights(self.width, self.layers) | tables | _norms(self.width, norms)

    @staticmethod
    def feed(ids: Values) -> dict[str, Values]:
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    def forward(self, nn: Any, weights: Weights, ids: Any) -> Any:
        def normalize(name: str, x: Any) -> Any:
            return _layer_norm(nn, weights, name, x, self.EPS)

        x = nn.embedding(ids, weights["words"]) + weights["types"][0] + weights["positions"][: ids.shape[1]]
        x = normalize("embeddings", x)
        for layer in range(self.layers):
            x = networks.encoder_layer(nn, weights, layer, x, normalize, "none")
        return x


@dataclass(frozen=True)
class Gpt2:
    layers: int
    width: int
    vocabulary: int

    POSITIONS, EPS = 1024, 1e-5

    @property
    def depth(self) -> int:
        return networks.PRODUCTS_A_LAYER * self.layers + 1

    def weights(self) -> dict[str, Values]:
        width = self.width
        shapes = {
            "qkv": (3 * width, width),
            "out": (width, width),
            "up": (4 * width, width),
            "down": (width, 4 * width),
        }
        norms = ["final", *(f"{layer}.{name}" for layer in range(self.layers) for name in ("attending", "feeding"))]
        tables = _tables(width, words=self.vocabulary, positions=self.POSITIONS)
        return networks.linear_weights(shapes, self.layers) | tables | _norms(width, norms)

    def forward(self, xp: Any, nn: Any, weights: Weights, ids: Any, cache: list[Any]) -> Any:
        """The logits. It takes a whole prompt with an empty `cache`, and then single tokens. It updates the cache."""
        batch, length = ids.shape
        past = cache[0][0].shape[2] if cache else 0

        def linear(name: str, x: Any) -> Any:
            return nn.linear(x, weights[name], weights[f"{name}.bias"])

        x = nn.embedding(ids, weights["words"]) + weights["positions"][past : past + length]
        for layer in range(self.layers):
            parts = linear(f"{layer}.qkv", _layer_norm(nn, weights, f"{layer}.attending", x, self.EPS))
            heads = parts.reshape(batch, length, 3, ENCODER_HEADS, -1).swapaxes(1, 3)
            query, *seen = (heads[:, :, each] for each in range(3))
            if past:
                seen = [xp.concatenate(pair, axis=2) for pair in zip(cache[layer], seen, strict=True)]
            cache[layer : layer + 1] = [seen]
            attended = nn.scaled_dot_product_attention(query, *seen, is_causal=not past)
            x = x + linear(f"{layer}.out", attended.swapaxes(1, 2).reshape(batch, length, -1))
            hidden = linear(f"{layer}.up", _layer_norm(nn, weights, f"{layer}.feeding", x, self.EPS))
            x = x + linear(f"{layer}.down", nn.gelu(hidden, approximate="tanh"))
        return nn.linear(_layer_norm(nn, weights, "final", x, self.EPS), weights["words"])


class Bottleneck(NamedTuple):
    name: str
    into: int
    inner: int
    stride: int

    @property
    def out(self) -> int:
        return 4 * self.inner

    @property
    def has_shortcut(self) -> bool:
        return self.into != self.out


@dataclass(frozen=True)
class ResNet:
    blocks: tuple[int, ...]
    width: int

    @property
    def depth(self) -> int:
        return 3 * sum(self.blocks) + 2

    def bottlenecks(self) -> Iterator[Bottleneck]:
        into = self.width
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                yield (
                    made := Bottleneck(f"{stage}.{block}", into, self.width << stage, 2 if stage and not block else 1)
                )
                into = made.out

    def weights(self) -> dict[str, Values]:
        kernels = {"stem": (self.width, 3, 7, 7)}
        for each in self.bottlenecks():
            sides = zip(itertools.pairwise([each.into, each.inner, each.inner, each.out]), (1, 3, 1), strict=True)
            kernels |= {f"{each.name}.{n}": (out, into, side, side) for n, ((into, out), side) in enumerate(sides)}
            if each.has_shortcut:
                kernels[f"{each.name}.shortcut"] = (each.out, each.into, 1, 1)
        return networks.classifier_weights(kernels, each.out)

    @staticmethod
    def feed(images: Values) -> dict[str, Values]:
        return {"pixel_values": images}

    def forward(self, nn: Any, weights: Weights, x: Any) -> Any:
        def convolved(name: str, x: Any, stride: int = 1) -> Any:
            return networks.convolved(nn, weights, name, x, stride)

        x = nn.max_pool2d(nn.relu(convolved("stem", x, 2)), 3, 2, 1)
        for each in self.bottlenecks():
            y = nn.relu(convolved(f"{each.name}.1", nn.relu(convolved(f"{each.name}.0", x)), each.stride))
            shortcut = convolved(f"{each.name}.shortcut", x, each.stride) if each.has_shortcut else x
            x = nn.relu(convolved(f"{each.name}.2", y) + shortcut)
        return nn.linear(x.mean((2, 3)), weights["head"], weights["head.bias"])


MINILM, BERT_BASE, GPT2, RESNET50 = Bert(6, 384), Bert(12, 768), Gpt2(12, 768, 50257), ResNet((3, 4, 6, 3), 64)
