"""Opens a model from what an earlier process has recorded, or else by parsing it."""

from pathlib import Path
from typing import NamedTuple

import vkfuse as vf
from vkfuse._sharing.records import Records
from vkfuse.onnx import _resident
from vkfuse.onnx._description import Description
from vkfuse.onnx._graph import Imported
from vkfuse.onnx._loading import sources

_MAX_WAIT_S = 300


class Opened(NamedTuple):
    digest: str
    description: Description
    weights: list[vf.Array]
    # Only the process that has parsed the file has it already.
    imported: Imported | None = None


def _found(source: Path | bytes, own: str, records: Records) -> Opened | None:
    if (locations := records.read(f"locations {own}", list[str])) is None:
        return None
    if (digest := sources.whole_digest(source, own, locations, records)) is None:
        return None
    if (description := records.read(f"description {digest}", Description)) is None:
        return None
    weights = _resident.find(f"{records.version} {digest}") if description.skeleton.slots else []
    return None if weights is None else Opened(digest, description, weights)


def _parsed(source: Path | bytes, records: Records) -> Opened:
    # `onnx` takes longer to import than a later process takes for its first result.
    from vkfuse.onnx._loading.parsed_model import ParsedModel

    parsed = ParsedModel(source, records)
    name = f"{records.version} {parsed.digest}"
    weights = _resident.find(name) if parsed.description.skeleton.slots else []
    made = parsed.resident_weights() if weights is None else []
    parsed.check_unchanged()
    assert parsed.digest is not None
    if weights is None:
        weights = _resident.share(name, made, ascii(source.name)[1:-1] if isinstance(source, Path) else "(from bytes)")
    records.write(f"locations {parsed.own_digest}", parsed.locations)
    records.write(f"description {parsed.digest}", parsed.description)
    return Opened(parsed.digest, parsed.description, weights, parsed.imported)


def open_model(source: Path | bytes, records: Records) -> Opened:
    sources.check(source)
    own = sources.own_digest(source, records)
    if (found := _found(source, own, records)) is not None:
        return found
    with records.one_at_a_time("open", own, _MAX_WAIT_S):
        return _found(source, own, records) or _parsed(source, records)
