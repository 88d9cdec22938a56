"""A program made ready to run many times: all that does not depend on the arrays and scalars is worked out once."""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from vkfuse_providers.gpu.codegen.program import Binding, Program
from vkfuse_providers.gpu.runtime.driver import Launch, Memory
from vkfuse_providers.gpu.runtime.memory import DeviceMemory
from vkfuse_providers.gpu.runtime.slabs import Block, Pages, aligned
from vkfuse_providers.gpu.runtime.stream import GROUP_RANGE, Stream
from vkfuse_providers.spec import Steps

# Scratch slots up to this size share one allocation.
_SHARED_SCRATCH_NBYTES = 256 << 10


class Routine:
    def __init__(self, program: Program, stream: Stream, memory: DeviceMemory) -> None:
        self.dispatches = dispatches = program.dispatches
        self.choices = program.choices
        self._stream = stream
        self._memory = memory
        self._scratch, places = self._place_scratch(program)
        self.scratch_nbytes = sum(self._scratch)

        # Where each binding lies: an array, one of its pages, and an offset into that.
        def place(binding: Binding) -> tuple[int, int, int]:
            array, offset = places.get(binding[0], (binding[0], 0))
            return array, binding[1], offset

        bound = [[place(binding) for binding in (*each.reads, *each.writes)] for each in dispatches]
        starts = sorted({each for row in bound for each in row})
        self._pages = list(dict.fromkeys(each[:2] for each in starts))
        self._read_count = sum(array < program.input_count for array, _ in self._pages)
        self._starts = [(self._pages.index(each[:2]), each[2]) for each in starts]
        self._bound = [[self._pages.index(each[:2]) for each in row] for row in bound]

        # A run lists its starts, then these, then its scalars, and each dispatch picks its parameters from that list.
        self._fixed: list[bytes] = []
        fixed_count = sum(2 + sum(isinstance(number, bytes) for number in each.numbers) for each in dispatches)

        def index_of(value: int | bytes) -> int:
            if isinstance(value, int):
                return len(starts) + fixed_count + value
            self._fixed.append(value)
            return len(starts) + len(self._fixed) - 1

        self._packers: list[tuple[Callable[..., bytes], Callable[[list[Any]], tuple[Any, ...]]]] = []
        self._nbytes = []
        for each, row in zip(dispatches, bound, strict=True):
            form = struct.Struct(f"<8s{len(row)}I{'8s' * len(each.numbers)}{len(each.words)}s")
            picked = [index_of(GROUP_RANGE.pack(0, each.groups)), *map(starts.index, row)]
            picked += map(index_of, (*each.numbers, each.words))
            self._packers.append((form.pack, operator.itemgetter(*picked)))
            self._nbytes.append(form.size)
        self._work = sum(each.work for each in dispatches)
        self._is_compact = stream.is_compact(max(each.groups for each in dispatches), sum(self._nbytes))
        self._memories: list[Memory] = []
        self._launches: list[Launch] = []

    @staticmethod
    def _place_scratch(program: Program) -> tuple[list[int], dict[int, tuple[int, int]]]:
        """The sizes to allocate, and for each scratch slot its array and its offset there."""
        sizes: list[int] = []
        places, shared = {}, None
        for slot, nbytes in enumerate(map(aligned, program.scratch), program.array_count):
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

    def __call__(self, inputs: Sequence[Pages], outputs: Sequence[Pages], scalars: Sequence[bytes], /) -> Steps:
        stream, memory = self._stream, self._memory
        scratch: list[Pages] = []
        try:
            for nbytes in self._scratch:
                scratch.append(memory.allocate(nbytes))
            arrays = [*inputs, *outputs, *scratch]
            blocks = [arrays[array][page] for array, page in self._pages]
            values = [*[blocks[index].start + offset for index, offset in self._starts], *self._fixed, *scalars]
            parameters = [pack(*pick(values)) for pack, pick in self._packers]
            reads, writes, launches = blocks[: self._read_count], blocks[self._read_count :], self._bind(blocks)
            if self._is_compact and stream.has_room_for(self._work):
                stream.add(launches, parameters, reads, writes, self._work)
                return
            for launch, words, each in zip(launches, parameters, self.dispatches, strict=True):
                yield from stream.add_in_pieces(launch, words, reads, writes, each.groups, each.work)
        finally:
            for pages in scratch:
                memory.free(pages)

    def _bind(self, blocks: list[Block]) -> list[Launch]:
        memories = [block.slab.memory for block in blocks]
        if memories != self._memories:
            self._memories = memories
            self._launches = [
                Launch(each.kernel, tuple([memories[i] for i in row]), self._stream.grid(each.groups), nbytes // 4)
                for each, row, nbytes in zip(self.dispatches, self._bound, self._nbytes, strict=True)
            ]
        return self._launches
