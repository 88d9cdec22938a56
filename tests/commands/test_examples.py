"""The programs of examples/, run as their docstrings say."""

import http.client
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import constants, hf_hub_download
from PIL import Image
from support.daemons import PATIENCE_S, ROOT, wait_until
from support.gates import Gate
from support.waiters import with_gates
from tokenizers import Tokenizer


@contextmanager
def gunicorn(example, folder, *options, **variables):
    """Gives the address of three workers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = [*options, "--workers=3", f"--pythonpath={ROOT / 'examples'}", f"--bind=fd://{listener.fileno()}"]
        environment = os.environ | variables | {"HOME": str(folder)}
        command = [sys.executable, "-m", "gunicorn", *options, f"--timeout={PATIENCE_S:.0f}", f"{example}:app"]
        with subprocess.Popen(command, env=environment, cwd=folder, pass_fds=[listener.fileno()]) as server:
            try:
                yield listener.getsockname()
            finally:
                server.terminate()


def answer(connection):
    with connection.getresponse() as response:
        return response.status, json.load(response)


def post_to(address, body):
    with closing(http.client.HTTPConnection(*address, timeout=PATIENCE_S)) as connection:
        connection.request("POST", "/", json.dumps(body))
        return answer(connection)


def restart(daemon):
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: (daemon.status() or {}).get("restarts"), "the daemon has restarted")


def test_image_tiles(start_daemon, tmp_path):
    daemon = start_daemon()
    picture = (np.random.default_rng(0).random((300, 520, 3)) * np.linspace(9, 255, 520)[:, None]).astype(np.uint8)
    Image.fromarray(picture).save(tmp_path / "in.png")
    command = [sys.executable, ROOT / "examples" / "image_tiles.py", tmp_path / "in.png", tmp_path / "out.png"]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE_S) == "normalised 6 tiles on cpu\n"
    result = np.asarray(Image.open(tmp_path / "out.png"))
    for where in (np.s_[top : top + 256, left : left + 256] for top in (0, 256) for left in (0, 256, 512)):
        tile = picture[where].astype(float)
        expected = (tile - tile.mean((0, 1))) / np.sqrt(tile.var((0, 1)) + 1) * 48 + 128
        assert np.abs(result[where] - expected.clip(0, 255)).max() < 0.501
    assert (daemon.status()["uploaded_bytes"], daemon.status()["downloaded_bytes"]) == (picture.nbytes, picture.nbytes)


def test_search_server(start_daemon, tmp_path):
    daemon = start_daemon()
    vectors = np.random.default_rng(0).standard_normal((2000, 32))
    np.save(tmp_path / "vectors.npy", vectors)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def check(row):
        status, found = post_to(address, {"vector": vectors[row].tolist(), "k": 5})
        best = np.argsort(-(scores := units @ units[row]))[:5]
        assert (status, found.get("rows")) == (200, best.tolist()), found
        np.testing.assert_allclose(found["scores"], scores[best], atol=1e-6)

    with gunicorn("search_server", tmp_path, "--preload", EMBEDDINGS=str(tmp_path / "vectors.npy")) as address:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(check, range(30)))
        assert daemon.status()["uploaded_bytes"] == (2000 + 30) * 32 * 4
        assert post_to(address, {"vector": [1, 2]}) == (400, {"error": "vector must be 32 finite numbers"})
        restart(daemon)
        check(31)
    assert "crashed with signal 9" in daemon.read_output()


def from_each_worker(address, bodies):
    """A worker waits for its request's body. The last body is sent first, so no worker can answer two."""
    with ExitStack() as stack:
        waiting = []
        for body in (json.dumps(each).encode() for each in bodies):
            connection = stack.enter_context(closing(http.client.HTTPConnection(*address, timeout=PATIENCE_S)))
            connection.request("POST", "/", headers={"Content-Length": str(len(body))})
            waiting.append((connection, body))
        return [connection.send(body) or answer(connection) for connection, body in reversed(waiting)][::-1]


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_embedding_server(start_daemon, tmp_path, options):
    daemon = start_daemon()
    model, vocabulary = (hf_hub_download("Xenova/all-MiniLM-L6-v2", x) for x in ("onnx/model.onnx", "tokenizer.json"))
    runtime, tokenizer = onnxruntime.InferenceSession(model), Tokenizer.from_file(vocabulary)
    tokenizer.padding = tokenizer.truncation = None

    def check(*texts):
        for text, (status, found) in zip(texts, from_each_worker(address, [{"text": x} for x in texts]), strict=True):
            *start, end = tokenizer.compile().encode(text).ids
            ids = np.array([[*start[:255], end]])
            feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            mean = runtime.run(None, feed)[0][0].mean(0)
            assert status == 200, found
            np.testing.assert_allclose(found["vector"], mean / np.linalg.norm(mean), atol=1e-5)

    with gunicorn("embedding_server", tmp_path, *options, HF_HUB_CACHE=constants.HF_HUB_CACHE) as address:
        check("A cat sits on the mat.", "Größe, 大小 and 🙂", "")
        check("It rains.", "far too long " * (1 if options else 100), "The workers share the weights of one model.")
        status = daemon.status()
        for figure in "uploaded_bytes", "resident_bytes":
            assert status[figure] == pytest.approx(os.path.getsize(model), rel=0.05)
        assert status["downloaded_bytes"] == 6 * 384 * 4
        assert post_to(address, {"text": 1}) == (400, {"error": 'the body must be {"text": "..."}'})
        assert post_to(address, {"text": "\ud83d"})[0] == 400
        if options:
            restart(daemon)
            check("The daemon", "is a new one", "now.")
            assert "crashed with signal 9" in daemon.read_output()


# The example as it is, but with weights that the daemon has only once the gate opens.
HELD_SERVER = """
import asyncio, sys, numpy as np, vkfuse as vf
from examples.async_server import serve
from support.gates import Gate
weights = np.load(sys.argv[1])
output = vf.asarray(weights["output"])
vf.eval(hidden := Gate(sys.argv[2])(weights["hidden"] - 1))
asyncio.run(serve(hidden, output, 0))
"""


@pytest.mark.parametrize("is_held", [False, True])
def test_async_server(start_daemon, tmp_path, is_held):
    daemon, gate = start_daemon(further_variables=with_gates(tmp_path)), Gate(tmp_path / "gate")
    rng = np.random.default_rng(0)
    hidden, output, rows = (rng.standard_normal(shape, np.float32) / 2 for shape in [(16, 32), (32, 5), (200, 16)])
    np.savez(weights := tmp_path / "weights.npz", hidden=hidden, output=output)
    scores = np.exp(np.maximum(rows @ hidden, 0) @ output)

    def post(body):
        connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)))
        connection.request("POST", "/", json.dumps(body))
        return connection

    plain, held = [ROOT / "examples" / "async_server.py", weights, "0"], ["-c", HELD_SERVER, weights, gate.folder]
    with ExitStack() as stack:
        command = [sys.executable, *(held if is_held else plain)]
        server = stack.enter_context(subprocess.Popen(command, env=daemon.environment, stdout=subprocess.PIPE))
        stack.callback(server.kill)
        port = int(server.stdout.readline().split()[-1])
        connections = [post(row.tolist()) for row in rows]
        assert answer(post([1, 2])) == (400, {"error": "the body must be a list of 16 finite numbers"})
        if is_held:
            nbytes = hidden.nbytes + output.nbytes + rows.nbytes
            wait_until(lambda: daemon.status()["uploaded_bytes"] == nbytes, "the daemon has every request's row")
            with selectors.DefaultSelector() as answered:
                for each in connections:
                    answered.register(each.sock, selectors.EVENT_READ)
                assert not answered.select(0)
            gate.open()
        statuses, found = zip(*map(answer, connections), strict=True)
    assert set(statuses) == {200}
    np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True), atol=1e-5)
