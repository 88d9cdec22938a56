"""Arrays among Python's and NumPy's protocols, and what is computed when."""

import copy
import os
import pickle

import numpy as np
import pytest
from support.daemons import run_python
from support.oracle import assert_same, kinds, whole

import vkfuse as vf


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("cpu")


def test_importing_loads_no_driver_plugins_or_command_line():
    loaded = run_python("import sys, vkfuse; print(*sys.modules)", os.environ).split()
    assert "vkfuse" in loaded
    assert not {"kp", "vulkan", "pluggy", "typer", "rich"} & set(loaded)


def test_nothing_runs_until_it_is_read():
    before = vf.stats()["plans_run"]
    y = vf.asarray(whole(5)) * 2
    vf.explain(y)
    assert vf.stats()["plans_run"] == before
    y.numpy()
    y.numpy()
    assert vf.stats()["plans_run"] == before + 1


def test_eval_keeps_results_in_the_daemon():
    y = vf.asarray(whole(5)) * 2
    before = vf.stats()["downloaded_bytes"]
    vf.eval(y)
    vf.sync()
    assert (kinds(y), vf.stats()["downloaded_bytes"]) == ([], before)


def test_a_live_intermediate_is_kept_only_if_a_group_writes_it_anyway():
    x = vf.asarray(whole(4, 4))
    inlined = x + 1
    written = inlined @ inlined.T
    fused_away = written.T * 2
    vf.eval(fused_away.sum())
    assert (kinds(written), kinds(fused_away)) == ([], ["elementwise"])


def test_adding_to_a_row_in_place_copies_its_array_once():
    x = vf.asarray(whole(4, 4))
    x[0] += 1
    assert kinds(x) == ["elementwise", "assign"]


def test_explain_prints_the_groups_and_names_the_step_that_widened():
    text = str(vf.explain(vf.asarray(whole(4)) * np.float64(2)))
    assert "1. elementwise over (4,)" in text
    assert "on cpu: named in the settings" in text
    assert "multiply(float32, float64) widened to float64" in text


def test_python_numbers_and_text():
    x = vf.asarray([[1.5, 2], [3, 4]])
    assert (x.dtype, x.tolist(), [row.tolist() for row in x]) == (np.float32, *[[[1.5, 2], [3, 4]]] * 2)
    assert (float(x[0, 0]), int(x.max()), bool(x.min() > 2), "abcd"[(x > 2).sum()]) == (1.5, 4, False, "c")
    assert (repr(x[1]), f"{x.sum():.2f}") == ("Array([3., 4.], dtype=float32)", "10.50")


def test_numpy_functions_stay_lazy_where_vkfuse_has_them():
    host = whole(3, 3)
    x = vf.asarray(host)
    results = [np.negative(x), host - x * 2, host @ x, np.sum(x, axis=0)]
    assert all(isinstance(each, vf.Array) for each in results)
    for actual, expected in zip(results, (-host, -host, host @ host, host.sum(axis=0)), strict=True):
        assert_same(actual, expected)
    assert_same(np.hypot(x, 0), abs(host))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_do_not_share_writes(duplicate):
    x = vf.asarray(np.float32([1, 2]))
    y = duplicate(x)
    x[0] = 9
    assert (x.tolist(), y.tolist()) == ([9, 2], [1, 2])


def test_reading_into_an_existing_array():
    out = np.empty((300, 200), np.float32)
    assert vf.asarray(whole(200, 300)).T.numpy(out=out) is out
    assert_same(out, whole(200, 300).T)
