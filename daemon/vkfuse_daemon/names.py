"""Published arrays. A name belongs to one user, and others see it only if it was opened to them."""

import logging
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vkfuse_daemon.arrays import Arrays, complete
from vkfuse_daemon.client import Client
from vkfuse_daemon.counters import Counters
from vkfuse_daemon.residency import Account, Residency, Resident
from vkfuse_daemon.room import Room
from vkfuse_daemon.store import Draft, Key, Record, Store
from vkfuse_daemon.verdicts import require_sound
from vkfuse_daemon.waiting import Gates, T, Work
from vkfuse_plan import messages
from vkfuse_plan.errors import ArrayDamaged, LimitExceeded, NotOwner, NotPublished, ProtocolError, StorageError
from vkfuse_plan.limits import CHUNK_NBYTES, MAX_ELEMENTS
from vkfuse_plan.messages import MAX_NAMES
from vkfuse_plan.plan import Slot
from vkfuse_providers.spec import HostBytes, Steps

log = logging.getLogger("vkfuse")


@dataclass(eq=False)
class _Entry:
    # Its version is empty unless it is on disk.
    record: Record
    # None if it has no elements, or has not been looked up since the daemon started.
    array: Resident | None = None


class Names:
    def __init__(self, state_dir: Path, arrays: Arrays, residency: Residency, room: Room, counters: Counters) -> None:
        self._store = Store(state_dir)
        self._arrays = arrays
        self._residency = residency
        self._room = room
        self._timeline = counters.timeline
        self._entries: dict[Key, _Entry] = {}
        self._counts = Counter[int]()
        self._public: dict[str, Key] = {}
        self._damaged: dict[Key, str] = {}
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
            self._report(key, None if record is None else record.name, error)
        else:
            self._set(key, _Entry(record))

    def _report(self, key: Key, name: str | None, error: Exception) -> None:
        log.warning("the stored array %s is damaged: %r", "of this record" if name is None else repr(name), str(error))
        self._set(key, None)
        self._damaged[key] = str(error)

    def _set(self, key: Key, entry: _Entry | None) -> None:
        account, old = self._accounts[key.uid], self._entries.pop(key, None)
        self._damaged.pop(key, None)
        self._counts[key.uid] += (entry is not None) - (old is not None)
        if old is not None and self._public.get(old.record.name) == key:
            del self._public[old.record.name]
        if entry is not None:
            self._entries[key] = entry
            if entry.record.is_public:
                self._public.setdefault(entry.record.name, key)
            if entry.array is not None:
                self._residency.hold(account, entry.array)
        if old is not None and old.array is not None:
            self._room.free(self._residency.let_go(account, old.array))

    @property
    def keeps_anything(self) -> bool:
        return bool(self._entries)

    def figures(self) -> dict[str, int]:
        return {
            "published": len(self._entries),
            "published_bytes": sum(account.nbytes for account in self._accounts.values()),
            "damaged": len(self._damaged),
        }

    def _on_disk(self, client: Client, label: str, call: Callable[[], T]) -> Work[T]:
        mark = client.mark()
        try:
            yield (running := self._disk.submit(call))
        finally:
            self._timeline.add(client, "store", mark, label)
        return running.result()

    def _check(self, key: Key, record: Record, array: Resident | None) -> None:
        account, old = self._accounts[key.uid], self._entries.get(key)
        if record.is_public and self._public.get(record.name, key) != key:
            raise NotOwner(f"publish: user {self._public[record.name].uid} has opened the name {record.name!r}")
        if old is None and self._counts[key.uid] >= MAX_NAMES:
            raise LimitExceeded(f"a user may publish at most {MAX_NAMES} names")
        if array is not None and account not in array.holds:
            replaced = None if old is None else old.array
            freed_nbytes = replaced.nbytes if replaced is not None and replaced.holds[account] == 1 else 0
            self._residency.check_room(account, array.nbytes, freed_nbytes)

    def publish(self, client: Client, command: messages.Publish) -> Steps:
        name, size = messages.checked_name(command.name), math.prod(command.shape)
        if math.prod(filter(None, command.shape)) > MAX_ELEMENTS:
            raise ValueError(f"publish: shape {command.shape} spans more than {MAX_ELEMENTS} elements")
        array = None if command.array is None else complete(client, command.array)
        if array is not None:
            yield from require_sound(array)
        if (None if array is None else array.slot) != (Slot(command.dtype, size) if size else None):
            raise ProtocolError("a published array does not have the given shape and dtype")
        key, record = Key.of(client.uid, name), Record(name, command.dtype, command.shape, command.is_public)
        # Those who open a name take turns with each other too.
        work = self._gates.through(key, self._publish(client, key, record, array, persist=command.persist))
        yield from self._gates.through(name, work) if command.is_public else work

    def _publish(
        self, client: Client, key: Key, record: Record, array: Resident | None, *, persist: bool
    ) -> Work[None]:
        self._check(key, record, array)
        account = self._accounts[key.uid]
        if array is not None:  # counted from now on, so that slow writes cannot pass the limit together
            self._residency.hold(account, array)
        try:
            with client.shield:
                if persist:
                    record = yield from self._write(client, key, record, array)
                else:
                    yield from self._remove(client, key)
                yield from self._replace(client, key, _Entry(record, array))
        except OSError as error:
            raise StorageError(error.errno, f"{record.name!r} keeps its old value: {error}") from None
        finally:
            if array is not None:
                self._residency.let_go(account, array)
        client.answer = {"version": record.version}

    def _write(self, client: Client, key: Key, record: Record, array: Resident | None) -> Work[Record]:
        draft, chunk = Draft(self._store, key, record), memoryview(bytearray(min(record.nbytes, CHUNK_NBYTES)))
        try:
            yield from self._on_disk(client, "begin", draft.begin)
            for start in range(0, record.nbytes, CHUNK_NBYTES):
                assert array is not None
                yield from self._arrays.fetch(client, array, start, HostBytes(part := chunk[: record.nbytes - start]))
                yield from self._on_disk(client, "write", partial(draft.write, part))
            record = yield from self._on_disk(client, "commit", draft.commit)
        except Exception:
            yield from self._on_disk(client, "undo", draft.close)
            raise
        draft.close()
        return record

    def _remove(self, client: Client, key: Key) -> Work[None]:
        if key in self._damaged or (key in self._entries and self._entries[key].record.version):
            yield from self._on_disk(client, "remove", partial(self._store.remove, key))

    def _replace(self, client: Client, key: Key, entry: _Entry | None) -> Work[None]:
        was_damaged = key in self._damaged
        self._set(key, entry)
        if was_damaged:  # its record may not have said which values were its own
            yield from self._on_disk(client, "sweep", partial(self._store.sweep, f"{key.uid}/{key.digest}"))

    def unpublish(self, client: Client, command: messages.Unpublish) -> Steps:
        key = Key.of(client.uid, messages.checked_name(command.name))
        return self._gates.through(key, self._unpublish(client, key, command.name))

    def _unpublish(self, client: Client, key: Key, name: str) -> Work[None]:
        if key not in self._entries and key not in self._damaged:
            if name in self._public:
                raise NotOwner(f"unpublish: {name!r} belongs to user {self._public[name].uid}")
            raise NotPublished(name)
        try:
            with client.shield:
                yield from self._remove(client, key)
                yield from self._replace(client, key, None)
        except OSError as error:
            raise StorageError(error.errno, f"{name!r} stays published: {error}") from None

    def lookup(self, client: Client, command: messages.Lookup) -> Steps:
        name = messages.checked_name(command.name)
        while True:
            key = Key.of(client.uid, name)
            if key in self._damaged:
                raise ArrayDamaged(f"the stored array {name!r} is damaged: {self._damaged[key]}")
            key = key if key in self._entries else self._public.get(name, key)
            if (entry := self._entries.get(key)) is None:
                raise NotPublished(name)
            if entry.array is not None or not entry.record.nbytes:
                break
            yield from self._gates.through(key, self._load(client, key, entry))
        if entry.array is not None:
            self._residency.add(client.account, command.array, entry.array)
        client.answer = {"dtype": entry.record.dtype, "shape": entry.record.shape, "version": entry.record.version}

    def _load(self, client: Client, key: Key, entry: _Entry) -> Work[None]:
        if self._entries.get(key) is not entry:
            return
        try:
            with client.shield:
                # Another daemon with the same state directory may have replaced or removed it.
                record = yield from self._on_disk(client, "record", partial(self._store.record, key))
                self._set(key, _Entry(record, (yield from self._read(client, key, record)) if record.nbytes else None))
        except FileNotFoundError:
            self._set(key, None)
        except ArrayDamaged as error:
            self._report(key, entry.record.name, error)
        except OSError as error:
            raise StorageError(error.errno, f"{entry.record.name!r} cannot be read: {error}") from None

    def _read(self, client: Client, key: Key, record: Record) -> Work[Resident]:
        array, crc32 = Resident(Slot(record.dtype, math.prod(record.shape))), 0
        chunk = memoryview(bytearray(min(array.nbytes, CHUNK_NBYTES)))
        file = yield from self._on_disk(client, "open", partial(self._store.open, key, record))

        def read(part: memoryview) -> None:
            nonlocal crc32
            file.readinto(part)
            crc32 = zlib.crc32(part, crc32)

        try:
            with file:
                for start in range(0, array.nbytes, CHUNK_NBYTES):
                    yield from self._on_disk(client, "read", partial(read, part := chunk[: array.nbytes - start]))
                    yield from self._arrays.write(client, array, start, HostBytes(part))
            if crc32 != record.crc32:
                raise ArrayDamaged(f"{self._store.data_path(key, record.version)}: its checksum does not match")
        except BaseException:
            self._room.free(self._residency.vacate(array))
            raise
        return array

    def published(self, client: Client, _command: messages.Published) -> Steps:
        own = (entry.record.name for key, entry in self._entries.items() if key.uid == client.uid)
        client.answer = {"names": sorted({*own, *self._public})}
        return ()

    def close(self) -> None:
        self._disk.shutdown()
