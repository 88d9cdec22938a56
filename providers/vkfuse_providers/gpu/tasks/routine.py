"""The task that runs a recipe."""

from collections.abc import Sequence

from vkfuse_providers.gpu.runtime.driver import Chain, Launch, Memory
from vkfuse_providers.gpu.runtime.memory import DeviceMemory
from vkfuse_providers.gpu.runtime.slabs import Block, Pages
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.gpu.tasks.recipe import Recipe
from vkfuse_providers.spec import Steps


class Routine:
    def __init__(self, recipe: Recipe, stream: Stream, memory: DeviceMemory) -> None:
        self.recipe = recipe
        self.dispatches, self.choices, self._scratch, self._starts, self._fixed, _, wiring = recipe
        self._pages, self._read_count, self._bound, self._packers, self._nbytes, _ = wiring
        self._stream = stream
        self._memory = memory
        self.scratch: Sequence[int] = self._scratch
        self._work = sum([each.work for each in self.dispatches])
        self._groups = [each.groups for each in self.dispatches]
        is_whole = max(self._groups) <= stream.max_groups and stream.is_compact(len(self._groups), sum(self._nbytes))
        self._grids = stream.grids(self._groups) if is_whole else None
        self._memories: list[Memory] = []

    def __call__(self, inputs: Sequence[Pages], outputs: Sequence[Pages], scalars: Sequence[bytes], /) -> Steps:
        memory, scratch = self._memory, list[Pages]()
        try:
            for nbytes in self._scratch:
                scratch.append(memory.allocate(nbytes))
            yield from self.add([*inputs, *outputs, *scratch], scalars)
        finally:
            for pages in scratch:
                memory.free(pages)

    def add(self, arrays: Sequence[Pages], scalars: Sequence[bytes]) -> Steps:
        """`arrays` are the inputs, the outputs and the scratch."""
        stream, blocks = self._stream, [arrays[array][page] for array, page in self._pages]
        values = [*[blocks[index].start + offset for index, offset in self._starts], *self._fixed, *scalars]
        parameters = [pack(*pick(values)) for pack, pick in self._packers]
        reads, writes, chain = blocks[: self._read_count], blocks[self._read_count :], self._bind(blocks)
        if self._grids is not None and stream.has_room_for(self._work):
            stream.add(chain, self._grids, b"".join(parameters), reads, writes, self._work)
            return
        for launch, words, each in zip(chain.launches, parameters, self.dispatches, strict=True):
            yield from stream.add_in_pieces(launch, words, reads, writes, each.groups, each.work)

    def _bind(self, blocks: list[Block]) -> Chain:
        memories = [block.slab.memory for block in blocks]
        if memories != self._memories:
            self._memories = memories
            launches = [
                Launch(each.kernel, tuple([memories[i] for i in row]), nbytes // 4, each.is_beside)
                for each, row, nbytes in zip(self.dispatches, self._bound, self._nbytes, strict=True)
            ]
            self._chain = self._stream.chain(launches, self._groups)
        return self._chain
