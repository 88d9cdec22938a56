"""A program made ready to run many times: all that does not depend on the arrays and scalars is worked out once."""

import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from vkfuse_plan.symbols import example
from vkfuse_providers.gpu.codegen.geometry import as_words
from vkfuse_providers.gpu.codegen.program import Dispatch, Marked, Program
from vkfuse_providers.gpu.runtime.slabs import aligned
from vkfuse_providers.tuning import Choices

# Scratch slots up to this size share one allocation.
_SHARED_SCRATCH_NBYTES = 256 << 10


class Wiring(NamedTuple):
    """The part of a recipe that has no offsets or sizes in it."""

    # Each is an array, counting inputs, outputs and scratch, and one of its pages. The first few are only read.
    pages: list[tuple[int, int]]
    read_count: int
    # For each dispatch: the pages that it binds, how to pack and pick its parameters, and their size.
    bound: list[list[int]]
    packers: list[tuple[Callable[..., bytes], Callable[[list[Any]], tuple[Any, ...]]]]
    nbytes: list[int]
    # Equal for recipes whose dispatches touch the same slots, and have their addresses and scalars in the same places.
    key: str = ""


class Outline(NamedTuple):
    """What it takes to make recipes of some of a program's dispatches."""

    input_count: int
    array_count: int
    scratch: tuple[int, ...]
    marked: tuple[Marked, ...]

    def nbytes(self, slot: int) -> int:
        """Of a slot of scratch."""
        return self.scratch[slot - self.array_count]


class Recipe(NamedTuple):
    """A run lists its starts, then `fixed`, then its scalars, and each dispatch picks its parameters from that list."""

    dispatches: tuple[Dispatch, ...]
    choices: Choices
    # The sizes to allocate.
    scratch: tuple[int, ...]
    # Where each binding lies: one of the wiring's pages, and an offset into that.
    starts: tuple[tuple[int, int], ...]
    fixed: tuple[bytes, ...]
    outline: Outline
    wiring: Wiring


def _place_scratch(program: Program) -> tuple[list[int], dict[int, tuple[int, int]]]:
    """The sizes to allocate, and for each slot in use its array and its offset there."""
    sizes: list[int] = []
    places, shared = {slot: (slot, 0) for slot in range(program.array_count)}, None
    bound = {slot for each in program.dispatches for slot, _ in (*each.reads, *each.writes)}
    for slot, nbytes in enumerate(map(aligned, program.scratch), program.array_count):
        if slot not in bound:
            continue
        is_small = nbytes <= _SHARED_SCRATCH_NBYTES
        if not is_small or shared is None or sizes[shared] + nbytes > program.limits.page_nbytes:
            sizes.append(0)
            index = len(sizes) - 1
            shared = index if is_small else shared
        else:
            index = shared
        places[slot] = program.array_count + index, sizes[index]
        sizes[index] += nbytes
    return sizes, places


def recipe_of(program: Program) -> Recipe:
    dispatches, (scratch, places) = tuple(program.dispatches), _place_scratch(program)
    rows = [(*each.reads, *each.writes) for each in dispatches]
    page_of = {(slot, page): (places[slot][0], page) for row in rows for slot, page in row}
    bindings, pages = list(page_of), sorted(set(page_of.values()))
    starts = tuple([(pages.index(page), places[slot][1]) for (slot, _), page in page_of.items()])
    bound = [[pages.index(page_of[binding]) for binding in row] for row in rows]
    fixed: list[bytes] = []
    fixed_count = sum(2 + sum(not isinstance(number, int) for number in each.numbers) for each in dispatches)

    def index_of(value: int | bytes) -> int:
        if isinstance(value, int):
            return len(starts) + fixed_count + value
        fixed.append(value)
        return len(starts) + len(fixed) - 1

    wiring = Wiring(pages, sum(array < program.input_count for array, _ in pages), bound, [], [])
    for each, row in zip(dispatches, rows, strict=True):
        # How many words there are depends only on the kernel.
        numbers = f"{each.number_nbytes}s" * len(each.numbers)
        form = struct.Struct(f"<8s{len(row)}I{numbers}{len(example(each.words))}s")
        picked = [index_of(as_words(0, each.groups)), *map(bindings.index, row)]
        picked += map(index_of, (*each.numbers, each.words))
        wiring.packers.append((form.pack, operator.itemgetter(*picked)))
        wiring.nbytes.append(form.size)
    scalars = [[number if isinstance(number, int) else None for number in each.numbers] for each in dispatches]
    touched = [(each.reads, each.writes, each.is_beside, each.number_nbytes) for each in dispatches]
    key = repr((pages, bound, touched, wiring.nbytes, scalars, program.array_count, len(scratch)))
    outline = Outline(program.input_count, program.array_count, tuple(program.scratch), tuple(program.marked))
    return Recipe(dispatches, program.choices, tuple(scratch), starts, tuple(fixed), outline, wiring._replace(key=key))
