"""Carrying out a client's requests, in order."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from vkfuse_daemon.arrays import Arrays
from vkfuse_daemon.client import Client
from vkfuse_daemon.counters import Counters
from vkfuse_daemon.placement import PlanCache
from vkfuse_daemon.plugins import Providers
from vkfuse_daemon.runs import Runs, failure_of
from vkfuse_daemon.scheduler import IDLE, ClientSteps
from vkfuse_plan import messages
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.messages import Failure, Reply
from vkfuse_providers.spec import Steps
from vkfuse_settings import Settings

# The serial in the reply to a request that could not be decoded.
UNKNOWN_SERIAL = -1
_OWN_CORES = 3


class Commands:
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
        self._cores = len(os.sched_getaffinity(0))
        self._counters = Counters(groups_run=Counter({provider.name: 0 for provider in providers.all}))
        self._arrays = Arrays(providers, self._counters)
        self._runs = Runs(self._arrays, self._counters)
        self._plans = PlanCache(providers)
        self._handlers: dict[type, Callable[[Client, Any], Steps]] = {
            messages.Define: self._define,
            messages.Upload: self._arrays.upload,
            messages.Run: self._runs.run,
            messages.Read: self._arrays.read,
            messages.Release: self._arrays.release,
            messages.Bequeath: self._bequeath,
            messages.Sync: self._sync,
            messages.Stats: self._stats,
            messages.Explain: self._explain,
        }

    @property
    def has_spare_cores(self) -> bool:
        """Whether every client and the daemon could spin at once and still leave cores for ZeroMQ's threads."""
        return len(self._clients) + _OWN_CORES <= self._cores

    def serve(self, client: Client) -> ClientSteps:
        """Works through the client's queue, for ever. Every request that fails is answered."""
        requests, handlers, last_serial = client.requests, self._handlers, None
        while True:
            while requests:
                raw = requests.popleft()
                client.queued_nbytes -= len(raw)
                try:
                    request = messages.decode_request(raw)
                except ProtocolError as error:
                    self._send(client.token, Reply(UNKNOWN_SERIAL, failure=Failure.of(error)))
                    continue
                if request.is_repeat and request.serial == last_serial:
                    continue
                last_serial, failure = request.serial, None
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

    def _explain(self, client: Client, command: messages.Explain) -> Steps:
        placed = client.plans.get(command.plan_id, Failure("ProtocolError", f"no plan has id {command.plan_id}"))
        if isinstance(placed, Failure):
            raise placed.exception()
        client.answer = placed.explain()
        return ()

    def _bequeath(self, client: Client, command: messages.Bequeath) -> Steps:
        if command.token not in self._clients:
            raise ProtocolError("no client has the heir's token")
        self._arrays.residency.bequeath(client.token, command.token)
        return ()

    def _define(self, client: Client, command: messages.Define) -> Steps:
        self._counters.plans_received += 1
        try:
            if (placed := self._plans.get(command.plan)) is None:
                placed = self._plans.decode(command.plan)
                yield from placed.prepare()
                self._plans.add(command.plan, placed)
            client.plans[command.plan_id] = placed
        except Exception as error:
            client.plans[command.plan_id] = Failure.of(error)  # for the runs that are already on their way
            raise

    def drop(self, client: Client) -> None:
        self._arrays.drop(client)

    def stats(self) -> dict[str, Any]:
        main, residency = self._providers.main, self._arrays.residency
        counted = Counter({"kernels_compiled": 0})
        for provider in self._providers.all:
            counted.update(provider.counters())
        return {
            "pid": os.getpid(),
            "provider": main.name,
            "device": main.device,
            "reason": self._providers.reason,
            "clients": len(self._clients),
            "arrays": residency.arrays,
            "resident_bytes": residency.resident_nbytes,
            **{name: dict(value) if isinstance(value, dict) else value for name, value in vars(self._counters).items()},
            **counted,
        }
