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
# Writes keep kernels short, so a block that has some is twice as long.
BLOCK_LENGTH = 128
# Operations alone may repeat sooner than rounds do, so a block has a multiple of one of these numbers of periods.
_MULTIPLES = 60, 12, 6, 2, 1
# So many operations show what a loop carries from round to round, even if its period seems shorter.
_MIN_SPAN = 32

# The search for a period starts from so many operations, at every `_MIN_SPAN`th place, and tries so many lengths.
_PROBE_LENGTH, _MAX_TRIES = 8, 32
# So many rounds show which offsets and lengths move.
_TELLING_ROUNDS = 8

_serial, _op, _place = operator.attrgetter("serial"), operator.attrgetter("op"), operator.attrgetter("shape", "attr")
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


class Motion(NamedTuple):
    """What differs from round to round in an operation: the lengths of these axes, and perhaps its offset."""

    axes: tuple[int, ...] = ()
    offset: bool = False


def _motion(rounds: Sequence[Node]) -> Motion:
    """Values that recur may only be those of several statements that have the same operations."""
    columns = zip(*[node.shape for node in rounds], strict=False)
    axes = [axis for axis, lengths in enumerate(columns) if len(set(lengths)) == len(rounds)]
    return Motion(tuple(axes), len({getattr(node.attr, "offset", None) for node in rounds}) == len(rounds))


class Motions:
    """Those of a loop's operations, as its first rounds show them. It holds no node."""

    def __init__(self, order: Sequence[Node], stretch: _Stretch) -> None:
        start, stop, period = stretch
        first = order[start : min(stop, start + _TELLING_ROUNDS * period)]
        changes = map(operator.ne, map(_place, first), map(_place, first[period:]))
        moving = itertools.compress(range(period), changes)
        self._period, self._serials = period, list(map(_serial, order[start:stop]))
        self._found = {at: each for at in moving if any(each := _motion(first[at::period]))}

    def __bool__(self) -> bool:
        return bool(self._found)

    def of(self, node: Node) -> Motion:
        at = bisect_right(self._serials, node.serial) - 1
        return self._found.get(at % self._period, Motion()) if self._serials[at] == node.serial else Motion()


def _places(order: Sequence[Node], stretch: _Stretch, fixed: set[Node], *, goes_on: bool, moves: bool) -> list[int]:
    """Where to cut a loop. One that has ended is cut to its end, in blocks of few different lengths.

    The last rounds of one that `moves` are a block too, since a plan for their very offsets needs kernels of its own.
    """
    start, stop, period = stretch
    has_writes = not graph.WRITES.isdisjoint(map(_op, order[start : start + period]))
    most = max(1, BLOCK_LENGTH * (1 + has_writes) // period)
    length = period * next(round(most / each) * each for each in _MULTIPLES if each <= most)
    start += _narrowest_place(order[start:stop], period, stretch.span, fixed)
    if len(order) - stop <= stretch.span + period:  # its last round may be incomplete
        if goes_on or not moves:
            return list(range(start, stop - (stretch.least_length if goes_on else stretch.span) + 1, length))
        last = range(start, min(stop + 1, len(order)), period)[-1]
        return [*range(start, last, length), last]
    places = list(range(start, stop + 1, length))
    for bit in reversed(range((left := (stop - places[-1]) // period).bit_length())):
        if left >> bit & 1:
            places.append(places[-1] + (period << bit))
    return places


class Cut(NamedTuple):
    nodes: list[Node]
    # None for what lies between two loops.
    motions: Motions | None


def cuts(operations: Iterable[Node], roots: Iterable[Node], max_nbytes: int, *, goes_on: bool) -> list[Cut]:
    """What to evaluate, one list after the other, so that only the last rounds stay lazy. Nothing, without a loop.

    No node has more than `max_nbytes`. If the loop `goes_on`, enough rounds stay to be known for one next time.
    """
    order = sorted(operations, key=_serial)
    stretches = list(_stretches(bytes(map(_CODES.__getitem__, map(_op, order)))))
    if not stretches or 2 * sum([each.length for each in stretches]) < len(order):
        return []
    starts, pieces, lazy = list[int](), list[Cut](), set[Node]()
    for each in stretches:
        fixed, motions = _fixed(order, each), Motions(order, each)
        starts += (places := _places(order, each, fixed, goes_on=goes_on, moves=bool(motions)))
        pieces += [Cut([], motions if number else None) for number in range(len(places))]
        lazy |= _stay_lazy(fixed, order[each.stop - each.span : each.stop], max_nbytes)
    if len(starts) < 2:
        return []
    serials = [order[first].serial for first in starts]
    # A large root from before the loops may have nothing to do with them, and may never have to be stored.
    began = order[stretches[0].start].serial
    bases = [x for x in map(_base, roots) if x.args and (x.serial >= began or x.nbytes < LARGE_NBYTES)]
    carried = {x for x in bases if x.serial < serials[-1] and x.nbytes <= max_nbytes}
    for first, end in itertools.pairwise([*starts, len(order)]):
        carried |= _older(order[first:end], order[first])
    for node in sorted(carried - lazy, key=_serial):
        if node.nbytes > max_nbytes:
            return []
        pieces[min(bisect_right(serials, node.serial), len(starts) - 1)].nodes.append(node)
    # Otherwise something reads every round's values later on, and they would all have to be stored.
    is_narrow = max([len(each.nodes) for each in pieces]) <= max(2 * _MIN_SPAN, *[each.period for each in stretches])
    return [piece for piece in pieces if piece.nodes] if is_narrow else []
