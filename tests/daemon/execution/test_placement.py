"""Under `auto`, small work on the host's arrays stays on the CPU, and the device's arrays pull work there."""

import json

import numpy as np
import pytest
from support.daemons import only_lavapipe
from support.oracle import equal

import vkfuse as vf

SMALL, LARGE = np.arange(100, dtype=np.float32), np.arange(1 << 22, dtype=np.float32)


@pytest.fixture
def start(start_daemon, tmp_path, monkeypatch):
    for name, value in only_lavapipe().items():
        monkeypatch.setenv(name, value)
    return lambda: start_daemon("auto", device="0", cache_dir=tmp_path)


def ran(x, expected):
    """Where the one group of `x` ran, and the reason that was given beforehand."""
    (group,), before = vf.explain(x).groups, vf.stats()["groups_run"]
    assert equal(x, expected)
    assert vf.stats()["groups_run"][group.provider] == before[group.provider] + 1
    return group.provider, group.reason.partition(":")[0]


def test_work_goes_by_its_size_and_by_where_its_inputs_are(start):
    start()
    small, on_cpu = vf.asarray(SMALL), ("cpu", "small work on arrays that are on the host")
    assert ran(small + 1, SMALL + 1) == ran(vf.ones(3) + 1, [2] * 3) == on_cpu
    assert vf.stats()["migrated_bytes"] == vf.stats()["uploaded_bytes"] - SMALL.nbytes == 0
    large = vf.asarray(LARGE)
    assert ran(large + small[1], LARGE + 1) == ("kompute", "large work")
    assert ran(small + 1, SMALL + 1) == on_cpu
    assert ran(part := large[:100] + 0, SMALL) == ("kompute", "an input is resident on the device")
    assert ran(part + 1, SMALL + 1) == ("kompute", "an input is resident on the device")
    assert (vf.stats()["fallbacks"], vf.stats()["migrated_bytes"]) == ({}, SMALL.nbytes)


def test_many_small_groups_go_to_the_device(start):
    start()
    x, value = vf.asarray(SMALL[:40]), vf.asarray(SMALL[:1])
    for place in range(20):
        x[place : place + 1] = value
    assert {(each.provider, each.reason.partition(":")[0]) for each in vf.explain(x).groups} == {
        ("kompute", "many groups")
    }


def test_the_threshold_is_measured_once_and_a_damaged_record_of_it_again(start, tmp_path):
    start().stop()
    (path,) = tmp_path.glob("placement/*")
    assert all(value > 0 for value in json.loads(path.read_text()).values())
    path.write_text(json.dumps({"round_trip_s": 0.001, "cpu_work_per_s": 1e9}))
    daemon = start()
    below, above = (vf.explain(vf.asarray(LARGE[:1000, None]) * LARGE[:n]).groups[0] for n in (330, 340))
    assert (below.provider, above.provider) == ("cpu", "kompute") and "1,000,000" in below.reason
    daemon.stop()
    path.write_text("{")
    start()
    assert json.loads(path.read_text())["round_trip_s"] > 0


def test_a_named_provider_gets_even_the_smallest_work(provider):
    assert vf.explain(vf.asarray(SMALL) + 1).groups[0].provider == provider
