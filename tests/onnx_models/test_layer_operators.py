"""The operators of layers beside ONNX Runtime, on random models of one node, each at several lengths."""

import numpy as np
import onnxruntime
import pytest
from layer_nodes import CASES, MICROSOFT, Draw, feeds_of, model_of, node

import vkfuse as vf
from vkfuse.onnx import InferenceSession
from vkfuse.onnx._operators.layers import OPERATORS

SEEDS = range(6)
# The second is traced on symbols, and the third replays that trace.
LENGTHS = 6, 9, 13
# A share of the largest expected value.
TOLERANCE = 1e-5


def runtime_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def compare(name, opset, seed, lengths):
    nodes = [CASES[name, opset](Draw(name, opset, seed, length)) for length in lengths]
    model = model_of(name, opset, nodes[0], nodes[-1])
    ours, theirs = InferenceSession(model), runtime_session(model)
    for given in nodes:
        feeds = feeds_of(given)
        message = f"seed {seed}: {given.attributes} on { {key: each.shape for key, each in feeds.items()} }"
        for got, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), message
            allowed = TOLERANCE * np.abs(expected).max(initial=0) if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, expected, rtol=0, atol=allowed, err_msg=message)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(("name", "opset"), CASES)
def test_random_nodes(provider, name, opset):
    for seed in SEEDS:
        compare(name, opset, seed, LENGTHS)


@pytest.mark.providers("kompute", "vulkan")
@pytest.mark.parametrize(
    ("name", "opset"),
    [
        ("ConvTranspose", 22), ("MaxPool", 12), ("Resize", 19), ("QuantizeLinear", 21), ("MatMulInteger", 10),
        ("ConvInteger", 10), ("Attention", 23), ("GridSample", 20), (MICROSOFT + "MatMulNBits", 1),
        (MICROSOFT + "GroupQueryAttention", 1),
    ],
)  # fmt: skip
def test_a_node_on_the_gpu(provider, name, opset):
    compare(name, opset, 0, LENGTHS[:1])


ATTENTIONS = {
    "padded": (MICROSOFT + "MultiHeadAttention", 1, 24, [None, np.int32([40, 17])], {"num_heads": 6}),
    "grouped": ("Attention", 23, 8, [], {"q_num_heads": 6, "kv_num_heads": 2, "is_causal": 1}),
    "grouped and padded": (
        MICROSOFT + "GroupQueryAttention", 1, 16, [None, None, np.int32([39, 39]), np.int32(40)],
        {"num_heads": 6, "kv_num_heads": 2, "outputs": 3},
    ),
}  # fmt: skip


@pytest.mark.providers("cpu", "vulkan")
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_over_many_queries_is_one_group(provider, kind):
    name, opset, width, others, attributes = ATTENTIONS[kind]
    d, shared = Draw(name, opset, 0, 40), attributes.get("kv_num_heads", 6)
    given = node(d.x(2, 40, width * 6 // shared), d.x(2, 40, width), d.x(2, 40, width), *others, **attributes)
    model, feeds = model_of(name, opset, given, given), feeds_of(given)
    y, expected = InferenceSession(model)(**feeds)["y0"], runtime_session(model).run(["y0"], feeds)[0]
    assert "attention" in [group.kind for group in vf.explain(y).groups]
    np.testing.assert_allclose(y.numpy(), expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())


def test_every_operator_has_a_case():
    assert set(OPERATORS) == {name for name, _ in CASES}
