"""Shedding what the daemon has inherited from the process that started it, as far as the kernel allows."""

import contextlib
import os
import resource
import signal
import sys
from pathlib import Path

from vkfuse_daemon.supervisor import systemd
from vkfuse_settings import system_calls
from vkfuse_settings.environment import lasting

# Linux's default. It is also the size of each thread's stack, so the hard limit would not do.
_STACK_NBYTES = 8 << 20
_TIMER_SLACK_NS = 50_000
_MAX_CPUS = 8192
_LIMITS = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
# Python ignores the first two, and `nohup` means to ignore the third.
_KEPT_SIGNALS = {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP}


def _reset_limits() -> None:
    for limit in _LIMITS:
        soft = hard = resource.getrlimit(limit)[1]
        if limit == resource.RLIMIT_CORE:
            soft = 0  # clients learn of a crash only once its core is written, and that would hold all their arrays
        elif limit == resource.RLIMIT_STACK and not 0 <= hard < _STACK_NBYTES:
            soft = _STACK_NBYTES
        # This fails for a hard limit on descriptors that is above what the kernel now grants.
        with contextlib.suppress(ValueError):
            resource.setrlimit(limit, (soft, hard))


def _reset_signals() -> None:
    for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
        signal.setitimer(timer, 0)
    for number in signal.valid_signals() - _KEPT_SIGNALS:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _read_at_exec() -> object:
    libraries = os.environ.get("LD_LIBRARY_PATH"), os.environ.get("LD_PRELOAD", "").replace(" ", ":")
    return libraries, resource.getrlimit(resource.RLIMIT_STACK)


def start_afresh() -> None:
    """Resets limits, signals and search paths. If libc or Python has used the old, the command starts again."""
    before = _read_at_exec()
    _reset_limits()
    _reset_signals()
    os.environ.update(lasting(os.environ).items() - os.environ.items())
    # In the place of a standard stream that is closed, a socket would get what drivers print.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    if _read_at_exec() != before or None in (sys.stdin, sys.stdout, sys.stderr):
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def let_go_of_files() -> None:
    """Call once the settings have been read: a path among them may be relative, or start with $TMPDIR."""
    for name in os.environ.keys() - lasting(os.environ).keys():
        del os.environ[name]
    os.umask(0o077)
    os.chdir("/")
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            if fd > 2 and os.get_inheritable(fd) and not systemd.is_activated(fd):
                os.close(fd)


def reset_scheduling() -> None:
    """For a daemon that a client has started. Whoever runs `vkfuse serve` with `taskset` or `nice` means it."""
    nice_limit = resource.getrlimit(resource.RLIMIT_NICE)[0]
    lowest_nice = max(20 - nice_limit, 0) if nice_limit >= 0 else 0
    steps = (
        lambda: os.sched_setaffinity(0, range(_MAX_CPUS)),  # of which the kernel takes those in the cgroup
        lambda: os.nice(min(lowest_nice - os.nice(0), 0)),
        lambda: os.setpriority(os.PRIO_PROCESS, 0, 0),
        lambda: os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0)),
        lambda: Path("/proc/self/oom_score_adj").write_text("0"),
        system_calls.reset_io_priority,
        system_calls.reset_memory_policy,
        lambda: system_calls.prctl(system_calls.PR_SET_TIMERSLACK, _TIMER_SLACK_NS),
        lambda: system_calls.prctl(system_calls.PR_SET_THP_DISABLE, 0),
    )
    for step in steps:
        with contextlib.suppress(OSError):  # `vkfuse status` names what is left
            step()
