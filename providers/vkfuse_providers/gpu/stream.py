"""Gathers dispatches and transfers from all clients into submissions of about ten milliseconds.

Each dispatch joins the earliest wave that follows all it depends on, so unrelated work shares its barriers.
"""

import functools
import math
import struct
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from vkfuse_plan.copying import copy_bytes
from vkfuse_providers.gpu.compiler import Kernel
from vkfuse_providers.gpu.device import Limits
from vkfuse_providers.gpu.driver import (
    PARAMETER_NBYTES,
    WINDOW_HEADER_NBYTES,
    Copy,
    Driver,
    Launch,
    Memory,
    Submission,
    grid_for,
)
from vkfuse_providers.gpu.slabs import ALIGNMENT, Block, aligned
from vkfuse_providers.spec import Steps

SLICE_S = 0.010
_LAUNCH_S = 4e-6
_BUS_S_PER_BYTE = 1 / 25e9
# Shorter submissions are mostly fixed costs, and say nothing of the device's speed.
_TELLING_S = 0.002
_MIN_PIECE = 16
_MAX_COPIES = 256
# One dispatch's parameters, and those that a driver adds for its copies, always fit in this.
_PARAMETER_HEADROOM = 48 << 10
# A short submission is watched without a pause. After that, looks get further apart.
_SPIN_S, _MAX_PAUSE_S = 0.0005, 0.001

_WORDS = [struct.Struct(f"<{count}I").pack for count in range(128)]


@dataclass(slots=True)
class _Batch:
    frame: int
    uploads: list[Copy] = field(default_factory=list)
    launches: list[list[Launch]] = field(default_factory=list)
    parameters: list[list[bytes]] = field(default_factory=list)
    downloads: list[Copy] = field(default_factory=list)
    # Where each staged download lies in the window, and where it goes.
    deliveries: list[tuple[int, memoryview]] = field(default_factory=list)
    parameter_nbytes: int = 0
    upload_nbytes: int = WINDOW_HEADER_NBYTES
    download_nbytes: int = WINDOW_HEADER_NBYTES
    # Work is counted in bytes of device memory traffic. What does not scale with the device is counted in seconds.
    work: float = 0.0
    fixed_s: float = 0.0
    submitted_at: float = 0.0
    done: Future[None] | None = None


class Stream:
    def __init__(self, driver: Driver, limits: Limits, work_per_s: float) -> None:
        self._driver = driver
        self._work_per_s = work_per_s
        self._max_groups = limits.groups_per_axis**2
        self._grid = functools.lru_cache(4096)(functools.partial(grid_for, limit=limits.groups_per_axis))
        self._window_nbytes = len(driver.upload_windows[0]) // ALIGNMENT * ALIGNMENT
        self._max_running = max(1, len(driver.upload_windows) - 1)
        self._batch = _Batch(0)
        self._running: deque[_Batch] = deque()
        self.is_empty = True
        self.is_full = False
        self.submissions = 0
        self.busy_s = 0.0
        self.zero_copy_nbytes = 0
        # Waves are numbered across submissions. Those below this have been submitted.
        self.first_wave = 1

    @property
    def can_submit(self) -> bool:
        return not self.is_empty and len(self._running) < self._max_running

    def _grew(self, batch: _Batch) -> None:
        self.is_empty = False
        self.is_full = (
            batch.fixed_s + batch.work / self._work_per_s >= 0.7 * SLICE_S
            or batch.parameter_nbytes > PARAMETER_NBYTES - _PARAMETER_HEADROOM
        )

    def takes_whole(self, groups: int, work: float) -> bool:
        return not self.is_full and groups <= self._max_groups and work <= 1.5 * SLICE_S * self._work_per_s

    def add(
        self,
        kernel: Kernel,
        reads: list[Block],
        writes: list[Block],
        words: bytes,
        first: int,
        end: int,
        work: float,
    ) -> None:
        """Workgroups `first` up to `end` of a dispatch."""
        wave = self.first_wave
        for block in reads:
            if block.written_at >= wave:
                wave = block.written_at + 1
        for block in writes:
            if block.used_at >= wave:
                wave = block.used_at + 1
        for block in reads:
            if block.used_at < wave:
                block.used_at = wave
        for block in writes:
            block.written_at = block.used_at = wave
        batch, blocks, wave = self._batch, reads + writes, wave - self.first_wave
        parameters = _WORDS[2 + len(blocks)](first, end, *[block.start for block in blocks]) + words
        while wave >= len(batch.launches):
            batch.launches.append([])
            batch.parameters.append([])
        memories = tuple([block.slab.memory for block in blocks])
        batch.launches[wave].append(Launch(kernel, memories, self._grid(end - first), len(parameters) // 4))
        batch.parameters[wave].append(parameters)
        batch.parameter_nbytes += len(parameters)
        batch.work += work
        batch.fixed_s += _LAUNCH_S
        self._grew(batch)

    def add_in_pieces(
        self, kernel: Kernel, reads: list[Block], writes: list[Block], words: bytes, groups: int, work: float
    ) -> Steps:
        """A dispatch that would take longer than a submission should is cut into runs of workgroups."""
        first = 0
        while first < groups:
            while self.is_full:
                yield None
            piece = min(groups - first, self._max_groups)
            if (fitting := groups * SLICE_S * self._work_per_s / work) < piece / 1.5:
                piece = min(piece, max(_MIN_PIECE, 1 << round(math.log2(max(fitting, 1)))))
            self.add(kernel, reads, writes, words, first, first + piece, work * piece / groups)
            first += piece

    def _add_copy(self, copies: list[Copy], copy: Copy) -> None:
        batch = self._batch
        copies.append(copy)
        self.zero_copy_nbytes += 0 if copy.host is None else copy.nbytes
        batch.fixed_s += _LAUNCH_S + copy.nbytes * _BUS_S_PER_BYTE
        self._grew(batch)
        if len(copies) == _MAX_COPIES or max(batch.upload_nbytes, batch.download_nbytes) >= self._window_nbytes:
            self.is_full = True

    def upload(self, block: Block, start: int, data: memoryview, imported: tuple[Memory, int] | None) -> Steps:
        """`imported` is where `data` lies in imported memory, if it does."""
        while data:
            # Uploads open a submission, so one into memory that this submission uses has to wait for the next.
            self.is_full |= block.used_at >= self.first_wave != block.uploaded_at and not self.is_empty
            while self.is_full:
                yield None
            batch, nbytes = self._batch, len(data)
            if imported is None:
                at, nbytes = batch.upload_nbytes, min(nbytes, self._window_nbytes - batch.upload_nbytes)
                copy_bytes(self._driver.upload_windows[batch.frame][at : at + nbytes], data[:nbytes])
                batch.upload_nbytes += aligned(nbytes)
            host, host_start = imported or (None, at)
            self._add_copy(batch.uploads, Copy(host, host_start, block.slab.memory, block.start + start, nbytes))
            block.used_at = block.uploaded_at = self.first_wave
            data, start = data[nbytes:], start + nbytes

    def download(self, block: Block, start: int, out: memoryview, imported: tuple[Memory, int] | None) -> Steps:
        """Downloads close a submission. Nothing can reuse the block before then: its reader holds it and waits."""
        while out:
            while self.is_full:
                yield None
            batch, nbytes = self._batch, len(out)
            if imported is None:
                at, nbytes = batch.download_nbytes, min(nbytes, self._window_nbytes - batch.download_nbytes)
                batch.deliveries.append((at, out[:nbytes]))
                batch.download_nbytes += aligned(nbytes)
            host, host_start = imported or (None, at)
            self._add_copy(batch.downloads, Copy(host, host_start, block.slab.memory, block.start + start, nbytes))
            out, start = out[nbytes:], start + nbytes

    def when_done(self) -> Future[None] | None:
        """Resolves when all that was added so far has run. None if it has already."""
        if self.is_empty and not self._running:
            return None
        batch = self._running[-1] if self.is_empty else self._batch
        batch.done = batch.done or Future()
        return batch.done

    def submit(self) -> None:
        batch = self._batch
        waves = tuple([tuple(wave) for wave in batch.launches if wave])
        parameters = b"".join([words for wave in batch.parameters for words in wave])
        self._driver.submit(
            Submission(batch.frame, batch.uploads, waves, parameters, batch.downloads, batch.download_nbytes)
        )
        batch.submitted_at = time.monotonic()
        self.submissions += 1
        self.first_wave += len(batch.launches) + 1
        self._running.append(batch)
        self.collect()
        taken = [each.frame for each in self._running]
        self._batch = _Batch(next(frame for frame in range(len(taken) + 1) if frame not in taken))
        self.is_empty, self.is_full = True, False

    def collect(self, *, wait: bool = False) -> float | None:
        """Retire what has finished. Returns how soon to look again, or None if nothing is running."""
        while self._running:
            batch = self._running[0]
            finished = self._driver.finished(batch.frame, wait=wait)
            if finished is None:
                age_s = time.monotonic() - batch.submitted_at
                return 0 if age_s < _SPIN_S else min(age_s / 16, _MAX_PAUSE_S)
            self._running.popleft()
            for at, out in batch.deliveries:
                copy_bytes(out, finished.download_window[at : at + len(out)])
            if finished.elapsed_s is not None:
                self._learn(batch, finished.elapsed_s)
            if batch.done is not None:
                batch.done.set_result(None)
        return None

    def drain(self) -> None:
        self.collect(wait=True)
        if not self.is_empty:
            self.submit()
            self.collect(wait=True)

    def _learn(self, batch: _Batch, elapsed_s: float) -> None:
        self.busy_s += elapsed_s
        expected_s = batch.work / self._work_per_s
        if expected_s > max(_TELLING_S, batch.fixed_s) or (batch.work and elapsed_s > 2 * SLICE_S + 8 * batch.fixed_s):
            ratio = expected_s / max(elapsed_s - batch.fixed_s, elapsed_s / 2, 1e-6)
            if not 0.8 < ratio < 1.25:  # a steady estimate cuts work alike each time, so recorded work replays
                self._work_per_s *= min(max(ratio, 0.25), 4)
