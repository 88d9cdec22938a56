"""The user's loops that stay slower than NumPy, since their arrays are too small to pay for recording or a read."""

import dis
import functools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType

from vkfuse._core import callers
from vkfuse_plan import ops
from vkfuse_plan.graph import Node

# NumPy is done with so many elements in the time that it takes to record an operation and have it run.
_FEW_ELEMENTS = 2048
# So many operations stand for a graph, and one read for so many.
_SAMPLE_COUNT, READS_A_SAMPLE = 24, 64
# With fewer, a loop has lost only some tens of milliseconds.
_MANY_OPERATIONS, _MANY_READS = 8192, 512
_MAX_LOOPS, _MAX_NAMED = 1024, 3
# The arguments of which these touch as many elements as they make or write.
_PARTS = {ops.VIEW: slice(0), ops.ASSIGN: slice(1, 2), ops.SCATTER: slice(1), **dict.fromkeys(ops.LOOKUPS, slice(1))}

# By the file and line of a loop.
operations, reads = Counter[str](), Counter[str]()


def _is_tiny(roots: Sequence[Node]) -> bool:
    sample = [node for node in roots if node.args][:_SAMPLE_COUNT]
    for node in sample:
        touched = [*node.args[_PARTS.get(node.op, slice(None))], *[node] * (node.op not in (ops.ASSIGN, ops.SCATTER))]
        if any(each.size > _FEW_ELEMENTS for each in touched):
            return False
        if len(sample) < _SAMPLE_COUNT:
            sample += [arg for arg in node.args if arg.args]
    return bool(sample)


@functools.lru_cache(maxsize=256)
def _loops_in(code: CodeType) -> list[tuple[range, int]]:
    """The offsets of each loop's instructions and its first line, from the shortest loop to the longest."""
    instructions = list(dis.get_instructions(code))
    lines = {each.offset: each.positions and each.positions.lineno for each in instructions}
    spans = [range(each.argval, each.offset + 1) for each in instructions if "JUMP_BACKWARD" in each.opname]
    found = [(span, min(filter(None, map(lines.get, span)), default=code.co_firstlineno)) for span in spans]
    return sorted(found, key=lambda loop: len(loop[0]))


def _innermost_loop() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not callers.is_in(frame, ("vkfuse.", "numpy.")):
            for span, line in _loops_in(frame.f_code):
                if frame.f_lasti in span and not callers.is_library(frame):
                    return f"{frame.f_code.co_filename}:{line}"
        frame = frame.f_back
    return None


def note(counts: Counter[str], count: int, roots: Sequence[Node]) -> None:
    """The running loop has recorded so many operations, or made so many reads, of which `roots` are the latest."""
    if _is_tiny(roots) and (loop := _innermost_loop()) is not None and (loop in counts or len(counts) < _MAX_LOOPS):
        counts[loop] += count


def advice() -> Iterator[str]:
    worst = operations.copy().most_common(_MAX_NAMED)
    deeds = {loop: f"did about {n:,} operations on" for loop, n in worst if n >= _MANY_OPERATIONS}
    worst = reads.copy().most_common(_MAX_NAMED)
    deeds |= {loop: f"made about {n:,} reads of" for loop, n in worst if n >= _MANY_READS}
    for loop, deed in deeds.items():
        yield (
            f"the loop at {loop} {deed} single elements or tiny arrays, where NumPy is quicker: work on whole rows or "
            "arrays, or give this loop NumPy's arrays from x.numpy()"
        )
