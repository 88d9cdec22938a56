"""Replays keep to the limits on memory, count as uses of their weights, and leave nothing behind."""

import contextlib

import numpy as np
import pytest
from support.daemons import wait_until
from support.oracle import assert_same, whole
from support.replays import RawClient, RawPlan, counted, release, replayed, start_audited, switched, upload

import vkfuse as vf

MEBIBYTE = 1 << 18  # in float32 elements
LIMIT = 16 << 20


@pytest.fixture(scope="module", params=["vulkan", "plain_kp"])
def _audited(request, start_module_daemon, tmp_path_factory):
    limits = {"memory_limit": LIMIT, "client_memory_limit": "48MiB"}
    daemon = start_audited(start_module_daemon, tmp_path_factory.mktemp("audited"), request.param, **limits)
    yield daemon
    daemon.stop()


@pytest.fixture(autouse=True)
def _empty(daemon):
    wait_until(lambda: daemon.status()["arrays"] == 0, "the last test's arrays have gone")


def filled(value, size=2 * MEBIBYTE):
    """On the device, even if others have to spill."""
    vf.eval(array := vf.full(size, value, dtype=np.float32))
    return array


def use(weight, value):
    x = whole(8, seed=value)
    assert_same(vf.asarray(x) + weight[:8], x + value)


def has_spilled(weight, value):
    with counted() as change:
        use(weight, value)
    return change["migrated_bytes"] > 0


def press(others):
    """Until something has spilled. Then there is room again."""
    before = vf.stats()["spilled_bytes"]
    while vf.stats()["spilled_bytes"] == before:
        others.append(filled(0))
    others.clear()


def test_a_weight_that_only_replays_read_spills_after_older_arrays():
    weight = filled(1)
    use(weight, 1)
    use(weight, 1)
    others = [filled(2), filled(3)]
    with replayed():
        use(weight, 1)
    press(others)
    assert not has_spilled(weight, 1)


def test_a_weight_that_was_replayed_long_ago_spills_first_and_comes_back():
    weight = filled(1)
    use(weight, 1)
    with replayed():
        use(weight, 1)
        use(weight, 1)
    press([])
    assert has_spilled(weight, 1)
    with replayed():
        use(weight, 1)
        use(weight, 1)


def test_replays_on_a_working_set_twice_the_limit():
    expected = [whole(MEBIBYTE * 2, seed=seed) for seed in range(16)]
    arrays = list(map(vf.asarray, expected))
    with counted() as change:
        for index in [*range(16), *range(0, 16, 3)]:
            arrays[index], expected[index] = arrays[index] + arrays[index - 1], expected[index] + expected[index - 1]
            vf.eval(arrays[index])
            vf.sync()
    for found, wanted in zip(arrays, expected, strict=True):
        assert_same(found, wanted)
    assert change["plans_replayed"] > 0 and change["spilled_bytes"] > 0 and vf.stats()["device_bytes"] <= LIMIT


@pytest.mark.usefixtures("_either_way")
def test_a_replay_that_passes_the_clients_limit_is_refused(client):
    plan = RawPlan(0, lambda x: vf.broadcast_to(x, (MEBIBYTE // 4, 4)) + 1, (4,))
    ballast = RawPlan(1, lambda x: vf.broadcast_to(x, (MEBIBYTE, 4)) + 1, (4,))
    client.do(plan.define, ballast.define, upload(0, x := whole(4)))
    client.do(*[ballast.run([0], [each]) for each in range(20, 31)], plan.run([0], [1]), release(30, 29, 1))
    client.do(ballast.run([0], [29]), ballast.run([0], [30]), *[plan.run([0], [each]) for each in range(1, 5)])
    assert client.failure(4)[0] == "OutOfMemory" and "client_memory_limit" in client.failure(4)[1]
    with replayed():
        client.do(release(1, 2, 3), plan.run([0], [5]))
    client.check(5, x + 1)


def test_temporaries_too_large_for_the_workspace_go_group_by_group():
    x = vf.asarray(host := whole(2 * MEBIBYTE))
    with replayed(0), vf.fusion(False):
        for _ in range(3):
            assert_same(-abs(x), -abs(host))


def test_memory_goes_back_once_clients_have_left_and_the_daemon_is_idle(daemon):
    plan = RawPlan(0, lambda x, i: ((x[:, None] * x)[i] @ x[:, None]).max(axis=0), (200,), np.zeros(200, np.int32))
    x, index = whole(200), np.arange(200, dtype=np.int32)
    with replayed(7), contextlib.closing(RawClient(daemon)) as client:
        client.do(plan.define, upload(0, x), upload(1, index), *[plan.run([0, 1], [each]) for each in range(2, 8)])
        with switched(daemon, "short"):
            client.do(plan.run([0, 1], [8]), plan.run([0, 1], [9]))
        client.check(9, (x[:, None] * x @ x[:, None]).max(axis=0))
    wait_until(lambda: (x := vf.stats())["device_bytes"] == x["pooled_bytes"], "no memory is in use")
    wait_until(lambda: daemon.status()["device_bytes"] <= LIMIT // 16, "the pools have shrunk")
    use(weight := filled(1), 1)
    with replayed():
        use(weight, 1)


def test_a_run_follows_a_large_upload_into_its_submission(daemon):
    """The receipt for the upload has to wait for the device, which reads the client's memory."""
    x = whole(1 << 19)
    for _ in range(2):
        assert_same(vf.asarray(x) + 1, x + 1)
    with switched(daemon, "held"):
        goal = daemon.status()["plans_run"] + 1
        vf.eval(y := vf.asarray(x) + 1)
        wait_until(lambda: daemon.status()["plans_run"] == goal, "the run has been handed over")
    assert_same(y, x + 1)
