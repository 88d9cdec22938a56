"""Which of a call's lengths, strides and ints a trace takes as symbols."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

from vkfuse._array import Array
from vkfuse_plan.size_classes import Case


def _numbers_of(leaf: Any) -> Case:
    return (*leaf.shape, *(leaf.element_strides or ())) if type(leaf) is Array else (int(leaf),)


class Variables(NamedTuple):
    """A case has all numbers of all leaves. Those that have always been equal are one variable."""

    example: Case
    # For each spot in a case: its leaf and its place among that one's numbers, and its variable if it has one.
    spots: Sequence[tuple[int, int]]
    numbers: Sequence[int | None]
    # For each variable, its first spot.
    places: Sequence[int]
    # From the variables' values and the example, the case.
    spread: Callable[[Case], Case]

    @classmethod
    def among(cls, cases: Sequence[Case], pinned: Collection[int], spots: Sequence[tuple[int, int]]) -> Self:
        """For the first of `cases`, and as much variety as they show."""
        found: dict[Case, int] = {}
        numbers = [
            None if spot in pinned or len(set(column)) == 1 else found.setdefault(column, len(found))
            for spot, column in enumerate(zip(*cases, strict=True))
        ]
        indices = [len(found) + spot if number is None else number for spot, number in enumerate(numbers)]
        spread = operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(slice(1))
        return cls(cases[0], spots, numbers, list(map(numbers.index, range(len(found)))), spread)

    def of(self, case: Case) -> Case | None:
        """Their values, unless the case differs from the example in more."""
        values = tuple(map(case.__getitem__, self.places))
        return values if self.spread(values + self.example) == case else None

    def of_leaves(self, leaves: Sequence[Any]) -> Case:
        return tuple([_numbers_of(leaves[leaf])[index] for leaf, index in map(self.spots.__getitem__, self.places)])

    def spots_of(self, variables: Iterable[int]) -> set[int]:
        wanted = set(variables)
        return {spot for spot, number in enumerate(self.numbers) if number in wanted}

    def by_leaf(self, symbols: Sequence[Any]) -> dict[int, list[Any]]:
        """The numbers of the leaves that have a variable among them."""
        found = {self.spots[spot][0]: list[Any]() for spot in self.spots_of(range(len(symbols)))}
        for (leaf, _), number in zip(self.spots, self.spread((*symbols, *self.example)), strict=True):
            found.get(leaf, []).append(number)
        return found
