"""Networks of comparisons that find the element of one rank, cut down from Batcher's odd-even merge sort."""

import functools
from typing import NamedTuple


class Comparison(NamedTuple):
    """The lesser of two places goes to `low` and the greater to `high`, as far as anything later reads them."""

    low: int
    high: int
    needs_low: bool
    needs_high: bool


def _merged(a: list[int], b: list[int], pairs: list[tuple[int, int]]) -> list[int]:
    """The places of two ascending runs, in the order in which they ascend after the `pairs` that this adds."""
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        pairs.append((a[0], b[0]))
        return a + b
    (first, *evens), odds = _merged(a[::2], b[::2], pairs), _merged(a[1::2], b[1::2], pairs)
    neighbours = list(zip(odds, evens, strict=False))
    pairs += neighbours
    return [first, *(place for pair in neighbours for place in pair), *odds[len(evens) :], *evens[len(odds) :]]


def _sorted(places: list[int], column: int, pairs: list[tuple[int, int]]) -> list[int]:
    if len(places) == 1:
        return places
    unit = column if len(places) > column else 1
    half = len(places) // unit // 2 * unit
    return _merged(_sorted(places[:half], column, pairs), _sorted(places[half:], column, pairs), pairs)


@functools.lru_cache(maxsize=64)
def network(count: int, rank: int, column: int = 1) -> tuple[list[Comparison], int]:
    """The comparisons, and the place where they leave that rank.

    Each run of `column` places is sorted first, so windows that overlap by whole columns have comparisons in common.
    """
    pairs: list[tuple[int, int]] = []
    place = _sorted(list(range(count)), column, pairs)[rank]
    needed, kept = {place}, []
    for low, high in reversed(pairs):
        if low in needed or high in needed:
            kept.append(Comparison(low, high, low in needed, high in needed))
            needed |= {low, high}
    return kept[::-1], place
