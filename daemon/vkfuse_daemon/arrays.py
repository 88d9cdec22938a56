"""Moving arrays' bytes: from a client, to a client, and between providers."""

import functools
from collections.abc import Iterable
from typing import Any

from vkfuse_daemon.client import Client
from vkfuse_daemon.counters import Counters
from vkfuse_daemon.plugins import Providers
from vkfuse_daemon.residency import Free, Residency, Resident
from vkfuse_plan import messages
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.limits import CHUNK_NBYTES
from vkfuse_plan.messages import Failure, Span
from vkfuse_plan.plan import Slot
from vkfuse_providers.spec import Declined, HostBytes, Provider, SharedMemory, Steps


class Arrays:
    def __init__(self, providers: Providers, counters: Counters) -> None:
        self.residency = Residency()
        self._providers = providers
        self._by_name = {provider.name: provider for provider in providers.all}
        self._counters = counters
        self._home = functools.lru_cache(1024)(self._choose_home)

    def free(self, freed: Iterable[Free]) -> None:
        for name, buffer in freed:
            self._by_name[name].free(buffer)

    def complete(self, client: Client, array_id: int) -> Resident:
        array = self.residency.get(client.token, array_id)
        if array.missing_nbytes:
            raise ProtocolError(f"array {array_id} is not fully uploaded")
        return array

    def _choose_home(self, slot: Slot) -> Provider[Any]:
        try:
            self._providers.main.check_array(slot)
        except Declined:
            return self._providers.host
        return self._providers.main

    def upload(self, client: Client, command: messages.Upload) -> Steps:
        data = command.data
        nbytes = data.nbytes if isinstance(data, Span) else len(data)
        if command.start == 0:
            array = Resident(command.slot)
            array.missing_nbytes = array.nbytes
        else:
            array = self.residency.get(client.token, command.array)
        if command.start != array.nbytes - array.missing_nbytes or nbytes > array.missing_nbytes:
            raise ProtocolError(f"{nbytes} bytes at {command.start} do not continue array {command.array}")
        host = client.segments.bytes_at(data) if isinstance(data, Span) else HostBytes(memoryview(data))
        if command.start == 0:
            self.residency.add(client.token, command.array, array)
        try:
            if array.failure is None:
                provider = self._home(array.slot)
                if command.start == 0:
                    array.copies[provider.name] = provider.allocate(array.nbytes)
                yield from provider.upload(array.copies[provider.name], command.start, host)
                if host.segment is not None:
                    client.uploading = provider.keeps_reading(host.segment) or client.uploading
                self._counters.uploaded_bytes += nbytes
        except Exception as error:  # noqa: BLE001 - the read that needs the array raises it
            self.free(self.residency.fail(array, Failure.of(error)))
        array.missing_nbytes -= nbytes

    def read(self, client: Client, command: messages.Read) -> Steps:
        array, into, start = self.complete(client, command.array), command.into, command.start
        if array.failure is not None:
            raise array.failure.exception()
        out = client.segments.bytes_at(into) if isinstance(into, Span) else HostBytes(memoryview(bytearray(into)))
        if start + len(out.bytes) > array.nbytes:
            raise ProtocolError(f"{len(out.bytes)} bytes at {start} lie outside an array of {array.nbytes}")
        host = self._providers.host
        provider = host if host.name in array.copies else self._providers.main
        yield from provider.download(array.copies[provider.name], start, out)
        self._counters.downloaded_bytes += len(out.bytes)
        if out.segment is None:
            client.answer = bytes(out.bytes)

    def release(self, client: Client, command: messages.Release) -> Steps:
        for each in command.arrays:
            if freed := self.residency.release(client.token, each):
                self.free(freed)
            elif (segment := client.segments.release(each)) is not None:
                self._forget(segment)
        return ()

    def drop(self, client: Client) -> None:
        self.free(self.residency.drop_client(client.token))
        for segment in client.segments.all:
            self._forget(segment)

    def _forget(self, segment: SharedMemory) -> None:
        for provider in self._providers.all:
            provider.forget(segment)

    def migrate(self, array: Resident, target: Provider[Any]) -> Steps:
        """Give `array` a copy on `target`, beside the one it has."""
        name, source = next(iter(array.copies.items()))
        nbytes = array.nbytes
        buffer = target.allocate(nbytes)
        try:
            chunk = memoryview(bytearray(min(nbytes, CHUNK_NBYTES)))
            for start in range(0, nbytes, CHUNK_NBYTES):
                part = HostBytes(chunk[: nbytes - start])
                yield from self._by_name[name].download(source, start, part)
                yield from target.upload(buffer, start, part)
            self._counters.migrated_bytes += nbytes
            array.copies.setdefault(target.name, buffer)  # another holder may have been quicker
        finally:
            if array.copies.get(target.name) is not buffer:
                target.free(buffer)
