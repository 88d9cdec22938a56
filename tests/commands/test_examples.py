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
from contextlib import ExitStack, closing

import numpy as np
import pytest
from PIL import Image
from support.daemons import PATIENCE_S, ROOT, wait_until
from support.gates import Gate
from support.waiters import with_gates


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

    def post(body):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=PATIENCE_S)
        connection.request("POST", "/", json.dumps(body))
        with connection.getresponse() as response:
            return response.status, json.load(response)

    def check(row):
        status, found = post({"vector": vectors[row].tolist(), "k": 5})
        best = np.argsort(-(scores := units @ units[row]))[:5]
        assert (status, found.get("rows")) == (200, best.tolist()), found
        np.testing.assert_allclose(found["scores"], scores[best], atol=1e-6)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=3", f"--pythonpath={ROOT / 'examples'}", f"--bind=fd://{listener.fileno()}"]
        environment = os.environ | {"EMBEDDINGS": str(tmp_path / "vectors.npy"), "HOME": str(tmp_path)}
        command = [sys.executable, "-m", "gunicorn", *options, "search_server:app"]
        with subprocess.Popen(command, env=environment, cwd=tmp_path, pass_fds=[listener.fileno()]) as server:
            try:
                with ThreadPoolExecutor(6) as pool:
                    list(pool.map(check, range(30)))
                assert daemon.status()["uploaded_bytes"] == (2000 + 30) * 32 * 4
                assert post({"vector": [1, 2]}) == (400, {"error": "vector must be 32 finite numbers"})
                os.kill(daemon.pid, signal.SIGKILL)
                wait_until(lambda: (daemon.status() or {}).get("restarts"), "the daemon has restarted")
                check(31)
            finally:
                server.terminate()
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

    def answer(connection):
        with connection.getresponse() as response:
            return response.status, json.load(response)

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
