"""Gathers dispatches and transfers from all clients into submissions of about ten milliseconds.

Each dispatch joins the earliest wave that follows all it depends on, so unrelated work shares its barriers.
"""

import math
import struct
import time
from collections.abc import Sequence
from concurrent.futures import Future

from vkfuse_providers.gpu.compiler import Kernel
from vkfuse_providers.gpu.device import THREADS, Limits
from vkfuse_providers.gpu.driver import DOWNLOAD_WINDOW, PARAMETER_NBYTES, UPLOAD_WINDOW, Driver, Launch
from vkfuse_providers.gpu.slabs import Block, Slab, aligned
from vkfuse_providers.spec import DeviceLost, Steps

SLICE_S = 0.010
_LAUNCH_S = 4e-6
# Work is counted in bytes of device memory traffic. A byte over the bus counts as this many.
_BUS_WORK = 32
# Shorter submissions are mostly fixed costs, and say nothing of the device's speed.
_TELLING_S = 0.002
_MIN_PIECE = 16
# One dispatch's parameters, and those of the closing serial number, always fit in this.
_PARAMETER_HEADROOM = 40 << 10

_UPLOADS, _DOWNLOADS = Slab(UPLOAD_WINDOW, 0, -1), Slab(DOWNLOAD_WINDOW, 0, -1)
_SERIAL = struct.Struct("<Q")
_WORDS = [struct.Struct(f"<{count}I").pack for count in range(64)]


def _grid(groups: int, limit: int) -> tuple[int, int]:
    """At least `groups`, rounded up so that few grids come up: in kp each is a pipeline of its own."""
    rows = -(-groups // limit)
    if rows > 1:
        rows = min(limit, 1 << (rows - 1).bit_length())
    columns = -(-groups // rows)
    step = 1 << max(0, columns.bit_length() - 3)
    return min(limit, -(-columns // step) * step), rows


class Stream:
    def __init__(self, driver: Driver, limits: Limits, copy: Kernel, work_per_s: float) -> None:
        self._driver = driver
        self._limits = limits
        self._copy = copy
        self._work_per_s = work_per_s
        self._window_nbytes = limits.staging_nbytes // 256 * 256
        self.submissions = 0
        # Waves are numbered across submissions. Those below this have been submitted.
        self.first_wave = 1
        self._reset()

    def _reset(self) -> None:
        self.has_work = self.is_full = False
        self._waves: list[list[tuple[Launch, bytes]]] = []
        self._work = self._busy_s = 0.0
        self._parameter_nbytes = 0
        # Both windows open with the submission's serial number.
        self._upload_nbytes = self._download_nbytes = aligned(_SERIAL.size)
        self._downloads: list[tuple[int, memoryview]] = []
        self._done: Future[None] | None = None

    def _add(
        self, kernel: Kernel, reads: Sequence[Block], writes: Sequence[Block], words: bytes, first: int, end: int
    ) -> None:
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
        blocks = (*reads, *writes)
        parameters = _WORDS[2 + len(blocks)](first, end, *[block.start for block in blocks]) + words
        grid = _grid(end - first, self._limits.groups_per_axis)
        launch = Launch(kernel, tuple([block.slab.memory for block in blocks]), grid, len(parameters) // 4)
        if wave - self.first_wave == len(self._waves):
            self._waves.append([])
        self._waves[wave - self.first_wave].append((launch, parameters))
        self._parameter_nbytes += len(parameters)
        self.has_work = True

    def dispatch(
        self, kernel: Kernel, reads: Sequence[Block], writes: Sequence[Block], words: bytes, groups: int, work: float
    ) -> Steps:
        """A dispatch that would take longer than a submission should is cut into runs of workgroups."""
        first = 0
        while first < groups:
            while self.is_full:
                yield None
            piece = min(groups - first, self._limits.groups_per_axis**2)
            if (fitting := groups * SLICE_S * self._work_per_s / work) < piece / 1.5:
                piece = min(piece, max(_MIN_PIECE, 1 << round(math.log2(max(fitting, 1)))))
            self._add(kernel, reads, writes, words, first, first + piece)
            first += piece
            self._work += work * piece / groups
            self._busy_s += _LAUNCH_S
            self.is_full = (
                self._busy_s + self._work / self._work_per_s >= 0.7 * SLICE_S
                or self._parameter_nbytes > PARAMETER_NBYTES - _PARAMETER_HEADROOM
            )

    def _transfer(self, source: Block, target: Block, nbytes: int) -> None:
        groups, limit = -(-nbytes // (16 * THREADS)), self._limits.groups_per_axis**2
        for first in range(0, groups, limit):
            self._add(self._copy, (source,), (target,), _WORDS[1](nbytes), first, min(groups, first + limit))
        self._work += _BUS_WORK * nbytes
        self._busy_s += _LAUNCH_S
        self.is_full |= self._parameter_nbytes > PARAMETER_NBYTES - _PARAMETER_HEADROOM
        self.is_full |= max(self._upload_nbytes, self._download_nbytes) == self._window_nbytes

    def _piece_nbytes(self, wanted: int, used: int) -> int:
        return min(wanted, self._window_nbytes - used, 64 * 16 * THREADS * self._limits.groups_per_axis**2)

    def upload(self, block: Block, start: int, data: memoryview) -> Steps:
        while data:
            while self.is_full:
                yield None
            at = self._upload_nbytes
            nbytes = self._piece_nbytes(len(data), at)
            self._driver.upload_window[at : at + nbytes] = data[:nbytes]
            self._upload_nbytes += aligned(nbytes)
            part = Block(block.slab, block.start + start, nbytes, block.written_at, block.used_at)
            self._transfer(Block(_UPLOADS, at, nbytes), part, nbytes)
            block.written_at = block.used_at = part.used_at
            data, start = data[nbytes:], start + nbytes

    def download(self, block: Block, start: int, out: memoryview) -> Steps:
        while out:
            while self.is_full:
                yield None
            at = self._download_nbytes
            nbytes = self._piece_nbytes(len(out), at)
            self._downloads.append((at, out[:nbytes]))
            self._download_nbytes += aligned(nbytes)
            part = Block(block.slab, block.start + start, nbytes, block.written_at, block.used_at)
            self._transfer(part, Block(_DOWNLOADS, at, nbytes), nbytes)
            block.used_at = part.used_at
            out, start = out[nbytes:], start + nbytes
        yield from self.finish()

    def finish(self) -> Steps:
        if self.has_work:
            self._done = self._done or Future()
            yield self._done

    def submit(self) -> None:
        if not self.has_work:
            return
        driver = self._driver
        self.submissions += 1
        # kp checks no result, so the last wave hands this number back. If it does not arrive, the device is lost.
        serial = driver.upload_window[: _SERIAL.size] = _SERIAL.pack(self.submissions)
        last_but_one = self.first_wave + len(self._waves) - 2
        source, target = Block(_UPLOADS, 0, _SERIAL.size, last_but_one), Block(_DOWNLOADS, 0, _SERIAL.size)
        self._add(self._copy, (source,), (target,), _WORDS[1](_SERIAL.size), 0, 1)
        waves = tuple([tuple([launch for launch, _ in wave]) for wave in self._waves])
        parameters = b"".join([words for wave in self._waves for _, words in wave])
        began, built = time.monotonic(), driver.pipelines_built
        window = driver.run(waves, parameters, self._download_nbytes)
        if window[: _SERIAL.size] != serial:
            raise DeviceLost("the GPU did not finish a submission: the device is lost")
        if driver.pipelines_built == built:
            self._learn(time.monotonic() - began)
        for at, out in self._downloads:
            out[:] = window[at : at + len(out)]
        done = self._done
        self.first_wave += len(self._waves)
        self._reset()
        if done is not None:
            done.set_result(None)

    def _learn(self, elapsed_s: float) -> None:
        expected_s = self._work / self._work_per_s
        if expected_s > _TELLING_S or elapsed_s - self._busy_s > 2 * SLICE_S:
            ratio = expected_s / max(elapsed_s - self._busy_s, _TELLING_S / 2)
            if not 0.8 < ratio < 1.25:  # a steady estimate cuts work alike each time, so recorded work replays
                self._work_per_s *= min(max(ratio, 0.25), 4)
