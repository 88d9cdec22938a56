"""Work at a new size replays recorded commands, whenever it comes and whatever memory earlier sizes have left."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS
from support.oracle import assert_same, whole

import vkfuse as vf
from vkfuse_providers.gpu.runtime.memory import DeviceMemory


@pytest.mark.parametrize("gpu", GPU_PROVIDERS)
def test_small_sizes_share_a_recording(gpu, start_daemon):
    start_daemon(gpu)
    made = []
    for size in (1000, 2000, 3000, 5000, 7000):
        x = vf.asarray(host := np.arange(size).astype(np.int8))
        vf.sync()
        before = vf.stats()["recordings_made"]
        vf.eval(result := ~x)
        vf.sync()
        made.append(vf.stats()["recordings_made"] - before)
        assert_same(result, ~host)
    assert sum(made) == 1
    x = vf.asarray(host := whole(20, 30))
    assert_same(vf.sort((x @ x.T).max(axis=0)).cumsum(), np.sort((host @ host.T).max(axis=0)).cumsum())


@pytest.mark.providers(*GPU_PROVIDERS)
def test_the_clock_does_not_cut_a_run_into_submissions(provider):
    for size in (4, 8, 12):
        x = vf.asarray(host := whole(size))
        for _ in range(60):
            x = -x
        vf.sync()
        before = vf.stats()["submissions"]
        with vf.fusion(False):
            vf.eval(x)
        vf.sync()
        assert vf.stats()["submissions"] == before + 1
        assert_same(x, host)


def test_a_full_slab_first_takes_back_the_blocks_that_no_waiting_work_uses():
    device = SimpleNamespace(memory_nbytes=lambda _: (1 << 30, 1 << 30), limits=SimpleNamespace(page_nbytes=4096))
    memory = DeviceMemory(device, SimpleNamespace(allocate=lambda _: object()), SimpleNamespace(first_wave=5), None)
    (submitted,), (waiting,) = memory.allocate(2048), memory.allocate(2048)
    submitted.used_at, waiting.used_at = 4, 9
    memory.free((submitted, waiting))
    assert [memory.allocate(1024)[0].used_at for _ in range(4)] == [4, 4, 9, 9]
    assert (memory.slabs_made, memory.unused_nbytes) == (1, 0)
