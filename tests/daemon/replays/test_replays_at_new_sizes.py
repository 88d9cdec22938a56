"""The first run of a long plan at a new size is a replay, which shares all but its numbers with other sizes."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from support.daemons import wait_until
from support.oracle import assert_same, whole
from support.plans import lazy
from support.replays import counted, replayed, start_audited

import vkfuse as vf
from vkfuse._core import runs
from vkfuse_daemon.execution.habits import MAX_READY, MAX_READY_GROUPS, Habit
from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plugins.opening import open_providers
from vkfuse_plan.fusion import skeletons
from vkfuse_plan.fusion.planner import make_plan
from vkfuse_plan.fusion.traces import trace
from vkfuse_plan.wire.messages import Run
from vkfuse_settings import Settings

WEIGHT = whole(6, 6) % 3


def layers(x, index, w):
    """Its temporaries grow with the length, with its square or not at all, and it has a check."""
    x = x[index]
    for _ in range(3):
        scores = x @ x.T % 5
        x = (scores @ x + x.max(axis=0) @ w) % 3
    return x, scores


def arguments(n):
    return whole(n, 6, seed=n) % 3, np.arange(n, dtype=np.int32)[::-1].copy()


def check(function, weight, n):
    x, index = arguments(n)
    vf.eval(on_device := vf.asarray(index) + 0)
    with counted() as change:
        vf.eval(*(found := function(vf.asarray(x), on_device, weight)))
    for ours, numpys in zip(found, layers(x, index, WEIGHT), strict=True):
        assert_same(ours, numpys)
    return change


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("wrap", [vf.jit, lambda f: f], ids=["jit", "eager"])
def test_each_new_length_is_replayed_and_still_checked(daemon, wrap):
    function, weight = wrap(layers), vf.asarray(WEIGHT)
    lengths = [n for n in range(33, 64) if n % 4]
    for n in (lengths.pop(0), lengths.pop(), lengths.pop(9)):
        check(function, weight, n)
    for n in random.Random(0).sample(lengths, 6):
        change = check(function, weight, n)
        assert (change["plans_run"], change["plans_replayed"], change["plans_received"]) == (1, 1, 0)
    x, index = arguments(48)
    index[7] = 48
    vf.eval(stray := vf.asarray(index) + 0)
    with replayed():
        vf.eval(*(found := function(vf.asarray(x), stray, weight)))
    with pytest.raises(IndexError, match=r"index 48 is out of bounds .* size 48"):
        found[0].numpy()


def test_a_new_length_whose_variants_are_still_to_be_timed_is_replayed_afterwards(start_daemon, tmp_path):
    start_audited(start_daemon, tmp_path, "vulkan", selection="profile", cache_dir=tmp_path)

    def run(n):
        with counted() as change, vf.fusion(False):
            x = vf.asarray(host := whole(n))
            for _ in range(10):
                x = -x
            assert_same(x, host)
        return change["groups_profiled"], change["plans_replayed"]

    for n in (101, 103):
        run(n)
    assert [run(n) for n in (105, (1 << 15) + 1, (1 << 15) + 1)] == [(0, 1), (1, 0), (0, 1)]


def test_hundreds_of_lengths_are_each_prepared_once(start_daemon, monkeypatch):
    start_daemon("cpu")
    function, calls = vf.jit(lambda x: (x * 2).sum()), []
    for n in (2, 3, 4):
        function(vf.asarray(whole(n)))
    in_class = runs.planner.in_class
    monkeypatch.setattr(runs.planner, "in_class", lambda *args: calls.append(args) or in_class(*args))
    monkeypatch.setattr(skeletons, "split", None)
    with counted() as change:
        for n in [*range(5, 405)] * 2:
            assert_same(function(vf.asarray(x := whole(n))), (x * 2).sum())
    assert len(calls) == change["sizes_checked"] == 400


@pytest.fixture
def habit():
    return Habit(SimpleNamespace(arrays={}, bindings=set()), [], SimpleNamespace(hold=id), "device")


@pytest.mark.parametrize(
    ("group_count", "kept"), [(0, MAX_READY), (512, MAX_READY), (4096, 64), (2 * MAX_READY_GROUPS, 1)]
)
def test_a_long_plan_is_kept_ready_at_fewer_sizes(habit, group_count, kept):
    split = habit.follow(Run(0, [], [], []))
    for size in range(1000):
        split.add_ready(size, None, group_count)
    assert list(split.ready) == list(range(1000 - kept, 1000))


def test_a_habit_that_is_trimmed_keeps_its_latest_sizes(habit):
    habit.trim(1 / 16)
    (ready := habit.follow(Run(0, [], [], [])).ready).update(dict.fromkeys(range(MAX_READY)))
    habit.trim(1 / 16)
    assert list(ready) == list(range(MAX_READY - MAX_READY // 16, MAX_READY))
    habit.trim(0)
    assert not ready


def test_lengths_that_grow_steadily_are_prepared_ahead(daemon):
    """Each call of `check` has two plans, of which one is long."""
    function, weight = vf.jit(layers), vf.asarray(WEIGHT)
    for n in (65, 127, 99, 71):
        check(function, weight, n)
    goal = daemon.status()["sizes_checked"] + 1
    for n in (69, 73, 77, 81, 85, 89):
        assert check(function, weight, n)["plans_replayed"] == 1
        goal += 2
        if n >= 81:
            wait_until(lambda goal=goal: daemon.status()["sizes_checked"] == goal, "the next length is ready")


def test_a_guess_that_is_wrong_or_no_valid_size_does_no_harm(daemon):
    function, weight = vf.jit(layers), vf.asarray(WEIGHT)
    for n in (65, 127, 99, 111, 75, 39, 3, 67, 69, 71, 73, 77):
        check(function, weight, n)


def test_sizes_share_the_tasks_of_groups_that_have_not_changed():
    def plan_at(n):
        total = lazy(6, 6).sum(axis=0)
        return make_plan(trace([(lazy(n, 6) * total).cumsum(axis=0).node])).plan

    def placed(source, other=None):
        list((found := Placed(source, providers, on_host=False)).prepare(other))
        return found

    providers = open_providers(Settings(provider="cpu"))
    first, second = plan_at(5), plan_at(7)
    calls = [old if old == new else new for old, new in zip(first.calls, second.calls, strict=True)]
    earlier, alone = placed(first), placed(second)
    later = placed(replace(second, calls=tuple(calls)), earlier)
    assert [x.task is y.task for x, y in zip(earlier.stages, later.stages, strict=True)] == [True, False]
    assert [(x.nbytes, x.expires) for x in later.stages] == [(x.nbytes, x.expires) for x in alone.stages]
    for provider in providers.all:
        provider.close()


def test_a_result_that_grows_finds_the_memory_of_earlier_ones(daemon):
    function, weight = vf.jit(layers), vf.asarray(WEIGHT)
    for n in (65, 127, *range(67, 99, 2)):
        check(function, weight, n)
    used = []
    for n in (103, 107):
        x, index = arguments(n)
        _, scores = function(vf.asarray(x), vf.asarray(index), weight)
        assert_same(scores, layers(x, index, WEIGHT)[1])
        stats = vf.stats()
        used.append(stats["device_bytes"] - stats["pooled_bytes"])
    assert used[1] - used[0] < 4 * (107**2 - 103**2)
