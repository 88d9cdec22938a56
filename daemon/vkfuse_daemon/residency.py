"""Who holds each array, where its copies are and which are in use. No I/O: what must be freed comes back as values."""

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.errors import OutOfMemory, ProtocolError
from vkfuse_plan.limits import INLINE_NBYTES
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire.messages import Failure
from vkfuse_providers.spec import Latch, Verdict

ArrayId: TypeAlias = int

# Tiny arrays may pass a limit by this much, so that a client that has reached it can still look at what it holds.
_GRACE_NBYTES = 256 << 10
_ITEMSIZES = {name: row.itemsize for name, row in ROWS.items()}


# A provider's name and a buffer of its own.
Free: TypeAlias = tuple[str, object]


class Account:
    """A client's holds or, for published arrays, a user's. Each array counts once, however often it is held."""

    __slots__ = ("arrays", "bindings", "coming_nbytes", "is_user", "nbytes", "tickets")

    def __init__(self, *, is_user: bool = False) -> None:
        self.is_user = is_user
        self.nbytes = 0
        # What its runs in progress will add, so that several cannot pass the limit together.
        self.coming_nbytes = 0
        self.tickets = 0
        self.arrays: dict[ArrayId, Resident] = {}
        self.bindings: set[Binding] = set()


class Resident:
    """An immutable array, or the failure that took its place."""

    __slots__ = (
        "__weakref__",
        "bindings",
        "copies",
        "failure",
        "holds",
        "is_claimed",
        "is_gone",
        "missing_nbytes",
        "moving",
        "names",
        "nbytes",
        "slot",
        "used_at",
        "verdicts",
    )

    def __init__(self, slot: Slot, failure: Failure | None = None) -> None:
        self.slot = slot
        self.nbytes = slot.size * _ITEMSIZES[slot.dtype] if failure is None else 0
        # Valid copies, by provider name.
        self.copies: dict[str, object] = {}
        self.failure = failure
        # The checks that it depends on, if they were still open when it was made.
        self.verdicts: tuple[Verdict, ...] = ()
        # Bytes that an upload in parts has yet to bring. Until it ends, the rest holds someone else's old data.
        self.missing_nbytes = 0
        # A plan's temporaries have none.
        self.holds: dict[Account, int] = {}
        # While it is published, it counts against users and not against clients.
        self.names = 0
        # Opens when the copy that is being made is there. Until then none may be freed.
        self.moving: Latch | None = None
        self.is_gone = False
        # While a run may write over it, nobody else may come to hold it.
        self.is_claimed = False
        self.bindings: set[Binding] | None = None
        # When its copy on the device was made or last read, by `Residency.tick`. Its bindings may know of later reads.
        self.used_at = 0


class Binding:
    """Arrays on the device that a client's runs use without looking at them. It ends when one of them changes."""

    def __init__(self, account: Account, arrays: Sequence[Resident]) -> None:
        self.account, self.arrays = account, arrays
        self.has_ended, self.used_at = False, 0
        account.bindings.add(self)
        for array in arrays:
            array.bindings = array.bindings or set()
            array.bindings.add(self)

    def end(self) -> None:
        if not self.has_ended:
            arrays, self.arrays, self.has_ended = self.arrays, (), True
            self.account.bindings.remove(self)
            for array in arrays:
                array.used_at = max(array.used_at, self.used_at)
                if array.bindings:
                    array.bindings.discard(self)


def unbind(array: Resident, account: Account | None = None) -> None:
    """Before its copy on the device goes or is written over, or before `account` gives up an id of it."""
    if array.bindings:
        for binding in list(array.bindings) if account is None else array.bindings & account.bindings:
            binding.end()


def _last_use(array: Resident) -> int:
    return max(array.used_at, *[each.used_at for each in array.bindings]) if array.bindings else array.used_at


def claim(account: Account, overwritten: Iterable[Resident], gained_nbytes: int) -> None:
    """For a run that takes steps: nobody else may come to hold these arrays, or use up the room for its results."""
    account.coming_nbytes += gained_nbytes
    for array in overwritten:
        array.is_claimed = True
        unbind(array)


def unclaim(account: Account, overwritten: Iterable[Resident], gained_nbytes: int) -> None:
    account.coming_nbytes -= gained_nbytes
    for array in overwritten:
        array.is_claimed = False


class Residency:
    def __init__(self, device: str, account_limit: int | None = None) -> None:
        self._device = device
        self._limit = account_limit
        self.has_limit = account_limit is not None
        self._on_device: dict[Resident, None] = {}
        # The next time in the order of use.
        self.tick = itertools.count(1).__next__
        self._pins: dict[Hashable, tuple[str, Sequence[Resident]]] = {}
        self._unpinned: Latch | None = None
        # For each run that has been promised its room, its arrays as they come and go. All their copies stay.
        self.promised: dict[Hashable, Collection[Resident]] = {}
        self.arrays = 0
        self.resident_nbytes = 0

    def check_room(self, account: Account, nbytes: int, freed_nbytes: int = 0) -> None:
        limit, grace = self._limit, _GRACE_NBYTES if nbytes <= INLINE_NBYTES else 0
        taken_nbytes = account.nbytes + account.coming_nbytes
        if limit is not None and taken_nbytes + nbytes - freed_nbytes > limit + grace:
            whose = "this user's published arrays" if account.is_user else "this client's arrays"
            raise OutOfMemory(
                f"{nbytes} bytes do not fit in client_memory_limit: {whose} take {taken_nbytes} of {limit}"
            )

    def hold(self, account: Account, array: Resident) -> None:
        holds = array.holds
        if not holds and array.failure is None:
            self.arrays += 1
            self.resident_nbytes += array.nbytes
        if account.is_user:
            self._count_names(array, 1)
        count = holds[account] = holds.get(account, 0) + 1
        if count == 1 and (account.is_user or not array.names):
            account.nbytes += array.nbytes

    def let_go(self, account: Account, array: Resident) -> Collection[Free]:
        holds = array.holds
        if count := holds.pop(account) - 1:
            holds[account] = count
        elif account.is_user or not array.names:
            account.nbytes -= array.nbytes
        if account.is_user:
            self._count_names(array, -1)
        if holds:
            return []
        if array.failure is None:
            self.arrays -= 1
            self.resident_nbytes -= array.nbytes
        return self.vacate(array)

    @staticmethod
    def _count_names(array: Resident, change: int) -> None:
        was_published = bool(array.names)
        array.names += change
        if was_published != bool(array.names):
            for account in array.holds:
                account.nbytes -= 0 if account.is_user else change * array.nbytes

    def add(self, account: Account, array_id: ArrayId, array: Resident) -> None:
        if array_id in account.arrays:
            self.check_unused(account, array_id)
        account.arrays[array_id] = array
        if array.holds or array.failure is not None:
            self.hold(account, array)
        else:  # as `hold` does, but this is on the way of every upload and result
            array.holds[account] = 1
            account.nbytes += array.nbytes
            self.arrays += 1
            self.resident_nbytes += array.nbytes

    def add_result(self, account: Account, array_id: ArrayId, slot: Slot, buffer: object) -> Resident:
        """`place` and `add` for a new array on the device, whose id is known to be unused."""
        array = account.arrays[array_id] = Resident(slot)
        array.copies[self._device], array.holds[account], array.used_at = buffer, 1, self.tick()
        self._on_device[array] = None
        account.nbytes += array.nbytes
        self.arrays += 1
        self.resident_nbytes += array.nbytes
        return array

    @staticmethod
    def check_unused(account: Account, array_id: ArrayId) -> None:
        if array_id in account.arrays:
            raise ProtocolError(f"array id {array_id} is in use")

    @staticmethod
    def get(account: Account, array_id: ArrayId) -> Resident:
        try:
            return account.arrays[array_id]
        except KeyError:
            raise ProtocolError(f"no array has id {array_id}") from None

    def fail(self, account: Account, array_id: ArrayId, failure: Failure) -> Collection[Free]:
        """Put `failure` in the place of an array, which keeps track of how far its upload has come."""
        array = account.arrays[array_id]
        failed = Resident(array.slot, failure)
        failed.missing_nbytes = array.missing_nbytes
        freed = self.release(account, array_id)
        self.add(account, array_id, failed)
        return freed

    def release(self, account: Account, array_id: ArrayId) -> Collection[Free]:
        """An unknown id is no error: the client may have been interrupted before it sent the array."""
        if (array := account.arrays.pop(array_id, None)) is None:
            return []
        if array.bindings:
            unbind(array, account)
        return self.let_go(account, array)

    def bequeath(self, parent: Account, child: Account) -> None:
        if child.arrays:
            raise ProtocolError("only a new client can inherit arrays")
        for array_id, array in parent.arrays.items():
            if not array.missing_nbytes:
                self.add(child, array_id, array)

    def drop_client(self, account: Account) -> Collection[Free]:
        return [free for array_id in list(account.arrays) for free in self.release(account, array_id)]

    def place(self, array: Resident, provider: str, buffer: object) -> None:
        array.copies[provider] = buffer
        if provider == self._device:
            self._on_device[array], array.used_at = None, self.tick()

    def displace(self, array: Resident, provider: str) -> Free:
        if provider == self._device:
            del self._on_device[array]
            unbind(array)
        return provider, array.copies.pop(provider)

    def vacate(self, array: Resident) -> Collection[Free]:
        """The array's end. If it is moving, whoever moves it has to call this again."""
        if array.moving is not None:
            array.is_gone = True
            return []
        self._on_device.pop(array, None)
        if array.bindings:
            unbind(array)
        freed, array.copies = array.copies.items(), {}
        return freed

    def pin(self, lane: Hashable, provider: str, arrays: Sequence[Resident]) -> None:
        """Until `unpin`, the copies that these have or gain on `provider` stay. A lane does one thing at a time."""
        self._pins[lane] = provider, arrays

    def touch(self, array: Resident) -> None:
        """Its copy on the device has been read."""
        array.used_at = self.tick()

    def unpin(self, lane: Hashable) -> None:
        del self._pins[lane]
        if self._unpinned is not None:
            unpinned, self._unpinned = self._unpinned, None
            unpinned.open()

    def pinned(self, provider: str) -> set[Resident]:
        pins = [arrays for name, arrays in self._pins.values() if name == provider]
        return set[Resident]().union(*pins, *self.promised.values())

    def idle(self, provider: str) -> Iterator[Resident]:
        """The arrays on the device whose copy on `provider` could go, least recently used first."""
        pinned, arrays = self.pinned(provider), sorted(self._on_device, key=_last_use)
        return (x for x in arrays if provider in x.copies and x.moving is None and x not in pinned)

    def next_idle(self) -> Latch | None:
        """Opens when more of the device's arrays may be idle. None if all are, but for those of promised runs."""
        if any(name == self._device and arrays for name, arrays in self._pins.values()):
            self._unpinned = self._unpinned or Latch()
            return self._unpinned
        return next((array.moving for array in self._on_device if array.moving is not None), None)
