"""What the kernel tells about another process."""

import os
import time
from pathlib import Path

# The daemon's pools and its allocator's free lists move by about this much from one round to the next.
MEMORY_SLACK_MIB = 64
# Places in `stat`, counted from after the name.
_PARENT, _USER_TICKS, _SYSTEM_TICKS = 1, 11, 12


def _main_thread_stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/task/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


def parent_of(pid: int) -> int:
    return int(_main_thread_stat(pid)[_PARENT])


def cpu_seconds(pid: int) -> float:
    """Of all a process's threads. The clock's number is what clock_getcpuclockid, which Python lacks, would give."""
    return time.clock_gettime(~pid << 3 | 2)


def main_thread_seconds(pid: int) -> tuple[float, float]:
    """Its user time and its system time."""
    fields, ticks_a_second = _main_thread_stat(pid), os.sysconf("SC_CLK_TCK")
    return int(fields[_USER_TICKS]) / ticks_a_second, int(fields[_SYSTEM_TICKS]) / ticks_a_second
