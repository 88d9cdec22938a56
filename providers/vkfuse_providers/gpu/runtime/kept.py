"""Prepared operands, such as packed weights, kept while their arrays stay unchanged. Time counts submissions."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.runtime.slabs import Block, Pages
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.spec import Steps

_MAX_KEPT = _MAX_SIGHTINGS = 8192
# An array has at most so many copies, unless they are of parts of it and take at most so many times its size.
_MAX_COPIES = 4
# What found no room is tried again after this long, and what has been unused for this long may have to make way.
PATIENCE = 64


class Wish(NamedTuple):
    """Equal wishes have equal results, as long as nothing writes to `sources`."""

    preparation: Hashable
    sources: tuple[Block, ...]
    scalars: tuple[bytes, ...]

    def versions(self) -> list[tuple[int, int]]:
        """Any write or upload that follows a read changes these."""
        return [(block.written_at, block.uploaded_at) for block in self.sources]


@dataclass(eq=False, slots=True)
class Result:
    wish: Wish
    versions: list[tuple[int, int]]
    arrays: list[Pages]
    nbytes: int
    used_at: int
    leases: set["Lease"] = field(default_factory=set)
    is_dropped: bool = False

    def last_use(self) -> int:
        return max([self.used_at, *[each.used_at for each in self.leases]])


@dataclass(slots=True)
class _Sighting:
    versions: list[tuple[int, int]]
    seen_at: int
    due_at: int


class Lease:
    """Results that runs use without looking at them. It ends when one is dropped, but inside `with` all stay allocated.

    One for many runs has `settle`, which tells their blocks when they were last read. Any other ends with its `with`.
    """

    def __init__(self, kept: "Kept", results: Iterable[Result], settle: Callable[[], None] | None = None) -> None:
        self._kept, self._results, self._settle = kept, set(results), settle
        self.has_ended, self.used_at, self._runs = False, 0, 0
        for result in self._results:
            result.leases.add(self)

    def __enter__(self) -> Self:
        self._runs += 1
        self.used_at = self._kept.now
        return self

    def __exit__(self, *_: object) -> None:
        self._runs -= 1
        if self.has_ended or self._settle is None:
            self.end()

    def end(self) -> None:
        self.has_ended = True
        if self._settle is not None:
            self._settle()
        while self._results and not self._runs:
            result = self._results.pop()
            result.used_at = max(result.used_at, self.used_at)
            result.leases.remove(self)
            self._kept.release(result)


class Kept:
    def __init__(self, stream: Stream, free: Callable[[Pages], None], max_nbytes: int) -> None:
        self._stream, self._free, self._max_nbytes = stream, free, max_nbytes
        self._results: dict[Wish, Result] = {}
        self.by_source = defaultdict[Block, set[Result]](set)
        self._sightings = Recent[Wish, _Sighting](_MAX_SIGHTINGS)
        self._resumes_at, self._swept_at = 0, -1
        # If not None, only what is prepared from these is found or kept.
        self._visible: set[Block] | None = None
        self.nbytes = self.made_count = self.skipped_count = 0

    @property
    def now(self) -> int:
        return self._stream.submissions

    def find(self, wish: Wish) -> Result | float:
        """Its result, or else the time from which that is worth making."""
        if self._visible is not None and not self._visible.issuperset(wish.sources):
            return math.inf
        versions, now = wish.versions(), self.now
        if (result := self._results.get(wish)) is not None:
            if result.versions == versions:
                return result
            self._drop([result])
        if (sighting := self._sightings.get(wish)) is None or sighting.versions != versions:
            # Within one submission, even an activation may be prepared several times.
            sighting = self._sightings.put(wish, _Sighting(versions, now, now + 1))
        return max(sighting.due_at, self._resumes_at)

    def admits(self, wish: Wish, nbytes: int) -> bool:
        """Whether the bounds allow its result. If that is not then added, it is not due again for a while.

        Only what has been unused since the wish last came up makes way, so a model that passes a bound keeps a steady
        part of its weights.
        """
        now = self.now
        if (sighting := self._sightings.get(wish)) is None:
            return False
        stale_at, sighting.seen_at, sighting.due_at = min(sighting.seen_at, now - PATIENCE), now, now + PATIENCE
        largest = max(wish.sources, key=lambda block: block.nbytes, default=None)
        if largest is not None and not self._may_copy(largest, nbytes):
            self._drop([each for each in self.by_source[largest] if each.last_use() < stale_at])
        if not self._has_room(nbytes) and self._swept_at < now:
            self._swept_at = now
            self._drop([each for each in self._results.values() if each.last_use() < stale_at])
        return (largest is None or self._may_copy(largest, nbytes)) and self._has_room(nbytes)

    def _may_copy(self, source: Block, nbytes: int) -> bool:
        copies = self.by_source.get(source, ())
        return len(copies) < _MAX_COPIES or nbytes + sum([x.nbytes for x in copies]) <= _MAX_COPIES * source.nbytes

    def _has_room(self, nbytes: int) -> bool:
        return len(self._results) < _MAX_KEPT and self.nbytes + nbytes <= self._max_nbytes

    def add(self, wish: Wish, versions: list[tuple[int, int]], arrays: Sequence[Pages]) -> bool:
        """All work that writes `arrays` is in the stream. False if others came first while it waited for that."""
        nbytes = sum([block.nbytes for pages in arrays for block in pages])
        if wish in self._results or not self._has_room(nbytes):
            return False
        result = self._results[wish] = Result(wish, versions, list(arrays), nbytes, self.now)
        for block in wish.sources:
            self.by_source[block].add(result)
        self.nbytes += nbytes
        self.made_count += 1
        return True

    def _drop(self, results: Iterable[Result]) -> None:
        for result in results:
            result.is_dropped = True
            del self._results[result.wish]
            for block in set(result.wish.sources):
                self.by_source[block].remove(result)
                if not self.by_source[block]:
                    del self.by_source[block]
            for lease in list(result.leases):
                lease.end()
            self.release(result)

    def release(self, result: Result) -> None:
        """Frees it, if it has been dropped and no run is using it."""
        if result.is_dropped and result.arrays and not result.leases:
            arrays, result.arrays = result.arrays, []
            self.nbytes -= result.nbytes
            for pages in arrays:
                self._free(pages)

    def forget(self, source: Block) -> None:
        self._drop(list(self.by_source[source]))

    def give_way(self) -> bool:
        """Memory is short. Returns whether there was anything to drop."""
        if not self._results:
            return False
        self._resumes_at = self.now + PATIENCE
        self._drop(list(self._results.values()))
        return True

    def unused_in(self, steps: Steps, but_for: Sequence[Pages]) -> Steps:
        """These steps find and keep only what is prepared from those arrays. Others' steps may come between them."""
        visible = {block for pages in but_for for block in pages}
        with contextlib.closing(running := (awaited for awaited in steps)):
            while True:
                self._visible = visible
                try:
                    awaited = next(running)
                except StopIteration:
                    return
                finally:
                    self._visible = None
                yield awaited

    def clear(self) -> None:
        self._drop(list(self._results.values()))
        self._sightings.trim(0)
