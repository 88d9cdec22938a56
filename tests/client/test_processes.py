"""Clients as real programs are: forked, patched by gevent, and busy until they exit."""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from support.daemons import PATIENCE_S, run_python, wait_until

import vkfuse as vf
from vkfuse._client import session as session_module

pytestmark = pytest.mark.providers("cpu")

AT_EXIT = """
import atexit
atexit.register(lambda: print(x.tolist()))
import vkfuse as vf

class Model:
    def __del__(self):
        print(self.weights.tolist())

model = Model()
model.weights = x = vf.asarray([1, 2])
vf.sync()
"""


def test_arrays_are_there_for_exit_handlers_and_destructors(provider):
    done = subprocess.run([sys.executable, "-X", "dev", "-c", AT_EXIT], capture_output=True, timeout=PATIENCE_S)
    assert (done.stdout, done.stderr) == (b"[1, 2]\n[1, 2]\n", b"")


# The order of `gunicorn --preload -k gevent`.
GEVENT = """
import numpy as np, vkfuse as vf
import gevent.monkey
gevent.monkey.patch_all()

def request(number):
    return int((vf.asarray(np.ones(50_000, np.int32)) * number).sum())

print([each.get() for each in [gevent.spawn(request, number) for number in range(3)]])
"""


def test_greenlets_of_a_worker_that_is_patched_after_its_imports(provider):
    assert run_python(GEVENT, os.environ) == "[0, 50000, 100000]"


@contextlib.contextmanager
def child(work):
    """A forked process that prints what `work` returns or raises, and stays. Gives its id and that line."""
    ours, theirs = os.pipe()
    if not (pid := os.fork()):
        try:
            try:
                said = work()
            except Exception as error:  # noqa: BLE001
                said = repr(error)
            os.write(theirs, f"{said}".encode())
            time.sleep(PATIENCE_S)
        finally:
            os._exit(0)
    try:
        yield pid, os.read(ours, 4096).decode()
    finally:
        os.kill(pid, 9), os.waitpid(pid, 0), os.close(ours), os.close(theirs)


def test_a_forked_child_is_listed_under_its_own_id_and_its_long_group_is_timed_even_if_it_is_killed(empty_daemon):
    x = vf.asarray(np.random.default_rng(0).random((1400, 1400)))
    vf.linalg.svdvals(x[:2, :2]).numpy()
    before = vf.report().seconds

    def rows():
        return {row["pid"]: row for row in vf.report().clients}

    with child(lambda: vf.eval(vf.linalg.svdvals(vf.broadcast_to(x, (1 << 10, *x.shape))))) as (pid, _):
        wait_until(lambda: rows().keys() == {os.getpid(), pid}, "each has its own id")
        seen = wait_until(lambda: (row := rows()[pid])["active_s"] > 0.03 and row, "its time counts")
    assert seen["plans_run"] == 0
    wait_until(lambda: vf.report().seconds["compute"] - before["compute"] > 0.03, "its group counts as computing")


def test_a_child_that_could_not_inherit_is_told_why(provider, monkeypatch):
    def refuse(*_):
        raise vf.LimitExceeded("too many clients")

    x = vf.asarray([1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(session_module, "reach_daemon", refuse)
        with child(lambda: patch.undo() or x.tolist()) as (_, said):
            assert said.startswith("ArrayLost") and "too many clients" in said
    assert x.tolist() == [1, 2]
