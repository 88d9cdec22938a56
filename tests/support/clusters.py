"""A Dask cluster on loopback, and what its tasks call."""

import contextlib
import multiprocessing
import os
import signal
from unittest import mock

import dask
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

import vkfuse as vf
from support.daemons import process_state, wait_until


@contextlib.contextmanager
def local_cluster(worker_count):
    """Workers are forks of one process that has imported Dask, which takes seconds. A nanny changes our environment."""
    config = {
        "distributed.worker.multiprocessing-method": "forkserver",
        # It would drop copies of chunks every two seconds, and the tests count how often a chunk travels.
        "distributed.scheduler.active-memory-manager.start": False,
    }
    with dask.config.set(config), mock.patch.dict(os.environ):
        get_mp_context()
        multiprocessing.set_forkserver_preload(["vkfuse.dask", "pytest"])
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2, "memory_limit": "2GiB"}
        scheduler = {"dashboard_address": "127.0.0.1:0"}
        with (
            LocalCluster(n_workers=worker_count, scheduler_kwargs=scheduler, **options) as cluster,
            Client(cluster) as client,
        ):
            yield client


def daemon_pid():
    return vf.stats()["pid"]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not process_state(pid), "the process has gone")


def kill_daemon_once(marker):
    """From a task: kills the serving process of its worker's daemon, unless that has been done."""
    with contextlib.suppress(FileExistsError):
        marker.touch(exist_ok=False)
        kill(daemon_pid())
