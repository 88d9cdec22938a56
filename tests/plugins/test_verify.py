"""`serve --verify` names the first wrong group, and no right one."""

from pathlib import Path

import numpy as np
import pytest
from support.daemons import with_plugins
from support.oracle import assert_same, normal, read, whole

import vkfuse as vf


@pytest.fixture
def start_verifying(start_daemon, tmp_path):
    names = {"rough": "planted:rough", "loses-nan": "planted:loses_nan", "sorter": "planted:sorter"}
    names["shaders"] = "planted:shaders"
    plugins = with_plugins(tmp_path, Path(__file__).parent, **names)
    return lambda provider, **settings: start_daemon(provider, verify="true", further_variables=plugins, **settings)


def touchy(x):
    """Right answers to these lie far apart."""
    one = vf.exp(x) * vf.exp(-x)
    return [
        one - 1, 1 / (one - 1), vf.sqrt(one - 1), vf.floor(one), one == 1, vf.where(one < 1, x, -x), one % 1,
        vf.sin(one * 1e9), vf.atan2(one - 1, -one), x * 1e-39 * 1e30, vf.log(vf.exp(x - 88)),
    ]  # fmt: skip


def test_the_first_wrong_group_is_named(start_verifying):
    daemon = start_verifying("loses-nan")
    x = vf.asarray(np.float32([[1, 2, 3], [4, np.nan, 6]]))
    first = vf.maximum(x.sum(axis=1) * x[:, :1], 0)
    with pytest.raises(vf.Error) as raised:
        vf.maximum(first @ x, 1).numpy()
    assert str(raised.value) == (
        "verify: group 2 (elementwise over (2, 2): multiply, maximum -> float32) on loses-nan differs from cpu: "
        "result 0 has 0.0 at (0, 1), and cpu nan; rounding allows 0"
    )
    assert daemon.read_output().count("ERROR verify: ") == 1
    with pytest.raises(vf.Error, match=r"group 1 \(sort .* on cpu, by plugin sorter, differs"):
        vf.sort(np.float32([1, 2, 3, 4])).numpy()
    assert_same(vf.maximum(whole(9), 0), np.maximum(whole(9), 0))
    del x, first, raised
    assert vf.stats()["host_bytes"] == vf.stats()["device_bytes"] == 0


def test_the_furthest_that_rounding_allows_is_no_difference(start_verifying):
    start_verifying("rough")
    x = np.append(normal(2000) * 3, np.float32([0, -0.0, np.nan, np.inf, 88.7, 1e-40]))
    found = read("rough", *touchy(vf.asarray(x)))
    assert np.mean(found[3][:2000] == 0) > 0.2 < np.mean(found[3][:2000] == 1)
    rows = vf.asarray(normal(50, 100))
    cancelled = vf.concat([rows, -rows], axis=1)
    vf.eval(cancelled)
    assert read("rough", cancelled.sum(axis=1) > 0).all()


def test_on_a_gpu_only_a_plugins_wrong_glsl_is(start_verifying):
    daemon = start_verifying("vulkan")
    read("vulkan", *touchy(vf.asarray(normal(100_000) * 3))[:5])
    x = whole(5, 7, dtype=np.int8)
    assert_same(vf.sort(vf.asarray(np.sort(x, axis=0)).T), np.sort(x.T))
    with pytest.raises(vf.Error, match="on vulkan, by plugin shaders, differs from cpu"):
        vf.sort(x).numpy()
    with pytest.raises(vf.Error, match=r"(?s)glslang failed.*:2: 'nonesuch'"):
        vf.argsort(x).numpy()
    daemon.read_output()


def test_a_power_step_may_have_squares_outside_the_range(start_verifying):
    start_verifying("vulkan")
    steps = read("vulkan", *(vf.power_step(normal(12, 25) * scale, normal(25, 3)) for scale in (1e-25, 1e25)))
    np.testing.assert_allclose(*steps, atol=1e-6)


def test_a_plugins_glsl_gets_no_floats_where_the_driver_may_fold_them(start_verifying):
    start_verifying("vulkan", disabled_features="float_controls")
    x = whole(5, 7)
    assert_same(read("vulkan", vf.sort(x)), np.sort(x))
