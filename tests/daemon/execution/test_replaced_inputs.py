"""Results that replace their inputs, as an optimiser's do, take over their memory."""

import time

import numpy as np
import pytest
from support import layers
from support.daemons import wait_until
from support.oracle import equal, normal, whole, wide

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse._core import donation

MEBIBYTE = 1 << 20


@pytest.fixture
def patient(monkeypatch):
    """However slow this machine is, a run that is held back waits for the next call."""
    monkeypatch.setattr(donation, "_RETURN_S", 600)


def writes_in_place():
    return vf.stats()["writes_in_place"]


def small(*shape, dtype=np.float32, seed=0):
    return whole(*shape, dtype=dtype, seed=seed) // 4


# Each has the shapes of `a` and `b`, and gives 515 by 517 numbers or a few more.
UPDATES = {
    "a @ b": ((515, 19), (19, 517)),
    "a.T @ b": ((2, 515), (2, 517)),
    "a @ a.T": ((516, 9), ()),
    "a @ b[:, None]": ((3, 130, 7), (2, 7, 343)),
    "(a * b).sum(axis=1)": ((515, 3, 1), (3, 517)),
    "conv2d(a, b, padding=1)": ((2, 3, 61, 63), (35, 3, 3, 3)),
    "conv2d(a, b)": ((2, 2, 259, 261), (2, 2, 2, 2)),
}


@pytest.mark.one_gpu
@pytest.mark.parametrize(
    ("expression", "dtype"), [*((each, "float32") for each in UPDATES), ("a @ b", "float16"), ("a @ b", "int32")]
)
def test_an_epilogue_writes_over_what_it_reads(provider, expression, dtype):
    a, b = (small(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(UPDATES[expression]))
    change = eval(expression, {"a": wide(a), "b": wide(b), "conv2d": layers.conv2d}).astype(dtype)
    host_w, host_m = (small(*change.shape, dtype=dtype, seed=seed) for seed in (2, 3))
    operands = {"a": vf.asarray(a), "b": vf.asarray(b), "conv2d": vf.nn.conv2d}
    w, m, before = vf.asarray(host_w), vf.asarray(host_m), writes_in_place()
    m = m * 2 + eval(expression, operands)
    w = w - m
    vf.eval(w, m)
    assert equal(m, host_m * 2 + change) and equal(w, host_w - (host_m * 2 + change))
    assert writes_in_place() == before + 1


@pytest.mark.parametrize("expression", ["w @ b + w", "b @ b + w.T", "b @ b + w + w[0]", "(w * b).sum(axis=()) + w"])
def test_an_input_that_is_read_elsewhere_is_read_first(provider, expression):
    host = {"w": small(384, 384), "b": small(384, 384, seed=1)}
    b = vf.asarray(host["b"])
    result = eval(expression, {"w": vf.asarray(host["w"]), "b": b})
    assert equal(result, eval(expression, host))


def loss(params, x):
    hidden = vf.tanh(x @ params["first"])
    return ((vf.tanh(hidden @ params["second"]) @ params["third"]) ** 2).mean()


def train(is_jitted, names, steps, kept=None):
    optimizer, x = vf.optim.AdamW(), vf.asarray(normal(8, 512))
    params = {name: vf.asarray(normal(512, 512, seed=len(name)) / 20) for name in names}
    state = optimizer.init(params)

    def step(params, state):
        return optimizer.update(params, vf.grad(loss)(params, x), state)

    step = vf.jit(step) if is_jitted else step
    for _ in range(steps):
        if kept is not None:
            kept.append((params, state, {name: each.numpy() for name, each in params.items()}))
        params, state = step(params, state)
    return {name: each.numpy() for name, each in params.items()}


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("names", [("first", "second", "third"), ("third", "second", "first")])
def test_training_needs_no_room_for_a_second_copy(start_daemon, patient, is_jitted, names):
    start_daemon()
    expected = train(is_jitted, names, 3, kept := [])
    assert all(equal(params[name], values[name]) for params, _, values in kept for name in names)
    assert writes_in_place() == 0
    # The parameters and their two buffers are 9 MiB.
    start_daemon(client_memory_limit=9 * MEBIBYTE + MEBIBYTE // 2)
    found = train(is_jitted, names, 3)
    assert all(np.array_equal(found[name], expected[name]) for name in names)
    assert writes_in_place() == 9


def test_a_jitted_result_takes_the_memory_of_the_argument_that_it_replaces(provider, patient):
    step, host = vf.jit(lambda x: x * 2 + 1), small(1024, 1024)
    x, before = vf.asarray(host), writes_in_place()
    for _ in range(3):
        x, host = step(x), host * 2 + 1
    assert equal(x, host) and writes_in_place() == before + 3


@pytest.mark.parametrize("holder", ["x", "x[5:]", "x + 1", "x.reshape(-1)", "vf.publish('old', x) or vf.lookup('old')"])
def test_whoever_still_holds_the_argument_sees_no_change(start_daemon, patient, holder):
    start_daemon()
    host = small(1024, 1024)
    x = vf.asarray(host)
    held = eval(holder, {"x": x, "vf": vf})
    x = vf.jit(lambda x: x * 2 + 1)(x)
    assert equal(x, host * 2 + 1)
    assert equal(held, host if "publish" in holder else eval(holder, {"x": host}))


def test_a_run_that_is_held_back_leaves_without_a_further_call(start_daemon):
    daemon = start_daemon()
    for count in range(1, 4):
        x = vf.asarray(small(1024, 1024))
        vf.eval(y := x * 2)
        wait_until(lambda count=count: daemon.status()["plans_run"] == count, "the plan has run")
    assert equal(y, x.numpy() * 2)


def test_only_the_first_run_waits_for_an_array_that_stays(start_daemon, patient):
    start_daemon()
    double, x = vf.jit(lambda x: x * 2), vf.asarray(small(1024, 1024))
    double(x)
    assert session._held_until > time.monotonic()
    double(x)
    assert not session._held_until
