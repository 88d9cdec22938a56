"""What ONNX Runtime cannot show of the operators on tensors: edges, errors, chance, fusion and symbols."""

import numpy as np
import onnx
import onnx.parser
import pytest
from tensor_cases import CASES

import vkfuse as vf
from vkfuse.onnx import InferenceSession
from vkfuse.onnx._operators.host import of_numbers
from vkfuse.onnx._operators.tensors import OPERATORS

LEAST, MOST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
inf, nan = np.inf, np.nan
on_cpu = pytest.mark.providers("cpu")


def op(name, opset=99):
    return OPERATORS[name][max(since for since in OPERATORS[name] if since <= opset)]


def f32(*values):
    return vf.asarray(np.float32(values))


def i32(*values):
    return vf.asarray(np.int32(values))


def known(*values):
    """As the interpreter gives lengths."""
    return of_numbers(values, [len(values)]).known()


def session_of(graph):
    return InferenceSession(
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}').SerializeToString()
    )


def scalars(dtype, *values):
    return [of_numbers([each], (), np.dtype(dtype)) for each in values]


def test_every_operator_has_cases():
    chance = {"Bernoulli", "Multinomial", *(name for name in OPERATORS if name.startswith("Random"))}
    assert OPERATORS.keys() - CASES.keys() - chance == {"Expm1", "Log1p", "LogCumSumExp"}  # newer than ONNX Runtime
    assert all(onnx.defs.has(name) for name in OPERATORS)


EDGES = {
    "Div truncates": (
        lambda: op("Div")(i32(-7, 7, -1, -8, -(2**31)), i32(2, -2, 3, 2, 7)),
        np.int32([-3, -3, 0, -4, -306783378]),
    ),
    "Mod of floats": (lambda: op("Mod")(f32(-5, 5, -5, 1), f32(3, -3, inf, 0)), np.float32([1, -1, inf, nan])),
    "fmod": (lambda: op("Mod")(f32(-5, 1e10, -5, inf), f32(3, -7, inf, 1), fmod=1), np.float32([-2, 4, -5, nan])),
    "negative powers": (lambda: op("Pow")(i32(2, 1, -1, -1, -3), i32(-1, -5, -3, -2, 3)), np.int32([0, 1, -1, 1, -27])),
    "a large odd power": (lambda: op("Pow")(f32(-1, -1), i32(2**24 + 1, 2**24)), np.float32([-1, 1])),
    "a root of integers": (lambda: op("Pow")(i32(9, 10), f32(0.5, 1.5)), np.int32([3, 31])),
    "a cube": (lambda: op("Pow")(f32(-2, 0.5), vf.asarray(np.float32(3))), np.float32([-8, 0.125])),
    "long shifts": (lambda: op("BitShift")(i32(-8, 8, -8), i32(32, -1, 1), direction="RIGHT"), np.int32([-1, 0, -4])),
    "Max of NaN": (lambda: op("Max")(f32(nan, 1), f32(2, nan)), np.float32([nan, nan])),
    "crossed bounds": (lambda: op("Clip")(f32(0, 9), f32(5), f32(2)), np.float32([2, 2])),
    "a mean of integers": (lambda: op("ReduceMean")(i32(-(2**31), -(2**31), -1)), np.int32([-1431655765])),
    "no bools": (lambda: op("ReduceMin")(vf.zeros(0, bool)), np.array([True])),
    "infinite logits": (
        lambda: op("ReduceLogSumExp")(f32([-inf, -inf], [inf, 1], [1000, -inf]), known(1), keepdims=0),
        np.float32([-inf, inf, 1000]),
    ),
    "small prefixes": (
        lambda: op("LogCumSumExp")(f32(-inf, -200, 200, inf, nan)),
        np.float32([-inf, -200, 200, inf, nan]),
    ),
    "the least integer": (lambda: op("TopK")(i32(0, -(2**31), 0), known(2), largest=0)[1], np.int64([1, 0])),
    "back from before the start": (
        lambda: op("Slice")(f32(1, 2), known(-9), known(LEAST), None, known(-1)),
        np.float32([1]),
    ),
    "a crop past the end": (lambda: op("Pad")(f32(1, 2), known(-3, 4), f32(7)), np.float32([7, 7, 7])),
    "a long reflection": (
        lambda: op("Pad")(f32(1, 2, 3), known(5, 0), mode="reflect"),
        np.float32([2, 1, 2, 3, 2, 1, 2, 3]),
    ),
    "a scattered mean": (
        lambda: op("ScatterElements")(i32(-4, 1, 5), i32(0, -3, 1), i32(0, 0, 2), reduction="mean"),
        np.int32([-2, 1, 5]),
    ),
    "updates of the whole": (
        lambda: op("ScatterND")(f32(1, 2), vf.zeros((2, 0), np.int64), f32([3, 4], [5, 6]), reduction="mul"),
        np.float32([15, 48]),
    ),
    "an old negative class": (lambda: op("OneHot", 9)(i32(-1, 1), known(2), f32(0, 1)), np.float32([[0, 0], [0, 1]])),
    "NonZero of a scalar": (lambda: op("NonZero")(vf.asarray(3)), np.zeros((0, 1), np.int64)),
}


@pytest.mark.parametrize("name", EDGES)
def test_an_edge_has_the_value_that_onnx_specifies(provider, name):
    compute, expected = EDGES[name]
    np.testing.assert_array_equal(compute().numpy(), expected, strict=True)


ERRORS = {
    "index 3 is out of bounds": lambda: op("Gather")(f32(1, 2, 3), i32(0, 3)),
    "index -4 is out of bounds": lambda: op("ScatterND")(f32(1, 2, 3), i32([-4]), f32(1), reduction="max"),
    "index 2 is out of bounds": lambda: op("TensorScatter")(vf.ones((1, 2, 1)), vf.ones((1, 2, 1)), i32(1)),
    "must fit into": lambda: op("GatherElements")(f32([1, 2]), i32([0], [0]), axis=1),
    "must match in 1 batch axes": lambda: op("GatherND")(f32([1, 2]), i32([0], [0]), batch_dims=1),
    "must match indices": lambda: op("ScatterElements")(f32(1, 2), i32(0, 1), f32(1)),
    "a length below -1": lambda: op("Reshape")(f32(1, 2), known(-2)),
    "do not make up axis 0": lambda: op("Split")(f32(1, 2, 3), output_count=2),
    "one for each axis": lambda: op("Tile")(f32([1]), known(2)),
    "two for each of 1 axes": lambda: op("Pad")(f32(1), known(1)),
    "negative dimensions": lambda: op("Pad")(f32(1), known(-1, -1)),
    "delta must not be zero": lambda: op("Range")(*scalars(np.int64, 0, 3, 0)),
    "position -2 is out of bounds": lambda: op("SequenceAt")([f32(1)], np.array(-2)),
    "must have the same width": lambda: op("BitCast")(np.float32([1]), to=7),
    "only a real signal": lambda: op("DFT")(vf.ones((1, 4, 2)), onesided=1),
}


@on_cpu
@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_is_named(provider, message):
    with pytest.raises((ValueError, IndexError), match=message):
        ERRORS[message]().numpy()


@on_cpu
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "mean"])
def test_a_scatter_leaves_its_input_alone(provider, reduction):
    data = f32(1, 2)
    assert op("ScatterND")(data, i32([0]), f32(5), reduction=reduction).tolist() != [1, 2]
    assert data.tolist() == [1, 2]


@on_cpu
def test_draws_follow_their_distributions(provider):
    n, like = 40_000, vf.zeros(40_000, np.float16)
    for normal in (
        op("RandomNormal")(shape=(n,), mean=3.0, scale=2.0, seed=0.5),
        op("RandomNormalLike")(like, dtype=1, mean=3.0, scale=2.0, seed=1.0),
    ):
        assert normal.dtype == np.float32 and (normal.mean().item(), normal.std().item()) == pytest.approx(
            (3, 2), abs=0.05
        )
    for uniform in (
        op("RandomUniform")(shape=(n,), dtype=10, low=2.0, high=4.0, seed=2.0),
        op("RandomUniformLike")(like, low=2.0, high=4.0, seed=3.0),
    ):
        assert uniform.dtype == np.float16
        assert np.quantile(uniform.numpy(), [0, 0.25, 1]) == pytest.approx([2, 2.5, 4], abs=0.03)
    hits = op("Bernoulli")(vf.tile(f32(0, 0.2, 1), (n, 1)), dtype=9, seed=4.0).numpy()
    assert hits.dtype == bool and not hits[:, 0].any() and hits[:, 2].all() and abs(hits[:, 1].mean() - 0.2) < 0.01
    (classes,) = op("Multinomial")(f32([-inf, 500, 500 + np.log(3), -inf]), sample_size=n, seed=5.0).numpy()
    assert classes.dtype == np.int32 and set(classes) == {1, 2} and abs((classes == 2).mean() - 0.75) < 0.01


@on_cpu
@pytest.mark.parametrize("seed", [None, 7.0])
def test_a_traced_draw_repeats_only_with_a_seed(provider, seed):
    draw, x = vf.jit(lambda x: op("RandomNormalLike")(x, seed=seed)), vf.zeros(8)
    assert len({tuple(draw(x).tolist()) for _ in range(3)}) == (3 if seed is None else 1)


@on_cpu
def test_random_nodes_are_neither_folded_nor_merged(provider):
    session = session_of(
        "g () => (float[8] a, float[8] b) { a = RandomNormal<shape=[8]>() b = RandomNormal<shape=[8]>() }"
    )
    assert len({each.tobytes() for _ in range(3) for each in session.run(None, {})}) == 6


@on_cpu
def test_a_range_of_floats_follows_a_length_without_new_traces(provider, monkeypatch):
    traces, arange = [], vf.arange
    monkeypatch.setattr(vf, "arange", lambda *given: traces.append(1) or arange(*given))
    session = session_of(
        "g (float[N] x) => (float[N] y) <float zero = {0}, float one = {1}> "
        "{ size = Size(x) limit = Cast<to=1>(size) positions = Range(zero, limit, one) y = Add(x, positions) }"
    )
    for n in range(5, 12):
        assert session.run(None, {"x": np.ones(n, np.float32)})[0].tolist() == list(range(1, n + 1))
    assert 1 <= len(traces) <= 3


# Each takes `x` of shape (n, 4), and `n`.
ON_SYMBOLS = {
    "Reshape": lambda x, n: op("Reshape")(x, known(0, 2, -1)) + op("Reshape")(x, known(n, 2, 2)),
    "Flatten": lambda x, n: op("Flatten")(op("Unsqueeze")(x, known(0)), axis=2),
    "Expand": lambda x, n: op("Expand")(x, known(n, 1, 1)),
    "Tile": lambda x, n: op("Tile")(x, known(2, n)),
    "Slice": lambda x, n: op("Slice")(x, known(1, MOST), known(n - 1, LEAST), None, known(1, -1)),
    "Split": lambda x, n: op("Split")(x, known(n - 2, 2), output_count=2)[0],
    "Pad": lambda x, n: op("Pad")(x, known(n, 0, 2, -1)),
    "Pad by reflection": lambda x, n: op("Pad")(x, known(2, 0, n - 2, 0), mode="reflect"),
    "Range": lambda x, n: op("Range")(*scalars(np.int32, 1, n, 1)),
    "Range of floats": lambda x, n: op("Range")(*scalars(np.float32, n, 0, -2)),
    "ConstantOfShape": lambda x, n: op("ConstantOfShape")(known(n, n), value=np.float32([2])),
    "Trilu": lambda x, n: op("Trilu")(x, known(3 - n), upper=0),
    "OneHot": lambda x, n: op("OneHot")(x, known(n), vf.arange(2)),
    "ReduceMean": lambda x, n: op("ReduceMean")(x.astype(np.int32), known(0)),
    "ReduceLogSumExp": lambda x, n: op("ReduceLogSumExp")(x, known(0)),
    "ReduceL2": lambda x, n: op("ReduceL2")(x, known(0)),
    "ArgMax": lambda x, n: op("ArgMax")(x, select_last_index=1),
    "CumSum": lambda x, n: op("CumSum")(x, known(0), exclusive=1, reverse=1),
    "TopK": lambda x, n: op("TopK")(x, known(2), axis=0, largest=0)[0],
    "GatherND": lambda x, n: op("GatherND")(x, vf.ones((n, 1), np.int64), batch_dims=1),
    "GatherElements": lambda x, n: op("GatherElements")(x, vf.ones((n, 2), np.int64), axis=1),
    "ScatterElements": lambda x, n: op("ScatterElements")(x, vf.ones((n, 4), np.int64), x, axis=1, reduction="add"),
    "ScatterND": lambda x, n: op("ScatterND")(x, vf.arange(n)[:, None] // 2, x, reduction="max"),
    "Einsum": lambda x, n: op("Einsum")(x, x, equation="ij,kj->ik"),
    "EyeLike": lambda x, n: op("EyeLike")(x),
    "RandomNormalLike": lambda x, n: op("RandomNormalLike")(x, seed=1.0),
    "STFT": lambda x, n: op("STFT")(x.reshape(1, -1, 1), known(2), None, known(8)),
    "HannWindow": lambda x, n: op("HannWindow")(known(n)),
}


@on_cpu
@pytest.mark.parametrize("name", ON_SYMBOLS)
def test_new_lengths_need_no_new_trace_and_no_float64(provider, name):
    traces, compute = [], ON_SYMBOLS[name]

    @vf.jit
    def traced(x):
        traces.append(1)
        return compute(x, x.shape[0])

    for n in range(9, 16):
        x = vf.asarray(np.random.default_rng(n).integers(-5, 5, (n, 4)), np.float32)
        plain = compute(x, n)
        assert "float64" not in str(vf.explain(plain))
        np.testing.assert_array_equal(traced(x).numpy(), plain.numpy(), strict=True)
    assert len(traces) <= 3
