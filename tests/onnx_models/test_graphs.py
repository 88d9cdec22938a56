"""Shapes, control flow and functions, beside ONNX Runtime."""

import os
from types import FunctionType

import numpy as np
import onnx
import pytest
from small_models import assert_close, assert_matches_runtime, model_of, normal, runtime_of, session_of

import vkfuse as vf
from vkfuse._core import runs
from vkfuse._sharing import code_version
from vkfuse.onnx._running.interpreter import Interpreter

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]

# The arithmetic that exporters write for a view, for `expand(n, -1)`, for positions and for a mean.
SHAPED = """
shaped (float[b, n, 6] x) => (float[b, n, 6] y, int64[3] lengths, int32 half)
<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}, int64[2] heads = {2, 3},
 int64[1] open = {-1}, int32 two = {2}> {
    lengths = Shape(x)
    b = Gather(lengths, zero)
    n = Gather(lengths, one)
    b1 = Unsqueeze(b, first)
    n1 = Unsqueeze(n, first)
    parted = Concat<axis = 0>(b1, n1, heads)
    split = Reshape(x, parted)
    turned = Transpose<perm = [0, 1, 3, 2]>(split)
    joined = Reshape(turned, lengths)
    asked = Concat<axis = 0>(n1, open)
    rank = Shape(asked)
    ones = ConstantOfShape<value = int64[1] {1}>(rank)
    is_open = Equal(asked, open)
    target = Where(is_open, ones, asked)
    positions = Range(zero, n, one)
    column = Unsqueeze(positions, second)
    spread = Expand(column, target)
    offsets = Cast<to = 1>(spread)
    rows = Slice(table, first, n1, first)
    placed = Sum(joined, offsets, rows)
    count = Cast<to = 1>(n)
    y = Div(placed, count)
    narrow = Cast<to = 6>(n)
    half = Div(narrow, two)
}"""


@pytest.fixture
def steps_run(monkeypatch):
    """The operators whose Python has run. What other tests have traced is not found."""
    version = os.urandom(8).hex()
    monkeypatch.setattr(code_version, "code_version", lambda *_: version)
    seen, run_step = [], Interpreter.run_step

    def noting(self, step, *args):
        seen.append(step.operator)
        run_step(self, step, *args)

    # With the interpreter's globals it counts as vkfuse's own code, which `jit` does not follow.
    own = FunctionType(noting.__code__, run_step.__globals__, closure=noting.__closure__)
    monkeypatch.setattr(Interpreter, "run_step", own)
    return seen


def test_arithmetic_on_shapes_is_right_at_every_length():
    sizes = [(2, 5), (2, 7), (3, 9), (3, 3), (1, 1), (4, 6), (2, 2), (5, 40), (1, 8), (2, 5)]
    assert_matches_runtime(model_of(SHAPED, table=normal(40, 6)), [{"x": normal(*each, 6)} for each in sizes])


def test_a_warm_run_is_one_plan_and_no_step_even_at_a_new_length(steps_run):
    session = session_of(SHAPED, table=normal(40, 6))
    for size in (4, 9), (5, 11), (7, 13):
        session.run(None, {"x": normal(*size, 6)})
    assert steps_run
    steps_run.clear()
    before = vf.stats()["plans_run"]
    for size in (8, 17), (9, 22), (4, 31):
        _, lengths, half = session.run(None, {"x": normal(*size, 6)})
        assert (lengths.tolist(), half.item()) == ([*size, 6], size[1] // 2)
    assert (steps_run, vf.stats()["plans_run"] - before) == ([], 3)


def test_arithmetic_on_constants_is_done_when_the_model_is_opened(steps_run):
    session = session_of("""g (float[6] x) => (float[2, 3] y) <int64[1] a = {1}, int64[1] b = {3}> {
        c = Add(a, a)
        shape = Concat<axis = 0>(c, b)
        unused = Exp(x)
        y = Reshape(x, shape)
    }""")
    assert session(x=normal(6))["y"].shape == (2, 3) and steps_run == ["Reshape"]


def test_integers_on_the_host_wrap_and_divide_as_on_the_device():
    model = model_of("""g (float[n] x) => (int8[1] wrapped, int64[1] quotient, int64[1] rest, int64[m] back)
    <int8[1] factor = {9}, int64[1] d = {-4}, int64[1] low = {-99}, int64[1] step = {-1}, int64[1] zero = {0}> {
        n = Shape(x)
        small = Cast<to = 3>(n)
        wrapped = Mul(small, factor)
        quotient = Div(n, d)
        rest = Mod(n, d)
        both = Concat<axis = 0>(n, d)
        back = Slice(both, low, low, zero, step)
    }""")
    assert_matches_runtime(model, [{"x": normal(n)} for n in (3, 5, 7, 15, 30, 130, 300, 6)])


def test_a_shape_that_depends_on_values_cuts_the_graph_only_there(steps_run):
    model = model_of("""g (float[n] x) => (float[m] y, int64[k] counted)
    <float zero = {0}, int64 z = {0}, int64 one = {1}> {
        doubled = Add(x, x)
        positive = Greater(doubled, zero)
        found = NonZero(positive)
        places = Transpose(found)
        picked = GatherND(doubled, places)
        y = Exp(picked)
        flags = Cast<to = 7>(positive)
        total = ReduceSum<keepdims = 0>(flags)
        counted = Range(z, total, one)
    }""")
    feeds = [{"x": normal(n, seed=n)} for n in (9, 12, 20, 31)] + [{"x": -np.ones(4, np.float32)}]
    session = assert_matches_runtime(model, feeds)
    steps_run.clear()
    session.run(None, feeds[1])
    assert steps_run == ["NonZero", "Range"]


BRANCHES = """
    y = If(c) <then_branch = yes () => (float[m] a) { a = Compress(x, keep) },
               else_branch = no () => (float[n] b) { b = Neg(x) }>"""


def test_a_branch_follows_an_input():
    model = model_of(f"g (float[n] x, bool[n] keep, bool c) => (float[k] y) {{ {BRANCHES} }}")
    feeds = [{"x": normal(n), "keep": normal(n) > 0, "c": np.array(c)} for n in (5, 8) for c in (False, True, False)]
    assert_matches_runtime(model, feeds)


def test_a_branch_follows_a_computed_value():
    model = model_of(f"""g (float[n] x, bool[n] keep) => (float[k] y) <float zero = {{0}}> {{
        total = ReduceSum<keepdims = 0>(x)
        c = Greater(total, zero) {BRANCHES}
    }}""")
    assert_matches_runtime(model, [{"x": sign * np.abs(normal(6)), "keep": normal(6) > 0} for sign in (1, -1, 1, -1)])


LOOP = """g (float[3] x, int64 count, float limit) => (float[3] last, float[k, 3] each) <bool yes = {1}> {
    last, each = Loop(count, yes, x) <
    body = round (int64 i, bool going, float[3] now) => (bool on, float[3] next, float[3] seen) {
        step = Cast<to = 1>(i)
        next = Add(now, step)
        top = ReduceMax<keepdims = 0>(next)
        on = Less(top, limit)
        seen = Mul(next, x)
    }>
}"""


def test_a_loop_ends_by_its_count_or_its_condition():
    cases = [(5, 1e9), (50, 30), (1, 1e9), (0, 1e9), (3, -9)]
    feeds = [{"x": normal(3), "count": np.array(n), "limit": np.array(limit, np.float32)} for n, limit in cases]
    assert_matches_runtime(model_of(LOOP), feeds)


def test_a_loops_body_is_not_traced_for_each_round(steps_run):
    _, each = session_of(LOOP).run(None, {"x": normal(3), "count": np.array(60), "limit": np.float32(1e9)})
    assert len(each) == 60 and steps_run.count("ReduceMax") < 8


RECURRENT = 'y, h = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, , ends)'
IN_A_BRANCH = f"""all, last = If(go) <
    then_branch = a () => (float[] y, float[] h) {{ {RECURRENT} }},
    else_branch = b () => (float[] y, float[] h) {{ y = Identity(x)  h = Identity(x) }}>"""


@pytest.mark.parametrize("nodes", [f"{RECURRENT}  all = Neg(y)  last = Neg(h)", IN_A_BRANCH], ids=["plain", "branch"])
def test_a_recurrent_layer_is_not_traced_for_each_length(nodes, monkeypatch):
    text = f"g (float[n, 2, 4] x, int32[2] ends, bool go) => (float[] all, float[] last) {{ {nodes} }}"
    model = model_of(text, w=normal(2, 12, 4), r=normal(2, 12, 3) / 2)

    def feed(n):
        return {"x": normal(n, 2, 4), "ends": np.int32([n, n // 2]), "go": np.array(True)}

    session = assert_matches_runtime(model, map(feed, (3, 53, 69, 85, 1, 9)))
    planned, plan = [], runs.planner.plan
    monkeypatch.setattr(runs.planner, "plan", lambda trace: planned.append(len(trace.key[0])) or plan(trace))
    assert_close(session.run(None, feed(165)), runtime_of(model.SerializeToString()).run(None, feed(165)))
    assert 0 < max(planned) < 1000  # written out, it has 12,000 nodes


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
@pytest.mark.parametrize(
    ("mode", "target"), [("linear", "scales"), ("cubic", "scales"), ("linear", ", sizes"), ("cubic", ", sizes")]
)
def test_interpolation_is_not_traced_for_each_size(steps_run, mode, coordinates, target):
    text = f"""g (float[1, 2, h, w] x, float[1, 2, a, b] like) => (float[1, 2, c, d] y) {{
        sizes = Shape(like)
        y = Resize<mode = "{mode}", coordinate_transformation_mode = "{coordinates}">(x, , {target})
    }}"""
    model = model_of(text, scales=np.float32([1, 1, 2, 0.5]))
    feeds = [{"x": normal(1, 2, n, 4 * n), "like": normal(1, 2, 2 * n + 1, 3 * n)} for n in (5, 7, 11)]
    session = assert_matches_runtime(model, feeds[:2])
    steps_run.clear()
    assert_close(session.run(None, feeds[2]), runtime_of(model.SerializeToString()).run(None, feeds[2]))
    assert not steps_run


@pytest.mark.providers("cpu", "vulkan")
def test_a_silent_frame_keeps_what_its_window_leaks():
    window = (0.5 - 0.5 * np.cos(np.arange(20, dtype=np.float32) * np.float32(np.pi / 10))).astype(np.float32)
    text = "g (float[b, 20] x) => (float[b, 1, 11, 2] y) <int64 step = {5}> { y = STFT(x, step, window) }"
    x = np.repeat(normal(30, 1), 20, axis=1)
    (y,) = session_of(text, window=window).run(None, {"x": x})
    np.testing.assert_allclose(y[:, 0] @ [1, 1j], np.fft.rfft(x.astype(np.float64) * window), rtol=1e-5, atol=1e-14)


def test_a_loop_builds_a_sequence():
    model = model_of("""g (float[n] x, int64 count) => (seq(float[m]) parts) <int64[1] zero = {0}> {
        none = SequenceEmpty()
        parts = Loop(count, , none) <
        body = round (int64 i, bool going, seq(float[m]) some) => (bool on, seq(float[m]) more) {
            on = Identity(going)
            end = Unsqueeze(i, zero)
            part = Slice(x, zero, end)
            more = SequenceInsert(some, part)
        }>
    }""")
    assert_matches_runtime(model, [{"x": normal(6), "count": np.array(n)} for n in (4, 2)])


def test_a_scan_takes_axes_and_directions():
    model = model_of("""g (float[2] start, float[2, n] x) => (float[2] total, float[2, n] sums) {
        total, sums = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            scan_output_directions = [1],
            body = round (float[2] before, float[2] column) => (float[2] after, float[2] seen) {
                after = Add(before, column)
                seen = Identity(after)
            }>
    }""")
    assert_matches_runtime(model, [{"start": normal(2), "x": normal(2, n)} for n in (5, 1, 3)])


def test_functions_take_attributes_defaults_and_omitted_inputs():
    model = model_of("""g (float[n] x) => (float[n] y, float[n] z) <float top = {0.5}> {
        y = local.Twice<slope = 0.25>(x, top)
        z = local.Leak(x)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Twice <slope> (x, top) => (y) {
        once = local.Leak<alpha = @slope>(x, top)
        y = local.Leak<alpha = @slope>(once)
    }
    <domain: "local", opset_import: ["": 21]>
    Leak <alpha: float = 0.5> (x, top) => (y) {
        leaked = LeakyRelu<alpha = @alpha>(x)
        y = Clip(leaked, , top)
    }""")
    assert_matches_runtime(model, [{"x": normal(9)}])


def test_nodes_need_not_be_sorted():
    model = model_of("g (float[n] x) => (float[n] y) { y = Add(a, b) \n b = Sqrt(a) \n a = Exp(x) }")
    assert_matches_runtime(model, [{"x": normal(4)}])


def test_sparse_tensors_are_filled_in():
    model = model_of("g (float[10, 10] x) => (float[10, 10] y) { y = Sum(x, w, c) }")
    parts = onnx.numpy_helper.from_array(normal(2), "w"), onnx.numpy_helper.from_array(np.array([[0, 3], [7, 1]]))
    model.graph.sparse_initializer.append(sparse := onnx.helper.make_sparse_tensor(*parts, [10, 10]))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    assert_matches_runtime(model, [{"x": normal(10, 10)}])


def test_each_run_draws_new_random_numbers():
    session = session_of("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }")
    draws = [session.run(None, {"x": normal(n)})[0][:8].tobytes() for n in (8, 8, 8, 9, 10, 11, 11)]
    assert len(set(draws)) == len(draws)


def test_an_error_names_its_node_and_spoils_no_later_run():
    model = model_of("g (float[n] x) => (float[2, k] y) <int64[2] shape = {2, -1}> { y = Reshape(x, shape) }")
    model.graph.node[0].name = "halves"
    session = assert_matches_runtime(model, [{"x": normal(4)}, {"x": normal(6)}])
    with pytest.raises(ValueError, match=r"in the ONNX node 'halves' \(Reshape\)"):
        session.run(None, {"x": normal(7)})
    assert session.run(None, {"x": normal(8)})[0].shape == (2, 4)


def test_a_float16_network_with_channels_last_at_many_sizes():
    text = """m (float16[n, 3, h, w] x) => (float16[n, 16, 1, 1] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first)
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(a)
        smooth = Resize<mode = "linear">(pooled, , scales)
        blocky = Resize(pooled, , scales)
        both = Concat<axis = 1>(smooth, blocky)
        padded = Pad(both, pads)
        b = Conv(padded, second)
        y = GlobalAveragePool(b)
    }"""
    fixed = {"scales": np.float32([1, 1, 2, 2]), "pads": [0, 0, 1, 0, 0, 0, 0, 2]}
    weights = {"first": normal(16, 3, 3, 3).round(), "second": normal(16, 32, 3, 2).round() / 8}
    ours = session_of(text, **fixed, **{name: each.astype(np.float16) for name, each in weights.items()})
    theirs = runtime_of(model_of(text.replace("float16", "float"), **fixed, **weights).SerializeToString())
    for batch, *size in [(2, 13, 9), (3, 17, 11), (5, 20, 23), (1, 9, 9)]:
        x = normal(batch, 3, *size).round()
        (expected,) = theirs.run(None, {"x": x})
        assert_close(ours.run(None, {"x": x.astype(np.float16)})[0].astype(np.float32), expected)
