"""The memory that replays' temporaries share, without a device."""

from types import SimpleNamespace

import pytest

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.gpu.runtime.memory import DeviceMemory

MEBIBYTE = 1 << 20


@pytest.fixture
def memory():
    """Of 16 MiB, of which the workspace may have one."""
    limits = SimpleNamespace(page_nbytes=1 << 30)
    device = SimpleNamespace(name="test", memory_nbytes=lambda _: (1 << 30, 1 << 30), limits=limits)
    driver = SimpleNamespace(allocate=lambda _: object(), release=id)
    return DeviceMemory(device, driver, SimpleNamespace(first_wave=5, workspace_nbytes={}, drain=int), 16 * MEBIBYTE)


def test_runs_lie_side_by_side_until_a_wave_is_full(memory):
    half = MEBIBYTE // 2
    assert [memory.workspace(half, wave)[1:] for wave in (5, 7, 5, 5, 1)] == [
        (0, 5),
        (0, 7),
        (half, 5),
        (0, 6),
        (half, 6),
    ]


def test_it_follows_the_work_that_still_uses_its_memory(memory):
    (block,) = memory.allocate(MEBIBYTE)
    block.used_at = 9
    memory.free((block,))
    workspace, _, wave = memory.workspace(256, 5)
    assert (workspace.slab, wave) == (block.slab, 10)


def test_it_gives_way_to_arrays_which_follow_its_runs(memory):
    memory.workspace(256, 8)
    assert memory.unused_nbytes == memory.taken_nbytes
    assert [memory.allocate(MEBIBYTE)[0].used_at for _ in range(16)] == [0] * 15 + [8]
    with pytest.raises(OutOfMemory):
        memory.workspace(256, 5)
