"""Published arrays and trees of them. Each user has names of their own, and others see only the public ones."""

import logging
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from vkfuse_daemon.memory.eviction import Eviction
from vkfuse_daemon.memory.transfers import Transfers, complete
from vkfuse_daemon.memory.verdicts import require_sound
from vkfuse_daemon.residency import Account, Residency, Resident
from vkfuse_daemon.sharing.lapses import Lapses, holders
from vkfuse_daemon.sharing.store import Draft, Key, Record, Store
from vkfuse_daemon.state.counters import Counters
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Gates, T, Work
from vkfuse_plan.errors import ArrayDamaged, LimitExceeded, NotPublished, ProtocolError, StorageError
from vkfuse_plan.limits import CHUNK_NBYTES
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import MAX_NAMES, MODEL_PREFIX, Named
from vkfuse_plan.wire.trees import Branch, check_tree, leaves_of
from vkfuse_providers.spec import HostBytes, Steps

log = logging.getLogger("vkfuse")


# For each leaf of a tree, with None for those that have no elements.
Leaves = Sequence[Resident | None]


@dataclass(eq=False)
class _Entry:
    record: Record
    # None if it is on disk and has not been looked up since the daemon started.
    leaves: Leaves | None = None

    @cached_property
    def arrays(self) -> list[Resident]:
        return _distinct(self.leaves or ())


class _Damage(NamedTuple):
    reason: str
    # False if not even that could be read.
    is_public: bool


def _distinct(leaves: Leaves) -> list[Resident]:
    return list(dict.fromkeys(filter(None, leaves)))


def _offsets(leaves: Leaves) -> tuple[int, ...]:
    starts, end = dict[Resident | None, int]({None: 0}), 0
    for array in _distinct(leaves):
        starts[array], end = end, end + array.nbytes
    return tuple([starts[each] for each in leaves])


def _chunks(arrays: Sequence[Resident]) -> Iterator[tuple[memoryview, list[tuple[Resident, int, HostBytes]]]]:
    """The arrays end to end, through one buffer: each filling of it, and the parts of arrays that it consists of."""
    buffer = memoryview(bytearray(min(sum(each.nbytes for each in arrays), CHUNK_NBYTES)))
    parts, end = list[tuple[Resident, int, HostBytes]](), 0
    for array in arrays:
        for start in range(0, array.nbytes, CHUNK_NBYTES):
            nbytes = min(CHUNK_NBYTES, array.nbytes - start)
            if end + nbytes > len(buffer):
                yield buffer[:end], parts
                parts, end = [], 0
            parts.append((array, start, HostBytes(buffer[end : end + nbytes])))
            end += nbytes
    if parts:
        yield buffer[:end], parts


class Names:
    def __init__(
        self,
        state_dir: Path,
        transfers: Transfers,
        residency: Residency,
        eviction: Eviction,
        counters: Counters,
        lapses: Lapses,
    ) -> None:
        self._lapses = lapses
        self._store = Store(state_dir)
        self._transfers = transfers
        self._residency = residency
        self._eviction = eviction
        self._timeline = counters.timeline
        self._entries: dict[Key, _Entry] = {}
        self._counts = Counter[int]()
        self._damaged: dict[Key, _Damage] = {}
        self._accounts = defaultdict[int, Account](lambda: Account(is_user=True))
        # Work on one name waits for the disk in between, so it takes turns.
        self._gates = Gates()
        self._disk = ThreadPoolExecutor(4, "vkfuse-store")
        self._store.sweep()
        for key in self._store.keys():  # noqa: SIM118
            self._find(key)

    def _find(self, key: Key) -> None:
        record = None
        try:
            record = self._store.record(key)
            self._store.open(key, record).close()
        except (ArrayDamaged, OSError) as error:
            self._report(key, record, error)
        else:
            self._set(key, _Entry(record))

    def _report(self, key: Key, record: Record | None, error: Exception) -> None:
        which = "of this record" if record is None else repr(record.name)
        log.warning("the stored array %s is damaged: %r", which, str(error))
        self._set(key, None)
        self._damaged[key] = _Damage(str(error), record is not None and record.is_public)

    def _hold(self, uid: int, arrays: Iterable[Resident]) -> None:
        for array in arrays:
            self._residency.hold(self._accounts[uid], array)

    def _let_go(self, uid: int, arrays: Iterable[Resident]) -> None:
        for array in arrays:
            self._eviction.free(self._residency.let_go(self._accounts[uid], array))

    def _set(self, key: Key, entry: _Entry | None) -> None:
        old = self._entries.pop(key, None)
        self._damaged.pop(key, None)
        self._lapses.forget(key)
        self._counts[key.uid] += (entry is not None) - (old is not None)
        if entry is not None:
            self._entries[key] = entry
            self._hold(key.uid, entry.arrays)
            if entry.record.name.startswith(MODEL_PREFIX) and not entry.record.version:
                self._lapses.arrays[key] = entry.arrays
        if old is not None:
            self._let_go(key.uid, old.arrays)

    def _is_on_disk(self, key: Key) -> bool:
        return key in self._damaged or (key in self._entries and bool(self._entries[key].record.version))

    def _is_public(self, key: Key) -> bool:
        if key in self._entries:
            return self._entries[key].record.is_public
        return key in self._damaged and self._damaged[key].is_public

    @property
    def keeps_anything(self) -> bool:
        """A model's weights can be loaded again."""
        return len(self._entries) > len(self._lapses.arrays)

    def expire(self, now: float) -> float:
        """Drops the weights of models that are no longer used. Returns when to look again."""
        for key in self._lapses.lapsed(now):
            self._set(key, None)
        return self._lapses.next_look

    def models(self, uid: int) -> list[dict[str, Any]]:
        """A model's tree is a dict, whose one key is the name of its file. A list has only a program's constants."""
        return [
            {"name": str(top.keys[0]), "bytes": sum(each.nbytes for each in arrays), "clients": len(holders(arrays))}
            for key, arrays in self._lapses.arrays.items()
            if key.uid == uid and isinstance(top := self._entries[key].record.tree[0], Branch) and top.keys
        ]

    def figures(self) -> dict[str, int]:
        return {
            "published": len(self._entries),
            "published_bytes": sum(account.nbytes for account in self._accounts.values()),
            "damaged": len(self._damaged),
        }

    def _on_disk(self, lane: Lane, label: str, call: Callable[[], T]) -> Work[T]:
        mark = lane.mark()
        try:
            yield (running := self._disk.submit(call))
        finally:
            self._timeline.add(lane, "store", mark, label)
        return running.result()

    def _check_limits(self, key: Key, arrays: Sequence[Resident]) -> None:
        account, old = self._accounts[key.uid], self._entries.get(key)
        if old is None and self._counts[key.uid] >= MAX_NAMES:
            raise LimitExceeded(f"a user may publish at most {MAX_NAMES} names")
        if added_nbytes := sum(each.nbytes for each in arrays if account not in each.holds):
            replaced = set(() if old is None else old.arrays).difference(arrays)
            freed_nbytes = sum(each.nbytes for each in replaced if each.holds[account] == 1)
            self._residency.check_room(account, added_nbytes, freed_nbytes)

    def publish(self, lane: Lane, command: messages.Publish) -> Steps:
        key = Key.of(lane.client.uid, messages.checked_name(command.name))
        check_tree(command.tree)
        self.expire(time.monotonic())  # a daemon that is never idle would pile models up
        leaves = [None if each is None else complete(lane, each) for each in command.arrays]
        for array in _distinct(leaves):
            yield from require_sound(array)
        if [each and each.slot for each in leaves] != [each.slot for each in leaves_of(command.tree)]:
            raise ProtocolError("the published arrays do not have the given shapes and dtypes")
        yield from self._gates.through(key, self._publish(lane, key, command, leaves))

    def _publish(self, lane: Lane, key: Key, command: messages.Publish, leaves: Leaves) -> Work[None]:
        self._check_limits(key, arrays := _distinct(leaves))
        persist = self._is_on_disk(key) if command.persist is None else command.persist
        is_public = self._is_public(key) if command.is_public is None else command.is_public
        record = Record(command.name, is_public, command.tree, _offsets(leaves))
        self._hold(key.uid, arrays)  # counted from now on, so that slow writes cannot pass the limit together
        try:
            with lane.uninterruptible:
                if persist:
                    record = yield from self._write(lane, key, record, arrays)
                else:
                    yield from self._remove(lane, key)
                yield from self._replace(lane, key, _Entry(record, leaves))
        except OSError as error:
            raise StorageError(error.errno, f"{record.name!r} keeps its old value: {error}") from None
        finally:
            self._let_go(key.uid, arrays)
        lane.answer = messages.encode(Named(key.uid, record.version))

    def _write(self, lane: Lane, key: Key, record: Record, arrays: Sequence[Resident]) -> Work[Record]:
        draft = Draft(self._store, key, record)
        try:
            yield from self._on_disk(lane, "begin", draft.begin)
            for chunk, parts in _chunks(arrays):
                yield from self._transfers.fetch_all(lane, parts)
                yield from self._on_disk(lane, "write", partial(draft.write, chunk))
            record = yield from self._on_disk(lane, "commit", draft.commit)
        except Exception:
            yield from self._on_disk(lane, "undo", draft.close)
            raise
        draft.close()
        return record

    def _remove(self, lane: Lane, key: Key) -> Work[None]:
        if self._is_on_disk(key):
            yield from self._on_disk(lane, "remove", partial(self._store.remove, key))

    def _replace(self, lane: Lane, key: Key, entry: _Entry | None) -> Work[None]:
        was_damaged = key in self._damaged
        self._set(key, entry)
        if was_damaged:  # its record may not have said which values were its own
            yield from self._on_disk(lane, "sweep", partial(self._store.sweep, f"{key.uid}/{key.digest}"))

    def unpublish(self, lane: Lane, command: messages.Unpublish) -> Steps:
        key = Key.of(lane.client.uid, messages.checked_name(command.name))
        return self._gates.through(key, self._unpublish(lane, key, command.name))

    def _unpublish(self, lane: Lane, key: Key, name: str) -> Work[None]:
        if key not in self._entries and key not in self._damaged:
            raise NotPublished(name)
        try:
            with lane.uninterruptible:
                yield from self._remove(lane, key)
                yield from self._replace(lane, key, None)
        except OSError as error:
            raise StorageError(error.errno, f"{name!r} stays published: {error}") from None

    def _loaded(self, lane: Lane, name: str, owner: int | None) -> Work[tuple[int, Record, Leaves]]:
        """The owner of a name that the client may see, and what it has now."""
        key = Key.of(lane.client.uid if owner is None else owner, messages.checked_name(name))
        while key.uid == lane.client.uid or self._is_public(key):
            if key in self._damaged:
                raise ArrayDamaged(f"the stored array {name!r} is damaged: {self._damaged[key].reason}")
            if (entry := self._entries.get(key)) is None:
                break
            if entry.leaves is not None:
                self._lapses.note_use(key)
                return key.uid, entry.record, entry.leaves
            yield from self._gates.through(key, self._load(lane, key, entry))
        raise NotPublished(name)

    def lookup(self, lane: Lane, command: messages.Lookup) -> Steps:
        owner, record, leaves = yield from self._loaded(lane, command.name, command.owner)
        if len(command.arrays) >= len(leaves):
            for array_id, array in zip(command.arrays, leaves, strict=False):
                if array is not None:
                    self._residency.add(lane.account, array_id, array)
        lane.answer = messages.encode(Named(owner, record.version, record.tree))

    def reclaim(self, lane: Lane, command: messages.Reclaim) -> Steps:
        _, record, leaves = yield from self._loaded(lane, command.name, command.owner)
        if record.version != command.version or command.leaf >= len(leaves) or (array := leaves[command.leaf]) is None:
            raise NotPublished(command.name)
        self._residency.add(lane.account, command.array, array)
        lane.answer = {"dtype": array.slot.dtype, "size": array.slot.size}

    def _load(self, lane: Lane, key: Key, entry: _Entry) -> Work[None]:
        if self._entries.get(key) is not entry:
            return
        try:
            with lane.uninterruptible:
                # Another daemon with the same state directory may have replaced or removed it.
                record = yield from self._on_disk(lane, "record", partial(self._store.record, key))
                self._set(key, _Entry(record, (yield from self._read(lane, key, record))))
        except FileNotFoundError:
            self._set(key, None)
        except ArrayDamaged as error:
            self._report(key, entry.record, error)
        except OSError as error:
            raise StorageError(error.errno, f"{entry.record.name!r} cannot be read: {error}") from None

    def _read(self, lane: Lane, key: Key, record: Record) -> Work[Leaves]:
        slots = [each.slot for each in leaves_of(record.tree)]
        at_offset: dict[int, Resident] = {}
        leaves = [
            None if slot is None else at_offset.setdefault(offset, Resident(slot))
            for offset, slot in zip(record.offsets, slots, strict=True)
        ]
        arrays, crc32 = _distinct(leaves), 0
        file = yield from self._on_disk(lane, "open", partial(self._store.open, key, record))

        def read(chunk: memoryview) -> None:
            nonlocal crc32
            file.readinto(chunk)
            crc32 = zlib.crc32(chunk, crc32)

        try:
            with file:
                for chunk, parts in _chunks(arrays):
                    yield from self._on_disk(lane, "read", partial(read, chunk))
                    for part in parts:
                        yield from self._transfers.write(lane, *part)
                        yield None
            if crc32 != record.crc32:
                raise ArrayDamaged(f"{self._store.data_path(key, record.version)}: its checksum does not match")
        except BaseException:
            for array in arrays:
                self._eviction.free(self._residency.vacate(array))
            raise
        return leaves

    def published(self, lane: Lane, command: messages.Published) -> Steps:
        owner = lane.client.uid if command.owner is None else command.owner
        records = (
            entry.record for key, entry in self._entries.items() if key.uid == owner and key not in self._lapses.arrays
        )
        lane.answer = {"names": sorted(each.name for each in records if each.is_public or owner == lane.client.uid)}
        return ()

    def close(self) -> None:
        self._disk.shutdown()
