"""When slabs are made and given back, and when a freed array's memory may be used again."""

import contextlib
import functools
import itertools
import math
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.gpu.device.features import Device
from vkfuse_providers.gpu.runtime.arenas import Arena, arena_nbytes
from vkfuse_providers.gpu.runtime.driver import Driver
from vkfuse_providers.gpu.runtime.kept import Kept
from vkfuse_providers.gpu.runtime.slabs import ALIGNMENT, Block, Pages, Slabs, aligned
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.spec import Change, Ledger, Promiser

_MIN_SLAB_NBYTES = 64 << 20
_MAX_SLAB_NBYTES = 1 << 30
_MAX_SMALL_NBYTES = 1 << 20
# A pool grows by half, but a little scratch beside a few large arrays is no reason for another slab of their size.
_BLOCKS_A_SLAB = 16
_MAX_SPARE_BLOCK_NBYTES = 8 << 20
_MAX_SPARE_NBYTES = 128 << 20
# The workspace grows to this so that runs can go side by side, and further only for one run.
_MAX_SHARED_WORKSPACE_NBYTES = 128 << 20
# Kept results take at most this share of the memory, and none is added unless as much stays free.
_KEPT_SHARE = 1 / 4


class _Promise:
    """Large blocks come from an arena. Small ones do only if the pool has none, since it spares them barriers.

    `lasting` says of each large allocation whether it outlives the run.
    """

    def __init__(self, memory: "DeviceMemory", small_nbytes: int, large_nbytes: int, lasting: Sequence[bool]) -> None:
        self._memory, self.lasting = memory, iter(lasting)
        # They are left unused, so that the arena is still cut up as it was worked out.
        self.passed_over: list[Block] = []
        large = memory.allocate(large_nbytes) if large_nbytes else ()
        try:
            self._small = memory.allocate(small_nbytes) if small_nbytes else ()
        except OutOfMemory:
            memory.free(large)
            raise
        self._arenas = {False: Arena(large)} if large else {}

    def draw(self, is_drawing: bool, /) -> None:
        self._memory.drawing = self if is_drawing else None

    def take(self, nbytes: int, *, is_small: bool) -> Block | None:
        if is_small and self._small:
            self._arenas[True], self._small = Arena(self._small), ()
        return self._arenas[is_small].take(nbytes) if is_small in self._arenas else None

    def take_back(self, block: Block) -> bool:
        return bool(self._arenas) and any(arena.take_back(block) for arena in self._arenas.values())

    def end(self) -> None:
        self._memory.free(self._small)
        for block in self.passed_over:
            self.take_back(block)
        for arena in self._arenas.values():
            for block in arena.rest():
                block.slab.pool.give_back(block)


class DeviceMemory:
    def __init__(self, device: Device, driver: Driver, stream: Stream, limit_nbytes: int | None) -> None:
        self._device = device
        self._driver = driver
        self._stream = stream
        usable_nbytes, _ = device.memory_nbytes(0)
        self.capacity_nbytes = min(usable_nbytes, limit_nbytes or usable_nbytes)
        self.slabs_made = 0
        self._ledger: Ledger | None = None
        # A heap that is larger than the machine's memory was set aside by the firmware, at least in part.
        self._set_aside_nbytes = max(0, usable_nbytes - os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
        self._page_nbytes = device.limits.page_nbytes
        # Small arrays keep to slabs of their own. Scattered over the gaps between large ones, they would keep those
        # slabs from being released, and equal jobs would bind different slabs and neither merge nor replay.
        self._pools = Slabs(), Slabs()
        # Small freed blocks, by size and oldest first. They are quicker to hand out than holes, and by leaving alone
        # those that the next submission still uses, unrelated work needs no barrier between.
        self._spare: defaultdict[int, list[Block]] = defaultdict(list)
        self._spare_nbytes = 0
        # That of the run whose turn it is.
        self.drawing: _Promise | None = None
        # For the temporaries of joined runs, which live within one wave. So each wave has all of it.
        self._workspace: Block | None = None
        self.max_workspace_nbytes = min(self._page_nbytes, self.capacity_nbytes // 16)
        self.kept = Kept(stream, self.free, int(_KEPT_SHARE * self.capacity_nbytes))
        self._may_reclaim = True

    @property
    def unused_nbytes(self) -> int:
        workspace_nbytes = 0 if self._workspace is None else self._workspace.nbytes
        return sum(pool.free_nbytes for pool in self._pools) + self._spare_nbytes + workspace_nbytes

    @property
    def taken_nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools)

    def share(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._report()

    def _report(self) -> None:
        if self._ledger is not None:
            self._ledger.note_device(max(0, self.taken_nbytes - self._set_aside_nbytes))

    def promiser(self, changes: Sequence[Change]) -> Promiser:
        small = [each for each in changes if abs(each.nbytes) <= _MAX_SMALL_NBYTES]
        large = [each for each in changes if abs(each.nbytes) > _MAX_SMALL_NBYTES]
        small_nbytes, large_nbytes = (arena_nbytes(each, self._page_nbytes) for each in (small, large))
        freed = {each.number for each in large if each.nbytes < 0}
        lasting = [each.number not in freed for each in large if each.nbytes > 0]
        return functools.partial(_Promise, self, small_nbytes, large_nbytes, lasting)

    def allocate(self, nbytes: int) -> Pages:
        nbytes += -nbytes % ALIGNMENT
        if self.drawing is not None:
            return self._draw(self.drawing, nbytes)
        if spare := self._spare.get(nbytes):
            # The newest, if it can, so that a client's calls repeat their copies too.
            for end in (-1, 0):
                if spare[end].used_at < self._stream.first_wave:
                    self._spare_nbytes -= nbytes
                    return (spare.pop(end),)
        if nbytes <= self._page_nbytes:
            return (self._take(nbytes, nbytes),)
        pages: list[Block] = []
        try:
            for start in range(0, nbytes, self._page_nbytes):
                pages.append(self._take(min(self._page_nbytes, nbytes - start), nbytes - start))
        except OutOfMemory:
            self.free(tuple(pages))
            raise
        return tuple(pages)

    def can_spare(self, nbytes: int) -> bool:
        room = self._room_nbytes()
        return room + self.unused_nbytes - nbytes >= _KEPT_SHARE * (room + self.taken_nbytes)

    def allocate_if_free(self, sizes: Sequence[int]) -> list[Pages] | None:
        """For work that can be done without. Nothing gives way to it, and no promise is drawn on."""
        before, self.drawing, self._may_reclaim, arrays = (self.drawing, self._may_reclaim), None, False, []
        try:
            for nbytes in sizes:
                arrays.append(self.allocate(nbytes))
        except OutOfMemory:
            for pages in arrays:
                self.free(pages)
            return None
        finally:
            self.drawing, self._may_reclaim = before
        return arrays

    @contextlib.contextmanager
    def on_trial(self, nbytes: int) -> Iterator[None]:
        """For work of about that size that nobody waits for. It leaves room for others, and nothing gives way to it."""
        if not self.can_spare(2 * nbytes):
            raise OutOfMemory(f"{nbytes} bytes cannot be spared")
        self._may_reclaim = False
        try:
            yield
        finally:
            self._may_reclaim = True

    def pass_over(self, scratch: Sequence[int]) -> None:
        """A task does without its scratch. A promise holds only for the allocations that it was worked out for."""
        if self.drawing is not None:
            with contextlib.ExitStack() as stack:
                for nbytes in scratch:
                    stack.callback(self.free, self.allocate(nbytes))

    def workspace(self, nbytes: int, wave: int) -> tuple[Block, int, int]:
        """Room in the first wave, from `wave` on, that has some: the workspace, the offset into it, and that wave."""
        block, stream = self._workspace, self._stream
        end = stream.workspace_nbytes.get(wave, 0) + nbytes
        if block is None or end > block.nbytes:
            block = self._grow_workspace(nbytes, end)
        # Growing may have submitted all that was waiting.
        wave, used = max(wave, stream.first_wave, block.written_at + 1), stream.workspace_nbytes
        while (start := used.get(wave, 0)) + nbytes > block.nbytes:
            wave += 1
        used[wave], block.used_at = start + nbytes, max(block.used_at, wave)
        return block, start, wave

    def _grow_workspace(self, least_nbytes: int, wanted_nbytes: int) -> Block:
        most = max(least_nbytes, min(_MAX_SHARED_WORKSPACE_NBYTES, self.max_workspace_nbytes))
        nbytes = aligned(min(max(2 * wanted_nbytes, _MAX_SMALL_NBYTES), most))
        if self._workspace is None or nbytes > self._workspace.nbytes:
            self._drop_workspace()
            try:
                block = self._take(nbytes, nbytes)
            except OutOfMemory:
                block = self._take(least_nbytes, least_nbytes)
            self._workspace = block
            block.written_at = block.used_at  # by its last owner
        return self._workspace

    def _drop_workspace(self) -> bool:
        """Returns whether there was one."""
        block, self._workspace = self._workspace, None
        if block is not None:
            block.slab.pool.give_back(block)
        return block is not None

    def _draw(self, promise: _Promise, nbytes: int) -> Pages:
        is_small, self.drawing = nbytes <= _MAX_SMALL_NBYTES, None
        pages: list[Block] = []
        try:
            if is_small:
                with contextlib.suppress(OutOfMemory):
                    return self.allocate(nbytes)
            is_lasting = not is_small and next(promise.lasting, False)
            for start in range(0, nbytes, self._page_nbytes):
                block = promise.take(size := min(self._page_nbytes, nbytes - start), is_small=is_small)
                # A result that stayed in the arena would leave too little of its slab for the next run's.
                if block and is_lasting and (hole := self._pools[1].take(size)):
                    promise.passed_over.append(block)
                    block = hole
                pages.append(block or self._take(size, nbytes - start))
        except OutOfMemory:
            self.free(tuple(block for block in pages if not promise.take_back(block)))
            raise
        finally:
            self.drawing = promise
        return tuple(pages)

    def _take(self, nbytes: int, still_needed: int) -> Block:
        own, other = self._pools if nbytes <= _MAX_SMALL_NBYTES else self._pools[::-1]
        if block := own.take(nbytes):
            return block
        # A block that the next submission uses would make all new blocks of its slab wait, and change the recording.
        for before_wave in (self._stream.first_wave, math.inf):
            self._return_spare(before_wave)
            if block := own.take(nbytes):
                return block
        # Empty slabs are all too small for this block, or in the other pool. Keeping many would raise the peak.
        if self._room_nbytes() < still_needed or sum(slab.nbytes for slab in own.empty()) > _MAX_SLAB_NBYTES:
            self._release_empty(0)
        room, taken = self._room_nbytes(), self.taken_nbytes
        if room >= nbytes and room + self.unused_nbytes >= still_needed:
            # One block can keep a whole slab, so a shared slab is a small part of all the room there is.
            grown = own.nbytes if nbytes <= _MAX_SMALL_NBYTES else min(own.nbytes // 2, _BLOCKS_A_SLAB * nbytes)
            usual = min(max(grown, _MIN_SLAB_NBYTES), _MAX_SLAB_NBYTES, self._page_nbytes, room, (room + taken) // 16)
            size = max(nbytes, usual // ALIGNMENT * ALIGNMENT)
            if not self._grow(own, size):
                # Others have the memory that the budget promised, and may take what is given back too.
                if block := other.take(nbytes):
                    return block
                self._release_empty(0)
                while not self._grow(own, size) and size > nbytes:
                    size = max(nbytes, size // 4 // ALIGNMENT * ALIGNMENT)
        if block := own.take(nbytes) or other.take(nbytes):
            return block
        if self._may_reclaim and (self.kept.give_way() or self._drop_workspace()):
            return self._take(nbytes, still_needed)
        used = self.taken_nbytes - self.unused_nbytes
        left = f"room for {room}" if room < still_needed else "and the driver refuses more"
        raise OutOfMemory(f"{still_needed} bytes do not fit on {self._device.name}: {used} in use, {left}")

    def _grow(self, pool: Slabs, nbytes: int) -> bool:
        """Whether the driver gave a slab."""
        try:
            pool.add(self._driver.allocate(nbytes), nbytes)
        except OutOfMemory:
            return False
        self.slabs_made += 1
        self._report()
        return True

    def _room_nbytes(self) -> int:
        _, room = self._device.memory_nbytes(self.taken_nbytes)
        if self._ledger is not None:
            room = min(room, self._ledger.device_room_nbytes() + self._set_aside_nbytes - self.taken_nbytes)
        return max(0, min(room, self.capacity_nbytes - self.taken_nbytes))

    def free(self, pages: Pages) -> None:
        for block in pages:
            if block in self.kept.by_source:
                self.kept.forget(block)
            if self.drawing is not None and self.drawing.take_back(block):
                continue
            if block.nbytes > _MAX_SPARE_BLOCK_NBYTES:
                block.slab.pool.give_back(block)
                continue
            if self._spare_nbytes > _MAX_SPARE_NBYTES:
                self._return_spare()
            block.uploaded_at = 0
            self._spare[block.nbytes].append(block)
            self._spare_nbytes += block.nbytes

    def _return_spare(self, before_wave: float = math.inf) -> None:
        spare, self._spare, self._spare_nbytes = self._spare, defaultdict(list), 0
        for block in itertools.chain.from_iterable(spare.values()):
            if block.used_at < before_wave:
                block.slab.pool.give_back(block)
            else:
                self._spare[block.nbytes].append(block)
                self._spare_nbytes += block.nbytes

    def _release_empty(self, kept_nbytes: int) -> None:
        """Give empty slabs back to the driver, all but one in each pool of at most `kept_nbytes`."""
        self._return_spare()
        for pool in self._pools:
            empty = sorted(pool.empty(), key=lambda slab: slab.nbytes)
            if unwanted := empty[1:] if empty and empty[0].nbytes <= kept_nbytes else empty:
                self._stream.drain()
                for slab in unwanted:
                    pool.remove(slab)
                self._driver.release([slab.memory for slab in unwanted])
                self._report()

    def shrink(self) -> None:
        self.kept.clear()
        self._drop_workspace()
        self._release_empty(min(_MIN_SLAB_NBYTES, self.capacity_nbytes // 32))
