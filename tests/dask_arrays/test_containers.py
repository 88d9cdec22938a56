"""Workers that share a machine's GPUs, but not its network."""

import asyncio
import ctypes
import os

import pytest
from support.clusters import daemon_pid, local_cluster

import vkfuse.dask

CLONE_NEWNET = 0x40000000


async def move_to_a_network_of_its_own(dask_worker):
    """The thread of the worker's event loop, that is. Its connections stay, and those that it needs are made first."""
    await asyncio.gather(*(dask_worker.scheduler.identity() for _ in range(4)))
    return ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0 and os.readlink("/proc/thread-self/ns/net")


def test_workers_in_separate_network_namespaces_are_spread_over_the_daemons(start_daemon):
    daemons = [start_daemon("cpu") for _ in range(2)]
    with local_cluster(2) as client:
        if len(set(client.run(move_to_a_network_of_its_own).values())) < 2:
            pytest.skip("needs the right to make network namespaces")
        client.register_plugin(vkfuse.dask.Daemons(runtime_dirs=[each.runtime_dir for each in daemons]))
        assert sorted(client.run(daemon_pid).values()) == sorted(each.pid for each in daemons)
