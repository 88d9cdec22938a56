"""Sending chunks to whoever asks, and taking them in. The event loop never waits for the daemon."""

# mypy: allow-untyped-calls

import asyncio
from typing import Any

from distributed import Worker
from distributed.comm.addressing import get_address_host
from distributed.comm.core import Comm
from distributed.protocol.serialize import to_serialize
from distributed.worker_state_machine import GatherDepSuccessEvent, StateMachineEvent

from vkfuse._sharing.by_value import parked
from vkfuse.dask._chunks import LOST, Chunks
from vkfuse.dask._results import Ticket, converted, leaves_of, lent


class _Outgoing:
    """A connection for Dask's `get_data`, on which a chunk that turns out to be lost is missing, and no error."""

    def __init__(self, comm: Comm, chunks: Chunks, *, shares_daemon: bool) -> None:
        self._comm = comm
        self._chunks = chunks
        self._convert = lent if shares_daemon else parked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    def _pack(self, values: dict[Any, object]) -> dict[Any, object]:
        packed: dict[Any, object] = {}
        for key, value in values.items():
            try:
                packed[key] = to_serialize(converted(self._convert, value))
            except LOST:
                continue
        return packed

    async def write(self, message: dict[str, Any], **options: Any) -> Any:
        data, resident = message["data"], self._chunks.store.resident
        if values := {key: data.pop(key).data for key in list(data) if key in resident}:
            data |= await asyncio.to_thread(self._pack, values)
            self._chunks.give_up({key: value for key, value in values.items() if key not in data})
        return await self._comm.write(message, **options)


class Transfers:
    def __init__(self, worker: Worker, chunks: Chunks) -> None:
        self._worker = worker
        self._chunks = chunks
        self._get_data = worker.handlers["get_data"]
        self._gather_dep = worker.gather_dep
        self._shares_daemon: dict[str, bool] = {}

    async def _is_on_our_daemon(self, peer: str | None) -> bool:
        if peer is None or get_address_host(peer) != get_address_host(self._worker.address):
            return False
        if peer not in self._shares_daemon:
            try:
                theirs, ours = await self._worker.rpc(peer).vkfuse_daemon(), self._chunks.daemon()
            except OSError:  # the peer has gone, which Dask will find too
                return False
            if theirs is None or ours is None:
                return False
            self._shares_daemon[peer] = theirs == ours
        return self._shares_daemon[peer]

    async def get_data(
        self, comm: Comm, keys: list[Any], who: str | None = None, serializers: list[str] | None = None
    ) -> object:
        shares_daemon = not self._chunks.store.resident.keys().isdisjoint(keys) and await self._is_on_our_daemon(who)
        outgoing = _Outgoing(comm, self._chunks, shares_daemon=shares_daemon)
        return await self._get_data(outgoing, keys=keys, who=who, serializers=serializers)

    async def gather_dep(self, *args: Any, **options: Any) -> StateMachineEvent:
        event: StateMachineEvent = await self._gather_dep(*args, **options)
        if isinstance(event, GatherDepSuccessEvent):
            for key, value in event.data.items():
                if leaves_of(value, Ticket):
                    event.data[key] = await asyncio.to_thread(converted, Ticket.redeem, value, Ticket)
        return event
