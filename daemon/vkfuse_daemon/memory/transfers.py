"""Moving arrays' bytes from and to clients."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from vkfuse_daemon.memory.eviction import Eviction
from vkfuse_daemon.memory.verdicts import is_sound, require_sound
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Residency, Resident
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.counters import Counters
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Work, side_by_side
from vkfuse_plan.errors import OutOfMemory, ProtocolError
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Failure, Span
from vkfuse_providers.spec import Declined, HostBytes, Provider, SharedMemory, Steps
from vkfuse_providers.spec.provider import check_slot

# An array starts on the host if a plan that loads it and applies this many steps in all would stay there.
_FEWEST_STEPS = 4


def complete(lane: Lane, array_id: int) -> Resident:
    array = lane.account.arrays.get(array_id) or Residency.get(lane.account, array_id)
    if array.missing_nbytes:
        raise ProtocolError(f"array {array_id} is not fully uploaded")
    return array


class Transfers:
    def __init__(self, providers: Providers, residency: Residency, eviction: Eviction, counters: Counters) -> None:
        self._providers = providers
        self._residency = residency
        self._eviction = eviction
        self._counters = counters
        self._home = functools.lru_cache(1024)(self._choose_home)
        self._time = counters.timeline.add
        # No client can name these.
        self._own_ids = itertools.count(messages.GIVEN - 1, -1)

    def _choose_home(self, slot: Slot) -> Provider[Any]:
        if _FEWEST_STEPS * slot.size < self._providers.small_work:
            return self._providers.host
        try:
            check_slot(self._providers.main, slot)
        except Declined:
            return self._providers.host
        return self._providers.main

    def _allocate(self, array: Resident, provider: Provider[Any]) -> Work[Provider[Any]]:
        self._residency.place(array, provider.name, provider.allocate(array.nbytes))
        yield from ()
        return provider

    def _house(self, lane: Lane, array: Resident) -> Work[Provider[Any]]:
        """Memory for a new array that found none at once. It waits on the host rather than push others there."""
        main, host, eviction = self._providers.main, self._providers.host, self._eviction
        try:
            with contextlib.suppress(OutOfMemory):
                return (yield from self._allocate(array, host))
            yield from eviction.make_host_room(array.nbytes)
            return (yield from self._allocate(array, host))
        except OutOfMemory as error:
            if main is not host and array.nbytes <= main.capacity_nbytes:
                with contextlib.suppress(OutOfMemory, Declined):
                    check_slot(main, array.slot)
                    return (yield from eviction.make_for(lane, lambda: self._allocate(array, main), array.nbytes))
            raise error from None

    def write(self, lane: Lane, array: Resident, start: int, data: HostBytes) -> Work[None]:
        """The next part of a new array."""
        residency, eviction, main, host = self._residency, self._eviction, self._providers.main, self._providers.host
        while eviction.exclusive_use is not None or array.moving is not None:
            yield eviction.exclusive_use or array.moving
        if start == 0:
            provider = self._home(array.slot)
            try:
                residency.place(array, provider.name, provider.allocate(array.nbytes))
            except OutOfMemory:
                provider = yield from self._house(lane, array)
        else:
            if len(array.copies) == 2:  # it was about to be spilled
                eviction.free([residency.displace(array, main.name)])
            provider = host if host.name in array.copies else main
        mark = lane.mark()
        residency.pin(lane, provider.name, (array,))
        try:
            yield from provider.upload(array.copies[provider.name], start, data)
        finally:
            residency.unpin(lane)
        self._time(lane, "upload", mark)
        if data.segment is not None:
            lane.client.uploading = provider.keeps_reading(data.segment) or lane.client.uploading

    def fetch(self, lane: Lane, array: Resident, start: int, out: HostBytes) -> Work[None]:
        residency, host = self._residency, self._providers.host
        while self._eviction.exclusive_use is not None and host.name not in array.copies:
            yield self._eviction.exclusive_use
        provider = host if host.name in array.copies else self._providers.main
        mark = lane.mark()
        residency.pin(lane, provider.name, (array,))
        try:
            yield from provider.download(array.copies[provider.name], start, out)
        finally:
            residency.unpin(lane)
        self._time(lane, "download", mark)

    def fetch_all(self, lane: Lane, parts: Sequence[tuple[Resident, int, HostBytes]]) -> Work[None]:
        """`fetch` for many. Those on the device share submissions."""
        main, host = self._providers.main, self._providers.host

        def download(array: Resident, start: int, out: HostBytes) -> Work[None]:
            yield from main.download(array.copies[main.name], start, out)

        yield from self._eviction.wait_for_device()
        on_host = [part for part in parts if host.name in part[0].copies]
        if on_device := [part for part in parts if host.name not in part[0].copies]:
            mark = lane.mark()
            self._residency.pin(lane, main.name, [array for array, _, _ in on_device])
            try:
                yield from side_by_side(download(*part) for part in on_device)
            finally:
                self._residency.unpin(lane)
            self._time(lane, "download", mark)
        for part in on_host:
            yield from self.fetch(lane, *part)
            yield None

    def upload(self, lane: Lane, command: messages.Upload) -> Steps:
        data, start, account, residency = command.data, command.start, lane.account, self._residency
        nbytes = data.nbytes if isinstance(data, Span) else len(data)
        if start == 0:
            array = Resident(command.slot)
            array.missing_nbytes = array.nbytes
        else:
            array = residency.get(account, command.array)
        if (start and start != array.slot.nbytes - array.missing_nbytes) or nbytes > array.missing_nbytes:
            raise ProtocolError(f"{nbytes} bytes at {start} do not continue array {command.array}")
        host = lane.client.segments.bytes_at(data) if isinstance(data, Span) else HostBytes(memoryview(data))
        if start == 0:
            try:
                if residency.has_limit:
                    residency.check_room(account, array.nbytes)
            except OutOfMemory as error:
                array.failure, array.nbytes = Failure.of(error), 0
            residency.add(account, command.array, array)
        array.missing_nbytes -= nbytes
        if array.failure is None:
            try:
                yield from self.write(lane, array, start, host)
            except Exception as error:  # noqa: BLE001 - the read that needs the array raises it
                self._eviction.free(residency.fail(account, command.array, Failure.of(error)))
            else:
                self._counters.uploaded_bytes += nbytes
                lane.client.uploaded_nbytes += nbytes

    def with_given(self, lane: Lane, command: messages.Run, run: Callable[[messages.Run], Steps]) -> Steps:
        """Uploads the arrays that a run has brought, has it `run` on those, and releases them."""
        if command.inputs.count(messages.GIVEN) != len(command.given):
            raise ProtocolError(f"a run brings {len(command.given)} arrays, and has another number of places for them")
        ids = list(itertools.islice(self._own_ids, len(command.given)))
        try:
            for array_id, each in zip(ids, command.given, strict=True):
                if each.nbytes != each.slot.nbytes:
                    raise ProtocolError(f"a run brings {each.nbytes} bytes for an array of {each.slot.nbytes}")
                yield from self.upload(lane, messages.Upload(array_id, each.slot, 0, each.data))
            unused = iter(ids)
            inputs = [next(unused) if each == messages.GIVEN else each for each in command.inputs]
            yield from run(replace(command, inputs=inputs, given=[]))
        finally:
            self.release(lane, messages.Release(ids))

    def read(self, lane: Lane, command: messages.Read) -> Steps:
        array, into, start = complete(lane, command.array), command.into, command.start
        # A user's own array gets no values that may be wrong. Other reads share a submission with their checks.
        if array.failure is not None or (array.verdicts and not isinstance(into, int) and into.segment is not None):
            yield from require_sound(array)
        out = HostBytes(memoryview(bytearray(into))) if isinstance(into, int) else lane.client.segments.bytes_at(into)
        nbytes = len(out.bytes)
        if start + nbytes > array.nbytes:
            raise ProtocolError(f"{nbytes} bytes at {start} lie outside an array of {array.nbytes}")
        yield from self.fetch(lane, array, start, out)
        if array.verdicts and not is_sound(array):
            yield from require_sound(array)
        self._counters.downloaded_bytes += nbytes
        lane.client.downloaded_nbytes += nbytes
        if out.segment is None:
            lane.answer = bytes(out.bytes)

    def collect(self, lane: Lane, command: messages.Collect) -> Steps:
        """They share a submission, with each other and with their checks."""
        parts, nbytes = [], 0
        for array_id, span in command.parts:
            if (array := complete(lane, array_id)).failure is not None:
                raise array.failure.exception()
            if span.nbytes > array.nbytes:
                raise ProtocolError(f"{span.nbytes} bytes at 0 lie outside an array of {array.nbytes}")
            parts.append((array, 0, lane.client.segments.bytes_at(span)))
            nbytes += span.nbytes
        yield from self.fetch(lane, *parts[0]) if len(parts) == 1 else self.fetch_all(lane, parts)
        for array, _, _ in parts:
            if not is_sound(array):
                yield from require_sound(array)
        self._counters.downloaded_bytes += nbytes
        lane.client.downloaded_nbytes += nbytes

    def release(self, lane: Lane, command: messages.Release) -> Steps:
        for each in command.arrays:
            if freed := self._residency.release(lane.account, each):
                self._eviction.free(freed)
            elif (segment := lane.client.segments.release(each)) is not None:
                self._forget(segment)
        return ()

    def drop(self, client: Client) -> None:
        self._eviction.free(self._residency.drop_client(client.account))
        for segment in client.segments.all:
            self._forget(segment)

    def _forget(self, segment: SharedMemory) -> None:
        for provider in self._providers.all:
            provider.forget(segment)
