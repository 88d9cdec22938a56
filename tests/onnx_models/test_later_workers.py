"""What a worker finds of the work that earlier ones have done on a model."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from small_models import assert_close, dense_model, model_of, normal, runtime_of
from support.daemons import PATIENCE_S, vkfuse

import vkfuse as vf
from vkfuse._client.session import session as client
from vkfuse.onnx import InferenceSession

WORKER = """
import pickle, re, sys
from vkfuse.onnx import InferenceSession
from vkfuse.onnx._programs.functions import Function
import vkfuse as vf

traces, traced = [], Function._traced
Function._traced = lambda *args: traces.append(1) or traced(*args)
print(flush=True)
source, feeds = pickle.load(sys.stdin.buffer)
session = InferenceSession(source)
outputs = [session.run(None, feed) for feed in feeds]
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
inputs = [(x.name, x.type, x.shape) for x in session.get_inputs()]
found = dict(outputs=outputs, traces=len(traces), has_onnx="onnx" in sys.modules, peak=peak, inputs=inputs)
pickle.dump(found, sys.stdout.buffer)
"""
# It has a weight, a constant that stays small, one made of a weight, and a length as a scalar and as an output.
ENCODER = """encoder (float[b, n, 80] x) => (float[b, 80] y, int64[3] lengths) <int64 one = {1}, int64[1] axis = {1}> {
    lengths = Shape(x)
    n = Gather(lengths, one)
    count = Cast<to = 1>(n)
    rows = Gather<axis = 2>(x, picks)
    h = MatMul(rows, w)
    total = ReduceSum<keepdims = 0>(h, axis)
    bias = DequantizeLinear(q, scale)
    mean = Div(total, count)
    y = Add(mean, bias)
}"""
CUT = """cut (float[n] x) => (float[m] y) <float zero = {0}> {
    positive = Greater(x, zero)
    kept = Compress(x, positive)
    noise = RandomNormalLike(kept)
    nothing = Mul(noise, zero)
    y = Add(kept, nothing)
}"""


def encoder(seed=0):
    weights = {"w": normal(40, 80, seed=seed), "q": np.arange(80, dtype=np.int8), "scale": np.float32(0.5)}
    return model_of(ENCODER, picks=np.arange(40)[::-1] * 2, **weights)


def batches(*sizes):
    return [{"x": normal(*each, 80)} for each in sizes]


def workers(source, *feeds_of_each, **variables):
    """They start at the same moment. Their outputs are checked."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | variables}
    processes = [subprocess.Popen([sys.executable, "-c", WORKER], **pipes) for _ in feeds_of_each]
    for each in processes:
        each.stdout.readline()
    for each, feeds in zip(processes, feeds_of_each, strict=True):
        each.stdin.write(pickle.dumps((source, feeds)))
        each.stdin.flush()
    found = [SimpleNamespace(**pickle.loads(each.communicate(timeout=PATIENCE_S)[0])) for each in processes]
    runtime = runtime_of(source)
    for each, feeds in zip(found, feeds_of_each, strict=True):
        assert_close(each.outputs, [runtime.run(None, feed) for feed in feeds])
        assert each.inputs == [(x.name, x.type, x.shape) for x in runtime.get_inputs()]
    return found


def work_of(source, feeds, **variables):
    (found,) = workers(source, feeds, **variables)
    return found.traces, found.has_onnx


def nbytes_of(feeds):
    return sum(x.nbytes for feed in feeds for x in feed.values())


@pytest.fixture
def daemon(start_daemon, tmp_path):
    return start_daemon(cache_dir=tmp_path / "cache")


@pytest.fixture
def path(daemon, tmp_path):
    onnx.save(encoder(), path := tmp_path / "encoder.onnx")
    return path


def records_in(tmp_path):
    return [each for each in (tmp_path / "cache").glob("records-*/*") if each.suffix != ".lock"]


def test_a_later_worker_neither_parses_nor_traces_nor_uploads(daemon, path):
    assert work_of(path, batches((3, 7))) == (1, True)
    before = daemon.status()["uploaded_bytes"]
    for source in path, path.read_bytes():
        assert work_of(source, feeds := batches((5, 11), (3, 7), (6, 9))) == (0, False)
    assert daemon.status()["uploaded_bytes"] - before == 2 * nbytes_of(feeds)
    assert sum(line.startswith("model") for line in vkfuse("top", "--once").stdout.splitlines()) == 1


def test_a_worker_traces_only_what_nobody_has_met_and_contributes_that(path):
    work_of(path, batches((3, 7)))
    assert work_of(path, batches((5, 11), (1, 9), (1, 13))) == (1, True)
    assert work_of(path, batches((1, 21), (4, 9))) == (0, False)


def test_workers_that_start_together_do_the_work_once(path):
    found = workers(path, batches((3, 7)), batches((5, 11)), batches((6, 13)))
    assert sum(each.traces for each in found) == 1
    assert sum(each.has_onnx for each in found) <= 2  # one may parse, and another trace


def test_the_stages_of_a_cut_model_are_shared(daemon):
    data = model_of(CUT).SerializeToString()
    assert work_of(data, [{"x": normal(n, seed=n)} for n in (9, 21, 33)])[0]
    assert work_of(data, [{"x": normal(n, seed=n)} for n in (14, 40)])[0] == 0


def test_programs_outlive_the_daemon(daemon, path):
    work_of(path, batches((3, 7)))
    daemon.kill()
    daemon.start()
    assert work_of(path, batches((4, 9))) == (0, True)


def test_another_setting_of_fusion_has_its_own_programs(path):
    work_of(path, batches((3, 7)))
    assert work_of(path, batches((3, 7)), VKFUSE_FUSION="off") == (1, True)


def test_another_version_of_the_code_shares_nothing(path, tmp_path):
    work_of(path, batches((3, 7)))
    shutil.copytree(Path(vf.__file__).parent, copy := tmp_path / "elsewhere" / "vkfuse")
    search = os.pathsep.join([str(copy.parent), os.environ.get("PYTHONPATH", "")])
    assert work_of(path, batches((3, 7)), PYTHONPATH=search) == (0, False)
    with (copy / "nn" / "__init__.py").open("a") as file:
        file.write("# changed\n")
    assert work_of(path, batches((3, 7)), PYTHONPATH=search) == (1, True)


def test_damaged_records_cost_only_time(path, tmp_path):
    work_of(path, batches((3, 7)))
    for each in records_in(tmp_path):
        content = bytearray(each.read_bytes())
        content[-3] ^= 1
        each.write_bytes(content)
    assert work_of(path, batches((4, 9))) == (1, True)
    assert work_of(path, batches((5, 9))) == (0, False)


def test_a_session_goes_on_without_its_file_and_its_records(path, tmp_path):
    """It has found the description, and needs the graph only later."""
    model = encoder()
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["many"], value_floats=normal(100).tolist()))
    model.graph.output.append(onnx.helper.make_tensor_value_info("many", onnx.TensorProto.FLOAT, [100]))
    onnx.save(model, path)
    work_of(path, batches((3, 7)))
    session, runtime = InferenceSession(path), runtime_of(path)
    path.write_bytes(b"no model")
    shutil.rmtree(tmp_path / "cache")
    for feed in batches((1, 5), (4, 9)):
        assert_close(session.run(None, feed), expected := runtime.run(None, feed))
        assert_close([each.numpy() for each in session(**feed).values()], expected)


def test_jit_keeps_the_trace_in_which_the_graph_is_loaded(daemon):
    data = dense_model()[0].SerializeToString()
    InferenceSession(data)
    script = """if True:
        import sys, numpy as np, vkfuse as vf, vkfuse.onnx
        session, traces = vkfuse.onnx.InferenceSession(sys.stdin.buffer.read()), []
        f = vf.jit(lambda x: traces.append("onnx" in sys.modules) or session(x=x)["y"])
        for _ in range(3):
            f(np.ones((2, 64), np.float32)).numpy()
        print(traces)
    """
    found = subprocess.run([sys.executable, "-c", script], input=data, stdout=subprocess.PIPE, timeout=PATIENCE_S)
    assert found.stdout.strip() == b"[False]"


@pytest.mark.parametrize("size", [(2, 3), (70, 9)], ids=["inline", "through shared memory"])
@pytest.mark.parametrize("names", [["y"], ["y", "z"]], ids=["one output", "two"])
def test_a_warm_run_is_one_request(daemon, size, names):
    model = model_of("g (float[b, n, 80] x) => (float[b, n, 80] y, float[b, n, 80] z) { y = Exp(x) z = Neg(x) }")
    session, (feed,) = InferenceSession(data := model.SerializeToString()), batches(size)
    session.run(names, feed)
    with client.lock:  # which keeps the background thread from sending its releases
        before = client.ready().serial
        outputs = session.run(names, feed)
        assert client.ready().serial == before + 1
    assert_close(outputs, runtime_of(data).run(names, feed))


def test_a_later_worker_of_minilm_stays_small(daemon):
    def sentences(*lengths):
        ids = [np.random.default_rng(n).integers(1000, 30000, (1, n)) for n in lengths]
        return [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)} for x in ids]

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert work_of(path, sentences(19)) == (1, True)
    before = daemon.status()["uploaded_bytes"]
    (later,) = workers(path, feeds := sentences(21, 9, 127))
    assert (later.traces, later.has_onnx) == (0, False) and later.peak < 80 << 20
    assert daemon.status()["uploaded_bytes"] - before == nbytes_of(feeds)
