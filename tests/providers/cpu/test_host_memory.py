import os

import pytest

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.cpu.memory import HostMemory, HostPromise
from vkfuse_settings import Settings
from vkfuse_settings.cgroups import allowed_nbytes

MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "5000"}, 5000),
        ("0::/a.slice/b:c", {"a.slice/memory.max": "7000", "a.slice/b:c/memory.max": "max"}, 7000),
        ("4:memory:/docker/f00\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": "9000"}, 9000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, MACHINE),
        ("0::/a", {"b/memory.max": "1"}, MACHINE),
    ],
)
def test_the_default_limit_follows_the_tightest_cgroup(tmp_path, groups, files, expected):
    texts = {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": text for name, text in files.items()}}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert allowed_nbytes(tmp_path) == expected


def test_a_run_that_takes_what_it_was_promised_leaves_room_for_small_arrays():
    memory = HostMemory(Settings(host_memory_limit=64 << 20))
    promise = HostPromise(memory, 60 << 20, lambda: None)
    memory.allocate(8 << 20)
    promise.draw(True)
    memory.allocate(60 << 20)
    promise.draw(False)
    assert memory.allocate(16).size == 16
    with pytest.raises(OutOfMemory):
        memory.allocate(16 << 20)
