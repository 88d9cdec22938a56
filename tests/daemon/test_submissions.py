"""The device works while the daemon goes on answering, and its time is counted."""

import pytest
from support.daemons import GPU_PROVIDERS, wait_until
from support.oracle import normal, read

import vkfuse as vf


@pytest.mark.providers(*GPU_PROVIDERS)
def test_the_time_of_the_device_is_counted(provider):
    x, before = vf.asarray(normal(256, 256)), vf.stats()["device_busy_us"]
    for _ in range(5):  # kp's time counts only once its pipelines are built
        read(provider, x @ x)
    assert vf.stats()["device_busy_us"] > before


@pytest.mark.providers("vulkan")
def test_status_is_answered_while_a_long_plan_runs(empty_daemon):
    x = vf.asarray(normal(60_000))
    for _ in range(100):
        x = vf.sin(x[:, None] - x).max(axis=1)
    finished = vf.stats()["groups_run"]["vulkan"] + len(vf.explain(x).groups)
    vf.eval(x)
    for _ in range(3):
        busy_us = empty_daemon.status()["device_busy_us"]
        wait_until(lambda then=busy_us: empty_daemon.status()["device_busy_us"] > then, "the device has done more")
    assert empty_daemon.status()["groups_run"]["vulkan"] < finished
    empty_daemon.use()
    wait_until(lambda: empty_daemon.status()["arrays"] == 0, "the departed client's plan is cancelled")
