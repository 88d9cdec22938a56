"""The provider that `kompute` and any other Vulkan driver share."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_providers.gpu.codegen import check_dtype
from vkfuse_providers.gpu.compiler import Compiler
from vkfuse_providers.gpu.device import THREADS, Device
from vkfuse_providers.gpu.driver import Driver
from vkfuse_providers.gpu.groups import emit
from vkfuse_providers.gpu.memory import DeviceMemory
from vkfuse_providers.gpu.program import Program
from vkfuse_providers.gpu.slabs import Block
from vkfuse_providers.gpu.stream import Stream
from vkfuse_providers.spec import Declined, Provider, Steps, Task
from vkfuse_settings import Settings

# First guesses at the device's speed, in bytes a second. Low, so that no early submission runs long.
_HARDWARE_SPEED, _SOFTWARE_SPEED = 1e11, 1e9


@dataclass(frozen=True)
class _ProgramTask:
    program: Program
    stream: Stream
    memory: DeviceMemory

    def __call__(self, inputs: Sequence[Block], outputs: Sequence[Block], scalars: Sequence[bytes], /) -> Steps:
        blocks = [*inputs, *outputs]
        try:
            for nbytes in self.program.scratch:
                blocks.append(self.memory.allocate(nbytes))
            for each in self.program.dispatches:
                numbers = [(scalars[n] if isinstance(n, int) else n).ljust(8, b"\0") for n in each.numbers]
                reads, writes = [blocks[slot] for slot in each.reads], [blocks[slot] for slot in each.writes]
                words = b"".join(numbers) + each.words
                yield from self.stream.dispatch(each.kernel, reads, writes, words, each.groups, each.work)
        finally:
            for block in blocks[self.program.array_count :]:
                self.memory.free(block)


class GpuProvider(Provider[Block]):
    def __init__(self, name: str, settings: Settings, named: bool, open_driver: Callable[[Device], Driver]) -> None:
        self.name = name
        self._device = device = Device(settings, named)
        self.device = device.name
        self._compiler = Compiler(settings.cache_dir)
        prelude = vkfuse_shaders.source("prelude.glsl")
        copy = self._compiler.kernel(prelude + vkfuse_shaders.source("copy.comp"), (THREADS, 0))
        probe = self._compiler.kernel(prelude + vkfuse_shaders.source("probe.comp"), (1, 0))
        compiling = self._compiler.compile([copy, probe])
        self._driver = open_driver(device)
        speed = _HARDWARE_SPEED if device.is_hardware else _SOFTWARE_SPEED
        self._stream = stream = Stream(self._driver, device.limits, copy, speed)
        self._memory = DeviceMemory(
            device, self._driver, settings.memory_limit, stream.submit, lambda: stream.first_wave
        )
        self._complete(compiling)

        # (1 + 2^-12)^2 - (1 + 2^-11) is 2^-24 if the product is not rounded, and 0 if it is.
        block, result = self.allocate(4), memoryview(bytearray(4))
        operands = struct.pack("<3f", 1 + 2**-12, 1 + 2**-12, -1 - 2**-11)
        self._complete(stream.dispatch(probe, [], [block], operands, 1, 1))
        self._complete(self.download(block, 0, result))
        self.free(block)
        self._has_fused_fma = struct.unpack("<f", result) == (2**-24,)

    def _complete(self, steps: Steps) -> None:
        for awaited in steps:
            self.submit()
            if awaited is not None:
                awaited.result()

    @property
    def has_work(self) -> bool:
        return self._stream.has_work

    @property
    def is_full(self) -> bool:
        return self._stream.is_full

    def check_array(self, slot: plan.Slot) -> None:
        check_dtype(slot.dtype)
        if slot.nbytes > (limit := self._device.limits.binding_nbytes // 256 * 256):
            raise Declined(f"an array is larger than one binding of {limit} bytes: split it to stay on the GPU")

    def allocate(self, nbytes: int) -> Block:
        return self._memory.allocate(nbytes)

    def free(self, buffer: Block) -> None:
        self._memory.free(buffer)

    def upload(self, buffer: Block, start: int, data: memoryview) -> Steps:
        return self._stream.upload(buffer, start, data)

    def download(self, buffer: Block, start: int, out: memoryview) -> Steps:
        return self._stream.download(buffer, start, out)

    def _task(self, group: plan.Group) -> Task[Block]:
        first, end = group.input_count, group.input_count + len(group.results())
        program = Program(self._compiler, self._device.limits, self._has_fused_fma, end)
        emit(program, group, range(first, end))
        return _ProgramTask(program, self._stream, self._memory)

    fused_elementwise = fused_reduction = matmul_epilogue = assign = _task
    covariance = image_normalize = power_step = explained_variance = _task

    def compile(self, tasks: Sequence[Task[Block]]) -> Steps:
        programs = (task.program for task in tasks if isinstance(task, _ProgramTask))
        return self._compiler.compile(dispatch.kernel for program in programs for dispatch in program.dispatches)

    def submit(self) -> None:
        self._stream.submit()
        self._memory.wake()

    def finish(self) -> Steps:
        return self._stream.finish()

    def trim(self) -> None:
        self._memory.shrink()

    def counters(self) -> dict[str, int]:
        return {
            "kernels_compiled": self._compiler.compiled_count,
            "pipelines_built": self._driver.pipelines_built,
            "submissions": self._stream.submissions,
            "pooled_bytes": self._memory.spare_nbytes,
        }

    def close(self) -> None:
        self._compiler.close()
        self._driver.close()
        self._device.close()
