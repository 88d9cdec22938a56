"""A model's file or bytes and its external files, and the digests that tell them from all others."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from vkfuse._sharing.file_digests import file_digest
from vkfuse._sharing.records import Records
from vkfuse.onnx._errors import MAX_FILE_NBYTES, InvalidModel
from vkfuse_plan.errors import LimitExceeded


def name_of(source: Path | bytes) -> str:
    return "the model's data" if isinstance(source, bytes) else str(source)


def check(source: Path | bytes) -> None:
    if (nbytes := len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_FILE_NBYTES:
        raise LimitExceeded(
            f"{name_of(source)} has {nbytes} bytes, and an ONNX file at most {MAX_FILE_NBYTES}: a larger model keeps "
            "its weights in external files"
        )
    if isinstance(source, Path) and not source.is_file():
        raise InvalidModel(f"{source} is {'a folder' if source.is_dir() else 'no regular file'}: name the .onnx file")


def inside_folder(model: Path, location: str, what: str) -> Path:
    """A link may also lead to where the model's own link does, as in the cache of a model hub."""
    if location and "\0" not in location and not os.path.isabs(location) and ".." not in Path(location).parts:
        path = Path(os.path.realpath(model.parent / location))
        if any(path.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
            return path
    raise InvalidModel(f"the external data of {what}, {location!r}, is outside the model's folder")


def own_digest(source: Path | bytes, records: Records) -> str:
    return hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else file_digest(source, records)


def whole_digest(source: Path | bytes, own: str, locations: Iterable[str], records: Records) -> str | None:
    """With that of the external files. None if something is wrong with one, which loading the model explains."""
    digests = [own]
    for location in locations:
        try:
            if isinstance(source, bytes) or not (path := inside_folder(source, location, "")).is_file():
                return None
            digests.append(file_digest(path, records))
        except (InvalidModel, OSError):
            return None
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()
