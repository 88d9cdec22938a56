"""The results of a function of integers, kept for whole classes of them: those for which it goes the same way.

The first case is not worth a class. For each later one that no class takes, the function is run on symbols, with as
much variety as the cases so far have shown.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from vkfuse_plan.symbols import Evaluate, Formulas, Symbol

T = TypeVar("T")
Case: TypeAlias = tuple[int, ...]

MAX_CLASSES = 16
# The first case, and the latest that no class took.
_MAX_CASES = 6
# A run on symbols takes about twice as long. After so many classes in a row that served nothing, it is seldom tried.
_PATIENCE = 8


def is_hopeless(misses: int, patience: int) -> bool:
    """Once patience has run out, symbols are tried only when the misses in a row have doubled."""
    return misses > patience and misses.bit_count() > 1


class Variety(NamedTuple):
    """The numbers that differ among some cases. Those that have always been equal are one variable."""

    example: Case
    # For each spot in a case its variable, if it has one, and for each variable its first spot.
    numbers: Sequence[int | None]
    places: Sequence[int]
    # From the variables' values and the example, the case.
    spread: Callable[[tuple[Any, ...]], Case]

    @classmethod
    def among(cls, cases: Sequence[Case], pinned: Collection[int] = ()) -> Self:
        """The first of `cases` is the example. The spots in `pinned` get no variable."""
        found: dict[Case, int] = {}
        numbers = [
            None if spot in pinned or len(set(column)) == 1 else found.setdefault(column, len(found))
            for spot, column in enumerate(zip(*cases, strict=True))
        ]
        indices = [len(found) + spot if number is None else number for spot, number in enumerate(numbers)]
        spread = operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(slice(1))
        first_at = {number: spot for spot, number in reversed(list(enumerate(numbers)))}
        return cls(cases[0], numbers, [first_at[number] for number in range(len(found))], spread)

    def with_values(self, values: Iterable[Any]) -> Case:
        return self.spread((*values, *self.example))

    def values_in(self, case: Case) -> Case | None:
        """None if the case differs from the example in more than the variables."""
        values = tuple(map(case.__getitem__, self.places))
        return values if self.spread(values + self.example) == case else None


class _Class(NamedTuple):
    evaluate: Evaluate
    variety: Variety

    def result(self, case: Case) -> Any:
        values = self.variety.values_in(case)
        return values is not None and (results := self.evaluate(*values)) and results[0]


class Trial(Generic[T]):
    """Inside `with`, run the function on `numbers` and hand its result to `conclude`."""

    def __init__(self, cases: Sequence[Case], kind: type[Symbol], add: Callable[[_Class], None]) -> None:
        self._formulas, self._variety, self._add = Formulas(kind), Variety.among(cases), add
        columns = ([case[place] for case in cases] for place in self._variety.places)
        self.numbers = self._variety.with_values(map(self._formulas.variable, columns))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._formulas.close()

    def conclude(self, result: T, max_characters: float = math.inf) -> T:
        """The same result in plain integers. It has to be a tuple or a struct that is not empty."""
        evaluate = self._formulas.compile([result], max_characters)
        self._add(made := _Class(evaluate, self._variety))
        found: T = made.result(self._variety.example)
        return found


class SizeClasses(Generic[T]):
    """For cases of one length."""

    def __init__(self, first: Case, kind: type[Symbol] = Symbol, max_count: int = MAX_CLASSES) -> None:
        self._kind, self._cases, self._max_count = kind, [first], max_count
        self._classes: list[_Class] = []
        # Since a class last served a case.
        self._misses = 0

    def has_other_than(self, case: Case) -> bool:
        return self._cases != [case]

    def find(self, case: Case, suits: Callable[[T], bool] = bool) -> T | None:
        tried, values = None, None
        for evaluate, variety in self._classes:
            if variety is not tried:
                tried, values = variety, variety.values_in(case)
            if values is not None and (results := evaluate(*values)) and results[0] and suits(results[0]):
                self._misses = 0
                result: T = results[0]
                return result
        return None

    def trial(self, case: Case) -> Trial[T] | None:
        """For a case that no class took. None if the function should run on plain integers."""
        if not (others := [each for each in self._cases if each != case]):
            return None
        self._cases = [others[0], *others[1:][2 - _MAX_CASES :], case]
        self._misses += 1
        return None if is_hopeless(self._misses, _PATIENCE) else Trial([case, *others], self._kind, self._add)

    def _add(self, made: _Class) -> None:
        """Classes share their variety where they can, so that a case is held to it only once."""
        for _, variety in self._classes[:1]:
            if variety.numbers == made.variety.numbers and variety.values_in(made.variety.example) is not None:
                made = made._replace(variety=variety)
        self._classes = [made, *self._classes[: self._max_count - 1]]
