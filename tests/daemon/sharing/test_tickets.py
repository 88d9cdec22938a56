"""`multiprocessing` passes arrays by reference, and `pickle` by value."""

import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support.daemons import PATIENCE_S, wait_until
from support.oracle import equal

import vkfuse as vf

VALUES = np.arange(60_000, dtype=np.float32).reshape(200, 300)

SCRIPT = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import numpy as np, vkfuse as vf

def double(x):
    return {"twice": x * 2}

def put_and_go(queue, x):
    queue.put(x + 1)

def take(queue, started, expected):
    started.set()
    assert np.array_equal(queue.get().numpy(), expected)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    x = vf.asarray(values := np.arange(60_000, dtype=np.float32).reshape(200, 300))
    before = vf.stats()
    with context.Pool(1) as pool:
        tiles = pool.map(double, [x[:100], x[100:]])
    with ProcessPoolExecutor(1, context) as pool:
        whole = pool.submit(double, x).result()
    (worker := context.Process(target=put_and_go, args=(queue := context.Queue(), x))).start()
    worker.join()
    late, after = queue.get(), vf.stats()
    assert all(after[name] == before[name] for name in ("uploaded_bytes", "downloaded_bytes"))
    assert np.array_equal(np.vstack([tile["twice"].numpy() for tile in tiles]), values * 2)
    assert np.array_equal(whole["twice"].numpy(), values * 2) and np.array_equal(late.numpy(), values + 1)
    # The queue's thread pickles this while the interpreter exits.
    context.Process(target=take, args=(queue, started := context.Event(), values[0] * 3)).start()
    started.wait()
    queue.put(x[0] * 3)
"""


@pytest.mark.providers("vulkan")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_arrays_go_to_workers_and_come_back_from_those_that_have_exited_without_a_copy(empty_daemon, tmp_path, method):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", script, method],
        env=empty_daemon.environment, capture_output=True, text=True, timeout=PATIENCE_S,
    )  # fmt: skip
    assert (done.returncode, done.stderr) == (0, "")
    wait_until(lambda: not empty_daemon.status()["arrays"], "all arrays have gone")


def test_every_kind_of_array_arrives_as_it_was_sent(provider):
    x = vf.asarray(VALUES)
    sent = [x, x.T, x.reshape(-1), x[:0], x.sum(), vf.asarray(np.float16(3)), vf.asarray(True), x > 7]
    tickets = ForkingPickler.dumps(sent)
    expected = [each.numpy() for each in sent]
    x[...] = 0
    assert len(tickets) < 2000
    for actual, values in zip(pickle.loads(tickets), expected, strict=True):
        assert type(actual) is vf.Array and actual.dtype == values.dtype and equal(actual, values)


@pytest.mark.providers("cpu")
def test_loading_never_raises_but_what_it_gives_may(empty_daemon):
    ticket, failing = ForkingPickler.dumps(vf.asarray(VALUES)), ForkingPickler.dumps(2 ** vf.asarray([-1]))
    first, second, failed = pickle.loads(ticket), pickle.loads(ticket), pickle.loads(failing)
    assert equal(first, VALUES) and vf.stats()["tickets"] == 0
    with pytest.raises(vf.ArrayLost, match="loaded before"):
        (second + 1).numpy()
    with pytest.raises(ValueError, match="negative"):
        failed.numpy()


def test_plain_pickle_outlives_the_daemon_and_a_ticket_does_not(start_daemon):
    daemon, x = start_daemon(), vf.asarray(VALUES)
    by_value, ticket = pickle.dumps(x), ForkingPickler.dumps(x)
    daemon.kill()
    daemon.start()
    assert equal(pickle.loads(by_value), VALUES)
    with pytest.raises(vf.ArrayLost):
        pickle.loads(ticket).numpy()
