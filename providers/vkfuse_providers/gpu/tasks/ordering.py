"""Which dispatches of a joined plan go side by side. A barrier stands only between one step and the next."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

# How many steps back work may move, and how much a step may have. Both bound the temporaries in use at once.
_REACH, _WIDTH = 6, 8


class Touch(NamedTuple):
    """The arrays that some work reads, and those that it writes."""

    reads: list[Hashable]
    writes: list[Hashable]


def steps_of(touches: Iterable[Touch]) -> list[int]:
    """For each, the earliest step that follows all that it depends on, if there is room."""
    written_at, used_at, widths, steps, last = dict[Hashable, int](), dict[Hashable, int](), Counter[int](), [], 0
    for reads, writes in touches:
        after = [*[written_at.get(each, -1) for each in reads], *[used_at.get(each, -1) for each in writes]]
        step = max(0, last - _REACH, max(after) + 1)
        while widths[step] >= _WIDTH:
            step += 1
        for each in reads:
            used_at[each] = max(used_at.get(each, step), step)
        for each in writes:
            written_at[each] = used_at[each] = step
        widths[step] += 1
        last = max(last, step)
        steps.append(step)
    return steps
