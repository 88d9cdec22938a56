"""A worker's resident chunks: giving up those that are lost, and taking some out of a daemon that is full."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any

from dask.sizeof import sizeof
from dask.typing import Key
from distributed import Worker
from distributed.metrics import time
from distributed.worker_state_machine import FreeKeysEvent

from vkfuse._client.lease import Handle
from vkfuse._client.session import session
from vkfuse._core.runs import stored
from vkfuse._functions.control import sync
from vkfuse._sharing.by_value import parked
from vkfuse.dask import _placement
from vkfuse.dask._results import converted, leaves_of, needs_daemon
from vkfuse.dask._store import Store
from vkfuse_plan.errors import ArrayLost, DaemonLost
from vkfuse_settings import Settings

log = logging.getLogger("vkfuse.dask")

LOST = (ArrayLost, DaemonLost)
# A running task may itself be waiting for the one that needs room.
_WAIT_S = 10


def _is_lost(value: object) -> bool:
    handles = [stored(each.node).attr for each in leaves_of(value) if needs_daemon(each)]
    return any(type(each) is Handle and each.lease is not session.current_lease() for each in handles)


class Chunks:
    def __init__(self, worker: Worker, store: Store, settings: Settings) -> None:
        self._worker = worker
        self._settings = settings
        self.store = store
        # For each running task, whether it ended without a setback.
        self.running: set[asyncio.Future[bool]] = set()
        # For other workers to call.
        self.handlers: dict[str, Callable[..., Any]] = {
            "vkfuse_daemon": self.daemon,
            "vkfuse_make_room": self._make_room,
        }

    def daemon(self) -> str | None:
        """The identity of this worker's daemon, or None if none runs."""
        return _placement.identity(self._settings) if _placement.is_listening(self._settings) else None

    def give_up(self, lost: dict[Key, object]) -> None:
        """The scheduler then does as for the data of a worker that has died: it uses a replica, or recomputes."""
        if keys := [key for key, value in lost.items() if self.store.resident.get(key) is value]:
            log.warning("%s lost %d chunks with its daemon", self._worker.address, len(keys))
            self._worker.handle_stimulus(FreeKeysEvent(keys=keys, stimulus_id=f"vkfuse-lost-{time()}"))

    async def give_up_lost(self) -> None:
        held = dict(self.store.resident)
        self.give_up(await asyncio.to_thread(lambda: {key: value for key, value in held.items() if _is_lost(value)}))

    async def watch(self) -> None:
        """So that persisted chunks come back before anyone asks. A daemon that is lost takes the oldest too."""
        oldest = next(iter(self.store.resident.values()), None)
        if oldest is not None and await asyncio.to_thread(_is_lost, oldest):
            await self.give_up_lost()

    async def evict(self, keys: Iterable[Key]) -> None:
        """Move chunks to the worker's memory, from where Dask may spill them to disk."""
        for key in keys:
            if (value := self.store.resident.get(key)) is None:
                continue
            try:
                copy = await asyncio.to_thread(converted, parked, value)
            except LOST:
                self.give_up({key: value})
            else:
                if self.store.resident.get(key) is value:
                    self.store[key] = copy

    async def _make_room(self, daemon: str) -> bool:
        """If that is this worker's daemon, evict the older half of the idle chunks, or wait for the running tasks.

        Returns whether that has changed anything. A task that found no room itself has not, or none would ever fail.
        """
        if daemon != self.daemon():
            return False
        in_use = {each.key for task in self._worker.state.all_running_tasks for each in task.dependencies}
        idle = {key: sizeof(value) for key, value in self.store.resident.items() if key not in in_use}
        keys, wanted_nbytes = [], sum(idle.values()) / 2
        for key, nbytes in idle.items():
            if wanted_nbytes > 0:
                keys.append(key)
                wanted_nbytes -= nbytes
        await self.evict(keys)
        ended = (await asyncio.wait(self.running, timeout=_WAIT_S))[0] if self.running and not keys else ()
        await asyncio.to_thread(sync)  # the releases travel with it
        return bool(keys) or any(each.result() for each in ended)

    async def _ask_all(self, **message: object) -> list[object]:
        answers = await self._worker.scheduler.broadcast(msg=message, on_error="ignore")
        return list(answers.values())

    async def make_room(self) -> bool:
        """Have all workers of this daemon evict. Whether another attempt may fare better."""
        return any(await self._ask_all(op="vkfuse_make_room", daemon=self.daemon()))

    async def any_daemon_runs(self) -> bool:
        return any(await self._ask_all(op="vkfuse_daemon"))
