"""The outputs of a request come in one trip, and large ones in memory that serves again once they are dropped."""

import os
import resource

import numpy as np
import pytest
from small_models import model_of, normal, session_of
from support.daemons import run_python
from support.oracle import equal

import vkfuse as vf
from vkfuse._client import loans
from vkfuse._client.connection import Connection
from vkfuse._client.replies import Replies
from vkfuse._client.segment import address_of
from vkfuse._client.session import session

DOUBLED = "g (float[n] x) => (float[n] y, float[1] total) { y = Add(x, x) total = ReduceMax(x) }"
LARGE = loans.LEAST_NBYTES // 4 + 3


@pytest.fixture(autouse=True)
def _new_connection():
    session.close()


def doubled(model, x):
    y, total = model.run(None, {"x": x})
    assert equal(y, 2 * x) and total == x.max() and y.flags.writeable
    return y


@pytest.mark.providers("cpu")
def test_a_dropped_output_gives_its_memory_to_the_next(provider):
    model = session_of(DOUBLED)
    address = address_of(first := doubled(model, normal(LARGE)))
    assert not first.flags.owndata
    del first
    assert address_of(doubled(model, normal(LARGE + 1000, seed=1))) == address


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y[5:][::2], memoryview], ids=["whole", "view", "buffer"])
@pytest.mark.providers("cpu")
def test_outputs_that_are_kept_stay_as_they_are(provider, keep):
    model, inputs = session_of(DOUBLED), [normal(LARGE, seed=seed) for seed in range(7)]
    kept = [keep(doubled(model, x)) for x in inputs]
    for x, each in zip(inputs, kept, strict=True):
        assert equal(np.asarray(each), np.asarray(keep(2 * x)))
    assert doubled(model, inputs[0]).flags.owndata


@pytest.mark.providers("cpu")
def test_an_output_can_be_the_next_input_as_sizes_grow(provider):
    model, x = session_of("g (float[n] x) => (float[m] y) { y = Concat<axis = 0>(x, x) }"), normal(LARGE // 2)
    y = x
    for _ in range(4):
        (y,) = model.run(None, {"x": y})
    assert equal(y, np.tile(x, 16))


@pytest.mark.providers("cpu")
def test_the_memory_of_a_request_that_was_given_up_serves_no_other(provider, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = session_of(DOUBLED)
    segment = doubled(model, normal(LARGE)).base.base
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Replies, "wait", interrupt)
        model.run(None, {"x": normal(LARGE, seed=1)})
    assert doubled(model, normal(LARGE, seed=2)).base.base is not segment


def test_outputs_are_copied_if_the_daemon_cannot_take_a_segment(start_daemon, monkeypatch):
    def share(connection, segment, lease):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (len(os.listdir(f"/proc/{pid}/fd")) + 2, hard))
        return real(connection, segment, lease)

    start_daemon()
    model, pid, real = session_of(DOUBLED), vf.stats()["pid"], Connection.share
    _, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    monkeypatch.setattr(Connection, "share", share)
    assert doubled(model, doubled(model, normal(LARGE))).flags.owndata


def test_a_bad_index_fails_only_its_own_request(provider):
    table = normal(8, LARGE // 4 + 1)
    model = session_of("g (int64[n] at) => (float[n, m] y) { y = Gather(table, at) }", table=table)
    for at in [0, 1, 2, 3], [7, 6, 5, 4]:
        assert equal(model.run(None, {"at": np.array(at)})[0], table[at])
        with pytest.raises(IndexError):
            model.run(None, {"at": np.array([0, 1, 2, 8])})


def test_many_outputs_share_a_submission(provider):
    names, x = [f"y{n}" for n in range(20)], normal(50)
    steps = " ".join(f"y{n} = Add(x, c{n})" for n in range(20))
    text = f"g (float[n] x) => ({', '.join(f'float[n] {name}' for name in names)}) {{ {steps} }}"
    model = session_of(text, **{f"c{n}": np.float32(n) for n in range(20)})
    model.run(None, {"x": x})
    before = vf.stats()["submissions"]
    assert equal(np.array(model.run(None, {"x": x})), x + np.arange(20, dtype=np.float32)[:, None])
    assert vf.stats()["submissions"] - before <= 3


_FORK = """
import os, sys, numpy as np
from vkfuse.onnx import InferenceSession
model = InferenceSession(sys.argv[1])
def run(value):
    return model.run(None, {"x": np.full(int(sys.argv[2]), value, np.float32)})[0]
first, second, _ = run(1), run(2), run(3)
del _
go, say_go = os.pipe()
if child := os.fork():
    first += 1
    del second
    later = run(5), run(6)
    os.write(say_go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    print(*[np.unique(each).item() for each in (first, *later)])
else:
    os.read(go, 1)
    print(*[np.unique(each).item() for each in (first, second, run(7), run(8))], flush=True)
    first[:] = second[:] = 0
"""


@pytest.mark.providers("vulkan")
def test_a_forked_child_has_its_own_copy_of_an_output(provider, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_of(DOUBLED).SerializeToString())
    assert run_python(_FORK, os.environ, path, str(LARGE)).splitlines() == ["2.0 4.0 14.0 16.0", "3.0 10.0 12.0"]
