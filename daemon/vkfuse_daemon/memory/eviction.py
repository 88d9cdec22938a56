"""Copies on the device and on the host: making them where they are needed, and spilling to make room."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Free, Residency, Resident
from vkfuse_daemon.state.counters import Counters
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Gates, T, Work, side_by_side
from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.spec import HostBytes, Latch, Provider


class Eviction:
    def __init__(self, providers: Providers, residency: Residency, counters: Counters) -> None:
        self._device, self._host = providers.main, providers.host
        self._free = {provider.name: provider.free for provider in providers.all}
        self._residency = residency
        self._counters = counters
        self._gates = Gates()
        # Set while a client that keeps losing its room to others has the device to itself. Nobody else may pin there.
        self.exclusive_use: Latch | None = None
        # Each opens when that client's promise ends.
        self._promised: dict[Lane, Latch] = {}
        # Those of them whose promises are large. No new one begins while a client is kept out.
        self._large: set[Lane] = set()
        # The clients that promises keep from the device. Each opens when that one has had its try.
        self._kept_out: dict[Lane, Latch] = {}

    def free(self, freed: Iterable[Free]) -> None:
        for name, buffer in freed:
            self._free[name](buffer)

    def wait_for_device(self) -> Work[None]:
        while self.exclusive_use is not None:
            yield self.exclusive_use

    def end_exclusive_use(self) -> None:
        if self.exclusive_use is not None:
            exclusive_use, self.exclusive_use = self.exclusive_use, None
            exclusive_use.open()

    def note_room(self, lane: Lane) -> None:
        """Its attempt has its memory, and others need not wait until that has run."""
        self.end_exclusive_use()
        self._let_in(lane)

    def _let_in(self, lane: Lane) -> None:
        if (latch := self._kept_out.pop(lane, None)) is not None:
            latch.open()

    @property
    def is_contested(self) -> bool:
        return bool(self._kept_out) or self.exclusive_use is not None

    def let_others_in(self) -> Work[None]:
        """Before a large promise, or runs in a row would keep them out for ever."""
        yield from list(self._kept_out.values())
        yield from self.wait_for_device()

    def begin_promise(self, lane: Lane, arrays: Collection[Resident], *, is_large: bool) -> None:
        """Until it ends, these are not spilled, and whoever finds no other room on the device waits."""
        self._residency.promised[lane], self._promised[lane] = arrays, Latch()
        if is_large:
            self._large.add(lane)

    def end_promise(self, lane: Lane) -> None:
        del self._residency.promised[lane]
        self._large.discard(lane)
        self._promised.pop(lane).open()

    def bring(self, lane: Lane, array: Resident, target: Provider[Any]) -> Work[None]:
        """Give `array` a copy on `target`, beside the one it has."""
        while array.moving is not None:
            yield array.moving
        if target.name not in array.copies:
            buffer, array.moving = target.allocate(array.nbytes), Latch()
            mark = lane.mark()
            with lane.uninterruptible:
                yield from self._move(array, target, buffer)
            self._counters.timeline.add(lane, "migrate", mark, f"to {target.name}")

    def _move(self, array: Resident, target: Provider[Any], buffer: object) -> Work[None]:
        """`array.moving` is set. These steps must run to their end: the device may yet write to `buffer`."""
        device, host = self._device, self._host
        try:
            if target is host:
                yield from device.download(array.copies[device.name], 0, HostBytes(host.host_bytes(buffer)))
            else:
                yield from device.upload(buffer, 0, HostBytes(host.host_bytes(array.copies[host.name])))
        except Exception:
            target.free(buffer)
            raise
        else:
            self._residency.place(array, target.name, buffer)
            self._counters.migrated_bytes += array.nbytes
        finally:
            moved, array.moving = array.moving, None
            if array.is_gone:
                self.free(self._residency.vacate(array))
            assert moved is not None
            moved.open()

    def drop_duplicates(self) -> bool:
        """Free the host's copies of arrays that are on the device too. Returns whether there were any."""
        host = self._host.name
        duplicates = [] if self._device is self._host else list(self._residency.idle(host))
        self.free([self._residency.displace(array, host) for array in duplicates])
        return bool(duplicates)

    def make_host_room(self, nbytes: int) -> Work[None]:
        """Before giving up on the host's memory, which an integrated GPU's pools are part of."""
        self.drop_duplicates()
        if self._device is not self._host:
            self._device.trim()
        yield from self._host.wait_for_room(nbytes)

    def _spill(self, lane: Lane, wanted_nbytes: int, spared: Collection[Resident]) -> Work[bool]:
        """Take idle arrays off the device. Returns False if, as it returns, none is left that could go."""
        residency, device = self._residency, self._device.name
        while wanted_nbytes > 0:
            victims, saving, is_host_full = self._choose(wanted_nbytes, spared)
            if saving:
                mark = lane.mark()
                with lane.uninterruptible:
                    yield from side_by_side(saving)
                self._counters.timeline.add(lane, "migrate", mark, "spill")
            pinned = residency.pinned(device)
            gone = [array for array in victims if len(array.copies) == 2 and array not in pinned]
            self.free([residency.displace(array, device) for array in gone])
            self._counters.spilled_bytes += (nbytes := sum(array.nbytes for array in gone))
            wanted_nbytes -= nbytes
            if not victims and not (is_host_full and self.drop_duplicates()):
                return False
            if victims and not gone:  # others came to use them
                break
        return True

    def _choose(self, nbytes: int, spared: Collection[Resident]) -> tuple[list[Resident], list[Work[None]], bool]:
        """Arrays to spill, the work that copies them to the host, and whether some did not fit there."""
        victims, saving, is_host_full = [], [], False
        for array in self._residency.idle(self._device.name):
            if array in spared:
                continue
            if self._host.name not in array.copies:
                try:
                    saving.append(self._move(array, self._host, self._host.allocate(array.nbytes)))
                except OutOfMemory:
                    is_host_full = True
                    continue
                array.moving = Latch()
            victims.append(array)
            if (nbytes := nbytes - array.nbytes) <= 0:
                break
        return victims, saving, is_host_full

    def make_for(
        self, lane: Lane, attempt: Callable[[], Work[T]], nbytes: int, own: Collection[Resident] = ()
    ) -> Work[T]:
        """Spill until `attempt`, which wants about `nbytes` more of the device, stops raising OutOfMemory.

        It raises only once it has failed with all else out of its way. It may call `note_room` once it has room.
        """

        def spilling() -> Work[T]:
            return self._gates.through(None, self._make_for(lane, attempt, max(nbytes, 1), set(own)))

        try:
            return (yield from spilling())
        except OutOfMemory:
            if lane in self._promised or not self._promised:  # a promised run waits for no other
                raise
        self._kept_out[lane] = Latch()
        try:
            while True:
                yield from list(self._promised.values())
                try:
                    return (yield from spilling())
                except OutOfMemory:
                    if not self._large:  # or else a run that had waited too has been given the room
                        raise
        finally:
            self._let_in(lane)

    def _make_for(
        self, lane: Lane, attempt: Callable[[], Work[T]], nbytes: int, spared: Collection[Resident]
    ) -> Work[T]:
        try:
            for failures in itertools.count():
                # Freed memory may lie in scattered holes, and a task's scratch is not known here.
                has_more = yield from self._spill(lane, nbytes << max(0, failures - 1), spared)
                is_alone = not has_more and self._residency.next_idle() is None
                if is_alone and not spared:
                    self._device.trim()  # pooled memory of the wrong sizes
                try:
                    return (yield from attempt())
                except OutOfMemory:
                    if is_alone and not spared:
                        raise
                if is_alone:
                    spared = ()  # its own arrays may be what splits the free memory
                self.exclusive_use = self.exclusive_use or Latch()
                if not has_more:
                    yield self._residency.next_idle()
            raise AssertionError
        finally:
            self.end_exclusive_use()
