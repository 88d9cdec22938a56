"""Numbering the workers that share GPUs. The scheduler does it: workers in containers may share no socket or folder."""

import glob
import itertools
import pickle
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Worker

from vkfuse.dask._placement import boot_id
from vkfuse_plan.errors import Error


class _Seats(SchedulerPlugin):
    name = "vkfuse-seats"

    def __init__(self) -> None:
        # For each worker, its GPUs and its number among those that have them.
        self._seats: dict[str, tuple[str, int]] = {}

    def take(self, worker: str, gpus: str) -> int:
        taken = set(self._seats.values())
        free = next(seat for seat in zip(itertools.repeat(gpus), itertools.count()) if seat not in taken)
        return self._seats.setdefault(worker, free)[1]

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._seats.pop(worker, None)


def _take_on_scheduler(worker: str, gpus: str, dask_scheduler: Scheduler) -> int:
    if not isinstance(seats := dask_scheduler.plugins.get(_Seats.name), _Seats):
        dask_scheduler.add_plugin(seats := _Seats())
    return seats.take(worker, gpus)


async def take_seat(worker: Worker) -> int:
    """The lowest number that no other worker with the same GPUs has, so a restarted worker fills the gap."""
    gpus = " ".join([boot_id(), *sorted(glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/dri/renderD*"))])
    arguments = worker.contact_address or worker.address, gpus
    reply = await worker.scheduler.run_function(function=pickle.dumps(_take_on_scheduler), args=pickle.dumps(arguments))
    if reply["status"] != "OK":
        raise Error(f"Daemons: the scheduler gave this worker no daemon: {reply['exception_text']}")
    return int(reply["result"])
