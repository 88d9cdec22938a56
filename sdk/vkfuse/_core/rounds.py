"""Finding the rounds of a Python loop in a long graph, and cutting it into equal blocks, which share one plan.

Nodes are taken in the order in which they were made, and compared by their operations alone, so rounds may differ in
their scalars, offsets and lengths. Any set of nodes can be evaluated, so a wrong guess costs only time.
"""

import itertools
import operator
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from vkfuse_plan import graph, ops
from vkfuse_plan.graph import Node

# About so many operations make a block, unless one round has more. Longer kernels take long to compile.
BLOCK_LENGTH = 128
# Operations alone may repeat sooner than rounds do, so a block has a multiple of one of these numbers of periods.
_MULTIPLES = 60, 12, 6, 2, 1
_MIN_ROUNDS = 3
# So many operations show what a loop carries from round to round, even if its period seems shorter.
_MIN_SPAN = 32

_serial = operator.attrgetter("serial")


def _period(names: list[str]) -> int | None:
    """That of the middle half, since a loop has something before it and its last round is incomplete."""
    middle = names[len(names) // 4 : 3 * len(names) // 4]
    lengths, first = range(1, len(middle) // _MIN_ROUNDS + 1), middle[:8]  # a quick test that few lengths pass
    return next((n for n in lengths if middle[n : n + 8] == first and middle[n:] == middle[:-n]), None)


def _repeating_part(names: list[str], period: int) -> range:
    if names[period:] == names[:-period]:
        return range(len(names))
    breaks = [-1, *itertools.compress(itertools.count(), map(operator.ne, names, names[period:])), len(names) - period]
    after = bisect_right(breaks, len(names) // 4)
    return range(breaks[after - 1] + 1, breaks[after] + period)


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


def cuts(operations: Iterable[Node]) -> list[list[Node]]:
    """What to evaluate, one list after the other, so that only the last rounds stay lazy. Nothing, without a loop."""
    order = sorted(operations, key=_serial)
    names = [node.op for node in order]
    if (period := _period(names)) is None:
        return []
    part, span = _repeating_part(names, period), period * -(-_MIN_SPAN // period)
    most = max(1, BLOCK_LENGTH // period)
    length = period * next(round(most / each) * each for each in _MULTIPLES if each <= most)
    if len(part) < max(length, span + period) + span:
        return []
    # What was made before the loop and is read throughout stays lazy.
    fixed = _older(order[part.stop - span : part.stop], order[part.start])
    start = part.start + _narrowest_place(order[part.start :], period, span, fixed)
    starts = range(start, part.stop - span + 1, length)
    carried = set[Node]()
    for first, end in itertools.pairwise([*starts, len(order)]):
        carried |= _older(order[first:end], order[first])
    serials, pieces = [order[first].serial for first in starts], [list[Node]() for _ in starts]
    for node in sorted(carried - fixed, key=_serial):
        pieces[min(bisect_right(serials, node.serial), len(starts) - 1)].append(node)
    # Otherwise something reads every round's values later on, and they would all have to be stored.
    is_narrow = max(map(len, pieces)) <= max(period, 2 * _MIN_SPAN)
    return [piece for piece in pieces if piece] if is_narrow else []
