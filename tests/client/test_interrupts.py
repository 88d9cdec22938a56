"""Ctrl-C or another signal may strike anywhere in the client, and leaves it usable."""

import contextlib
import gc
import itertools
import linecache
import sys

import numpy as np
import pytest
from support.daemons import run_python, wait_until

import vkfuse as vf
from vkfuse._client import replies
from vkfuse._client.session import session
from vkfuse._client.zeromq import ZeroMq
from vkfuse._core import runs
from vkfuse_plan.fusion.plan_cache import PlanCache

CLIENT = (
    "vkfuse_plan.recent",
    "vkfuse._client",
    *(f"vkfuse._core.{x}" for x in ("runs", "reading", "replays", "history")),
)


def interrupted(call, at_line):
    """Runs `call` with a KeyboardInterrupt before that line of the client. Returns whether it came that far."""
    lines, struck = itertools.count(), []

    def trace(frame, event, _):
        # None comes as a block is entered or left.
        name, code = frame.f_globals["__name__"], frame.f_code
        if not name.startswith(CLIENT) or code.co_name in ("__del__", "__init__"):
            return None
        before, text = (linecache.getline(code.co_filename, frame.f_lineno - back).strip() for back in (1, 0))
        if (
            event == "line"
            and before != "finally:"
            and not text.startswith(("with ", "try:"))
            and next(lines) == at_line
        ):
            struck.append(True)
            raise KeyboardInterrupt
        return trace

    def forget(unraisable):
        """Python forgets an interrupt of a weak reference's callback. pytest would keep its frames and their arrays."""
        if unraisable.exc_type is not KeyboardInterrupt:
            report(unraisable)

    report, sys.unraisablehook = sys.unraisablehook, forget
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
        sys.unraisablehook = report
    return bool(struck)


def test_an_interrupt_as_a_large_array_is_dropped_loses_no_later_release(start_daemon):
    daemon = start_daemon()
    for line in itertools.count():
        held = [vf.asarray(np.zeros(runs.LARGE_NBYTES, np.uint8)) for _ in range(2)]
        vf.sync()
        was_interrupted = interrupted(held.pop, line)
        held.clear()
        # Asking for the status is no call of this client, which would send the releases itself.
        wait_until(lambda: not daemon.status()["arrays"], "the background thread has released both")
        if not was_interrupted:
            break
    assert line > 2


@pytest.mark.parametrize("size", [100, 100_000])
def test_an_interrupt_at_each_line_of_an_upload_a_run_and_a_read(start_daemon, monkeypatch, size):
    start_daemon()
    large = vf.asarray(np.arange(9 << 20, dtype=np.int32))
    for line in itertools.count():
        monkeypatch.setattr(runs, "planner", PlanCache())  # a new plan each time
        values = np.arange(size + line, dtype=np.float32)
        x = vf.asarray(values)
        y = x * 2
        was_interrupted = interrupted(lambda y=y, values=values: (vf.asarray(values), y.numpy()), line)
        if line % 8 == 0:  # needs the whole ring, so every receipt has to arrive
            assert large.numpy()[-1] == large.size - 1
        np.testing.assert_array_equal(y.numpy(), values * 2)
        np.testing.assert_array_equal((x * 2).numpy(), values * 2)
        if not was_interrupted:
            break
    assert line > 50
    del x, y
    gc.collect()
    assert not session.lock._is_owned()
    wait_until(lambda: vf.stats()["arrays"] == 1, "all but one array are released")


def test_an_interrupt_at_each_line_of_a_step_that_replaces_its_argument(start_daemon):
    start_daemon()
    step, state = vf.jit(lambda x: x + 1), [vf.asarray(np.zeros(1 << 20, np.int32))]

    def two_steps():
        for _ in range(2):
            state[:] = step(state[0]), *state[1:], None

    two_steps()
    for line in itertools.count():
        was_interrupted = interrupted(two_steps, line)
        assert (state[0].numpy() == len(state) - 1).all(), line
        if not was_interrupted:
            break
    assert line > 50 and vf.stats()["writes_in_place"]
    wait_until(lambda: vf.stats()["arrays"] == 1, "all but one array are released")


def with_handler(call, handler, at):
    """Runs `call`, and `handler` at one place in the client where a signal's may. Returns whether it came there."""
    places, handled = itertools.count(), []

    def profile(frame, event, _):
        name = frame.f_globals["__name__"]
        is_place = event != "c_call" and name.startswith(CLIENT)
        if (is_place or frame.f_code.co_name == "trace") and next(places) == at:
            handled.append(handler())

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return bool(handled)


def test_a_signal_handler_that_uses_arrays_and_returns_at_each_place_of_a_call(start_daemon, monkeypatch):
    monkeypatch.setattr(replies, "_LOOK_S", 0.001)
    start_daemon()
    vf.sync()
    for place in itertools.count():
        monkeypatch.setattr(runs, "planner", PlanCache())  # new plans
        values, seen = np.arange(5000 + place, dtype=np.int32), {}  # too large to go inline
        twice = vf.asarray(values) * 2
        y = twice + 1

        def call(values=values, y=y, seen=seen):
            x = vf.asarray(values + 5)
            seen.update(y=y.numpy(), x=x.numpy())
            assert vf.published() == []

        def handler(values=values, twice=twice, seen=seen):
            seen.update(own=(vf.asarray(values + 7) - 1).numpy(), twice=twice.numpy())

        if not with_handler(call, handler, place):
            break
        wanted = {"y": 2 * values + 1, "x": values + 5, "own": values + 6, "twice": 2 * values}
        assert all(np.array_equal(seen[name], wanted[name]) for name in wanted), place
    assert place > 100
    del twice, y, call, handler
    wait_until(lambda: not vf.stats()["arrays"], "all arrays are released")


SIGNALLED = """
import os, signal, time, numpy as np, vkfuse as vf
values = np.arange(18 << 20, dtype=np.int32)
small, handled = vf.asarray(values[:9999]), []
vf.sync()

def save(*_):
    handled.append(np.array_equal(small.numpy(), values[:9999]))
    signal.setitimer(signal.ITIMER_REAL, 0.003)

signal.signal(signal.SIGALRM, save)
save()
assert np.array_equal((vf.asarray(values) + 1).numpy(), values + 1) and all(handled) and len(handled) > 1

pid = vf.stats()["pid"]

def kill_while_waiting(_, frame):
    if frame.f_code.co_name == "_receive":
        os.kill(pid, signal.SIGKILL)
        signal.signal(signal.SIGALRM, lambda *_: None)

signal.signal(signal.SIGALRM, lambda *_: None)
os.kill(pid, signal.SIGSTOP)
while open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[0] != "T":
    time.sleep(0.01)
signal.signal(signal.SIGALRM, kill_while_waiting)
signal.setitimer(signal.ITIMER_REAL, 0.2, 0.01)
try:
    small.numpy()
except vf.DaemonLost:
    print("lost")
signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_a_timer_neither_spoils_large_transfers_nor_hides_a_crash(start_daemon):
    daemon = start_daemon()
    assert run_python(SIGNALLED, daemon.environment) == "lost"
    wait_until(lambda: (daemon.status() or {}).get("restarts"), "it has restarted")
    daemon.read_output()


def test_a_signal_handler_that_needs_a_plan_at_each_line_of_opening_the_socket_for_plans(start_daemon):
    """That socket is opened for the first plan, which may be long after the first call."""

    def tracer(frame, event, _):
        if frame.f_code is not ZeroMq.open.__code__:
            return None
        if event == "line" and next(lines) == chosen:
            handled.append((x * 3).tolist())
        return tracer

    daemon = start_daemon()
    for chosen in itertools.count():
        daemon.use()
        x, lines, handled, before = vf.asarray([1, 2]), itertools.count(), [], sys.gettrace()
        sys.settrace(tracer)
        try:
            found = (x + 1).tolist()
        finally:
            sys.settrace(before)
        assert (found, (x - 1).tolist()) == ([2, 3], [0, 1])
        if not handled:
            break
        assert handled == [[3, 6]], chosen
    assert chosen > 10
