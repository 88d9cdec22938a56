"""The cache that keeps what was used last."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """At most `max_count` values, whose weights add up to at most `max_weight` unless there is only one.

    `discard` is told of each value that is dropped. No total is kept, which Ctrl-C could make wrong: only a bound on
    it, and the weights are added up again when that is too high.
    """

    def __init__(self, max_count: int, max_weight: float = math.inf, discard: Callable[[V], object] = id) -> None:
        self._max_count = max_count
        self._max_weight = max_weight
        self._discard = discard
        self._weight_bound = 0
        # The least recently used comes first. An entry has its own key, which is found again without a comparison.
        self._entries: OrderedDict[K, tuple[V, int, K]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def _unordered(self) -> list[tuple[V, int, K]]:
        return list(dict.values(self._entries))  # an OrderedDict's own walk hashes every key

    def values(self) -> list[V]:
        return list(map(itemgetter(0), self._unordered()))

    def items(self) -> list[tuple[K, V]]:
        return list(map(itemgetter(2, 0), self._unordered()))

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        try:  # noqa: SIM105 - `suppress` takes as long as the rest
            self._entries.move_to_end(entry[2])
        except KeyError:  # another thread has just dropped it
            pass
        return entry[0]

    def _cut_to(self, count: float, weight: float) -> None:
        total = 0
        if self._weight_bound > weight:
            total = self._weight_bound = sum(map(itemgetter(1), self._unordered()))
        while self._entries and (len(self._entries) > count or total > weight):
            value, its_weight, _ = self._entries.popitem(last=False)[1]
            total -= its_weight
            self._discard(value)

    def make_room(self, weight: int = 0) -> None:
        self._cut_to(self._max_count - 1, self._max_weight - weight)

    def put(self, key: K, value: V, weight: int = 0) -> V:
        """Returns `value`. One that it replaces is not discarded."""
        if key not in self._entries:
            self.make_room(weight)
        self._weight_bound += weight
        self._entries[key] = value, weight, key
        return value

    def trim(self, share: float) -> None:
        """Keep this share of both bounds."""
        self._cut_to(share * self._max_count, share * self._max_weight if share else math.inf)

    def drop(self, is_stale: Callable[[K], bool]) -> None:
        for key in list(filter(is_stale, dict.keys(self._entries))):
            self._discard(self._entries.pop(key)[0])
