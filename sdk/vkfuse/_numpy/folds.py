"""Any function of two arrays, folded along their first axis. Most methods of ufuncs come to one of these.

One that can be regrouped takes about as many steps as the length has binary digits. Any other takes one for each
element, and raises NotImplementedError where those are too many for a plan.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from vkfuse._array import Array
from vkfuse._functions import namespace as xp
from vkfuse._functions.sorting import gathered

_MAX_STEPS = 64


class Fold(NamedTuple):
    function: Callable[[Array, Array], Array]
    # Whether it is associative and commutative, but for rounding.
    may_regroup: bool

    def _allow(self, steps: int) -> None:
        if steps > _MAX_STEPS:
            raise NotImplementedError

    def total(self, x: Array) -> Array:
        if not self.may_regroup:
            self._allow(len(x))
            return functools.reduce(self.function, x).copy()
        while (n := len(x)) > 1:
            halves = self.function(x[: n // 2], x[n - n // 2 :])
            x = xp.concat([halves, x[n // 2 : n - n // 2]]) if n % 2 else halves
        return x[0].copy()

    def running(self, x: Array) -> Array:
        if (n := len(x)) < 2:
            return x.copy()
        if not self.may_regroup:
            self._allow(n)
            totals: list[Array] = list(itertools.accumulate(x, self.function))
            return xp.stack(totals)
        result = x.copy()
        result[1::2] = pairs = self.running(self.function(x[: n - 1 : 2], x[1::2]))
        result[2::2] = self.function(pairs[: (n - 1) // 2], x[2::2])
        return result

    def segments(self, first: Array, x: Array, starts: Array, stops: Array, longest: int) -> Array:
        """Each row of `first`, folded with the rows of `x` from its start to its stop."""

        def joined(total: Array, rows: Array, place: Array, is_term: Array) -> Array:
            term = gathered(rows, xp.where(is_term, place, 0))
            return xp.where(is_term.reshape(-1, *[1] * (x.ndim - 1)), self.function(total, term), total)

        if not self.may_regroup:
            self._allow(longest)
            for step in range(longest):
                first = joined(first, x, starts + step, starts + step < stops)
            return first
        # Each pass takes in the odd row at either end, which leaves whole pairs: the rows of the next pass.
        for _ in range(longest.bit_length()):
            is_open = starts < stops
            first = joined(first, x, starts, is_open & ((starts & 1) == 1))
            first = joined(first, x, stops - 1, is_open & ((stops & 1) == 1))
            x, starts, stops = self.function(x[: len(x) - 1 : 2], x[1::2]), (starts + 1) >> 1, stops >> 1
        return first
