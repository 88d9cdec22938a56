"""Gathers dispatches and transfers from all clients into submissions of about ten milliseconds.

Each chain of dispatches joins the earliest wave that follows all it depends on, so unrelated work shares its barriers,
and equal chains in one wave, such as those of workers that run the same plan, share their dispatches.
"""

import contextlib
import functools
import itertools
import math
import os
import struct
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from copy import deepcopy

from msgspec import Struct

from vkfuse_plan.copying import copy_bytes
from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.device.features import Limits
from vkfuse_providers.gpu.device.fences import NoMemory
from vkfuse_providers.gpu.runtime.driver import (
    GRID,
    WINDOW_HEADER_NBYTES,
    Chain,
    Copy,
    Driver,
    Finished,
    Launch,
    Layers,
    Memory,
    Submission,
    Wave,
    grid_for,
)
from vkfuse_providers.gpu.runtime.pace import CONTENDED_SLICE_S, SLICE_S, Pace
from vkfuse_providers.gpu.runtime.slabs import ALIGNMENT, Block, aligned
from vkfuse_providers.spec import Latch, Steps, Timing

# A dispatch's first two parameters: its first workgroup and its end.
GROUP_RANGE = struct.Struct("<2I")

_LAUNCH_S = 4e-6
_BUS_S_PER_BYTE = 1 / 25e9
_MIN_PIECE = 16
_MAX_COPIES = 256
# Timestamps cost a call about 15 µs. So of the short submissions of one kind, only one in so many has them. All that
# should take less than `_TINY_S` are one kind, and so are others with the same chains and nearly the same estimate.
_TINY_S, _SHORT_S, _TIMED_EVERY, _MAX_KINDS = 20e-6, 0.002, 7, 256
_MAX_TIMINGS = 1 << 12
# For a further layer of a dispatch, or a further copy.
_FURTHER_S = _LAUNCH_S / 8
# Grids share a dispatch if they are within a factor of two, or have no more workgroups than this.
_FEW_GROUPS = 256
# A submission is watched without a pause at first and when it should end, unless the device needs the cores.
_SPIN_S, _MAX_PAUSE_S = 0.002, 0.001
# The next submission is due this long before the running one should end, if that takes at least twice as long.
_LEAD_S = 0.00025
# After each refusal of a submission, other programs get this long to give memory back. Giving up loses all arrays.
_REFUSAL_PAUSES_S = (0, 0.01, 0.1, 0.5, 1, 1, 1, 1)


@functools.lru_cache(4096)
def _grid_class(groups: int) -> int:
    return max(groups - 1, _FEW_GROUPS - 1).bit_length()


def grid_classes(groups: Sequence[int]) -> bytes:
    """Equal for the numbers of workgroups with which dispatches can be shared."""
    return bytes(map(_grid_class, groups))


class _Batch(Struct):
    frame: int
    done: Latch
    uploads: list[Copy] = []
    waves: list[Wave] = []
    # How much of the workspace each of them uses.
    workspace_nbytes: dict[int, int] = {}
    downloads: list[Copy] = []
    # Where each staged download lies in the window, where it goes, and who will ask for it, if anyone has to.
    deliveries: list[tuple[int, memoryview, object]] = []
    parameter_nbytes: int = 0
    upload_nbytes: int = WINDOW_HEADER_NBYTES
    download_nbytes: int = WINDOW_HEADER_NBYTES
    # Work is counted in bytes of device memory traffic. What does not scale with the device is counted in seconds.
    work: float = 0.0
    fixed_s: float = 0.0
    submitted_at: float = 0.0
    estimated_s: float = 0.0
    is_tiny: bool = False
    kind: int = 0
    # What the last of that kind took, if that is known.
    known_s: float = 0.0
    is_timed: bool = False
    is_trial: bool = False


class Stream:
    def __init__(self, driver: Driver, limits: Limits, *, is_hardware: bool) -> None:
        self._driver = driver
        self.slice_s = SLICE_S
        self._tiny_s, self._short_s = (_TINY_S, _SHORT_S) if is_hardware else (0.0, 0.0)
        self._seconds_of_kinds = Recent[int, float](_MAX_KINDS)
        # The largest chain's parameters fit in a submission that is not full.
        self._max_added_nbytes = driver.parameter_nbytes // 3
        self._full_nbytes = driver.parameter_nbytes - self._max_added_nbytes
        self._chains = weakref.WeakValueDictionary[object, Chain]()
        self.pace = Pace(is_hardware=is_hardware)
        self._spin_s = _SPIN_S if is_hardware else 0
        # A software device is busy with one workgroup for each core, and may take long over each.
        self._min_piece = _MIN_PIECE if is_hardware else min(_MIN_PIECE, len(os.sched_getaffinity(0)))
        self.max_groups = limits.groups_per_axis**2
        self._grid = functools.lru_cache(4096)(lambda groups: GRID.pack(*grid_for(groups, limits.groups_per_axis)))
        self._window_nbytes = len(driver.upload_windows[0]) // ALIGNMENT * ALIGNMENT
        self._max_running = len(driver.upload_windows) - 1
        self._batch = _Batch(0, Latch())
        self._running: deque[_Batch] = deque()
        self._undelivered: dict[object, list[tuple[memoryview, memoryview]]] = {}
        # When to submit although the device is still busy, and what it last took for each second of an estimate.
        self.next_due_at, self._slowness = math.inf, math.inf
        self._is_hardware = is_hardware
        self.is_empty = True
        self.is_full = False
        self.submissions = 0
        self.seconds = dict.fromkeys(("upload", "compute", "download", "compile", "tuning"), 0.0)
        self._is_on_trial = False
        self.timings: deque[Timing] = deque(maxlen=_MAX_TIMINGS)
        self.zero_copy_nbytes = 0
        # Waves are numbered across submissions. Those below this have been submitted.
        self.first_wave = 1

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """Submissions are short, as a client may come. A slow variant is no reason to cut clients' work finer."""
        before = self.pace, self.slice_s
        self.pace, self.slice_s, self._is_on_trial = deepcopy(self.pace), CONTENDED_SLICE_S, True
        try:
            yield
        finally:
            (self.pace, self.slice_s), self._is_on_trial = before, False

    @property
    def can_submit(self) -> bool:
        return not self.is_empty and len(self._running) < self._max_running

    @property
    def is_backed_up(self) -> bool:
        return len(self._running) >= self._max_running

    @property
    def gathered_s(self) -> float:
        return self._batch.fixed_s + self._batch.work / self.pace.work_per_s

    def is_compact(self, launch_count: int, parameter_nbytes: int) -> bool:
        """Whether that many dispatches, with that many bytes in all, can be added at once."""
        return parameter_nbytes + GRID.size * launch_count <= self._max_added_nbytes

    def chain(self, launches: Sequence[Launch], groups: Sequence[int]) -> Chain:
        """For dispatches with these numbers of workgroups."""
        key = *launches, grid_classes(groups)
        if (chain := self._chains.get(key)) is None:
            chain = self._chains[key] = Chain(launches)
        return chain

    def grids(self, groups: Sequence[int]) -> bytes:
        return b"".join(map(self._grid, groups))

    def has_room_for(self, work: float, launch_count: int = 0) -> bool:
        batch = self._batch
        return not self.is_full and batch.fixed_s + self.time_s(batch.work + work, launch_count) <= 1.5 * self.slice_s

    def time_s(self, work: float, launch_count: int) -> float:
        return _LAUNCH_S * launch_count + work / self.pace.work_per_s

    def could_hold(self, work: float, launch_count: int) -> bool:
        """Whether an empty submission would have room."""
        return self.time_s(work, launch_count) <= 1.5 * self.slice_s

    def make_room(self, work: float, launch_count: int = 0) -> Steps:
        """Waits for the next submission if this one has none. Only once: others may have begun every submission."""
        if not (self.is_empty or self.has_room_for(work, launch_count)):
            self.is_full = True
            yield None

    def can_download(self, nbytes: int) -> bool:
        return not self.is_full and self._batch.download_nbytes + nbytes <= self._window_nbytes

    def wave_after(self, reads: Sequence[Block], writes: Sequence[Block], wave: int = 0) -> int:
        """The first, from `wave` on, that may read and write these."""
        if wave < self.first_wave:
            wave = self.first_wave
        for block in reads:
            if block.written_at >= wave:
                wave = block.written_at + 1
        for block in writes:
            if block.used_at >= wave:
                wave = block.used_at + 1
        return wave

    @property
    def workspace_nbytes(self) -> dict[int, int]:
        """For the waves that have not been submitted."""
        return self._batch.workspace_nbytes

    def add(
        self,
        chain: Chain,
        grids: bytes,
        parameters: bytes,
        reads: Sequence[Block],
        writes: Sequence[Block],
        work: float,
        wave: int = 0,
    ) -> None:
        """`wave` is one from `wave_after`, if the caller has needed it."""
        batch, wave = self._batch, wave or self.wave_after(reads, writes)
        index, waves = wave - self.first_wave, batch.waves
        while len(waves) <= index:
            waves.append({})
        if (layers := waves[index].get(chain)) is None:
            waves[index][chain] = Layers([parameters], [grids])
            batch.fixed_s += _LAUNCH_S * len(chain.launches)
        else:
            layers.parameters.append(parameters)
            if grids not in layers.grids:
                layers.grids.append(grids)
            batch.fixed_s += _FURTHER_S * len(chain.launches)
        for block in reads:
            if block.used_at < wave:
                block.used_at = wave
        for block in writes:
            block.written_at = block.used_at = wave
        batch.parameter_nbytes += len(parameters) + len(grids)
        batch.work += work
        self.is_empty = False
        gathered_s = batch.fixed_s + batch.work / self.pace.work_per_s
        if gathered_s >= self.slice_s or batch.parameter_nbytes > self._full_nbytes:
            self.is_full = True

    def add_in_pieces(
        self, launch: Launch, words: bytes, reads: Sequence[Block], writes: Sequence[Block], groups: int, work: float
    ) -> Steps:
        """A dispatch that would take longer than a submission should is cut into runs of workgroups."""
        first = 0
        while first < groups:
            piece = min(groups - first, self.max_groups)
            if (fitting := groups * self.slice_s * self.pace.work_per_s / work) < piece / 1.5:
                piece = min(piece, max(self._min_piece, 1 << round(math.log2(max(fitting, 1)))))
            yield from self.make_room(work * piece / groups)
            parameters = GROUP_RANGE.pack(first, first + piece) + words[GROUP_RANGE.size :]
            self.add(self.chain([launch], [piece]), self._grid(piece), parameters, reads, writes, work * piece / groups)
            first += piece

    def _add_copy(self, copies: list[Copy], copy: Copy, window_nbytes: int) -> None:
        batch = self._batch
        batch.fixed_s += (_FURTHER_S if copies else _LAUNCH_S) + copy.nbytes * _BUS_S_PER_BYTE
        copies.append(copy)
        self.is_empty = False
        self.is_full = (
            batch.fixed_s >= self.slice_s or len(copies) >= _MAX_COPIES or window_nbytes >= self._window_nbytes
        )

    def upload(self, block: Block, start: int, data: memoryview, host: Memory | None, host_start: int) -> int:
        """Returns how many bytes were taken. With `host`, they stay where they are, at `host_start` of that memory."""
        batch, nbytes = self._batch, len(data)
        # Uploads open a submission, so one into memory that this submission uses has to wait for the next.
        if self.is_full or block.used_at >= self.first_wave != block.uploaded_at:
            self.is_full = True
            return 0
        if host is None:
            host_start, nbytes = batch.upload_nbytes, min(nbytes, self._window_nbytes - batch.upload_nbytes)
            copy_bytes(self._driver.upload_windows[batch.frame][host_start : host_start + nbytes], data[:nbytes])
            batch.upload_nbytes += aligned(nbytes)
        else:
            self.zero_copy_nbytes += nbytes
        copy = Copy(host, host_start, block.slab.memory, block.start + start, nbytes)
        self._add_copy(batch.uploads, copy, batch.upload_nbytes)
        block.used_at = block.uploaded_at = self.first_wave
        return nbytes

    def download(
        self, owner: object, block: Block, start: int, out: memoryview, host: Memory | None, host_start: int
    ) -> int:
        """As `upload`. `out` is filled once the submission has run and, if there is an owner, it has called `deliver`.

        Downloads close a submission, and nothing reuses the block before then: its reader holds it.
        """
        batch, nbytes = self._batch, len(out)
        if self.is_full:
            return 0
        if host is None:
            host_start, nbytes = batch.download_nbytes, min(nbytes, self._window_nbytes - batch.download_nbytes)
            batch.deliveries.append((host_start, out[:nbytes], owner))
            batch.download_nbytes += aligned(nbytes)
        else:
            self.zero_copy_nbytes += nbytes
        copy = Copy(host, host_start, block.slab.memory, block.start + start, nbytes)
        self._add_copy(batch.downloads, copy, batch.download_nbytes)
        return nbytes

    def download_small(self, block: Block, start: int, out: memoryview) -> Latch:
        """Right after `can_download`. `out` is filled before the latch opens."""
        batch, nbytes = self._batch, len(out)
        batch.deliveries.append((at := batch.download_nbytes, out, None))
        batch.download_nbytes = end = at + nbytes + -nbytes % ALIGNMENT
        self._add_copy(batch.downloads, Copy(None, at, block.slab.memory, block.start + start, nbytes), end)
        return batch.done

    def deliver(self, owner: object) -> None:
        """Each reader copies its own bytes out of the window, so the first reply need not wait for the last copy."""
        for out, staged in self._undelivered.pop(owner, ()):
            copy_bytes(out, staged)

    def deliver_all(self) -> None:
        """Before a window is written again or freed."""
        for owner in list(self._undelivered):
            self.deliver(owner)

    def when_done(self) -> Latch | None:
        """Opens when all that was added so far has run. None if it has already."""
        if self.is_empty:
            return self._running[-1].done if self._running else None
        return self._batch.done

    def _hand_over(self, submission: Submission) -> None:
        for pause_s in _REFUSAL_PAUSES_S:
            try:
                return self._driver.submit(submission)
            except NoMemory:
                self.collect(wait=True)
                self._driver.forget()
                time.sleep(pause_s)
        self._driver.submit(submission)

    def submit(self, *, must_be_timed: bool = False) -> None:
        if self._undelivered:
            self.deliver_all()
        batch = self._batch
        batch.estimated_s = self.gathered_s
        batch.is_tiny, batch.is_trial = batch.estimated_s < self._tiny_s, self._is_on_trial
        waves = list(filter(None, batch.waves))
        if not batch.is_tiny:
            batch.kind = hash((round(8 * math.log2(batch.estimated_s or _TINY_S)), *itertools.chain(*waves)))
        batch.known_s = self._seconds_of_kinds.get(batch.kind) or 0.0
        batch.is_timed = must_be_timed or not (0 < batch.known_s < self._short_s and self.submissions % _TIMED_EVERY)
        batch.submitted_at = time.monotonic()
        self._hand_over(
            Submission(batch.frame, batch.uploads, waves, batch.downloads, batch.download_nbytes, batch.is_timed)
        )
        self.submissions += 1
        self.first_wave += len(batch.waves) + 1
        self._running.append(batch)
        if len(self._running) == 1:
            self._expect(batch, batch.submitted_at)
        self.is_empty, self.is_full = True, False
        # The lowest frame that is free, so that a lightly loaded daemon replays the same recordings.
        taken = [each.frame for each in self._running]
        self._batch = _Batch(0 if 0 not in taken else 1 if 1 not in taken else 2, Latch())

    def _expect(self, batch: _Batch, began: float) -> None:
        """It is the one that the device is at."""
        seconds = self._slowness * batch.estimated_s if batch.waves else batch.estimated_s
        is_long = seconds > 2 * _LEAD_S and self._is_hardware
        self.next_due_at = began + 0.9 * seconds - _LEAD_S if is_long else math.inf

    def collect(self, *, wait: bool = False) -> float | None:
        """Retire what has finished. Returns how soon to look again, or None if nothing is running."""
        while self._running:
            batch = self._running[0]
            finished = self._driver.finished(batch.frame, wait=wait)
            if finished is None:
                age_s = (now := time.monotonic()) - batch.submitted_at
                is_watched = age_s < self._spin_s or 0 < now - self.next_due_at < self._spin_s
                return 0 if is_watched else min(age_s / 128 + 1e-6, _MAX_PAUSE_S)
            self._running.popleft()
            for at, out, owner in batch.deliveries:
                if owner is None:
                    out[:] = finished.download_window[at : at + len(out)]
                else:
                    self._undelivered.setdefault(owner, []).append((out, finished.download_window[at : at + len(out)]))
            self._time(batch, finished)
            if self._running:
                self._expect(self._running[0], time.monotonic())
            batch.done.open()
        return None

    def drain(self) -> None:
        self.collect(wait=True)
        if not self.is_empty:
            self.submit(must_be_timed=True)
            self.collect(wait=True)

    def _time(self, batch: _Batch, finished: Finished) -> None:
        """A submission is timed whole, so transfers that share one with kernels count as compute."""
        began = max(batch.submitted_at, self.timings[-1].ended if self.timings else 0.0)
        elapsed_s = max(0.0, time.monotonic() - began) if finished.elapsed_s is None else finished.elapsed_s
        if batch.is_timed:
            self._seconds_of_kinds.put(batch.kind, elapsed_s)
        else:
            elapsed_s = min(elapsed_s, batch.known_s)
        stage = "compute" if batch.waves else "download" if batch.downloads else "upload"
        stage = "tuning" if batch.is_trial else "compile" if finished.includes_builds else stage
        self.seconds[stage] += elapsed_s
        self.timings.append(Timing(stage, began, began + elapsed_s))
        if not finished.includes_builds and batch.is_trial == self._is_on_trial:
            if batch.waves and not batch.is_tiny:
                self._slowness = elapsed_s / batch.estimated_s
            self.pace.learn(batch.work, batch.fixed_s, elapsed_s)
