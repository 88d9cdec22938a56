"""NumPy arrays in memory that the daemon shares."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from support.daemons import PROVIDERS, require_features, run_python, wait_until
from support.oracle import assert_same, read, whole

import vkfuse as vf
from vkfuse_plan.limits import INLINE_NBYTES, MAX_SEGMENTS

SIZE = INLINE_NBYTES + 1


def shared(values):
    array = vf.host_empty(values.shape, values.dtype)
    array[...] = values
    return array


def mapped_segments(daemon):
    """Their inodes."""
    maps = Path(f"/proc/{daemon.status()['pid']}/maps").read_text()
    return set(re.findall(r"(\d+) +/memfd:vkfuse", maps))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "float32"), ((5,), "float32"), ((1001, 777), "float32"), ((SIZE,), "uint8")], ids=str
)
def test_values_go_both_ways(provider, shape, dtype):
    values, out = whole(*shape, dtype=dtype), vf.host_empty(shape, dtype)
    assert (type(out), out.shape, out.dtype) == (np.ndarray, shape, dtype)
    assert (vf.asarray(shared(values)) + 1).numpy(out=out) is out
    assert_same(out, values + 1)


@pytest.mark.parametrize("shape", [0, (3, 0), (0, 1 << 20)], ids=str)
def test_empty_shapes(provider, shape):
    array = vf.host_empty(shape)
    assert_same((vf.asarray(array) + 1).numpy(out=array), np.empty(shape, np.float32))


@pytest.mark.parametrize(("dtype", "start"), [("uint8", 1), ("int16", 4099), ("float32", 300_001), ("complex64", 3)])
def test_views_at_odd_offsets_leave_their_neighbours_alone(provider, dtype, start):
    expected = whole(start + 2 * SIZE + 9, dtype=dtype)
    array = shared(expected)
    source, target = slice(start, start + SIZE), slice(start + SIZE + 2, -7)
    vf.asarray(array[source]).numpy(out=array[target])
    expected[target] = expected[source]
    assert_same(array, expected)


def test_views_that_are_not_contiguous(provider):
    array = shared(whole(301, 203))
    for view in (array.T, array[::-1], array[1:, ::2]):
        assert_same(vf.asarray(view), view)
    with pytest.raises(ValueError, match="C-contiguous"):
        vf.asarray(array.T).numpy(out=array.T)


def test_asarray_takes_a_snapshot(provider):
    array, snapshots = vf.host_empty(1 << 20), []
    busy = vf.ones((500, 500))
    for number in range(4):
        vf.eval(busy @ busy)  # so that the device comes to the upload late
        array[:] = number
        snapshots.append(vf.asarray(array))
    array[:] = -1
    assert [np.unique(each.numpy()).tolist() for each in snapshots] == [[0], [1], [2], [3]]


@pytest.mark.providers("vulkan")
def test_vulkan_moves_them_without_a_copy(provider):
    require_features("host_import")
    array, before = shared(whole(3 << 18)), vf.stats()["zero_copy_bytes"]
    x = vf.asarray(array)
    assert vf.stats()["zero_copy_bytes"] == before + array.nbytes
    x.numpy(out=array)
    assert vf.stats()["zero_copy_bytes"] == before + 2 * array.nbytes


def test_more_arrays_than_the_daemon_maps_at_once(empty_daemon):
    arrays = [shared(np.full(SIZE, number, np.uint8)) for number in range(MAX_SEGMENTS + 10)]
    before = mapped_segments(empty_daemon)
    resident = [vf.asarray(each) for each in arrays]
    for x, out in zip(reversed(resident), arrays, strict=True):
        x.numpy(out=out)
    assert [np.unique(each).item() for each in arrays] == list(reversed(range(len(arrays))))
    assert len(mapped_segments(empty_daemon) - before) <= MAX_SEGMENTS + 1


def test_the_daemon_unmaps_an_array_that_was_dropped(empty_daemon):
    vf.sync()
    before, array = mapped_segments(empty_daemon), shared(whole(SIZE))
    x = vf.asarray(array)
    (x + 1).numpy(out=array)
    (segment,) = mapped_segments(empty_daemon) - before
    del array
    wait_until(lambda: segment not in mapped_segments(empty_daemon), "the array is unmapped")
    assert_same(x, whole(SIZE))


@pytest.mark.parametrize("name", PROVIDERS)
def test_the_daemon_unmaps_all_of_a_departed_client_that_had_waited_for_a_kernel(start_daemon, name):
    daemon, array = start_daemon(name), shared(whole(SIZE))
    (vf.asarray(array) + 1).numpy(out=array)
    departed = mapped_segments(daemon)
    assert len(departed) == 2  # with the ring
    daemon.use()
    wait_until(lambda: vf.stats()["arrays"] == 0, "its arrays have gone")
    vf.sync()
    assert not departed & mapped_segments(daemon)


_FORK = """
import os, numpy as np, vkfuse as vf
inherited = vf.host_empty(100_000, "int32")
inherited[:] = 1
x = vf.asarray(inherited)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
own = vf.host_empty(100_000, "int32")
(x + vf.asarray(inherited) + 10 * bool(child)).numpy(out=own)
print(np.unique(own).item(), np.unique((vf.asarray(own) - x).numpy()).item(), flush=True)
"""


def test_parent_and_child_use_an_array_from_before_the_fork(provider):
    assert run_python(_FORK, os.environ).splitlines() == ["2 1", "12 11"]


def test_an_array_outlives_the_daemon_that_mapped_it(start_daemon):
    daemon, values = start_daemon("vulkan"), whole(SIZE)
    array = shared(values)
    vf.asarray(array).numpy(out=array)
    daemon.kill()
    daemon.start()
    x = vf.asarray(array) + 1
    assert_same(read("vulkan", x), values + 1)
    assert_same(x.numpy(out=array), values + 1)


_WRITES_AFTER_FORK = """
import os, numpy as np, vkfuse as vf
array = vf.host_empty(100_000, "int32")
array[:] = 1
vf.asarray(array)
go, say_go = os.pipe()
if child := os.fork():
    array[:] = 2
    os.write(say_go, b"!")
    assert os.waitpid(child, 0)[1] == 0
else:
    os.read(go, 1)
    (vf.asarray(array) + 10).numpy(out=array)
print(np.unique(array).item(), np.unique(vf.asarray(array).numpy()).item(), flush=True)
"""


def test_writes_after_a_fork_stay_in_their_own_process(provider):
    assert run_python(_WRITES_AFTER_FORK, os.environ).splitlines() == ["11 11", "2 2"]


def test_running_short_of_descriptors_names_the_cure():
    script = """
import resource, pytest, vkfuse as vf
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
kept = []
with pytest.raises(vf.LimitExceeded, match="ulimit -n"):
    while True:
        kept.append(vf.host_empty(10))
print(len(kept))
"""
    assert int(run_python(script, os.environ)) > 15
