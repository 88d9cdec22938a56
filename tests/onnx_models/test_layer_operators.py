"""The operators of layers beside ONNX Runtime, on random models of one node, each at several lengths."""

import numpy as np
import onnxruntime
import pytest
from layer_nodes import CASES, MICROSOFT, Draw, feeds_of, model_of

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
    for node in nodes:
        feeds = feeds_of(node)
        message = f"seed {seed}: {node.attributes} on { {key: each.shape for key, each in feeds.items()} }"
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


def test_every_operator_has_a_case():
    assert set(OPERATORS) == {name for name, _ in CASES}
