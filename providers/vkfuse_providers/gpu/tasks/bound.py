"""Running joined plans. A run fills in its addresses and scalars with a few calls, however long the plan."""

import functools
import struct
from collections.abc import Generator, Mapping, Sequence

from vkfuse_providers.gpu.runtime.driver import Chain, Memory
from vkfuse_providers.gpu.runtime.memory import DeviceMemory
from vkfuse_providers.gpu.runtime.slabs import ALIGNMENT, Block, Pages
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.gpu.tasks.joined import Joined
from vkfuse_providers.gpu.tasks.linkage import SCALAR_WORDS
from vkfuse_providers.gpu.tasks.segments import Cut
from vkfuse_providers.spec import Awaited, Declined, Verdict

# Each client binds each size of a plan, and a form takes memory for every scalar.
_form = functools.lru_cache(256)(struct.Struct)


class Lasting:
    """Its blocks learn only at the end when they were last read."""

    def __init__(self, buffers: Mapping[int, Pages]) -> None:
        self.blocks = {number: pages[0] for number, pages in buffers.items()}
        self.starts = struct.pack(f"<{len(buffers)}I", *[block.start for block in self.blocks.values()])
        self.first_wave = 1 + max([block.written_at for block in self.blocks.values()], default=0)
        self.used_at, self.is_closed = 0, False

    def close(self) -> None:
        self.is_closed = True
        for block in self.blocks.values():
            block.used_at = max(block.used_at, self.used_at)


class Bound:
    def __init__(self, joined: Joined, lasting: Lasting, stream: Stream, memory: DeviceMemory) -> None:
        self._joined, self._lasting, self._stream, self._memory = joined, lasting, stream, memory
        self._filled = joined.filler(tuple(lasting.blocks))
        self._own = [number for number in range(joined.outer_count) if number not in lasting.blocks]
        self._written = [place for place, number in enumerate(self._own) if number in joined.written]
        self._pack = _form(f"<{len(self._own) + 2}I" + f"{4 * SCALAR_WORDS}s" * joined.scalar_count).pack
        # The cut and the slabs of the last run, and its chains.
        self._last: list[object] = []
        self._chains: list[Chain] = []

    def stage(self, values: Sequence[bytes], /) -> list[Pages]:
        """They share a block and a copy. A run reads them all, so the first knows when that block was last used."""
        starts, data = [], bytearray()
        for each in values:
            data += bytes(-len(data) % ALIGNMENT)
            starts.append(len(data))
            data += each
        staged = [self._memory.allocate(len(data))]
        block = staged[0][0]
        if len(staged[0]) > 1 or self._stream.upload(block, 0, memoryview(data), None, 0) < len(data):
            self._memory.free(staged[0])
            raise Declined("the submission has no room for these arrays")
        for start in starts[1:]:
            staged.append((Block(block.slab, block.start + start, 0),))
        return staged

    def is_next(self) -> bool:
        joined, stream = self._joined, self._stream
        return (
            (cuts := joined.cuts).whole is not None
            and stream.has_room_for(cuts.work, cuts.launch_count)
            and (not joined.checks or stream.can_download(joined.records_nbytes))
        )

    def run(self, buffers: Sequence[Pages], scalars: Sequence[bytes], /) -> Sequence[Verdict]:
        """Its temporaries last for one wave, so they lie in the workspace that all such runs share."""
        joined, lasting, stream, cut = self._joined, self._lasting, self._stream, self._joined.cuts.whole
        assert cut is not None
        blocks = [pages[0] for pages in buffers]
        writes, workspace, offset, records = [blocks[place] for place in self._written], None, 0, None
        if joined.checks:
            writes.append(records := self._memory.allocate(joined.records_nbytes)[0])
        wave = stream.wave_after(blocks, writes, lasting.first_wave)
        if joined.workspace_nbytes:
            try:
                workspace, offset, wave = self._memory.workspace(joined.workspace_nbytes, wave)
            except MemoryError:
                self._memory.free(() if records is None else (records,))
                raise
        parameters = self._fill(cut, blocks, workspace, offset, records, scalars)
        if records is not None:  # first, since the chain may fill the submission
            stream.download_small(records, 0, found := memoryview(bytearray(joined.records_nbytes)))
        _, _, grids, work = cut.segments[0]
        stream.add(self._chains[0], grids, parameters, blocks, writes, work, wave)
        if wave > lasting.used_at:
            lasting.used_at = wave
        return () if records is None else self._verdicts(records, found)

    def steps(
        self, buffers: Sequence[Pages], scalars: Sequence[bytes], /
    ) -> Generator[Awaited | None, None, Sequence[Verdict]]:
        joined, stream, cut = self._joined, self._stream, self._joined.cuts.current()
        if cut is joined.cuts.whole:
            yield from stream.make_room(joined.cuts.work, joined.cuts.launch_count)
            if not (self._lasting.is_closed or (joined.checks and not stream.can_download(joined.records_nbytes))):
                return self.run(buffers, scalars)
        # Others' waves come between its own, so its temporaries need memory to themselves.
        workspace, records = Pages(), Pages()
        try:
            workspace = self._memory.allocate(joined.workspace_nbytes) if joined.workspace_nbytes else ()
            records = self._memory.allocate(joined.records_nbytes) if joined.checks else ()
            yield from self._in_segments(cut, [pages[0] for pages in buffers], workspace, records, scalars)
            if not records:
                return ()
            found, start = memoryview(bytearray(joined.records_nbytes)), 0
            while (start := start + stream.download(None, records[0], start, found[start:], None, 0)) < len(found):
                yield None
            verdicts, records = self._verdicts(records[0], found), ()
            return verdicts
        finally:
            self._memory.free(workspace + records)

    def _in_segments(
        self, cut: Cut, blocks: list[Block], workspace: Pages, records: Pages, scalars: Sequence[bytes]
    ) -> Generator[Awaited | None, None, None]:
        lasting, stream = self._lasting, self._stream
        parameters = self._fill(cut, blocks, next(iter(workspace), None), 0, next(iter(records), None), scalars)
        writes = [*[blocks[place] for place in self._written], *workspace, *records]
        wave = lasting.first_wave - 1
        try:
            for chain, (links, share, grids, work) in zip(self._chains, cut.segments, strict=True):
                yield from stream.make_room(work, len(links))
                wave = stream.wave_after(blocks, writes, wave + 1)
                stream.add(chain, grids, parameters[share], blocks, writes, work, wave)
                lasting.used_at = max(lasting.used_at, wave)
        finally:
            if lasting.is_closed:
                lasting.close()

    def _fill(
        self,
        cut: Cut,
        blocks: list[Block],
        workspace: Block | None,
        offset: int,
        records: Block | None,
        scalars: Sequence[bytes],
    ) -> bytes:
        """A run's parameters. Its chains are then in `_chains`."""
        joined, starts, key = self._joined, [], list[object]()
        for block in blocks:
            starts.append(block.start)
            key.append(block.slab.memory)
        key += workspace and workspace.slab.memory, records and records.slab.memory, cut
        if key != self._last:
            self._chains, self._last = cut.chains(self._with_lasting(key[:-1])), key
        starts += workspace.start + offset if workspace else 0, records.start if records else 0
        words = self._pack(*starts, *scalars[: joined.scalar_count]) + self._lasting.starts
        return self._filled(words)

    def _with_lasting(self, memories: list[Memory]) -> tuple[Memory, ...]:
        found = dict(zip(self._own, memories, strict=False))
        found |= {number: block.slab.memory for number, block in self._lasting.blocks.items()}
        return *map(found.__getitem__, range(len(found))), *memories[-2:]

    def _verdicts(self, records: Block, found: memoryview) -> list[Verdict]:
        """`records` are on their way to `found`, and are freed once they are there."""
        verdicts, done = [Verdict() for _ in self._joined.checks], self._stream.when_done()
        assert done is not None
        done.add_done_callback(functools.partial(self._conclude, records, found, verdicts))
        return verdicts

    def _conclude(self, records: Block, found: memoryview, verdicts: Sequence[Verdict], _done: object) -> None:
        self._memory.free((records,))
        for verdict, (judge, parts) in zip(verdicts, self._joined.checks, strict=True):
            if found[parts[0].start]:
                verdict.error = judge(*[bytes(found[part]) for part in parts])
            verdict.open()
