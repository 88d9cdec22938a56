"""Variants are timed while the daemon is idle, and the plans that exist get the winners."""

import itertools
import math
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.daemons import run_python, wait_until
from support.oracle import assert_same, whole
from support.replays import counted, replayed, start_audited

import vkfuse as vf
from vkfuse_daemon.execution.idle_tuning import IdleTuning
from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.tuning.search import Search

# Which leaves the split to be timed, and so little to compile.
FORCED = "product=tiles,tile=32x32x16,buffers=single,fusion=fused"
A, B = whole(301, 223), whole(223, 45)


@pytest.fixture
def start(start_daemon, tmp_path):
    def start(*rigging, provider="vulkan", **settings):
        for name in rigging:
            (tmp_path / name).touch()
        variables, plugins = {"RIGGED_TRIALS": str(tmp_path)}, {"rigged": "support.rigged_trials"}
        settings |= {"selection": "idle", "variants": FORCED, "cache_dir": tmp_path / "cache"}
        return start_audited(start_daemon, tmp_path, provider, variables, plugins, **settings)

    return start


def multiply(a, b, times=3):
    """Returns the variants."""
    for _ in range(times):
        assert_same(a @ b, np.asarray(a) @ np.asarray(b))
    return vf.explain(a @ b).groups[0].variants


def wait_for_profile(daemon):
    wait_until(lambda: daemon.status()["groups_profiled"], "the variants have been timed")


@pytest.mark.parametrize("provider", ["kompute", "vulkan"])
def test_a_replayed_plan_gets_the_winner_ready_and_the_next_daemon_starts_with_it(start, tmp_path, provider):
    daemon = start("endless", provider=provider)
    a, b = vf.asarray(A), vf.asarray(B)
    # Neither is worth timing: one is small, and the other runs once.
    multiply(a[:9], b), multiply(vf.asarray(whole(700, 223)), b, times=1)
    usual = multiply(a, b)
    wait_until((tmp_path / "timing").exists, "a variant is being timed")
    before = vf.report()
    assert "may change once" in str(vf.explain(a @ b)) and "1 wait for idle time" in str(before)
    (tmp_path / "endless").unlink()
    wait_for_profile(daemon)
    winner = wait_until(lambda: time.sleep(0.3) or {multiply(a, b, times=0)} - {usual}, "the plan has changed").pop()
    after = vf.report()
    assert "chosen by timing" in str(vf.explain(a @ b)) and "timed 1 classes of shapes, and 1 got" in str(after)
    assert after.stats["device_tuning_us"] > 0 and after.seconds["compute"] == before.seconds["compute"]
    with replayed(2) as change:
        multiply(a, b, times=2)
    assert change["pipelines_built"] == 0 and vf.stats()["groups_profiled"] == 1
    assert multiply(vf.asarray(whole(290, 230)), vf.asarray(whole(230, 41)), times=1) == winner

    daemon.stop()
    daemon.start()
    daemon.use()
    assert multiply(vf.asarray(A), vf.asarray(B), times=0) == winner


def test_a_plan_that_writes_in_place_gets_the_winner_ready_too(start):
    daemon = start()
    a, b, total = map(vf.asarray, (whole(401, 33), whole(33, 331), np.zeros((401, 331), np.float32)))

    def add():
        total[...] += a @ b
        vf.eval(total)

    add(), add(), add(), vf.sync()
    wait_for_profile(daemon)
    wait_for_sleep(daemon)
    with counted() as change:
        add()
    assert (change["pipelines_built"], change["writes_in_place"]) == (0, 1)
    assert_same(total, 4 * (np.asarray(a) @ np.asarray(b)))
    total[...] += a @ b
    assert "chosen by timing" in str(vf.explain(total))


def test_work_ends_a_trial_and_gets_its_memory(start, tmp_path):
    daemon = start("endless", memory_limit="16MiB")
    a, b = vf.asarray(whole(2001, 223)), vf.asarray(B)
    multiply(a, b)
    wait_until((tmp_path / "timing").exists, "a variant is being timed")
    during = daemon.status()
    assert during["resident_bytes"] * 2 < during["device_bytes"] - during["pooled_bytes"] <= 16 << 20
    del a
    with counted() as change:
        assert float(vf.asarray(np.ones(15 << 18, np.float32)).sum()) == 15 << 18
    assert change["spilled_bytes"] == 0 and not vf.stats()["fallbacks"]

    wait_until((tmp_path / "timing").exists, "the trial has been taken up again")
    daemon.stop()
    (tmp_path / "endless").unlink()
    daemon.start()
    daemon.use()
    multiply(vf.asarray(whole(2001, 223)), vf.asarray(B))
    wait_for_profile(daemon)


def wait_for_sleep(daemon):
    def is_asleep():
        before = Path(f"/proc/{daemon.pid}/schedstat").read_text()
        time.sleep(0.4)
        return Path(f"/proc/{daemon.pid}/schedstat").read_text() == before

    wait_until(is_asleep, "the event loop sleeps")


def test_a_trial_waits_for_memory_and_passes_over_a_variant_with_other_results(start):
    daemon = start("wrong", memory_limit="16MiB")
    vf.eval(ballast := vf.asarray(np.ones(12 << 18, np.float32)))
    usual = multiply(a := vf.asarray(A), b := vf.asarray(B), times=3)
    wait_until(lambda: daemon.status()["groups_to_profile"], "the trial is due")
    wait_for_sleep(daemon)
    assert [vf.stats()[name] for name in ("groups_profiled", "device_tuning_us", "spilled_bytes")] == [0, 0, 0]
    del ballast
    wait_for_profile(daemon)
    assert "is passed over: its results differ" in daemon.read_output()
    wait_for_sleep(daemon)
    assert multiply(a, b) == usual


def test_a_trial_that_has_ended_a_daemon_is_not_made_again(start, tmp_path):
    daemon = start("fatal")
    usual = multiply(vf.asarray(A), vf.asarray(B), times=0)
    a, b = vf.asarray(A), vf.asarray(B)
    for _ in range(3):
        vf.eval(a @ b)
    vf.sync()
    wait_until(lambda: (daemon.status() or {}).get("restarts"), "the serving process has been replaced")
    daemon.read_output()
    (tmp_path / "fatal").unlink()
    daemon.use()
    a, b = vf.asarray(A), vf.asarray(B)
    assert multiply(a, b, times=9) == usual
    # It comes after the first, since it has run less.
    multiply(vf.asarray(whole(700, 223)), b)
    wait_for_profile(daemon)
    assert multiply(a, b) == usual


@pytest.mark.parametrize(
    ("is_hardware", "is_measured", "selection", "has_trials"),
    [(1, 0, "auto", True), (1, 1, "auto", False), (0, 0, "auto", False), (1, 0, "estimate", False)],
)
def test_unasked_only_hardware_without_a_row_of_speeds_has_trials(is_hardware, is_measured, selection, has_trials):
    script = f"""
from vkfuse_providers.gpu.device import cores, features
from vkfuse_providers.tuning import speeds
from vkfuse_providers.vulkan import _open
from vkfuse_settings import load_settings
cores._speeds = lambda *_, **__: next(iter(speeds.MEASURED.values())) if {is_measured} else speeds.UNMEASURED
features.Device.is_hardware = property(lambda _: {is_hardware}, lambda *_: None)
provider = _open(load_settings(dict(selection={selection!r}, disabled_features="warmup")), True)
print(provider.trials is not None)
provider.close()
"""
    assert run_python(script, os.environ) == str(has_trials)


def test_work_that_keeps_interrupting_makes_trials_wait_ever_longer_until_they_have_ended():
    steps = itertools.repeat(None)
    trials = SimpleNamespace(due=lambda: [steps])
    tuning = IdleTuning(SimpleNamespace(trials=trials, collect=lambda: None, has_work=False), [], {})

    def wait_after_work():
        tuning.note_work(0)
        tuning.advance(due_at := tuning.advance(0))
        return due_at

    assert [wait_after_work() for _ in range(7)] == [1, 2, 4, 8, 16, 32, 32]
    steps = ()
    assert wait_after_work() == 32 and [tuning.advance(32), tuning.advance(32)] == [32, math.inf]
    assert wait_after_work() == 1


def search_of(offers, seconds, *, is_brief=True):
    """`offers(pick)` stands for a kernel's code. Returns the search, its contest and the variants that have entered."""
    entered = []

    def build(choices):
        offers(choices.pick)
        return {family: next(iter(names)) for family, names in choices.made.items()}

    def contest(leader, rival):
        yield None
        entered.append(rival)
        return seconds(rival) < seconds(leader)

    return Search(build, {"forced": "x"}, is_brief=is_brief), contest, entered


def test_a_brief_search_tries_a_few_of_whatever_is_offered_and_goes_on_where_it_was_closed():
    def offers(pick):
        pick("forced", "y", "xyz")
        pick("join", "a", "abc")
        pick(
            "new" if pick("method", "plain", ["plain", "odd", "large", "novel"]) == "novel" else "old",
            "a",
            "abcdefghij",
        )
        pick("split", "5", ["1", "2", "4", "8", "16", "64"])

    def seconds(made):
        if made["method"] in ("odd", "large"):
            raise RuntimeError if made["method"] == "odd" else OutOfMemory
        return (made["method"] != "novel") + (made.get("new") != "e") + (made["split"] != "2")

    search, contest, entered = search_of(offers, seconds)
    while True:
        steps = search.steps(contest)
        if [next(steps, "end") for _ in range(2)][-1] == "end":
            break
        steps.close()
    assert search.best == {"forced": "x", "method": "novel", "new": "e", "split": "2"}
    assert [each["new"] for each in entered[3:7]] == list("bcei")
    assert [each["split"] for each in entered[7:]] == ["4", "8", "2", "16", "2"]

    search, contest, entered = search_of(offers, seconds, is_brief=False)
    list(search.steps(contest))
    assert len(entered) == 3 + 9 + 6 + 2
