"""A long loop without a read flushes by itself, in flat memory."""

import numpy as np
import pytest
from support.daemons import OPTIMISED
from support.oracle import assert_same

import vkfuse as vf
from vkfuse._core.history import MAX_NODES
from vkfuse_plan.graph import toposort

_STEPS = 3 * MAX_NODES // 2


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("cpu")


@pytest.mark.parametrize(
    "step",
    ["x = x + 1", "x += 1", "x[:2] += 1; x[2:] += 1", "view += 1", "x = x[::-1] + 1", "x = vf.where(x < 0, 0, x + 1)"],
)
def test_the_graph_stays_small(step):
    scope = {"vf": vf, "x": vf.asarray(np.zeros(4, np.float32))}
    scope["view"] = scope["x"][::-1]
    code, largest = compile(step, "step", "exec"), 0
    for number in range(_STEPS):
        exec(code, scope)
        if number % 500 == 0:
            largest = max(largest, len(toposort([scope["x"].node])))
    assert largest < 2 * MAX_NODES
    assert_same(scope["x"], np.full(4, _STEPS, np.float32))


@pytest.mark.parametrize("step", ["total = total + vf.asarray(batch).sum()", "total = total + (ones * batch).sum()"])
def test_inputs_that_only_the_graph_holds_do_not_pile_up(step):
    scope = {"vf": vf, "total": vf.zeros(()), "ones": vf.ones(()), "batch": np.ones(1 << 21, np.float32)}
    peak = 0
    for _ in range(64):
        exec(step, scope)
        peak = max(peak, vf.stats()["resident_bytes"])
    assert peak < 32 * scope["batch"].nbytes
    assert scope["total"].item() == 64 << 21


def test_a_loop_that_submits_faster_than_the_daemon_works_waits_for_room():
    x = vf.zeros(1 << 16)
    for _ in range(2000):
        x = x + 1
        vf.eval(x)
    assert vf.stats()["arrays"] == 1
    assert x.min().item() == 2000


def test_a_loop_that_reads_only_a_summary_does_not_compute_its_history_again(start_daemon):
    start_daemon()
    x, expected = vf.asarray(np.zeros(10, np.float32)), np.zeros(10, np.float32)
    for _ in range(60):
        x, expected = x * 0.5 + 1, expected * 0.5 + 1
        assert float(x.max()) == expected.max()
    assert vf.stats()["plans_received"] <= 4


def test_an_array_that_is_only_used_many_times_stays_lazy(start_daemon):
    start_daemon()
    shifted = vf.asarray(np.zeros(10, np.float32)) + 1
    assert [float((shifted * factor).sum()) for factor in range(5)] == [0, 10, 20, 30, 40]
    assert [group.kind for group in vf.explain(shifted).groups] == ["elementwise"]


def test_collected_summaries_do_not_keep_their_batches(start_daemon):
    start_daemon("vulkan", further_variables=OPTIMISED, memory_limit="32MiB")
    means = [vf.asarray(np.full(1 << 18, number, np.float32)).mean() + 1 for number in range(100)]
    assert [float(mean) for mean in means] == list(range(1, 101))


def test_a_running_total_fits_a_small_memory_limit(start_daemon):
    start_daemon("vulkan", further_variables=OPTIMISED, memory_limit="32MiB")
    total = vf.zeros(1 << 18)
    for _ in range(100):
        total = total + vf.asarray(np.ones(1 << 18, np.float32))
    assert np.unique(total.numpy()).tolist() == [100]
