"""The limits that hold this process below what its machine could give, for `vkfuse status` and `vkfuse doctor`."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from vkfuse_settings import cgroups, system_calls
from vkfuse_settings.environment import THREAD_VARIABLES

# Every machine limits descriptors and threads. From here on, all clients that the daemon admits fit.
_AMPLE = 8192
# What each limits, its unit, and the value from which it no longer binds.
_HARD_LIMITS = {
    "RLIMIT_AS": ("address space", " bytes", math.inf),
    "RLIMIT_DATA": ("data size", " bytes", math.inf),
    "RLIMIT_FSIZE": ("file size", " bytes", math.inf),
    "RLIMIT_STACK": ("stack size", " bytes", 8 << 20),
    "RLIMIT_CPU": ("CPU time", " s", math.inf),
    "RLIMIT_NOFILE": ("open files", "", _AMPLE),
    "RLIMIT_NPROC": ("processes", "", _AMPLE),
}
_LOW_POLICIES = {os.SCHED_BATCH: "batch", os.SCHED_IDLE: "idle"}


def _hard_limits() -> Iterator[tuple[str, object]]:
    for name, (what, unit, ample) in _HARD_LIMITS.items():
        if 0 <= (hard := resource.getrlimit(getattr(resource, name))[1]) < ample:
            yield f"{what} ({name})", f"{hard}{unit}"


def _cgroup_limits() -> Iterator[tuple[str, object]]:
    if (nbytes := cgroups.allowed_nbytes()) < cgroups.machine_nbytes():
        yield "cgroup memory", f"{nbytes} bytes"
    if (cores := cgroups.allowed_cores()) is not None:
        yield "cgroup CPU quota", f"{cores:g} cores"
    if (tasks := cgroups.allowed_tasks()) is not None and tasks < _AMPLE:
        yield "cgroup processes", tasks


def _scheduling() -> Iterator[tuple[str, object]]:
    # Not sysconf, which on musl counts the cores of the affinity.
    online = sum(line[3].isdigit() for line in Path("/proc/stat").read_text().splitlines() if line.startswith("cpu"))
    if (cores := len(os.sched_getaffinity(0))) < online:
        yield "CPU affinity or cpuset", f"{cores} of {online} cores"
    if (nice := os.nice(0)) > 0:
        yield "nice", nice
    if policy := _LOW_POLICIES.get(os.sched_getscheduler(0)):
        yield "scheduling policy", policy
    if system_calls.has_idle_io_priority():
        yield "I/O priority", "idle"
    if (adjustment := int(Path("/proc/self/oom_score_adj").read_text())) > 0:
        yield "oom_score_adj", adjustment
    for name, value in os.environ.items():
        if THREAD_VARIABLES.fullmatch(name) and value.isdecimal() and "THREAD" in name:
            yield name, value


def limits() -> dict[str, str]:
    found = {}
    for source in (_hard_limits, _cgroup_limits, _scheduling):
        with contextlib.suppress(OSError):  # a sandbox may hide parts of /proc
            for name, value in source():
                found[name] = str(value)
    return found
