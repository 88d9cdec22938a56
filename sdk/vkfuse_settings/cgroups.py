"""What the control groups of a container or a systemd unit allow this process."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """Those of this process's group and of the groups above it, in both versions of cgroups."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))


def _limits(controller: str, *files: str, root: Path) -> Iterator[list[int]]:
    """The numbers in `files`, for each group that sets them."""
    for folder in _folders(controller, root):
        with contextlib.suppress(OSError, ValueError):  # not mounted, or "max"
            numbers = [int(word) for name in files for word in (folder / f"{controller}.{name}").read_bytes().split()]
            if min(numbers) >= 0:
                yield numbers


def machine_nbytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def allowed_nbytes(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a container or a unit's MemoryMax would have this process killed sooner."""
    limits = [found[0] for name in ("max", "limit_in_bytes") for found in _limits("memory", name, root=root)]
    return min([machine_nbytes(), *limits])


def allowed_cores(root: Path = Path("/")) -> float | None:
    """The quota of CPU time, as a number of busy cores."""
    quotas = [*_limits("cpu", "max", root=root), *_limits("cpu", "cfs_quota_us", "cfs_period_us", root=root)]
    return min((quota_us / period_us for quota_us, period_us in quotas), default=None)


def allowed_tasks(root: Path = Path("/")) -> int | None:
    """The most processes and threads."""
    return min((found[0] for found in _limits("pids", "max", root=root)), default=None)
