"""The worker plugin: gives a worker its daemon, and puts vkfuse between it and its tasks, results and peers."""

import asyncio
import contextlib
import operator
import os
from collections.abc import MutableMapping, Sequence
from typing import Any

from distributed import Status, Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from vkfuse._client.session import session
from vkfuse._functions.control import sync
from vkfuse.dask import _placement, _shards
from vkfuse.dask._chunks import Chunks
from vkfuse.dask._seats import take_seat
from vkfuse.dask._store import Store
from vkfuse.dask._tasks import Tasks
from vkfuse.dask._transfers import Transfers
from vkfuse_settings import load_settings

_WATCH_MS = 500


def _put(undo: contextlib.ExitStack, table: MutableMapping[str, Any], name: str, value: object) -> None:
    if name in table:
        undo.callback(table.__setitem__, name, table[name])
    else:
        undo.callback(table.pop, name, None)
    table[name] = value


def _shares_its_process(worker: Worker) -> bool:
    """With the client or another worker. A process has one daemon."""
    others = [each for each in Worker._instances if each is not worker and each.status != Status.closed]
    return worker.nanny is None and (worker.address.startswith("inproc") or bool(others))


class Daemons(WorkerPlugin):
    """`client.register_plugin(Daemons())` spreads each machine's workers over its GPUs, one daemon for each.

    `devices` limits that to some Vulkan devices, by index. `runtime_dirs` names the daemons instead.
    """

    name = "vkfuse"

    def __init__(
        self, *, devices: Sequence[int] | None = None, runtime_dirs: Sequence[str | os.PathLike[str]] | None = None
    ) -> None:
        if devices is not None and runtime_dirs is not None:
            raise ValueError(f"Daemons: give devices or runtime_dirs, not both: {devices!r} and {runtime_dirs!r}")
        for name, given in (("devices", devices), ("runtime_dirs", runtime_dirs)):
            if given is not None and (isinstance(given, str | int | os.PathLike) or len(given) == 0):
                raise ValueError(f"Daemons: {name} must be a list with at least one item, not {given!r}")
        self._devices = None if devices is None else list(map(operator.index, devices))
        self._runtime_dirs = None if runtime_dirs is None else [os.fspath(each) for each in runtime_dirs]

    async def setup(self, worker: Worker) -> None:
        self._undo = undo = contextlib.ExitStack()
        before = load_settings()
        choices = await asyncio.to_thread(_placement.choices, before, self._runtime_dirs, self._devices)
        if len(choices) > 1 and _shares_its_process(worker):
            raise ValueError(f"Daemons: {len(choices)} daemons need workers that are processes: use processes=True")
        seat = await take_seat(worker) if len(choices) > 1 else 0
        choice = await asyncio.to_thread(_placement.as_it_runs, before, choices[seat % len(choices)])
        for name, value in choice.items():
            if os.environ.get(name) != value:
                _put(undo, os.environ, name, value)
        settings = load_settings()
        self._has_moved = settings.runtime_dir != before.runtime_dir
        if self._has_moved:
            await asyncio.to_thread(session.close)

        worker.memory_manager.data = worker.state.data = store = Store(worker.data)
        self._chunks = chunks = Chunks(worker, store, settings)
        transfers = Transfers(worker, chunks)
        _put(undo, vars(worker), "execute", Tasks(worker, chunks).execute)
        _put(undo, vars(worker), "gather_dep", transfers.gather_dep)
        if (shuffle := worker.plugins.get("shuffle")) is not None:
            for name, wrapper in _shards.wrappers(shuffle).items():
                _put(undo, vars(shuffle), name, wrapper)
        for name, handler in (chunks.handlers | {"get_data": transfers.get_data}).items():
            _put(undo, worker.handlers, name, handler)
        watch = PeriodicCallback(chunks.watch, _WATCH_MS)
        _put(undo, worker.periodic_callbacks, self.name, watch)
        watch.start()
        undo.callback(watch.stop)
        # Last, since Dask lets a worker that joins later go on after an error here. Its first task then retires it.
        await asyncio.to_thread(sync)

    async def teardown(self, worker: Worker) -> None:
        self._undo.close()
        if isinstance(store := worker.data, Store) and worker.status not in (Status.closing, Status.closed):
            if self._has_moved:
                await self._chunks.evict(list(store.resident))
                await asyncio.to_thread(session.close)
            store.host.update(store.resident)
            worker.memory_manager.data = worker.state.data = store.host
