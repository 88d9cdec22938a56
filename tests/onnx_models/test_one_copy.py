"""A model's weights among processes, over time and across a restart."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys

import onnx
import pytest
from small_models import assert_close, dense_model, normal, session_of
from support.daemons import PATIENCE_S, run_python, vkfuse, wait_until

import vkfuse as vf
from vkfuse.onnx import InferenceSession, InvalidModel

WIDTH = 512
WEIGHT_NBYTES = 4 * WIDTH**2
X = normal(2, WIDTH)
WORKER = f"""
import sys, numpy as np
from vkfuse.onnx import InferenceSession
print(flush=True)
sys.stdin.readline()
print(InferenceSession(sys.argv[1]).run(None, {{"x": np.ones((1, {WIDTH}), np.float32)}})[0][0, 0])
"""


def saved(path, seed=0, **options):
    model, w = dense_model(seed, WIDTH)
    onnx.save(model, path, **options)
    return w


def test_workers_that_start_together_upload_once_and_later_ones_nothing(start_daemon, tmp_path):
    daemon, w = start_daemon(), saved(path := tmp_path / "dense.onnx")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, path], **pipes) for _ in range(3)]
    for each in workers:
        each.stdout.readline()
    for each in workers:
        print(file=each.stdin, flush=True)
    answers = [each.communicate(timeout=PATIENCE_S)[0] for each in workers]
    answers.append(run_python(WORKER, os.environ, path, input="\n"))
    assert list(map(float, answers)) == pytest.approx([w[:, 0].sum()] * 4, rel=1e-3)
    assert WEIGHT_NBYTES <= daemon.status()["uploaded_bytes"] < 1.1 * WEIGHT_NBYTES


def test_a_changed_file_is_not_mistaken_for_the_old_one(start_daemon, tmp_path):
    start_daemon()
    path, data, opened = tmp_path / "dense.onnx", tmp_path / "weights", []
    for seed in 0, 1:
        data.unlink(missing_ok=True)
        w = saved(path, seed, save_as_external_data=True, location=data.name)
        for each in path, data:
            os.utime(each, (0, 0))
        opened.append((InferenceSession(path), w))
    for session, w in opened:
        assert_close(session.run(None, {"x": X}), [X @ w])
    with pytest.raises(InvalidModel, match="has changed since this session was opened"):
        pickle.loads(pickle.dumps(opened[0][0]))


def test_weights_stay_while_they_are_held_and_then_go(start_daemon, tmp_path):
    daemon = start_daemon(idle_timeout_s=3)
    vf.publish("mine", vf.ones(1))  # which keeps the daemon, and must not lapse
    w = saved(tmp_path / "kept.onnx")
    saved(tmp_path / "dropped.onnx", seed=1)
    kept, dropped = InferenceSession(tmp_path / "kept.onnx"), InferenceSession(tmp_path / "dropped.onnx")
    assert vf.published() == ["mine"] and daemon.status()["resident_bytes"] >= 2 * WEIGHT_NBYTES
    dropped.run(None, {"x": X})
    del dropped
    gc.collect()
    wait_until(lambda: daemon.status()["resident_bytes"] < 2 * WEIGHT_NBYTES, "the unused weights have gone")
    listed = [line for line in vkfuse("top", "--once").stdout.splitlines() if line.startswith("model")]
    assert len(listed) == 1 and "kept.onnx" in listed[0] and "1 clients" in listed[0] and vf.published() == ["mine"]
    assert_close(kept.run(None, {"x": X}), [X @ w])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_session_survives_fork_and_pickling_without_an_upload(start_daemon, tmp_path):
    daemon, w = start_daemon(), saved(path := tmp_path / "dense.onnx")
    session = InferenceSession(path)
    session.run(None, {"x": X})
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close(session.run(None, {"x": X}), [X @ w])
    )
    child.start()
    child.join(PATIENCE_S)
    pickled = pickle.dumps(session)
    assert child.exitcode == 0 and len(pickled) < 1000
    assert_close(pickle.loads(pickled).run(None, {"x": X}), [X @ w])
    assert daemon.status()["uploaded_bytes"] < 1.1 * WEIGHT_NBYTES


def test_sessions_reload_after_a_restart(start_daemon, tmp_path):
    daemon, w = start_daemon(), saved(path := tmp_path / "dense.onnx")
    saved(other := tmp_path / "other.onnx")
    by_path, by_bytes, traced, stale = map(InferenceSession, (path, path.read_bytes(), path, other))
    jitted = vf.jit(lambda x: traced(x=x)["y"])
    for _ in range(2):
        assert_close([*by_path.run(None, {"x": X}), by_bytes(x=X)["y"].numpy(), jitted(X).numpy()], [X @ w] * 3)
        daemon.kill()
        daemon.start()
    saved(other, seed=1)
    with pytest.raises(InvalidModel, match="has changed"):
        stale.run(None, {"x": X})


def test_arithmetic_on_weights_is_done_once_and_only_its_result_is_kept(start_daemon):
    daemon, (a, b) = start_daemon(), normal(2, WIDTH, WIDTH)
    text = f"g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ p = MatMul(a, b) w = Transpose(p) y = MatMul(x, w) }}"
    first = session_of(text, a=a, b=b)
    plans_run = vf.stats()["plans_run"]
    second = session_of(text, a=a, b=b)
    assert vf.stats()["plans_run"] == plans_run
    assert_close([each.run(None, {"x": X})[0] for each in (first, second)], [X @ (a @ b).T] * 2)
    wait_until(lambda: daemon.status()["resident_bytes"] < 1.1 * WEIGHT_NBYTES, "only the product is left")


def test_traces_keep_no_unpacked_copy_of_quantised_weights(start_daemon):
    start_daemon()
    text = f"g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ w = DequantizeLinear(q, scale) y = MatMul(x, w) }}"
    q = (normal(WIDTH, WIDTH) * 20).astype("int8")
    session = session_of(text, q=q, scale=normal(1).reshape(()))
    for n in 1, 2, 3:
        assert_close(session.run(None, {"x": (x := normal(n, WIDTH))}), [x @ (q * normal(1))])
    assert vf.stats()["resident_bytes"] < 1.1 * q.nbytes
