"""Which of a call's lengths, strides and ints a trace takes as symbols."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vkfuse._array import Array
from vkfuse_plan.size_classes import Case, Variety


def _numbers_of(leaf: Any) -> Case:
    return (*leaf.shape, *(leaf.element_strides or ())) if type(leaf) is Array else (int(leaf),)


class Variables(NamedTuple):
    """A case has all numbers of all leaves."""

    variety: Variety
    # For each spot in a case, its leaf and its place among that one's numbers.
    spots: Sequence[tuple[int, int]]

    def of_leaves(self, leaves: Sequence[Any]) -> Case:
        spots = map(self.spots.__getitem__, self.variety.places)
        return tuple([_numbers_of(leaves[leaf])[index] for leaf, index in spots])

    def spots_of(self, variables: Iterable[int]) -> set[int]:
        wanted = set(variables)
        return {spot for spot, number in enumerate(self.variety.numbers) if number in wanted}

    def by_leaf(self, symbols: Sequence[Any]) -> dict[int, list[Any]]:
        """The numbers of the leaves that have a variable among them."""
        found = {self.spots[spot][0]: list[Any]() for spot in self.spots_of(range(len(symbols)))}
        for (leaf, _), number in zip(self.spots, self.variety.with_values(symbols), strict=True):
            found.get(leaf, []).append(number)
        return found
