"""With vkfuse's addition, Kompute has all that `vulkan` has. Without it, it still gives right answers."""

import numpy as np
import pytest
from support.daemons import require_features, without_addition
from support.oracle import assert_same, read, whole

import vkfuse as vf

pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")


def test_kompute_has_every_feature_of_vulkan(start_daemon):
    start_daemon("vulkan")
    features = vf.stats()["features"]
    start_daemon("kompute")
    assert vf.stats()["features"] == features
    require_features("float64", "int64", "float16", "host_import")
    for dtype, scale in (("float64", 2**40), ("int64", 2**40), ("float16", 2)):
        x = whole(300).astype(dtype)
        assert_same(read("kompute", vf.asarray(x) * scale + 1), x * scale + 1)
    array, before = vf.host_empty(3 << 18, np.float32), vf.stats()["zero_copy_bytes"]
    array[:] = values = whole(array.size)
    assert_same((vf.asarray(array) + 1).numpy(out=array), values + 1)
    assert vf.stats()["zero_copy_bytes"] == before + 2 * array.nbytes


@pytest.mark.parametrize("is_built_without", [True, False])
def test_a_plain_kp_runs_the_submissions_itself(start_daemon, tmp_path, is_built_without):
    how = (
        {"further_variables": without_addition(tmp_path)} if is_built_without else {"disabled_features": "async_submit"}
    )
    daemon = start_daemon(
        "kompute", has_plain_kp=True, memory_limit="16MiB", device_limits="staging_nbytes=1048576", **how
    )
    assert {"async_submit", "float64", "host_import"}.isdisjoint(vf.stats()["features"])
    assert "slower than `vulkan`" in daemon.read_output()
    hosts = [whole(size) + number for number, size in enumerate((5, 300_001, 5, *[700_000] * 6))]
    doubled = [vf.asarray(x) * 2 for x in hosts]
    for each in doubled:
        vf.eval(each)
    for x, each in zip(hosts, doubled, strict=True):
        assert_same(read("kompute", each + 1), x * 2 + 1)
    assert vf.stats()["spilled_bytes"] > 0
    x = whole(40, 30)
    assert_same(read("kompute", (vf.asarray(x) @ x.T).max(axis=0).cumsum()), (x @ x.T).max(axis=0).cumsum())
    assert_same(read("cpu", vf.asarray(x, vf.float64) + 1), x.astype(np.float64) + 1)
