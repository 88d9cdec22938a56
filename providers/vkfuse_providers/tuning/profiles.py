"""The variants that have been found quickest on one device, for each class of shapes."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from vkfuse_plan import plan
from vkfuse_plan.recent import Recent
from vkfuse_providers import diskcache
from vkfuse_providers.spec import DeviceLost

_MAX_REMEMBERED = 4096


def shape_class(group: plan.Group) -> bytes:
    """What a group computes, its lengths to within a factor of two, and how its operands lie."""

    def of(step: plan.Step, shape: Sequence[int]) -> object:
        if not isinstance(step, plan.Load):
            return step.dtype, getattr(step, "op", type(step).__name__)
        lengths = [(round(math.log2(n)), n % 8 == 0) for n in shape]
        return step.dtype, lengths, [min(abs(stride), 2) for stride in step.strides], step.offset % 8 == 0

    details = [getattr(group, name, None) for name in ("axes", "axis", "windows", "reduces")]
    leaves = [of(*leaf) for leaf in group.leaves()]
    return msgspec.json.encode([group.kind, *details, *getattr(group, "options", ()), *leaves])


class Profiles:
    """`identity` holds all that timings depend on, but for the class. `usual` leaves all to the estimates."""

    def __init__(self, folder: Path, identity: object, usual: Mapping[str, str]) -> None:
        self._folder, self._identity, self._usual = folder, msgspec.json.encode(identity), usual
        # As JSON, which is empty if there is none. It spares a new size the disk, which may also not take or keep them.
        self._known = Recent[bytes, bytes](_MAX_REMEMBERED)
        self._made_count = self.improved_count = 0

    def counters(self) -> dict[str, int]:
        return {"groups_profiled": self._made_count, "groups_improved": self.improved_count}

    def _path(self, key: bytes) -> Path:
        return self._folder / hashlib.sha256(self._identity + key).hexdigest()

    def get(self, key: bytes) -> dict[str, str] | None:
        if (raw := self._known.get(key)) is None:
            raw = self._known.put(key, diskcache.load(self._path(key)))
        return msgspec.json.decode(raw, type=dict[str, str]) if raw else None

    def put(self, key: bytes, best: Mapping[str, str]) -> None:
        diskcache.store(self._path(key), self._known.put(key, msgspec.json.encode(best)))
        self._made_count += 1
        self.improved_count += best != self._usual

    @contextlib.contextmanager
    def if_fatal(self, key: bytes) -> Iterator[None]:
        """If the block ends this process or loses the device, the next daemon finds `usual`, and does not try again."""
        diskcache.store(path := self._path(key), msgspec.json.encode(self._usual))
        is_fatal = False
        try:
            yield
        except DeviceLost:
            is_fatal = True
            raise
        finally:
            if not is_fatal:
                with contextlib.suppress(OSError):
                    path.unlink()
