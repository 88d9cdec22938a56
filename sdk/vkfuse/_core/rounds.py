"""Finding the rounds of a Python loop in a long graph, and cutting it into equal blocks, which share one plan.

Nodes are taken in the order in which they were made, and compared by their operations alone, so rounds may differ in
their scalars, offsets and lengths. A graph may have several loops, or several passes of an inner one. What lies between
two is a block of its own.

Any set of nodes can be evaluated, so a wrong guess costs only time.
"""

import itertools
import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from vkfuse._core.small_results import LARGE_NBYTES
from vkfuse_plan import graph, ops
from vkfuse_plan.graph import Node

# About so many operations make a block, unless one round has more. Longer kernels take long to compile.
BLOCK_LENGTH = 128
# Operations alone may repeat sooner than rounds do, so a block has a multiple of one of these numbers of periods.
_MULTIPLES = 60, 12, 6, 2, 1
# So many operations show what a loop carries from round to round, even if its period seems shorter.
_MIN_SPAN = 32

# The search for a period starts from so many operations, at every `_MIN_SPAN`th place, and tries so many lengths.
_PROBE_LENGTH, _MAX_TRIES = 8, 32

_serial, _op = operator.attrgetter("serial"), operator.attrgetter("op")
# A byte for each operation.
_CODES = defaultdict[str, int](itertools.cycle(range(256)).__next__)


class _Stretch(NamedTuple):
    """Operations that repeat."""

    start: int
    stop: int
    period: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> int:
        return self.period * -(-_MIN_SPAN // self.period)

    @property
    def least_length(self) -> int:
        """That of a stretch that counts as a loop."""
        return 2 * self.span + self.period


def _common_length(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b))
    return count - ((int.from_bytes(a[:count]) ^ int.from_bytes(b[:count])).bit_length() + 7) // 8


def _stretch_through(codes: bytes, at: int, floor: int) -> _Stretch | None:
    """The loop that has the operation `at`, and none before `floor`. An outer one has to be far longer to count."""
    best, probe, after = None, codes[at : at + _PROBE_LENGTH], at + 1
    for _ in range(_MAX_TRIES):
        if (again := codes.find(probe, after, at + (len(codes) - floor) // 3 + len(probe))) < 0:
            break
        start = at - _common_length(codes[floor:at][::-1], codes[floor:again][::-1])
        found = _Stretch(start, again + _common_length(codes[at:], codes[again:]), again - at)
        if found.length >= found.least_length and (best is None or found.length > 2 * best.length):
            best = found
        after = max(again, found.stop - found.period) + 1
    return best


def _stretches(codes: bytes) -> Iterator[_Stretch]:
    at = floor = 0
    while at + _MIN_SPAN < len(codes):
        if (found := _stretch_through(codes, at, floor)) is None:
            at += _MIN_SPAN
        else:
            yield found
            at = floor = found.stop


def _base(node: Node) -> Node:
    return graph.peel(node)[0] if node.op == ops.VIEW else node


def _older(nodes: Iterable[Node], than: Node) -> set[Node]:
    """The lazy values that `nodes` read and that were made before another node. A view stands for its base."""
    serial = than.serial
    found = [_base(arg) for node in nodes for arg in node.args if arg.serial < serial and arg.args]
    return {node for node in found if node.args}


def _narrowest_place(order: Sequence[Node], period: int, span: int, fixed: set[Node]) -> int:
    """Where in the second round the fewest bytes are carried across. That is seldom within an expression."""
    last_read = {arg: at for at, node in enumerate(order[: 2 * span + period]) for arg in node.args if arg.args}
    places = range(span, span + period)
    serials, changes = [order[at].serial for at in places], [0] * (period + 1)
    for node, at in last_read.items():
        if node not in fixed and (first := bisect_right(serials, node.serial)) < (end := min(at - span + 1, period)):
            changes[first] += (nbytes := _base(node).nbytes)
            changes[end] -= nbytes
    carried = list(itertools.accumulate(changes[:-1]))
    return carried.index(min(carried))


def _fixed(order: Sequence[Node], stretch: _Stretch) -> set[Node]:
    """What was made before a loop and is read throughout."""
    return _older(order[stretch.stop - stretch.span : stretch.stop], order[stretch.start])


def _stay_lazy(fixed: set[Node], readers: Sequence[Node], max_nbytes: int) -> set[Node]:
    """The large ones, unless the loop takes parts of them. Those have to be in memory if they move."""
    large = {node for node in fixed if node.nbytes >= LARGE_NBYTES}
    parts = (node for node in (readers if large else ()) if node.op == ops.VIEW)
    return large.difference([base for node in parts if 4 * node.nbytes < (base := _base(node)).nbytes <= max_nbytes])


def _places(order: Sequence[Node], stretch: _Stretch, fixed: set[Node], *, goes_on: bool) -> list[int]:
    """Where to cut a loop. One that has ended is cut to its end, in blocks of few different lengths."""
    start, stop, period = stretch
    most = max(1, BLOCK_LENGTH // period)
    length = period * next(round(most / each) * each for each in _MULTIPLES if each <= most)
    start += _narrowest_place(order[start:stop], period, stretch.span, fixed)
    if len(order) - stop <= stretch.span + period:  # its last round is incomplete
        return list(range(start, stop - (stretch.least_length if goes_on else stretch.span) + 1, length))
    places = list(range(start, stop + 1, length))
    for bit in reversed(range((left := (stop - places[-1]) // period).bit_length())):
        if left >> bit & 1:
            places.append(places[-1] + (period << bit))
    return places


def cuts(operations: Iterable[Node], roots: Iterable[Node], max_nbytes: int, *, goes_on: bool) -> list[list[Node]]:
    """What to evaluate, one list after the other, so that only the last rounds stay lazy. Nothing, without a loop.

    No node has more than `max_nbytes`. If the loop `goes_on`, enough rounds stay to be known for one next time.
    """
    order = sorted(operations, key=_serial)
    stretches = list(_stretches(bytes(map(_CODES.__getitem__, map(_op, order)))))
    if not stretches or 2 * sum([each.length for each in stretches]) < len(order):
        return []
    starts, lazy = list[int](), set[Node]()
    for each in stretches:
        starts += _places(order, each, fixed := _fixed(order, each), goes_on=goes_on)
        lazy |= _stay_lazy(fixed, order[each.stop - each.span : each.stop], max_nbytes)
    if len(starts) < 2:
        return []
    serials, pieces = [order[first].serial for first in starts], [list[Node]() for _ in starts]
    carried = {x for x in map(_base, roots) if x.args and x.serial < serials[-1] and x.nbytes <= max_nbytes}
    for first, end in itertools.pairwise([*starts, len(order)]):
        carried |= _older(order[first:end], order[first])
    for node in sorted(carried - lazy, key=_serial):
        if node.nbytes > max_nbytes:
            return []
        pieces[min(bisect_right(serials, node.serial), len(starts) - 1)].append(node)
    # Otherwise something reads every round's values later on, and they would all have to be stored.
    is_narrow = max(map(len, pieces)) <= max(2 * _MIN_SPAN, *[each.period for each in stretches])
    return [piece for piece in pieces if piece] if is_narrow else []
