"""Carrying out a client's requests, in order."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from typing import Any

from vkfuse_daemon.arrays import Arrays
from vkfuse_daemon.client import Client
from vkfuse_daemon.counters import Counters
from vkfuse_daemon.placement import PlanCache
from vkfuse_daemon.plugins import Providers
from vkfuse_daemon.runs import Runs, failure_of
from vkfuse_plan import messages
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.messages import Answer, Command, Failure, Reply, Span
from vkfuse_providers.spec import HostBytes, Steps

# The serial in the reply to a request that could not be decoded.
UNKNOWN_SERIAL = -1


class Commands:
    def __init__(
        self, providers: Providers, clients: Mapping[bytes, Client], send: Callable[[bytes, Reply], None]
    ) -> None:
        self._providers = providers
        self._clients = clients
        self._send = send
        self._counters = Counters(groups_run=Counter({provider.name: 0 for provider in providers.all}))
        self._arrays = Arrays(providers, self._counters)
        self._runs = Runs(self._arrays, self._counters)
        self._plans = PlanCache(providers)

    def serve(self, client: Client) -> Steps:
        """Works through the client's queue until it is empty. Every request that fails is answered."""
        while client.requests:
            raw = client.requests.popleft()
            client.queued_nbytes -= len(raw)
            try:
                request = messages.decode_request(raw)
            except ProtocolError as error:
                self._send(client.token, Reply(UNKNOWN_SERIAL, failure=Failure.of(error)))
                continue
            answer, failure = None, None
            for command in request.commands:
                try:
                    answer = yield from self._carry_out(client, command)
                except Exception as error:  # noqa: BLE001 - the request boundary
                    failure = failure or failure_of(error)
            if request.wants_reply or failure is not None:
                if client.uploading is not None and not client.uploading.done():
                    yield client.uploading
                client.uploading = None
                self._send(client.token, Reply(request.serial, answer, failure, tuple(client.warnings)))
                client.warnings.clear()

    def _carry_out(self, client: Client, command: Command) -> Generator[Future[Any] | None, None, Answer]:
        match command:
            case messages.Run():
                yield from self._runs.run(client, command)
            case messages.Release():
                self._arrays.release(client, command.arrays)
            case messages.Upload():
                yield from self._arrays.upload(client, command)
            case messages.Read():
                into = command.into
                out = (
                    client.segments.bytes_at(into) if isinstance(into, Span) else HostBytes(memoryview(bytearray(into)))
                )
                yield from self._arrays.read(self._arrays.complete(client, command.array), command.start, out)
                return None if isinstance(into, Span) else bytes(out.bytes)
            case messages.Define():
                yield from self._define(client, command)
            case messages.Sync():
                yield self._providers.main.finish()
            case messages.Stats():
                yield self._providers.main.finish()
                return self.stats()
            case messages.Explain():
                placed = client.plans.get(
                    command.plan_id, Failure("ProtocolError", f"no plan has id {command.plan_id}")
                )
                if isinstance(placed, Failure):
                    raise placed.exception()
                return placed.explain()
            case messages.Bequeath():
                if command.token not in self._clients:
                    raise ProtocolError("no client has the heir's token")
                self._arrays.residency.bequeath(client.token, command.token)
        return None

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
