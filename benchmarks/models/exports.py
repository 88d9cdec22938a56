"""The models as ONNX files, spelt out as PyTorch's TorchScript exporter does: no fused layer, and shapes as nodes.

BERT's graph has the operators of Xenova/all-MiniLM-L6-v2 in their order. A file in float16 has that dtype throughout.
"""

import math

import numpy as np
from onnx import TensorProto

from benchmarks.models.architectures import Bert, Gpt2, ResNet, Weights
from benchmarks.models.writer import Shape, Writer
from benchmarks.networks import BATCH_NORM_EPS, CLASSES, ENCODER_HEADS, STATISTICS

_TOKENS = ("batch_size", "sequence_length")


def _layer_norm(g: Writer, weights: Weights, name: str, x: str, eps: float) -> str:
    centred = g.node("Sub", x, g.node("ReduceMean", x, axes=[-1]))
    variance = g.node("ReduceMean", g.node("Pow", centred, 2.0), axes=[-1])
    spread = g.node("Sqrt", g.node("Add", variance, max(eps, float(np.finfo(g.dtype).smallest_subnormal))))
    scaled = g.node("Mul", g.node("Div", centred, spread), g.weight(weights[f"{name}.gain"]))
    return g.node("Add", scaled, g.weight(weights[f"{name}.bias"]))


def _additive(g: Writer, mask: str) -> str:
    kept = g.node("Cast", g.unsqueeze(g.unsqueeze(mask, 1), 2), to=g.element_type)
    return g.node("Mul", g.node("Sub", 1.0, kept), float(np.finfo(g.dtype).min))


def _with_last_axes(g: Writer, x: str, *lengths: int) -> str:
    return g.reshape(x, g.length(x, 0), g.length(x, 1), *lengths)


def _swapped(g: Writer, x: str) -> str:
    return g.node("Transpose", x, perm=[0, 2, 1, 3])


def _bert(g: Writer, model: Bert, weights: Weights) -> bytes:
    def linear(name: str, x: str) -> str:
        return g.node("Add", g.weight(weights[f"{name}.bias"]), g.node("MatMul", x, g.weight(weights[name].T)))

    def looked_up(table: str, indices: str) -> str:
        return g.node("Gather", g.weight(weights[table]), indices)

    ids, mask, types = (g.input(name, _TOKENS, np.int64) for name in ("input_ids", "attention_mask", "token_type_ids"))
    mask, heads = _additive(g, mask), (ENCODER_HEADS, model.width // ENCODER_HEADS)
    all_positions = g.weight(np.arange(model.POSITIONS)[None])
    positions = g.node("Slice", all_positions, [0], g.unsqueeze(g.length(ids, 1)), [1], [1])
    x = g.node(
        "Add", g.node("Add", looked_up("words", ids), looked_up("types", types)), looked_up("positions", positions)
    )
    x = _layer_norm(g, weights, "embeddings", x, model.EPS)
    for layer in range(model.layers):
        query = linear(f"{layer}.query", x)
        key = _with_last_axes(g, linear(f"{layer}.key", x), *heads)
        value = _swapped(g, _with_last_axes(g, linear(f"{layer}.value", x), *heads))
        query = _swapped(g, _with_last_axes(g, query, *heads))
        scores = g.node(
            "Div", g.node("MatMul", query, g.node("Transpose", key, perm=[0, 2, 3, 1])), math.sqrt(heads[1])
        )
        attended = g.node("MatMul", g.node("Softmax", g.node("Add", scores, mask), axis=3), value)
        attended = linear(f"{layer}.out", _with_last_axes(g, _swapped(g, attended), model.width))
        x = _layer_norm(g, weights, f"{layer}.attended", g.node("Add", attended, x), model.EPS)
        up = linear(f"{layer}.up", x)
        gate = g.node("Add", g.node("Erf", g.node("Div", up, math.sqrt(2))), 1.0)
        down = linear(f"{layer}.down", g.node("Mul", g.node("Mul", up, gate), 0.5))
        x = _layer_norm(g, weights, f"{layer}.fed", g.node("Add", down, x), model.EPS)
    return g.finished({"last_hidden_state": (x, [*_TOKENS, model.width])})


def _causal_scores(g: Writer, triangle: str, query: str, key: str, value: str) -> str:
    scores = g.node("MatMul", query, g.node("Transpose", key, perm=[0, 1, 3, 2]))
    scores = g.node("Div", scores, g.node("Pow", g.node("Cast", g.length(value, 3), to=g.element_type), 0.5))
    queries, keys = g.length(query, 2), g.length(key, 2)
    rows = g.node("Slice", triangle, g.unsqueeze(g.node("Sub", keys, queries)), g.unsqueeze(keys), [2], [1])
    seen = g.node("Cast", g.node("Slice", rows, [0], g.unsqueeze(keys), [3], [1]), to=TensorProto.BOOL)
    return g.node("Where", seen, scores, float(np.finfo(g.dtype).min))


def _gpt2(g: Writer, model: Gpt2, weights: Weights) -> bytes:
    def linear(name: str, x: str) -> str:
        batch, length, rows = g.length(x, 0), g.length(x, 1), g.reshape(x, -1, g.length(x, 2))
        y = g.node("Gemm", rows, g.weight(weights[name].T), g.weight(weights[f"{name}.bias"]))
        return g.reshape(y, batch, length, len(weights[name]))

    def cached(length: str) -> Shape:
        return ["batch_size", heads[0], length, heads[1]]

    heads, total = (ENCODER_HEADS, model.width // ENCODER_HEADS), "past_sequence_length + sequence_length"
    ids, positions = (g.input(name, _TOKENS, np.int64) for name in ("input_ids", "position_ids"))
    mask = _additive(g, g.reshape(g.input("attention_mask", ["batch_size", total], np.int64), g.length(ids, 0), -1))
    words = g.node("Gather", g.weight(weights["words"]), g.reshape(ids, -1, g.length(ids, 1)))
    x = g.node("Add", words, g.node("Gather", g.weight(weights["positions"]), positions))
    triangle, presents = g.weight(np.tri(model.POSITIONS, dtype=bool)[None, None]), dict[str, tuple[str, Shape]]()
    for layer in range(model.layers):
        parts = linear(f"{layer}.qkv", _layer_norm(g, weights, f"{layer}.attending", x, model.EPS))
        query, *new = (
            _swapped(g, _with_last_axes(g, each, *heads))
            for each in g.nodes(3, "Split", parts, [model.width] * 3, axis=2)
        )
        pasts = [
            g.input(f"past_key_values.{layer}.{kind}", cached("past_sequence_length")) for kind in ("key", "value")
        ]
        key, value = (g.node("Concat", *pair, axis=-2) for pair in zip(pasts, new, strict=True))
        presents |= {f"present.{layer}.key": (key, cached(total)), f"present.{layer}.value": (value, cached(total))}
        shares = g.node("Softmax", g.node("Add", _causal_scores(g, triangle, query, key, value), mask), axis=-1)
        attended = _with_last_axes(g, _swapped(g, g.node("MatMul", shares, value)), model.width)
        x = g.node("Add", linear(f"{layer}.out", attended), x)
        up = linear(f"{layer}.up", _layer_norm(g, weights, f"{layer}.feeding", x, model.EPS))
        half, cubic = g.node("Mul", up, 0.5), g.node("Add", up, g.node("Mul", g.node("Pow", up, 3.0), 0.044715))
        gate = g.node("Add", g.node("Tanh", g.node("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
        x = g.node("Add", x, linear(f"{layer}.down", g.node("Mul", half, gate)))
    x = g.reshape(_layer_norm(g, weights, "final", x, model.EPS), -1, g.length(ids, 1), g.length(x, 2))
    logits = g.node("MatMul", x, g.weight(weights["words"].T))
    return g.finished({"logits": (logits, [*_TOKENS, model.vocabulary]), **presents})


def _resnet(g: Writer, model: ResNet, weights: Weights) -> bytes:
    def convolved(name: str, x: str, stride: int = 1) -> str:
        """The exporter folds each batch norm into its convolution."""
        mean, var, gain, bias = (weights[f"{name}.{each}"] for each in STATISTICS)
        scale, side = gain / np.sqrt(var + BATCH_NORM_EPS), weights[name].shape[-1]
        operands = g.weight(weights[name] * scale[:, None, None, None]), g.weight(bias - mean * scale)
        return g.node("Conv", x, *operands, kernel_shape=[side] * 2, pads=[side // 2] * 4, strides=[stride] * 2)

    def relu(x: str) -> str:
        return g.node("Relu", x)

    x = relu(convolved("stem", g.input("pixel_values", ["batch_size", 3, "height", "width"]), 2))
    x = g.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for each in model.bottlenecks():
        y = convolved(
            f"{each.name}.2", relu(convolved(f"{each.name}.1", relu(convolved(f"{each.name}.0", x)), each.stride))
        )
        x = relu(g.node("Add", y, convolved(f"{each.name}.shortcut", x, each.stride) if each.has_shortcut else x))
    features = g.node("Flatten", g.node("GlobalAveragePool", x), axis=1)
    logits = g.node("Gemm", features, g.weight(weights["head"]), g.weight(weights["head.bias"]), transB=1)
    return g.finished({"logits": (logits, ["batch_size", CLASSES])})


def export(model: Bert | Gpt2 | ResNet, weights: Weights, dtype: str) -> bytes:
    match model:
        case Bert():
            return _bert(Writer(11, dtype), model, weights)
        case Gpt2():
            return _gpt2(Writer(14, dtype), model, weights)
        case ResNet():
            return _resnet(Writer(14, dtype), model, weights)
