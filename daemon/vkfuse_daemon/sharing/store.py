"""Persisted arrays on disk. These calls block, so they run on other threads than the event loop's.

Each name is a plain .npy file beside a JSON record, in `arrays-v1/UID/`. Files are named by the hash of the name, and
every value gets a .npy of its own, so renaming the record into place is the one step that changes anything.

A tree's arrays lie end to end in one .npy of bytes. Its record has no `dtype`, so a daemon from before there were trees
takes it for damaged, and leaves its files alone.
"""

import contextlib
import fcntl
import hashlib
import io
import os
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.lib import format as npy

from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.errors import ArrayDamaged
from vkfuse_plan.plan import Index
from vkfuse_plan.wire.trees import AnyShape, Leaf, Tree, leaves_of


class Record(msgspec.Struct, frozen=True):
    name: str
    is_public: bool
    tree: Tree
    # Where each leaf's bytes start among the values. An array that occurs twice is there once.
    offsets: tuple[int, ...]
    # Part of the .npy file's name, and empty unless there is one.
    version: str = ""
    # Of the values, without the header.
    crc32: int = 0

    @property
    def values(self) -> Leaf:
        """The array that the .npy file holds."""
        if isinstance(root := self.tree[0], Leaf):
            return root
        ends = (offset + leaf.nbytes for offset, leaf in zip(self.offsets, leaves_of(self.tree), strict=True))
        return Leaf("uint8", (max(ends, default=0),))


class _Json(msgspec.Struct, omit_defaults=True):
    """A record in its file: with the `dtype` and `shape` of a lone array, or with the fields after those."""

    name: str
    is_public: bool
    version: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
    crc32: int
    dtype: DTypeName | None = None
    shape: AnyShape | None = None
    tree: Tree | None = None
    offsets: tuple[Index, ...] = ()
    # Of `tree` and `offsets`, which no header repeats.
    tree_crc32: int | None = None


def _tree_crc32(tree: Tree, offsets: tuple[int, ...]) -> int:
    return zlib.crc32(msgspec.json.encode([tree, offsets]))


def _encode(record: Record) -> bytes:
    fields = _Json(record.name, record.is_public, record.version, record.crc32)
    if isinstance(root := record.tree[0], Leaf):
        fields.dtype, fields.shape = root.dtype, root.shape
    else:
        fields.tree, fields.offsets = record.tree, record.offsets
        fields.tree_crc32 = _tree_crc32(record.tree, record.offsets)
    return msgspec.json.encode(fields)


def _decode(raw: bytes) -> Record:
    fields = msgspec.json.decode(raw, type=_Json)
    tree, offsets = fields.tree, fields.offsets
    if fields.dtype is not None and fields.shape is not None:
        tree, offsets = (Leaf(fields.dtype, fields.shape),), (0,)
    elif tree is None or _tree_crc32(tree, offsets) != fields.tree_crc32:
        raise ValueError("it does not describe its arrays as they were written")
    return Record(fields.name, fields.is_public, tree, offsets, fields.version, fields.crc32)


class Key(NamedTuple):
    uid: int
    digest: str

    @classmethod
    def of(cls, uid: int, name: str) -> "Key":
        return cls(uid, hashlib.sha256(name.encode()).hexdigest())


def _flush_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        _flush_folder(folder.parent)


def _in_header(dtype: DTypeName) -> np.dtype[Any]:
    """A header cannot name bfloat16. It then says two opaque bytes, as `np.save` does, and the record has the name."""
    return np.dtype(DTYPES[dtype].str)


class Store:
    """Daemons may share one. Each sees the names that were there when it started, and those that it writes."""

    def __init__(self, state_dir: Path) -> None:
        self._root = state_dir / "arrays-v1"

    def record_path(self, key: Key) -> Path:
        return self._root / str(key.uid) / f"{key.digest}.json"

    def data_path(self, key: Key, version: str) -> Path:
        return self.record_path(key).with_suffix(f".{version}.npy")

    @contextlib.contextmanager
    def locked(self, mode: int) -> Iterator[None]:
        """Writers share the lock. Sweeping needs it alone, since a file that is being written looks left over."""
        _make_folder(self._root)
        with (self._root / "lock").open("ab") as lock:
            fcntl.flock(lock, mode)
            yield

    def keys(self) -> list[Key]:
        paths = self._root.glob("*/*.json")
        return [Key(int(path.parent.name), path.stem) for path in paths if path.parent.name.isdecimal()]

    def record(self, key: Key) -> Record:
        """Raises FileNotFoundError if there is none."""
        path = self.record_path(key)
        try:
            record = _decode(path.read_bytes())
        except ValueError as error:
            raise ArrayDamaged(f"{path}: {error}") from None
        if Key.of(key.uid, record.name) != key:
            raise ArrayDamaged(f"{path}: it holds another name")
        return record

    def open(self, key: Key, record: Record) -> io.BufferedReader:
        """The .npy file, at its first value."""
        path, values = self.data_path(key, record.version), record.values
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("rb"))
                npy.read_magic(file)
                header = npy.read_array_header_1_0(file)
            except (PermissionError, MemoryError):
                raise
            except Exception as error:  # noqa: BLE001 - NumPy's parser raises many kinds
                raise ArrayDamaged(f"{path}: {error}") from None
            nbytes = os.fstat(file.fileno()).st_size - file.tell()
            if (header, nbytes) != ((values.shape, False, _in_header(values.dtype)), values.nbytes):
                raise ArrayDamaged(f"{path}: it is not a whole {values.dtype} array of shape {values.shape}")
            stack.pop_all()
        return file

    @contextlib.contextmanager
    def replacing(self, key: Key) -> Iterator[None]:
        """Around a change to a record: makes it last, and then deletes the values that the old one named."""
        old = None
        with contextlib.suppress(FileNotFoundError, ArrayDamaged):
            old = self.data_path(key, self.record(key).version)
        yield
        _flush_folder(self.record_path(key).parent)
        if old is not None:
            with contextlib.suppress(OSError):  # the change is made, and the next start sweeps
                old.unlink()

    def remove(self, key: Key) -> None:
        path = self.record_path(key)
        if os.path.exists(path):
            with self.replacing(key):
                path.unlink(missing_ok=True)

    def sweep(self, pattern: str = "*/*") -> None:
        """Delete what no record names: replaced values, and whatever a killed daemon was writing."""
        if not os.path.isdir(self._root):
            return
        with contextlib.suppress(OSError), self.locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            for path in [*self._root.glob(f"{pattern}.*.npy"), *self._root.glob(f"{pattern}.*.partial")]:
                # Beside a damaged record, the values may be all that there is left to rescue.
                with contextlib.suppress(ValueError, ArrayDamaged):
                    key = Key(int(path.parent.name), path.name.partition(".")[0])
                    if not self.record_path(key).exists() or path != self.data_path(key, self.record(key).version):
                        path.unlink()


class Draft:
    """A new value under a key: `begin`, any number of `write`s, `commit`, and in any case `close`."""

    def __init__(self, store: Store, key: Key, record: Record) -> None:
        self._store = store
        self._key = key
        self._record = msgspec.structs.replace(record, version=secrets.token_hex(8))
        self._path = store.data_path(key, self._record.version)
        self._crc32 = 0
        self._open = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()

    def _create(self, path: Path) -> BinaryIO:
        self._undo.callback(path.unlink, missing_ok=True)
        return self._undo.enter_context(path.open("xb"))

    def begin(self) -> None:
        self._open.enter_context(self._store.locked(fcntl.LOCK_SH))
        _make_folder(self._path.parent)
        self._file, values = self._create(self._path), self._record.values
        header = {"descr": _in_header(values.dtype).str, "fortran_order": False, "shape": values.shape}
        npy.write_array_header_1_0(self._file, header)

    def write(self, data: memoryview) -> None:
        self._file.write(data)
        self._crc32 = zlib.crc32(data, self._crc32)

    def commit(self) -> Record:
        record, partial = msgspec.structs.replace(self._record, crc32=self._crc32), self._path.with_suffix(".partial")
        (beside := self._create(partial)).write(_encode(record))
        for file in (self._file, beside):
            file.flush()
            os.fsync(file.fileno())
            file.close()
        _flush_folder(partial.parent)
        with self._store.replacing(self._key):
            partial.replace(self._store.record_path(self._key))
            self._undo.pop_all()
        return record

    def close(self) -> None:
        with self._open, contextlib.suppress(OSError):
            self._undo.close()
