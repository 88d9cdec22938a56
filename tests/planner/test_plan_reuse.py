"""A plan is sent once and replayed, unless a scalar that a pattern inspected has changed."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.oracle import assert_product, assert_same, kinds, normal, whole, wide

import vkfuse as vf
from vkfuse_plan.fusion.planner import collector_paused
from vkfuse_plan.limits import MAX_PLANS


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("cpu")


def plans_received():
    return vf.stats()["plans_received"]


def test_new_scalars_and_new_arrays_reuse_the_plan():
    before = plans_received()
    for seed, rate in enumerate((0.5, 0.0, 1.0, 2.0, np.inf)):
        x = whole(11, seed=seed) + 10
        assert_same(vf.asarray(x) * rate + seed, x * rate + seed)
    assert plans_received() == before + 1


def test_a_divisor_is_a_covariance_only_while_it_has_the_right_value():
    x = normal(9, 3)
    exact = wide(x) - wide(x).mean(axis=0)
    before = plans_received()
    for divisor, is_pattern in [(8, True), (7, False), (9, True), (3, False), (8, True), (9, True)]:
        centred = (lazy := vf.asarray(x)) - lazy.mean(axis=0)
        result = centred.T @ centred / divisor
        assert (kinds(result) == ["covariance"]) == is_pattern
        assert_product(result, exact.T @ exact / divisor, abs(exact.T) @ abs(exact) / divisor)
    assert plans_received() == before + 3


def test_the_numbers_that_a_pattern_only_uses_stay_live():
    x = normal(5, 7)
    before = plans_received()
    for eps, gain in [(1.0, 2.0), (0.0, 1.0), (3.0, -1.0)]:
        lazy = vf.asarray(x)
        result = (lazy - lazy.mean()) / vf.sqrt(lazy.var() + eps) * gain
        expected = (wide(x) - wide(x).mean()) / np.sqrt(wide(x).var() + eps) * gain
        assert_product(result, expected, expected)
    assert plans_received() == before + 1


def test_an_exponent_of_two_does_not_stick():
    x = whole(13)
    for exponent in (2, 3, 2, 1):
        assert_same(vf.asarray(x) ** exponent, x**exponent)


def test_one_array_twice_and_two_arrays_are_different_plans():
    a, b = vf.asarray(np.float32([2])), vf.asarray(np.float32([3]))
    assert [(a * a).item(), (a * b).item(), (b * b).item()] == [4, 6, 9]


def test_more_plans_than_the_daemon_keeps_for_a_client():
    def result(number):
        """Each number's bits spell another expression."""
        x = vf.asarray(np.float32([0]))
        for bit in range(10):
            x = x + (1 << bit) if number >> bit & 1 else x - 0
        return x.item()

    numbers, before = [*range(MAX_PLANS + 20), 2, 3, MAX_PLANS], plans_received()
    assert list(map(result, numbers)) == numbers and plans_received() - before > MAX_PLANS + 20


def test_the_fusion_switch_is_part_of_the_plan_and_ends_with_its_block():
    result = vf.sin(vf.asarray(whole(4)) + 1)
    with vf.fusion(False):
        assert kinds(result) == ["elementwise"] * 2
    assert kinds(result) == ["elementwise"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_planning_has_its_collector():
    with collector_paused():
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_threads_that_plan_at_once_leave_the_collector_running():
    def pause(_):
        for _ in range(20_000):
            with collector_paused():
                pass

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(pause, range(4)))
        assert gc.isenabled()
    finally:
        sys.setswitchinterval(interval)
        gc.enable()
