"""What a comparison with ONNX Runtime cannot show of the operators of layers: dtypes, refusals and kernel counts."""

import numpy as np
import pytest
from layer_nodes import CASES, MICROSOFT, Draw, feeds_of, model_of, node
from onnx.reference import ReferenceEvaluator
from support.oracle import assert_same, normal, whole

import vkfuse as vf
from vkfuse.onnx import InferenceSession
from vkfuse.onnx._operators.layers import activations, attention, convolutions, norms, products, resizing
from vkfuse.onnx._operators.values import Unsupported
from vkfuse.onnx._running.interpreter import Interpreter

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("provider")]


def run(name, opset, given):
    return InferenceSession(model_of(name, opset, given, given)).run(None, feeds_of(given))


@pytest.mark.parametrize(("dtype", "share"), [("float16", 2**-11), ("bfloat16", 2**-8), ("float64", 1e-5)])
@pytest.mark.parametrize(
    ("name", "opset"),
    [
        ("Selu", 22), ("Softmax", 13), ("Gemm", 13), ("BatchNormalization", 15), ("RMSNormalization", 23), ("Conv", 22),
        ("ConvTranspose", 22), ("Attention", 23), ("LSTM", 14), ("GridSample", 20),
        ("AveragePool", 19), ("SoftmaxCrossEntropyLoss", 13), (MICROSOFT + "SkipLayerNormalization", 1),
        (MICROSOFT + "RotaryEmbedding", 1),
    ],
)  # fmt: skip
def test_other_floats_keep_their_dtype_and_are_rounded_once(name, opset, dtype, share):
    def converted(given, real):
        floats = [x if x is None or x.dtype.kind in "biu" else x.astype(real) for x in given.inputs]
        return given._replace(inputs=floats)

    # Each of these admits bfloat16 by opset 22.
    narrow = converted(CASES[name, opset](Draw(name, opset, 1, 6)), getattr(vf, dtype))
    opset = opset if name.startswith(MICROSOFT) else max(opset, 22)
    for got, expected in zip(run(name, opset, narrow), run(name, opset, converted(narrow, np.float32)), strict=True):
        assert got.dtype == getattr(vf, dtype)
        np.testing.assert_allclose(got.astype(np.float64), expected, rtol=share, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "opset", "given"),
    [
        ("Col2Im", 18, node(
            whole(1, 12, 36), np.array([5, 4, 6]), np.array([2, 3, 2]), strides=[2, 1, 2], pads=[2, 0, 2, 0, 1, 0]
        )),
        ("MaxPool", 12, node(whole(1, 2, 9), kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER")),
        ("Resize", 19, node(whole(1, 1, 2, 4), None, np.float32([1, 1, 1, 1.2]), mode="linear")),
        ("LRN", 13, node(whole(5, 5, 2, 2), size=4, alpha=0.5)),
    ],
)  # fmt: skip
def test_where_onnx_runtime_departs_from_onnx_or_has_no_kernel(name, opset, given):
    (expected,) = ReferenceEvaluator(model_of(name, opset, given, given)).run(None, feeds_of(given))
    np.testing.assert_allclose(run(name, opset, given)[0], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_gemm_keeps_wide_integers_exact(dtype):
    a = np.arange(6, dtype=dtype).reshape(2, 3) + 2**55
    assert_same(run("Gemm", 13, node(a, np.eye(3, dtype=dtype), np.ones(3, dtype), alpha=2.0))[0], 2 * a + 1)


def test_the_parameters_of_group_normalization_18_are_for_each_group():
    x, scale, bias = normal(2, 6, 5), normal(3), normal(3, seed=1)
    old = norms.group_normalization_18(*map(vf.asarray, (x, scale, bias)), num_groups=3)
    (new,) = run("GroupNormalization", 21, node(x, scale.repeat(2), bias.repeat(2), num_groups=3))
    np.testing.assert_allclose(old, new, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integer_sums_are_exact_at_the_ends_of_the_range(dtype):
    low, high, k = np.iinfo(dtype).min, np.iinfo(dtype).max, 9001
    for value, zero in ((low, high), (high, low)):
        a, zero_point = np.full((1, k), value, dtype), dtype(zero)
        (product,) = run("MatMulInteger", 10, node(a, a[0], zero_point, zero_point))
        (convolved,) = run("ConvInteger", 10, node(a[..., None], a[..., None], zero_point, zero_point))
        assert product.tolist() == convolved[0, 0].tolist() == [k * 255 * 255]


def test_dropout_in_training_draws_anew_at_each_run():
    given = node(np.ones(4000, np.float32), np.float32(0.75), np.True_, outputs=2)
    session = InferenceSession(model_of("Dropout", 13, given, given))
    runs = [session.run(None, feeds_of(given)) for _ in range(3)]
    for y, mask in runs:
        assert_same(y, mask * np.float32(4))
        assert 0.2 < mask.mean() < 0.3
    assert len({mask.tobytes() for _, mask in runs}) == 3


@pytest.mark.parametrize(
    ("name", "opset", "given", "message"),
    [
        ("Conv", 11, node(normal(1, 1, 2, 2, 2, 2), normal(1, 1, 1, 1, 1, 1)), "4 spatial axes"),
        ("Resize", 19, node(np.ones(3, "u1"), None, np.float32([2]), mode="linear"), "of uint8"),
        ("BatchNormalization", 9, node(normal(2, 1), *[normal(1)] * 4, outputs=5), "from opset 14"),
        ("RoiAlign", 16, node(normal(1, 1, 4, 4), normal(1, 4), np.array([0]), mode="max"), "max"),
        ("RNN", 14, node(*[normal(1, 1, 1)] * 3, hidden_size=1, activations=["Mish"]), "Mish"),
        (MICROSOFT + "Attention", 1, node(normal(1, 2, 3), normal(3, 6), num_heads=1, do_rotary=1), "rot"),
        ("Upsample", 9, node(np.ones(3, "u1"), np.float32([2]), mode="linear"), "of uint8"),
        (MICROSOFT + "MultiHeadAttention", 1, node(*[normal(1, 2, 3)] * 3, num_heads=1, outputs=4), "output_count=4"),
    ],
)  # fmt: skip
def test_refusals_on_opening(name, opset, given, message):
    with pytest.raises(Unsupported, match=message):
        InferenceSession(model_of(name, opset, given, given))


@pytest.mark.parametrize(
    ("name", "opset", "given", "kind", "message"),
    [
        ("Dropout", 13, node(normal(3), np.float32(0.5), np.True_, seed=1), Unsupported, "seed"),
        ("AveragePool", 19, node(
            normal(1, 1, 8), kernel_shape=[3], strides=[2], dilations=[2], ceil_mode=1, count_include_pad=1
        ), Unsupported, "ambiguous"),
        ("Conv", 11, node(normal(1, 3, 4), normal(2, 2, 1)), ValueError, "takes 2 channels, not 3"),
        ("DequantizeLinear", 13, node(np.ones((2, 3), "u1"), normal(2)), ValueError, r"must be \(3,\)"),
        ("SoftmaxCrossEntropyLoss", 13, node(normal(1, 3), np.array([3])), IndexError, "3 is out of bounds"),
        ("RoiAlign", 16, node(normal(1, 1, 4, 4), normal(1, 4), np.array([1])), IndexError, "1 is out of bounds"),
    ],
)  # fmt: skip
def test_refusals(name, opset, given, kind, message):
    with pytest.raises(Exception, match=message) as caught:
        run(name, opset, given)
    assert isinstance(caught.value, kind) or isinstance(caught.value.__cause__, kind)


@pytest.mark.parametrize(
    ("name", "opset"),
    [
        ("Conv", 22), ("ConvTranspose", 22), ("MaxPool", 12), ("LayerNormalization", 17), ("Attention", 23),
        ("MatMulInteger", 10), (MICROSOFT + "GroupQueryAttention", 1), (MICROSOFT + "MultiHeadAttention", 1),
    ],
)  # fmt: skip
def test_a_new_length_is_not_traced_again(name, opset, monkeypatch):
    nodes = [CASES[name, opset](Draw(name, opset, 0, length)) for length in (7, 13, 19)]
    session = InferenceSession(model_of(name, opset, nodes[0], nodes[-1]))
    for each in nodes[:2]:
        session.run(None, feeds_of(each))
    expected = run(name, opset, nodes[2])
    monkeypatch.setattr(Interpreter, "run_step", None)
    for pair in zip(session.run(None, feeds_of(nodes[2])), expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_common_layers_take_few_groups():
    def x(*shape):
        return vf.asarray(normal(*shape))

    convolved = convolutions.conv(x(2, 3, 8, 8), x(4, 3, 3, 3), x(4), pads=(1, 1, 1, 1))
    counts = [
        (1, activations.hard_swish(norms.batch_normalization(convolved, x(4), x(4), x(4), x(4)))),
        (1, activations.gelu(products.matmul(x(2, 9, 8), x(8, 16)) + x(16))),
        (1, activations.relu(products.gemm(x(9, 8), x(16, 8), x(16), transB=1))),
        (1, norms.layer_normalization(x(2, 9, 8) + x(2, 9, 8), x(8), x(8))[0]),
        (1, norms.rms_normalization(x(2, 9, 8), x(8))[0]),
        (1, resizing.resize(x(1, 2, 4, 4), None, np.float32([1, 1, 2, 2]))),
        (2, attention.attention(x(2, 4, 9, 8), x(2, 2, 9, 8), x(2, 2, 9, 8), is_causal=1)[0]),
    ]
    assert [len(vf.explain(y).groups) for _, y in counts] == [count for count, _ in counts]
