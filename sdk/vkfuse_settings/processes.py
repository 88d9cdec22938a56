"""The ends of the daemon's processes."""

import os
import signal

from vkfuse_settings import system_calls


def describe_ending(returncode: int) -> str:
    if returncode < 0:
        return f"crashed with signal {-returncode} ({signal.strsignal(-returncode)})"
    return f"failed with status {returncode}"


def end_with(parent_pid: int) -> bool:
    """Has this process killed when its parent ends. Returns False if that has happened already."""
    system_calls.prctl(system_calls.PR_SET_PDEATHSIG, signal.SIGKILL)
    return os.getppid() == parent_pid
