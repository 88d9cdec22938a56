"""The provider that `kompute` and any other Vulkan driver share."""

import struct
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_providers.gpu.codegen import prelude
from vkfuse_providers.gpu.compiler import Compiler, find_glslang
from vkfuse_providers.gpu.device import Device
from vkfuse_providers.gpu.driver import Driver, Memory
from vkfuse_providers.gpu.groups import emit
from vkfuse_providers.gpu.imports import Imports
from vkfuse_providers.gpu.memory import DeviceMemory
from vkfuse_providers.gpu.program import Machine, Program
from vkfuse_providers.gpu.slabs import Block, Pages
from vkfuse_providers.gpu.stream import Stream
from vkfuse_providers.spec import HostBytes, Provider, SharedMemory, Steps, Task
from vkfuse_settings import Settings

# First guesses at the device's speed, in bytes a second. Low, so that no early submission runs long.
_HARDWARE_SPEED, _SOFTWARE_SPEED = 1e11, 1e9


@dataclass(frozen=True, slots=True)
class _ProgramTask:
    program: Program
    stream: Stream
    memory: DeviceMemory

    def __call__(self, inputs: Sequence[Pages], outputs: Sequence[Pages], scalars: Sequence[bytes], /) -> Steps:
        arrays, stream = [*inputs, *outputs], self.stream
        try:
            for nbytes in self.program.scratch:
                arrays.append(self.memory.allocate(nbytes))
            for each in self.program.dispatches:
                words = each.words
                if each.numbers:
                    words = (
                        b"".join([(scalars[n] if isinstance(n, int) else n).ljust(8, b"\0") for n in each.numbers])
                        + words
                    )
                reads = [arrays[slot][page] for slot, page in each.reads]
                writes = [arrays[slot][page] for slot, page in each.writes]
                if stream.takes_whole(each.groups, each.work):
                    stream.add(each.kernel, reads, writes, words, 0, each.groups, each.work)
                else:
                    yield from stream.add_in_pieces(each.kernel, reads, writes, words, each.groups, each.work)
        finally:
            for pages in arrays[self.program.array_count :]:
                self.memory.free(pages)


class GpuProvider(Provider[Pages]):
    def __init__(
        self, name: str, settings: Settings, named: bool, open_driver: Callable[[Device, Compiler, Settings], Driver]
    ) -> None:
        self.name = name
        self._device = device = Device(settings, named)
        self.device = device.name
        self._page_nbytes = device.limits.page_nbytes
        self._compiler = compiler = Compiler(find_glslang(), settings.cache_dir)
        self._driver = driver = open_driver(device, compiler, settings)
        self._stream = Stream(driver, device.limits, _HARDWARE_SPEED if device.is_hardware else _SOFTWARE_SPEED)
        self._memory = DeviceMemory(device, driver, self._stream, settings.memory_limit)
        self._imports = Imports(driver, self._stream)
        self._machine = Machine(compiler, device.limits, driver.features, self._fuses_fma())

    def _complete(self, steps: Steps) -> None:
        for awaited in steps:
            self._stream.drain()
            if awaited is not None:
                awaited.result()

    def _fuses_fma(self) -> bool:
        """(1 + 2^-12)^2 loses 2^-24 to rounding. This first run is also the test that the device works at all."""
        probe = self._compiler.kernel(prelude() + vkfuse_shaders.source("probe.comp"), 2, (1, 0))
        self._complete(self._compiler.compile([probe], self._driver.build))
        pages, result = self.allocate(4), memoryview(bytearray(4))
        self._stream.add(probe, [], list(pages), struct.pack("<f", 1 + 2**-12), 0, 1, 1)
        self._complete(self.download(pages, 0, HostBytes(result)))
        self.free(pages)
        return struct.unpack("<f", result) == (2**-24,)

    @property
    def has_work(self) -> bool:
        return self._stream.can_submit

    @property
    def is_full(self) -> bool:
        return self._stream.is_full

    def check_array(self, slot: plan.Slot) -> None:
        self._machine.check_array(slot)

    def allocate(self, nbytes: int) -> Pages:
        return self._memory.allocate(nbytes)

    def free(self, buffer: Pages) -> None:
        self._memory.free(buffer)

    def _transfer(
        self,
        move: Callable[[Block, int, memoryview, tuple[Memory, int] | None], Steps],
        pages: Pages,
        start: int,
        host: HostBytes,
    ) -> Steps:
        data, segment, offset = host
        imported = None if segment is None else (yield from self._imports.covering(segment, offset + len(data)))
        while data:
            page, within = divmod(start, self._page_nbytes)
            nbytes = min(len(data), self._page_nbytes - within)
            yield from move(pages[page], within, data[:nbytes], None if imported is None else (imported, offset))
            data, start, offset = data[nbytes:], start + nbytes, offset + nbytes

    def upload(self, buffer: Pages, start: int, data: HostBytes) -> Steps:
        return self._transfer(self._stream.upload, buffer, start, data)

    def download(self, buffer: Pages, start: int, out: HostBytes) -> Steps:
        yield from self._transfer(self._stream.download, buffer, start, out)
        yield self._stream.when_done()

    def keeps_reading(self, segment: SharedMemory) -> Future[None] | None:
        return self._stream.when_done() if self._imports.holds(segment) else None

    def forget(self, segment: SharedMemory) -> None:
        self._imports.forget(segment)

    def _task(self, group: plan.Group) -> Task[Pages]:
        program = Program.for_group(self._machine, group)
        emit(program, group, range(group.input_count, program.array_count))
        return _ProgramTask(program, self._stream, self._memory)

    fused_elementwise = fused_reduction = matmul_epilogue = assign = _task
    covariance = image_normalize = power_step = explained_variance = _task

    def compile(self, tasks: Sequence[Task[Pages]]) -> Steps:
        programs = (task.program for task in tasks if isinstance(task, _ProgramTask))
        kernels = (dispatch.kernel for program in programs for dispatch in program.dispatches)
        return self._compiler.compile(kernels, self._driver.build)

    def submit(self) -> None:
        self._stream.submit()

    def collect(self) -> float | None:
        return self._stream.collect()

    def finish(self) -> Future[None] | None:
        return self._stream.when_done()

    def trim(self) -> None:
        self._memory.shrink()
        self._driver.rest()

    def counters(self) -> dict[str, int]:
        return {
            "kernels_compiled": self._compiler.compiled_count,
            "pipelines_built": self._driver.pipelines_built,
            "submissions": self._stream.submissions,
            "device_busy_us": round(1e6 * self._stream.busy_s),
            "zero_copy_bytes": self._stream.zero_copy_nbytes,
            "pooled_bytes": self._memory.unused_nbytes,
        }

    def close(self) -> None:
        self._compiler.close()
        self._imports.close()
        self._driver.close()
        self._device.close()
