"""What ONNX Runtime's users and libraries call."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from small_models import assert_close, assert_matches_runtime, dense_model, model_of, normal, runtime_of, session_of
from support.daemons import run_python

import vkfuse as vf
from vkfuse.onnx import InferenceSession, backend
from vkfuse.onnx._running.interpreter import Interpreter

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]

SEVERAL = """several (float[batch, 3] x, int64[?] ids, seq(float[2]) parts, float[3] bias)
    => (float[batch, 3] y, bool[?] same, seq(float[2]) again, int64 size) {
    y = Add(x, bias)
    same = Equal(ids, ids)
    again = Identity(parts)
    size = Size(x)
}"""
FEED = {"x": normal(2, 3), "ids": np.arange(4), "parts": [normal(2), normal(2, seed=1)]}


@pytest.fixture
def several():
    model = model_of(SEVERAL, bias=normal(3))
    model.producer_name, model.doc_string, model.model_version, model.domain = "tests", "words", 7, "org.example"
    onnx.helper.set_model_props(model, {"rate": "22050"})
    return model


def test_a_model_opens_from_a_path_or_bytes_with_onnx_runtimes_options(tmp_path):
    model, w = dense_model()
    onnx.save(model, path := tmp_path / "dense.onnx")
    options, x = onnxruntime.SessionOptions(), normal(2, 64)
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    for source in path, str(path), path.read_bytes():
        session = InferenceSession(source, sess_options=options, providers=providers, disabled_optimizers=[])
        assert_close(session.run(["y"], {"x": x}, onnxruntime.RunOptions()), [x @ w])
        assert session.get_session_options() is options
        assert session.get_providers() == list(session.get_provider_options()) == ["VkfuseExecutionProvider"]
        session.disable_fallback()
        assert session._model_path == runtime_of(source)._model_path


def test_it_describes_a_model_as_onnx_runtime_does(several):
    def described(session):
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        names = "producer_name", "graph_name", "domain", "description", "graph_description", "version"
        about = [getattr(session.get_modelmeta(), name) for name in (*names, "custom_metadata_map")]
        return [[(x.name, x.type, x.shape) for x in each] for each in lists], about

    assert described(InferenceSession(data := several.SerializeToString())) == described(runtime_of(data))


def test_lengths_keep_the_names_that_tensorflows_converter_gives():
    session = session_of("g (float[unk__7, ?] x) => (float[unk__8, ?] y) { y = Relu(x) }")
    assert [each.shape for each in session.get_inputs() + session.get_outputs()] == [["unk__7", None], ["unk__8", None]]


def test_outputs_come_in_the_order_asked_for(several):
    session = assert_matches_runtime(several, [FEED, FEED | {"bias": normal(3, seed=5)}, FEED])
    y, _, _, size = session.run([], FEED)
    assert_close(session.run(["size", "y", "size"], FEED), [size, y, size])


@pytest.mark.parametrize(
    "make",
    [np.ndarray.tolist, np.asfortranarray, vf.asarray, onnxruntime.OrtValue.ortvalue_from_numpy],
    ids=["list", "fortran", "vkfuse", "OrtValue"],
)
def test_a_feed_need_not_be_a_plain_array(make):
    (model, w), x = dense_model(), normal(3, 64)
    assert_close(InferenceSession(model.SerializeToString()).run(None, {"x": make(x)}), [x @ w])


@pytest.mark.parametrize("name", ["float16", "double", "int8", "uint8", "int32", "int64", "uint64"])
def test_dtypes_are_kept(name):
    model = model_of(f"g ({name}[n] x) => ({name}[n] y) {{ y = Max(x, x) }}")
    dtype = np.dtype(name)
    top = np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max
    (y,) = InferenceSession(model.SerializeToString()).run(None, {"x": (x := np.array([1, top], dtype))})
    assert y.dtype == dtype and y.tolist() == x.tolist()


def test_writing_to_an_output_changes_neither_the_model_nor_the_input():
    text = "g (float[2] x) => (float[2] same, float[100] large, float[2] small) { same = Identity(x) }"
    session, x = session_of(text, large=normal(100), small=normal(2)), vf.ones(2)
    for each in *session.run(None, {"x": x}), *session(x=x).values():
        each[...] = 0
    assert_close(session.run(None, {"x": x}), [np.ones(2, np.float32), normal(100), normal(2)])


def test_run_async_calls_back_with_outputs_or_an_error():
    (model, w), x, answers = dense_model(), normal(2, 64), queue.SimpleQueue()
    session, expected = InferenceSession(model.SerializeToString()), x @ w
    session.run_async(None, {"x": x}, lambda *answer: answers.put(answer), "mine")
    x[...] = 0
    outputs, *rest = answers.get(timeout=60)
    assert_close(outputs, [expected])
    assert rest == ["mine", ""]
    session.run_async(None, {}, lambda *answer: answers.put(answer), None)
    assert "the input 'x' is missing" in answers.get(timeout=60)[2]


def test_threads_share_a_session():
    model, w = dense_model()
    session, inputs = InferenceSession(model.SerializeToString()), [normal(1 + n % 7, 64, seed=n) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: session.run(None, {"x": x})[0], inputs)), [x @ w for x in inputs])


def test_a_call_is_lazy_and_joins_the_work_around_it():
    (model, w), x = dense_model(), normal(5, 64)
    session, resident = InferenceSession(model.SerializeToString()), vf.asarray(x)
    before = vf.stats()["plans_run"]
    pooled = session(x=resident * 2)["y"].mean(axis=0)
    assert vf.stats()["plans_run"] == before
    assert_close(pooled.numpy(), (2 * x @ w).mean(axis=0))
    assert vf.stats()["plans_run"] == before + 1


def test_a_call_under_jit_is_traced_once_for_a_class_of_lengths():
    (model, w), traces = dense_model(), []
    session = InferenceSession(model.SerializeToString())

    @vf.jit
    def pooled(x):
        traces.append(1)
        return session(x=x)["y"].sum(axis=0)

    for n in range(3, 12):
        assert_close(pooled(x := normal(n, 64)).numpy(), (x @ w).sum(axis=0))
    assert len(traces) == 2


def test_a_cache_stays_in_the_daemon_between_calls():
    session = session_of("g (float[n, 4] past, float[1, 4] x) => (float[m, 4] now) { now = Concat<axis = 0>(past, x) }")
    cache, rows = vf.zeros((0, 4)), normal(6, 1, 4)
    before = vf.stats()["downloaded_bytes"]
    for row in rows:
        vf.eval(cache := session(past=cache, x=row)["now"])
    assert vf.stats()["downloaded_bytes"] == before and np.array_equal(cache.numpy(), rows[:, 0])


def long_session(last="now = Identity(t40)"):
    steps = " ".join(f"t{n + 1} = Add(t{n}, x)" for n in range(40))
    outputs = "float[m, 4] now, float[n, 4] same, float[2] fixed, int64[2] lengths"
    body = f"t0 = Concat<axis = 0>(past, x) {steps} {last} same = Identity(past) lengths = Shape(past)"
    return session_of(f"g (float[n, 4] past, float[1, 4] x) => ({outputs}) {{ {body} }}", fixed=normal(2))


def test_a_long_model_is_not_recorded_in_each_call(monkeypatch):
    session, cache, expected = long_session(), vf.zeros((0, 4)), np.zeros((0, 4), np.float32)
    for length, row in enumerate(normal(8, 1, 4)):
        if length == 4:
            monkeypatch.setattr(Interpreter, "run_step", None)
        now, *others = session(past=cache, x=row if length % 2 else vf.asarray(row / 2) * 2).values()
        assert_close([each.numpy() for each in others], [expected, normal(2), np.array([length, 4])])
        for each in others:
            each[...] = 0
        assert_close(cache.numpy(), expected)
        cache, expected = now, np.concatenate([expected, row]) + 40 * row
    assert_close(cache.numpy(), expected)


def test_a_long_model_that_needs_a_value_can_be_called_again():
    session = long_session("now = Unique<axis = 0>(t40)")
    for length in 2, 3, 2:
        now = session(past=vf.zeros((length, 4)), x=vf.ones((1, 4)))["now"]
        assert now.tolist() == [[40] * 4, [41] * 4]


def test_gradients_and_jit_pass_through_a_long_model_that_has_been_called():
    def total(x):
        return session(past=vf.zeros((2, 4)), x=x)["now"].sum()

    session, x = long_session(), vf.ones((1, 4))
    assert [float(each(x)) for each in (total, total, vf.jit(total))] == [4 * 121] * 3
    assert vf.grad(total)(x).tolist() == [[121] * 4]


def test_the_backend_runs_models_and_nodes():
    (model, w), x = dense_model(), normal(2, 64)
    assert_close(backend.run_model(model, x)["y"], x @ w)
    assert_close(backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x]), [-x])
    assert backend.is_compatible(model) and not backend.supports_device("CUDA")
    assert not backend.is_compatible(model_of("g (float[1] x) => (float[1] y) { y = local.Mine(x) }"))


def test_importing_vkfuse_does_not_import_onnx():
    assert run_python("import sys, vkfuse; print('onnx' in sys.modules)", None) == "False"
