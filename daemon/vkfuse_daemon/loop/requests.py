"""Carrying out a client's requests, in order."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from vkfuse_daemon.execution.definitions import Definitions
from vkfuse_daemon.execution.runs import Runs, failure_of
from vkfuse_daemon.insight.figures import Figures
from vkfuse_daemon.loop.scheduler import IDLE, ClientSteps
from vkfuse_daemon.memory.eviction import Eviction
from vkfuse_daemon.memory.transfers import Transfers, complete
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Residency
from vkfuse_daemon.sharing.names import Names
from vkfuse_daemon.sharing.tickets import Tickets
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.counters import Counters
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Failure, Reply
from vkfuse_providers.spec import Steps
from vkfuse_settings import Settings

# The serial in the reply to a request that could not be decoded.
UNKNOWN_SERIAL = -1
_OWN_CORES = 3
_TRIM_AFTER_S = 5.0
# An idle daemon keeps this share of its plans.
_IDLE_SHARE = 1 / 16


class Requests:
    def __init__(
        self,
        providers: Providers,
        settings: Settings,
        clients: Mapping[bytes, Client],
        send: Callable[[bytes, Reply], None],
    ) -> None:
        self._providers = providers
        self._clients = clients
        self._send = send
        # What a client's arrays should stay well below.
        self.memory_limit = min(filter(None, (settings.memory_limit, settings.client_memory_limit)), default=None)
        self._cores = len(os.sched_getaffinity(0))
        self._counters = counters = Counters(groups_run=Counter({provider.name: 0 for provider in providers.all}))
        self._residency = residency = Residency(providers.main.name, settings.client_memory_limit)
        self._eviction = eviction = Eviction(providers, residency, counters)
        self._transfers = transfers = Transfers(providers, residency, eviction, counters)
        self._names = names = Names(settings.state_dir, transfers, residency, eviction, counters)
        self._tickets = Tickets(residency)
        self._figures = Figures(providers, clients, counters, self._holdings)
        self.stats = self._figures.stats
        # What had been done when the daemon was last seen idle, and when it will have been so for long enough.
        self._activity: tuple[int, ...] = ()
        self._trim_at = math.inf
        self._plans = definitions = Definitions(providers, counters)
        self._handlers: dict[type, Callable[[Client, Any], Steps]] = {
            messages.Define: definitions.define,
            messages.Forget: definitions.forget,
            messages.Explain: definitions.explain,
            messages.Upload: transfers.upload,
            messages.Read: transfers.read,
            messages.Release: transfers.release,
            messages.Run: Runs(providers, residency, eviction, counters, definitions).run,
            messages.Publish: names.publish,
            messages.Lookup: names.lookup,
            messages.Reclaim: names.reclaim,
            messages.Unpublish: names.unpublish,
            messages.Published: names.published,
            messages.Bequeath: self._bequeath,
            messages.Lend: self._lend,
            messages.Redeem: self._redeem,
            messages.Sync: self._sync,
            messages.Stats: self._stats,
            messages.Report: self._report,
        }

    @property
    def keeps_anything(self) -> bool:
        """Whether some array would be lost if the daemon left now that it has no clients."""
        return self._names.keeps_anything or bool(self._tickets)

    @property
    def has_spare_cores(self) -> bool:
        """Whether every client and the daemon could spin at once and still leave cores for ZeroMQ's threads."""
        return len(self._clients) + _OWN_CORES <= self._cores

    def serve(self, client: Client) -> ClientSteps:
        """Works through the client's queue, for ever. Every request that fails is answered."""
        requests, handlers, last_serial = client.requests, self._handlers, -1
        while True:
            while requests:
                raw = requests.popleft()
                client.queued_nbytes -= len(raw)
                try:
                    request = messages.decode_request(raw)
                except ProtocolError as error:
                    self._send(client.token, Reply(UNKNOWN_SERIAL, failure=Failure.of(error)))
                    continue
                if request.may_repeat and request.serial <= last_serial:
                    continue
                last_serial, failure = request.serial, None
                self._counters.requests += 1
                for command in request.commands:
                    try:
                        yield from handlers[type(command)](client, command)
                    except Exception as error:  # noqa: BLE001 - the request boundary
                        failure = failure or failure_of(error)
                if request.wants_reply or failure is not None:
                    if client.uploading is not None and not client.uploading.done():
                        yield client.uploading
                    reply = Reply(request.serial, client.answer, failure, client.warnings, self.has_spare_cores)
                    self._send(client.token, reply)
                    client.warnings = ()
                client.answer = None
                if requests:
                    yield None
            yield IDLE

    def _sync(self, _client: Client, _command: messages.Sync) -> Steps:
        yield self._providers.main.finish()

    def _stats(self, client: Client, _command: messages.Stats) -> Steps:
        yield self._providers.main.finish()
        client.answer = self.stats()

    def _report(self, client: Client, command: messages.Report) -> Steps:
        yield self._providers.main.finish()
        client.answer = self._figures.report(client, wants_spans=command.wants_spans)

    def _holdings(self) -> dict[str, int]:
        return {
            "arrays": self._residency.arrays,
            "resident_bytes": self._residency.resident_nbytes,
            **self._names.figures(),
            "tickets": len(self._tickets),
            "plans_cached": len(self._plans),
        }

    def _bequeath(self, client: Client, command: messages.Bequeath) -> Steps:
        child = self._clients.get(command.token)
        if child is None or child.uid != client.uid:
            raise ProtocolError("no client of this user has the child's token")
        self._residency.bequeath(client.account, child.account)
        return ()

    def _lend(self, client: Client, command: messages.Lend) -> Steps:
        self._eviction.free(self._tickets.expire(now := time.monotonic()))
        client.answer = self._tickets.lend(client.account, complete(client, command.array), now)
        return ()

    def _redeem(self, client: Client, command: messages.Redeem) -> Steps:
        is_found = self._tickets.redeem(client.account, command.ticket, command.array, command.slot)
        client.answer = {"is_lost": not is_found}
        return ()

    def drop(self, client: Client) -> None:
        self._transfers.drop(client)
        self._figures.retire(client)

    def tend(self, now: float) -> float:
        """Housekeeping, for when no client has work. Returns the seconds until more is due, which may be infinite."""
        self._eviction.free(self._tickets.expire(now))
        counters = self._counters
        # Asking for figures is no activity, or watching the pools would keep them from shrinking.
        moved_nbytes = counters.uploaded_bytes + counters.downloaded_bytes
        activity = counters.plans_run, counters.plans_received, moved_nbytes, self._residency.arrays
        if activity != self._activity:
            self._activity, self._trim_at = activity, now + _TRIM_AFTER_S
        elif now >= self._trim_at:
            self._trim_at = math.inf
            self._eviction.drop_duplicates()
            self._plans.trim(_IDLE_SHARE)
            for provider in self._providers.all:
                provider.trim()
        return min(self._trim_at, self._tickets.next_expiry) - now

    def close(self) -> None:
        self._names.close()
