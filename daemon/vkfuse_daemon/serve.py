"""The life of the daemon's process: take the lock, open the providers, serve, clean up."""

import contextlib
import gc
import logging
import os
import resource
import signal

import filelock

from vkfuse_daemon.plugins import open_providers
from vkfuse_daemon.server import Server
from vkfuse_plan.errors import Error
from vkfuse_settings import RuntimeDir, Settings

log = logging.getLogger("vkfuse")

_LOCK_ATTEMPTS = 150
_LOCK_WAIT_S = 0.1


def _take_lock(runtime: RuntimeDir) -> filelock.BaseFileLock:
    """Waits out a daemon that is starting or leaving, but not one that answers."""
    lock = filelock.FileLock(runtime.daemon_lock)
    for _ in range(_LOCK_ATTEMPTS):
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(_LOCK_WAIT_S)
            return lock
        if (link := runtime.dial()) is not None:
            link.close()
            break
    raise Error(f"a daemon is already running in {runtime.path}: see `vkfuse status`")


def serve(settings: Settings) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    os.umask(0o077)
    # Each client takes three descriptors, and libzmq aborts the process when they run out.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    runtime = RuntimeDir(settings.runtime_dir)
    with contextlib.ExitStack() as stack:
        stack.callback(_take_lock(runtime).release)
        providers = open_providers(settings)
        for provider in providers.all:
            stack.callback(provider.close)
        server = Server(runtime, providers, settings)
        stack.callback(server.close)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        gc.freeze()
        main = providers.main
        log.info("serving %s on %s in %s: %s", main.name, main.device, runtime.path, providers.reason)
        server.run()
        log.info("stopping")
