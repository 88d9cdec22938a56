"""`vulkan` on a device that has none of the optional features."""

import numpy as np
import pytest
from support.oracle import assert_same, read, whole

import vkfuse as vf


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("vulkan", disabled_features="float64,int64,float16,subgroups,host_import")


@pytest.mark.parametrize("dtype", ["int64", "float16", "float32"])
def test_values(dtype):
    def formulas(x):
        return x * x[0] - x // 7, x.sum(axis=1), x.max(), x[:, :9] @ x[:9]

    x = (whole(67, 1031, dtype=np.int64) * (3**30 if dtype == "int64" else 1)).astype(dtype)
    for actual, expected in zip(read("vulkan", *formulas(vf.asarray(x))), formulas(x), strict=True):
        assert_same(actual, expected)


def test_float64_runs_on_the_cpu_visibly():
    x = whole(50, dtype=np.float64) + 2.0**-40
    result = vf.asarray(x) * 3
    (group,) = vf.explain(result).groups
    assert "no float64" in group.reason
    assert_same(read("cpu", result), x * 3)
    assert vf.stats()["fallbacks"] == {group.reason: 1}


def test_shared_memory_is_staged():
    values = whole(5_000_011)
    array = vf.host_empty(len(values) + 1)[1:]
    array[:] = values
    assert_same((vf.asarray(array) + 1).numpy(out=array), values + 1)
    assert_same(vf.asarray(values), values)
    assert vf.stats()["zero_copy_bytes"] == 0
