"""The results of a function of integers, kept for whole classes of them: those for which it goes the same way.

The first case is not worth a class. For each later one that no class takes, the function is run on symbols, with as
much variety as the cases so far have shown.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from vkfuse_plan.symbols import Evaluate, Formulas, Symbol

T = TypeVar("T")
Case: TypeAlias = tuple[int, ...]

MAX_CLASSES = 16
# The first case, and the latest that no class took.
_MAX_CASES = 6
# A run on symbols takes about twice as long. After so many classes in a row that served nothing, it is seldom tried.
_PATIENCE = 8


class _Class(NamedTuple):
    evaluate: Evaluate
    # Where each variable first stands in a case, the fixed numbers, and how to get the whole case from both.
    places: list[int]
    fixed: list[int]
    spread: Callable[[list[Any]], Case]

    def result(self, case: Case) -> Any:
        values = list(map(case.__getitem__, self.places))
        return self.spread(values + self.fixed) == case and (results := self.evaluate(*values)) and results[0]


class Trial(Generic[T]):
    """Inside `with`, run the function on `numbers` and hand its result to `conclude`."""

    def __init__(self, cases: Sequence[Case], kind: type[Symbol], add: Callable[[_Class], None]) -> None:
        self._formulas, self._case, self._add = Formulas(kind), cases[0], add
        columns = list(zip(*cases, strict=True))
        first_at = {column: place for place, column in reversed(list(enumerate(columns)))}
        varying = [column for column in first_at if len(set(column)) > 1]
        fixed = [column for column in first_at if len(set(column)) == 1]
        indices = list(map({column: index for index, column in enumerate(varying + fixed)}.__getitem__, columns))
        self._places, self._fixed = [first_at[each] for each in varying], [column[0] for column in fixed]
        self._spread = operator.itemgetter(*indices) if len(indices) > 1 else tuple
        self.numbers: Case = self._spread([*map(self._formulas.variable, varying), *self._fixed])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._formulas.close()

    def conclude(self, result: T, max_characters: float = math.inf) -> T:
        """The same result in plain integers. It has to be a tuple or a struct that is not empty."""
        evaluate = self._formulas.compile([result], max_characters)
        self._add(made := _Class(evaluate, self._places, self._fixed, self._spread))
        found: T = made.result(self._case)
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
        for each in self._classes:
            result: T = each.result(case)
            if result and suits(result):
                self._misses = 0
                return result
        return None

    def trial(self, case: Case) -> Trial[T] | None:
        """For a case that no class took. None if the function should run on plain integers."""
        if not (others := [each for each in self._cases if each != case]):
            return None
        self._cases = [others[0], *others[1:][2 - _MAX_CASES :], case]
        self._misses += 1
        is_hopeless = self._misses > _PATIENCE and self._misses.bit_count() > 1
        return None if is_hopeless else Trial([case, *others], self._kind, self._add)

    def _add(self, made: _Class) -> None:
        self._classes = [made, *self._classes[: self._max_count - 1]]
