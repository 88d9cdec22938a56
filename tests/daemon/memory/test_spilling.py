"""Past `memory_limit`, arrays wait on the host. Past a client's own limit, that client alone is refused."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS, OPTIMISED, PATIENCE_S, run_python, wait_until
from support.effort import pick
from support.oracle import equal

import vkfuse as vf

MEBIBYTE = 1 << 18  # in float32 elements
LIMIT = 16 << 20


@pytest.fixture(scope="module", params=GPU_PROVIDERS)
def daemon(request, start_module_daemon):
    limits = {"memory_limit": LIMIT, "host_memory_limit": "160MiB", "client_memory_limit": "64M"}
    return start_module_daemon(request.param, further_variables=OPTIMISED, **limits)


@contextlib.contextmanager
def counted():
    """Afterwards holds the changes in the figures."""
    before, change = vf.stats(), {}
    yield change
    after = vf.stats()
    change.update({name: after[name] - before[name] for name in ("spilled_bytes", "migrated_bytes")})
    change["on_cpu"] = after["groups_run"]["cpu"] - before["groups_run"]["cpu"]
    assert after["device_bytes"] <= LIMIT


def values(seed, size):
    return np.random.default_rng(seed).integers(0, 1000, size).astype(np.float32)


@pytest.mark.one_gpu(every=2)
@pytest.mark.parametrize(("count", "size"), [(12, 4 * MEBIBYTE), (41, MEBIBYTE + 777), (500, 25_000)])
def test_a_working_set_three_times_the_limit_stays_right_and_runs_on_the_device(daemon, count, size):
    expected = [values(seed, size) for seed in range(count)]
    with counted() as change:
        arrays = [vf.asarray(each) for each in expected]
        for index in [*range(count), *range(0, count, 3)]:
            arrays[index], expected[index] = arrays[index] + arrays[index - 1], expected[index] + expected[index - 1]
            vf.eval(arrays[index])
        assert all(map(equal, arrays, expected))
    assert change["spilled_bytes"] > LIMIT and change["on_cpu"] == 0


@pytest.mark.one_gpu
def test_one_plan_whose_temporaries_pass_the_limit(daemon):
    x = vf.asarray(host := values(0, 2 * MEBIBYTE))
    with counted() as change, vf.fusion(False):
        total = x
        for term in reversed([x + index for index in range(20)]):
            total = term + total
        assert equal(total, 21 * host + sum(range(20)))
    assert change["spilled_bytes"] > LIMIT and change["on_cpu"] == 0


def test_a_group_too_large_for_the_limit_runs_on_the_cpu_and_says_so(daemon):
    x = vf.asarray(host := values(0, 9 * MEBIBYTE))  # held, so the result needs memory of its own
    (group,) = vf.explain(y := x + 1).groups
    assert group.provider == "cpu" and "memory_limit" in group.reason
    with pytest.warns(vf.FallbackWarning, match="memory_limit"):
        assert equal(y, host + 1)


def test_a_group_that_fits_only_in_the_memory_of_its_dropped_input_stays_on_the_device(daemon):
    y = vf.asarray(host := values(0, 9 * MEBIBYTE)) + 1
    with counted() as change:
        assert equal(y, host + 1)
    assert change["on_cpu"] == 0


def test_a_group_that_needs_the_whole_limit_gets_it(daemon):
    crumbs = [vf.asarray(values(seed, 5000 * seed + 1)) for seed in range(30)]
    with counted() as change:
        held = vf.asarray(host := values(0, 8 * MEBIBYTE))
        assert equal(held + 1, host + 1)
    assert change["on_cpu"] == 0
    assert all(equal(x, values(seed, x.size)) for seed, x in enumerate(crumbs))


@pytest.mark.one_gpu
def test_an_array_that_has_come_back_leaves_again_without_a_copy(daemon):
    arrays = [vf.asarray(values(seed, 6 * MEBIBYTE)) for seed in range(4)]
    for x in arrays * 2:
        x.max().item()
    with counted() as change:
        assert [x.max().item() for x in arrays] == [999] * 4
    assert change["migrated_bytes"] <= sum(x.nbytes for x in arrays)


WORKER = """
import sys, numpy as np, vkfuse as vf
shared, size = vf.lookup("shared"), int(sys.argv[1])
own = [vf.asarray(np.full(size, n, np.float32)) for n in range(4)]
print(flush=True)
for turn in range(1, int(sys.argv[2])):
    for n in range(4):
        own[n] = own[n] + shared[:size]
        vf.eval(own[n])
    assert (own[turn % 4].numpy() == turn % 4 + turn).all()
"""


@pytest.mark.one_gpu
def test_clients_that_fight_for_room_all_finish_on_the_device_while_others_are_killed(daemon):
    def start(size, turns):
        command = [sys.executable, "-c", WORKER, str(size), str(turns)]
        return stack.enter_context(subprocess.Popen(command, env=daemon.environment, stdout=subprocess.PIPE))

    vf.publish("shared", np.ones(4 * MEBIBYTE, np.float32))
    with counted() as change, contextlib.ExitStack() as stack:
        workers = [start(size, pick(quick=5, thorough=10)) for size in (4 * MEBIBYTE, 3 * MEBIBYTE + 5, 70_000)]
        for victim in [start(2 * MEBIBYTE, 10**6) for _ in range(2)]:
            stack.callback(victim.kill)
            victim.stdout.readline()
            spilled = vf.stats()["spilled_bytes"]
            wait_until(lambda: vf.stats()["spilled_bytes"] > spilled, "more has been spilled")  # noqa: B023
            victim.kill()
        assert [worker.wait(PATIENCE_S) for worker in workers] == [0, 0, 0]
    assert change["on_cpu"] == 0
    vf.unpublish("shared")
    wait_until(lambda: (vf.stats()["arrays"], vf.stats()["host_bytes"]) == (0, 0), "nothing is left")


@pytest.mark.one_gpu
def test_a_client_past_its_limit_is_refused_and_carries_on(daemon):
    arrays = [vf.asarray(np.full(4 * MEBIBYTE, n, np.float32)) for n in range(17)]
    doubled = arrays[1] * 2
    for too_much in (arrays.pop(), doubled):
        with pytest.raises(vf.OutOfMemory, match="client_memory_limit"):
            too_much.numpy()
    assert [x.max().item() for x in arrays] == list(range(16))
    assert (
        run_python("import vkfuse as vf; print(vf.ones(1 << 20).numpy().sum())", daemon.environment) == "1.048576e+06"
    )
    del arrays[2:]
    assert doubled.numpy().min() == 2


@pytest.mark.one_gpu
def test_published_arrays_count_against_their_user_and_not_against_readers(daemon):
    for n in range(4):
        vf.publish(str(n), np.full(15 * MEBIBYTE, n, np.float32))
    with pytest.raises(vf.OutOfMemory, match="published"):
        vf.publish("more", np.zeros(5 * MEBIBYTE, np.float32))
    vf.publish("0", np.full(15 * MEBIBYTE, 7, np.float32))
    found, own = [vf.lookup(name) for name in vf.published()], vf.asarray(np.ones(60 * MEBIBYTE, np.float32))
    assert [x.numpy()[-1] for x in (*found, own)] == [7, 1, 2, 3, 1]
    for name in vf.published():
        vf.unpublish(name)
    with pytest.raises(vf.OutOfMemory, match="client's"):
        vf.asarray(np.ones(MEBIBYTE, np.float32)).numpy()


def test_pools_and_second_copies_go_when_the_daemon_is_idle_though_it_is_watched(start_module_daemon):
    start_module_daemon("kompute", further_variables=OPTIMISED, memory_limit="200MiB", disabled_features="float64")
    kept = vf.asarray(host := values(0, 5 * MEBIBYTE))
    with pytest.warns(vf.FallbackWarning):
        assert kept.astype(np.float64)[-1:].numpy() == host[-1]
    assert vf.ones(100 * MEBIBYTE).numpy().all()
    assert vf.stats()["device_bytes"] > 100 << 20 and vf.stats()["host_bytes"] >= kept.nbytes
    wait_until(lambda: vf.stats()["device_bytes"] < 40 << 20 and vf.stats()["host_bytes"] == 0, "they have shrunk")
    assert equal(kept + 1, host + 1)


def test_a_small_array_beside_large_ones_takes_no_slab_of_their_size(start_module_daemon):
    start_module_daemon("vulkan", further_variables=OPTIMISED)
    large = vf.asarray(np.ones(128 * MEBIBYTE, np.float32))
    before = vf.stats()["device_bytes"]
    small = vf.asarray(np.ones(2 * MEBIBYTE, np.float32))
    assert 0 < vf.stats()["device_bytes"] - before <= 64 << 20
    assert float(large[-1] + small[-1]) == 2
