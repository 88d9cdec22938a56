"""The handler of each command, and the parts of the daemon that they share."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from vkfuse_daemon.execution.definitions import Definitions
from vkfuse_daemon.execution.idle_tuning import IdleTuning
from vkfuse_daemon.execution.replays import Replays
from vkfuse_daemon.insight.figures import Figures
from vkfuse_daemon.loop.spinning import Spinning
from vkfuse_daemon.memory.eviction import Eviction
from vkfuse_daemon.memory.transfers import Transfers, complete
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Residency
from vkfuse_daemon.sharing.lapses import LINGER_S, Lapses
from vkfuse_daemon.sharing.names import Names
from vkfuse_daemon.sharing.tickets import Tickets
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.counters import Counters
from vkfuse_daemon.state.lane import Lane
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.wire import messages
from vkfuse_providers.spec import Steps
from vkfuse_settings import Settings

_TRIM_AFTER_S = 5.0
# An idle daemon keeps this share of its plans.
_IDLE_SHARE = 1 / 16


class Requests:
    def __init__(self, providers: Providers, settings: Settings, clients: Mapping[bytes, Client]) -> None:
        self._providers = providers
        self._clients = clients
        self.spinning = Spinning()
        # What a client's arrays should stay well below.
        self.memory_limit = min(filter(None, (settings.memory_limit, settings.client_memory_limit)), default=None)
        self.counters = counters = Counters(groups_run=Counter({provider.name: 0 for provider in providers.all}))
        self._residency = residency = Residency(providers.main.name, settings.client_memory_limit)
        self._eviction = eviction = Eviction(providers, residency, counters)
        self._transfers = transfers = Transfers(providers, residency, eviction, counters)
        lapses = Lapses(min(LINGER_S, settings.idle_timeout_s or LINGER_S))
        self._names = names = Names(settings.state_dir, transfers, residency, eviction, counters, lapses)
        self._tickets = Tickets(residency)
        self._figures = Figures(providers, clients, counters, self._holdings)
        self.stats = self._figures.stats
        # What had been done when the daemon was last seen idle, and when it will have been so for long enough.
        self._activity: tuple[int, ...] = ()
        self._trim_at = math.inf
        self._plans = definitions = Definitions(providers, counters)
        self.tuning = IdleTuning(providers.main, definitions.all, clients)
        replays = Replays(providers, residency, eviction, transfers, counters, definitions)
        self.foresight = replays.foresight
        self.handlers: dict[type, Callable[[Lane, Any], Steps]] = {
            messages.Define: definitions.define,
            messages.Forget: definitions.forget,
            messages.Explain: definitions.explain,
            messages.Upload: transfers.upload,
            messages.Read: transfers.read,
            messages.Collect: transfers.collect,
            messages.Release: transfers.release,
            messages.Run: replays.run,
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

    def _sync(self, _lane: Lane, _command: messages.Sync) -> Steps:
        yield self._providers.main.finish()

    def _stats(self, lane: Lane, _command: messages.Stats) -> Steps:
        yield self._providers.main.finish()
        lane.answer = self.stats()

    def _report(self, lane: Lane, command: messages.Report) -> Steps:
        yield self._providers.main.finish()
        report = self._figures.report(lane.client, wants_spans=command.wants_spans)
        lane.answer = report | {"models": self._names.models(lane.client.uid)}

    def _holdings(self) -> dict[str, int]:
        return {
            "arrays": self._residency.arrays,
            "resident_bytes": self._residency.resident_nbytes,
            **self._names.figures(),
            "tickets": len(self._tickets),
            "plans_cached": len(self._plans),
        }

    def _bequeath(self, lane: Lane, command: messages.Bequeath) -> Steps:
        child = self._clients.get(command.token)
        if child is None or child.uid != lane.client.uid:
            raise ProtocolError("no client of this user has the child's token")
        self._residency.bequeath(lane.account, child.account)
        return ()

    def _lend(self, lane: Lane, command: messages.Lend) -> Steps:
        self._eviction.free(self._tickets.expire(now := time.monotonic()))
        lane.answer = self._tickets.lend(lane.account, complete(lane, command.array), now, command.is_brief)
        return ()

    def _redeem(self, lane: Lane, command: messages.Redeem) -> Steps:
        is_found = self._tickets.redeem(lane.account, command.ticket, command.array, command.slot)
        lane.answer = {"is_lost": not is_found}
        return ()

    def drop(self, client: Client) -> None:
        for habit in client.habits.values():
            habit.end()
        self._eviction.free(self._tickets.drop_lender(client.account))
        self._transfers.drop(client)
        self._figures.retire(client)

    def tend(self, now: float) -> float:
        """Housekeeping, for when no client has work. Returns the seconds until more is due, which may be infinite."""
        self._eviction.free(self._tickets.expire(now))
        look_at = self._names.expire(now)
        counters = self.counters
        # Asking for figures is no activity, or watching the pools would keep them from shrinking.
        moved_nbytes = counters.uploaded_bytes + counters.downloaded_bytes
        activity = counters.plans_run, counters.plans_received, moved_nbytes, self._residency.arrays
        if activity != self._activity:
            self._activity, self._trim_at = activity, now + _TRIM_AFTER_S
            self.tuning.note_work(now)
        elif self.tuning.is_under_way:
            self._trim_at = now + _TRIM_AFTER_S
        elif now >= self._trim_at:
            self._trim_at = math.inf
            self._eviction.drop_duplicates()
            self._plans.trim(_IDLE_SHARE)
            for client in self._clients.values():
                for habit in client.habits.values():
                    habit.trim(_IDLE_SHARE)
            for provider in self._providers.all:
                provider.trim()
        return min(self._trim_at, self._tickets.next_expiry, look_at, self.tuning.advance(now)) - now

    def close(self) -> None:
        self._names.close()
