"""The device works while the daemon goes on answering, and its time is counted."""

import pytest
from support.daemons import GPU_PROVIDERS, wait_until
from support.oracle import assert_same, normal, read

import vkfuse as vf


@pytest.mark.providers(*GPU_PROVIDERS)
def test_the_time_of_the_device_is_counted(provider):
    x, before = vf.asarray(normal(256, 256)), vf.stats()["device_busy_us"]
    read(provider, x @ x)
    assert vf.stats()["device_busy_us"] > before


@pytest.mark.providers(*GPU_PROVIDERS)
def test_status_is_answered_while_a_long_plan_runs(provider, empty_daemon):
    x = vf.asarray(normal(60_000))
    for _ in range(100):
        x = vf.sin(x[:, None] - x).max(axis=1)
    finished = vf.stats()["groups_run"][provider] + len(vf.explain(x).groups)
    vf.eval(x)
    for _ in range(3):
        busy_us = empty_daemon.status()["device_busy_us"]
        wait_until(lambda then=busy_us: empty_daemon.status()["device_busy_us"] > then, "the device has done more")
    assert empty_daemon.status()["groups_run"][provider] < finished
    empty_daemon.use()
    wait_until(lambda: empty_daemon.status()["arrays"] == 0, "the departed client's plan is cancelled")


@pytest.mark.providers(*GPU_PROVIDERS)
def test_a_call_that_is_waited_for_needs_one_recording_for_a_class_of_sizes(provider):
    counts = []
    for size in (13, 13, 14, 15):
        assert_same(read(provider, vf.asarray(x := normal(size)) * 2), x * 2)
        counts.append(vf.stats()["recordings_made"])
    assert counts == counts[:1] * 4
