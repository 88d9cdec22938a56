"""Traces that serve a whole class of lengths and ints, and when to make one.

A function is traced on symbols only after an ordinary trace, its *witness*, has shown that this can do no harm. The
result is kept only if, for the numbers of an ordinary trace, it is the very same graph. So symbols that fail to pass
for integers cost time, and no more.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from vkfuse._jit.programs import Match
from vkfuse._jit.reads.watch import Instruction, Trail
from vkfuse._jit.signatures import INTEGERS
from vkfuse._jit.traced import Call, Traced, Witness
from vkfuse._jit.variables import Variables
from vkfuse_plan.size_classes import MAX_CLASSES, Case, Variety, is_hopeless

_MAX_WITNESSES = 4
# After so many traces on symbols in a row that served no other call, it is seldom tried.
_PATIENCE = 4


@functools.lru_cache(maxsize=4096)
def _split(signature: Any) -> tuple[Hashable, Case]:
    """A leaf's signature without its numbers, and those. Much turns on 0 and 1, so they stay among the first."""
    if type(signature) is not tuple:
        return signature, ()
    if type(kind := signature[0]) is tuple:
        shape, dtype, is_scalar, strides, follows_numpy = signature
        numbers = (*shape, *(strides or ()))
        return (len(shape), dtype, is_scalar, follows_numpy, *[n if abs(n) < 2 else None for n in numbers]), numbers
    return (kind, (int(signature[1]),)) if kind in INTEGERS else (signature, ())


def split(signatures: Sequence[Any]) -> tuple[tuple[Hashable, ...], tuple[Case, ...]]:
    parts = list(map(_split, signatures))
    return tuple(map(operator.itemgetter(0), parts)), tuple(map(operator.itemgetter(1), parts))


class _Class(NamedTuple):
    traced: Traced
    variables: Variables

    def agrees_with(self, case: Case, witness: Witness) -> bool:
        values = self.variables.variety.values_in(case)
        return values is not None and self.traced.agrees_with(witness, values)


class Family:
    """The calls whose signatures differ only in their numbers. Threads share it, and at worst trace twice."""

    def __init__(self, numbers: Sequence[Case]) -> None:
        self._spots = [(leaf, index) for leaf, each in enumerate(numbers) for index in range(len(each))]
        self._classes: list[_Class] = []
        # The ordinary traces that no trace on symbols has been tried for.
        self._witnesses: dict[Case, Witness] = {}
        # One for each earlier class, so that the next has at least as much variety.
        self._cases: list[Case] = []
        # Where in a case the numbers are that the function needs as plain integers.
        self._pinned: set[int] = set()
        # What any witness has run, so that calls may take turns at two branches.
        self._instructions: set[Instruction] = set()
        self._misses = 0

    def find(self, call: Call, numbers: Sequence[Case]) -> tuple[Traced, Match] | None:
        case = tuple(itertools.chain.from_iterable(numbers))
        for traced, variables in self._classes:
            values = variables.variety.values_in(case)
            if values and traced.serves(values) and (match := traced.match(call)):
                self._misses = 0
                return traced, match
        return None

    def trace(self, call: Call, numbers: Sequence[Case]) -> tuple[Traced, Match]:
        case = tuple(itertools.chain.from_iterable(numbers))
        if not (witnesses := self._take_witnesses(call, case)):
            return self._trace_plainly(call, case)
        cases = [case, *witnesses, *self._cases]
        made = _Class(Traced(call), variables := Variables(Variety.among(cases, self._pinned), self._spots))
        effects = {instruction for each in witnesses.values() for instruction in each.trail.effects}
        match, pinned = made.traced.record_on_symbols(call, variables, Trail(self._instructions, effects))
        if match is not None and any(itertools.starmap(made.agrees_with, witnesses.items())):
            found = made.traced, match
        else:
            found = plain, _ = self._trace_plainly(call, case)  # if this raises, the symbols were not to blame
            if match is None or plain.witness is None or not made.agrees_with(case, plain.witness):
                self._pinned |= variables.spots_of(pinned if match is None else range(len(variables.variety.places)))
                return found
            self._witnesses.pop(case, None)
        self._classes, self._cases = [made, *self._classes[: MAX_CLASSES - 1]], cases[:MAX_CLASSES]
        return found

    def _take_witnesses(self, call: Call, case: Case) -> dict[Case, Witness]:
        """Those that vouch for this call, if it is worth a trace on symbols."""
        found = {}
        for other, witness in list(self._witnesses.items()):
            differing = [spot for spot, number in enumerate(other) if number != case[spot]]
            is_followed = not any(spot in self._pinned or other[spot] in witness.converted for spot in differing)
            if differing and is_followed and witness.guard(call) is not None:
                found[other] = self._witnesses.pop(other, witness)
        self._misses += bool(found)
        return {} if is_hopeless(self._misses, _PATIENCE) else found

    def _trace_plainly(self, call: Call, case: Case) -> tuple[Traced, Match]:
        match = (traced := Traced(call)).record(call)
        if traced.witness is not None:
            self._instructions |= traced.witness.trail.instructions
            self._witnesses = dict([*self._witnesses.items(), (case, traced.witness)][-_MAX_WITNESSES:])
        return traced, match
