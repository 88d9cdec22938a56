"""Replays under `auto`, `verify` and profiling, and on a device with small bindings."""

import pytest
from support.oracle import assert_same, whole
from support.replays import counted, replayed, start_audited

import vkfuse as vf


@pytest.fixture
def start(start_daemon, tmp_path):
    return lambda driver="vulkan", **settings: start_audited(start_daemon, tmp_path, driver, **settings)


def test_under_auto_small_inputs_are_brought_and_small_work_stays_on_the_host(start, tmp_path):
    start("auto", device="0", cache_dir=tmp_path)
    weight = vf.asarray(host := whole(1 << 22, dtype="int8"))

    def large(seed):
        x = whole(1, seed=seed, dtype="int8")
        assert_same((weight + vf.asarray(x))[:: 1 << 12].max() + (weight * vf.asarray(x)).min(), extremes(x))

    def extremes(x):
        return (host + x)[:: 1 << 12].max() + (host * x).min()

    def small(x):
        assert_same(x + 1, host[:4] + 1)

    large(0)
    with replayed(2) as change:
        large(1)
        large(2)
    assert 0 < change["migrated_bytes"] < 16
    vf.eval(on_device := weight[:4] * 1)
    small(on_device)
    with replayed():
        small(on_device)
    before = vf.stats()["groups_run"]["cpu"]
    with replayed(0):
        for _ in range(3):
            small(vf.asarray(host[:4]))
    assert vf.stats()["groups_run"]["cpu"] == before + 3


def test_verified_plans_are_not_replayed(start):
    start(verify=True)
    with replayed(0) as change:
        for seed in range(3):
            assert_same(vf.asarray(x := whole(8, seed=seed)) + 1, x + 1)
    assert change["plans_run"] == 3


def test_a_plan_is_replayed_once_its_variants_have_been_timed(start, tmp_path):
    start(selection="profile", cache_dir=tmp_path)
    with counted() as change:
        assert_same(vf.asarray(x := whole(1 << 15)) + 1, x + 1)
    assert change["groups_profiled"] == 1
    with replayed():
        assert_same(vf.asarray(x := whole(1 << 15, seed=1)) + 1, x + 1)


def test_arrays_of_several_pages_go_group_by_group(start):
    start(device_limits="binding_nbytes=1048576")
    for size, count in ((1 << 18, 2), ((1 << 18) + 4, 0)):
        with replayed(count):
            for seed in range(3):
                assert_same(vf.asarray(x := whole(size, seed=seed)) + 1, x + 1)
