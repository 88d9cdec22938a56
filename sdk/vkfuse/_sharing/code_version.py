"""Which code this process runs, since what one version has worked out means nothing to another."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from vkfuse._sharing import IMPORTED_AT_NS

_PACKAGES = "vkfuse", "vkfuse_plan"


def _folders(package: str) -> list[str]:
    spec = find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec else []


def _sources(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=lambda each: each.name):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def _own_sources() -> list[os.DirEntry[str]]:
    return [entry for package in _PACKAGES for folder in _folders(package) for entry in _sources(folder)]


def is_on_disk() -> bool:
    """Whether the source files are still those that were imported. A frozen application has none."""
    try:
        return max(each.stat().st_ctime_ns for each in _own_sources()) < IMPORTED_AT_NS
    except (OSError, ValueError):
        return False


@functools.cache
def code_version(*libraries: str) -> str:
    """Of vkfuse, Python, NumPy and these libraries, which stay unimported. If unknown, no other process has it."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    try:
        for entry in _own_sources():
            with open(entry, "rb", buffering=0) as file:
                digest.update(os.fsencode(entry.name) + file.read())
        for library in libraries:
            # `importlib.metadata` takes longer to import than all of this.
            found = [x.name for folder in _folders(library) for x in Path(folder).parent.glob(f"{library}*-info")]
            digest.update(repr(sorted(found)).encode())
    except OSError:
        return os.urandom(32).hex()
    return digest.hexdigest() if is_on_disk() else os.urandom(32).hex()
