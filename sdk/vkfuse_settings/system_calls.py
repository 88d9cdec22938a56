"""The system calls that Python, or some build of it, does not wrap. Unless it says so, each returns -1 if refused."""

import ctypes
import os

PR_SET_PDEATHSIG, _PR_SET_NAME, PR_SET_TIMERSLACK, PR_SET_THP_DISABLE = 1, 15, 29, 41

_libc = ctypes.CDLL(None, use_errno=True)
# Of ioprio_set, ioprio_get and set_mempolicy, which libc does not wrap either.
_NUMBERS = {"x86_64": (251, 252, 238), "aarch64": (30, 31, 237), "riscv64": (30, 31, 237), "ppc64le": (273, 274, 261)}
_IOPRIO_SET, _IOPRIO_GET, _SET_MEMPOLICY = _NUMBERS.get(os.uname().machine, (-1, -1, -1))
_MFD_CLOEXEC = 1
_IOPRIO_WHO_PROCESS, _IOPRIO_CLASS_SHIFT, _IOPRIO_CLASS_IDLE = 1, 13, 3


def _call(number: int, *arguments: int) -> int:
    return int(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def prctl(option: int, value: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def name_process(name: str) -> int:
    return int(_libc.prctl(_PR_SET_NAME, name.encode()))


def memory_file(name: str) -> int:
    """Raises OSError."""
    if (fd := int(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def reset_io_priority() -> int:
    return _call(_IOPRIO_SET, _IOPRIO_WHO_PROCESS, 0, 0)


def has_idle_io_priority() -> bool:
    return _call(_IOPRIO_GET, _IOPRIO_WHO_PROCESS, 0) >> _IOPRIO_CLASS_SHIFT == _IOPRIO_CLASS_IDLE


def reset_memory_policy() -> int:
    """Undoes `numactl --membind`."""
    return _call(_SET_MEMPOLICY, 0, 0, 0)


def release_freed_memory() -> int:
    """glibc keeps what is freed in the middle of its heap until it is asked."""
    return int(_libc.malloc_trim(ctypes.c_size_t(0))) if hasattr(_libc, "malloc_trim") else -1
