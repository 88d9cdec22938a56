"""The provider that `kompute` and `vulkan` share."""

import contextlib
import dataclasses
import functools
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.composites.routines import failure_of
from vkfuse_plan.dtypes import DTypeName
from vkfuse_plan.errors import OutOfMemory
from vkfuse_plan.limits import INLINE_NBYTES
from vkfuse_providers.gpu.codegen.program import Machine, Program
from vkfuse_providers.gpu.codegen.shader import REALS, prelude
from vkfuse_providers.gpu.compiling.builds import Build
from vkfuse_providers.gpu.compiling.compiler import Compiler, Kernel, features_beyond, find_glslang, too_old
from vkfuse_providers.gpu.compiling.warmup import Warmup
from vkfuse_providers.gpu.device.features import Device, Feature
from vkfuse_providers.gpu.kernels.composites import KERNELS
from vkfuse_providers.gpu.runtime.driver import IDLE_SHARE, Driver, Launch, Memory
from vkfuse_providers.gpu.runtime.imports import Imports
from vkfuse_providers.gpu.runtime.memory import DeviceMemory
from vkfuse_providers.gpu.runtime.pace import CONTENDED_SLICE_S, SLICE_S
from vkfuse_providers.gpu.runtime.slabs import Block, Pages
from vkfuse_providers.gpu.runtime.stopwatch import device_seconds
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.gpu.tasks.checks import Check
from vkfuse_providers.gpu.tasks.cookbook import Cookbook
from vkfuse_providers.gpu.tasks.joiner import GpuJoiner
from vkfuse_providers.gpu.tasks.keeping import Keeper
from vkfuse_providers.gpu.tasks.recipe import recipe_of
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.spec import (
    Change,
    Declined,
    HostBytes,
    InPlace,
    Latch,
    Ledger,
    Promiser,
    Provider,
    SharedMemory,
    Steps,
    Task,
    Timing,
    Unavailable,
)
from vkfuse_providers.tuning import Choices, Timed, Tuner
from vkfuse_providers.tuning.idle import IdleTrials
from vkfuse_providers.tuning.speeds import UNMEASURED
from vkfuse_providers.tuning.tuner import multiplies
from vkfuse_settings import Settings

_Move = Callable[[Block, int, memoryview, Memory | None, int], int]
_MAX_SPARE_NBYTES = 1 << 30
# The dtypes of probe.comp in its order, each with the feature that is lost if its subnormals are flushed.
_KEEPING: dict[DTypeName, Feature] = {"float32": "subnormals", "float64": "subnormals", "float16": "float16"}


class GpuProvider(Provider[Pages]):
    extra_dtypes = ("bfloat16",)

    def __init__(
        self, name: str, settings: Settings, named: bool, open_driver: Callable[[Device, Compiler, Settings], Driver]
    ) -> None:
        self.name = name
        device, self._warmup = Device(settings, named), None
        if "warmup" in device.features:
            device.close()
            self._warmup = Warmup(device.index)
            device = Device(settings, named)
        self._device = device
        self.device = device.name
        self._page_nbytes = device.limits.page_nbytes
        tool, self._advice = find_glslang(settings.glslang), []
        if "cooperative_matrix" in device.features and (lost := device.features.intersection(features_beyond(tool))):
            device.do_without(lost)
            self._advice.append(too_old(tool, lost, is_named=settings.glslang is not None))
        self._compiler = compiler = Compiler(tool, device.controls, settings.cache_dir, settings.dump_shaders)
        try:
            self._driver = driver = open_driver(device, compiler, settings)
            self._stream = Stream(driver, device.limits, is_hardware=device.is_hardware)
            self._memory = DeviceMemory(device, driver, self._stream, settings.memory_limit)
            fuses_fma, flushed = self._probe()
            cores = dataclasses.replace(device.cores, holds_lines=self._holds_lines())
        except OutOfMemory as error:
            raise Unavailable(f"{device.name} has too little free memory ({error}): end what else uses it") from None
        self._imports = Imports(driver, self._stream)
        threads = settings.workgroup_size
        spare_nbytes = min(self._memory.capacity_nbytes // 16, self._page_nbytes, _MAX_SPARE_NBYTES)
        if "subnormals" not in driver.features:
            flushed |= set(REALS)
        features = frozenset(driver.features - {_KEEPING[dtype] for dtype in flushed})
        self.machine = Machine(compiler, device.limits, features, fuses_fma, cores, threads, spare_nbytes, flushed)
        self._cookbook = Cookbook(self.machine)
        identity = f"{device.name} {device.properties.driverVersion} {sorted(features)} {device.limits} {threads}"
        # Without async_submit, building a kernel stops the daemon, and a client that came meanwhile would wait.
        wants_trials = device.is_hardware and device.cores.speeds is UNMEASURED and "async_submit" in features
        self._tuner = Tuner(settings, identity, self.compile, self._time, auto="idle" if wants_trials else "estimate")
        if self._tuner.selection == "idle":
            self.trials = IdleTrials(self, self._tuner, self._routine, spare_nbytes, self._on_trial)
        self.features = sorted(features)
        self._keeper = Keeper(self.machine, self._stream, self._memory)
        self.joiner = GpuJoiner(self._keeper, self._page_nbytes)
        self.capacity_nbytes = self._memory.capacity_nbytes

    def _result_of(self, probe: Kernel) -> memoryview:
        for compiling in self._compiler.start([probe], lambda kernel, _: self._driver.build(kernel)):
            compiling.result()
        (block,), result = self.allocate(16), memoryview(bytearray(16))
        parameters = struct.pack("<3IfI", 0, 1, block.start, 1 + 2**-12, 1)
        chain = self._stream.chain([Launch(probe, (block.slab.memory,), 5)], [1])
        self._stream.add(chain, self._stream.grids([1]), parameters, [], [block], 1)
        self._stream.download(block, block, 0, result, None, 0)
        self._stream.drain()
        self._stream.deliver(block)
        self.free((block,))
        return result

    def _holds_lines(self) -> bool:
        needed: list[Feature] = ["cooperative_matrix", "float16"]
        cores = self._device.cores
        if not (self._device.is_hardware and cores.has_packable_matrices and self._driver.features >= set(needed)):
            return False
        own = vkfuse_shaders.source("probe_lines.comp", assembling=vkfuse_shaders.source("assembling.glsl"))
        constants = (cores.subgroup_size, 0, cores.matrix_side)
        return self._result_of(self._compiler.kernel(prelude(needed) + own, 2, constants, True))[0] == 1

    def _probe(self) -> tuple[bool, frozenset[DTypeName]]:
        """Whether fma rounds once, and the dtypes whose subnormals are flushed.

        (1 + 2^-12)^2 loses 2^-24 to rounding. This first run is also the test that the device works at all.
        """
        text = prelude(sorted(self._driver.features & {"float16", "float64"})) + vkfuse_shaders.source("probe.comp")
        probe = self._compiler.kernel(text, 2, (1, 0))
        lost, *sums = struct.unpack("<f3I", self._result_of(probe))
        return lost == 2**-24, frozenset(dtype for dtype, bits in zip(_KEEPING, sums, strict=True) if not bits)

    @property
    def has_work(self) -> bool:
        return self._stream.can_submit

    @property
    def gather_s(self) -> float:  # type: ignore[override]
        return 0 if self._stream.gathered_s >= self._driver.enough_s else self._driver.gather_s

    @property
    def gathers_while_busy(self) -> bool:  # type: ignore[override]
        return time.monotonic() < self._stream.next_due_at

    @property
    def is_full(self) -> bool:
        return self._stream.is_full

    @property
    def is_backed_up(self) -> bool:
        return self._stream.is_backed_up

    def note_contention(self, is_contended: bool) -> None:
        self._stream.slice_s = CONTENDED_SLICE_S if is_contended and self._device.is_hardware else SLICE_S

    def is_device(self, wanted: str) -> bool:
        return int(wanted[:9]) == self._device.index if wanted.isdecimal() else super().is_device(wanted)

    def advice(self, group: plan.Group | None = None) -> Sequence[str]:
        return self._advice if group is None or multiplies(group) else ()

    def share_memory(self, ledger: Ledger) -> None:
        if self._device.is_in_host_memory:
            self._memory.share(ledger)

    def check_array(self, slot: plan.Slot) -> None:
        self.machine.check_array(slot)

    def allocate(self, nbytes: int) -> Pages:
        return self._memory.allocate(nbytes)

    def free(self, buffer: Pages) -> None:
        self._memory.free(buffer)

    def promiser(self, changes: Sequence[Change]) -> Promiser:
        return self._memory.promiser(changes)

    def _transfer(self, move: _Move, pages: Pages, start: int, host: HostBytes) -> Steps:
        data, segment, offset = host
        end, imports = offset + len(data), self._imports
        if segment is not None and imports.is_possible and (importing := imports.extend(segment, end)) is not None:
            yield from importing
        while True:
            imported = segment and imports.covering(segment, end)
            page, within = divmod(start, self._page_nbytes)
            nbytes = move(pages[page], within, data[: self._page_nbytes - within], imported, offset)
            if nbytes == len(data):
                break
            data, start, offset = data[nbytes:], start + nbytes, offset + nbytes
            yield None

    def upload(self, buffer: Pages, start: int, data: HostBytes) -> Steps:
        """Imported bytes are taken all at once, or not at all."""
        stream, (raw, segment, offset) = self._stream, data
        imported = segment and self._imports.covering(segment, offset + len(raw))
        if imported is not None and len(buffer) == 1 and stream.upload(buffer[0], start, raw, imported, offset):
            return ()
        return self._transfer(stream.upload, buffer, start, data)

    def download(self, buffer: Pages, start: int, out: HostBytes) -> Steps:
        stream, (raw, segment, offset) = self._stream, out
        if len(buffer) == 1:
            if len(raw) <= INLINE_NBYTES and segment is None and stream.can_download(len(raw)):
                return (stream.download_small(buffer[0], start, raw),)
            imported = segment and self._imports.covering(segment, offset + len(raw))
            if imported is not None and stream.download(None, buffer[0], start, raw, imported, offset):
                return (stream.when_done(),)
        return self._download_in_parts(buffer, start, out)

    def _download_in_parts(self, buffer: Pages, start: int, out: HostBytes) -> Steps:
        stream, owner = self._stream, object()
        yield from self._transfer(functools.partial(stream.download, owner), buffer, start, out)
        yield stream.when_done()
        stream.deliver(owner)

    def keeps_reading(self, segment: SharedMemory) -> Latch | None:
        return self._stream.when_done() if self._imports.may_be_read(segment) else None

    def forget(self, segment: SharedMemory) -> None:
        self._imports.forget(segment)

    def _routine(self, group: plan.Group, choices: Choices, pairs: InPlace = ()) -> Task[Pages]:
        return self._keeper.routine(self._cookbook.recipe(group, choices, pairs))

    def task_of(self, program: Program) -> Task[Pages]:
        return Routine(recipe_of(program), self._stream, self._memory)

    def _time(self, run: Callable[[], Steps], lasting: Sequence[Pages]) -> Timed:
        """Timing repeats a task on the same arrays, which would pass them all for weights."""
        return device_seconds(self._stream, lambda: self._memory.kept.unused_in(run(), but_for=lasting))

    @contextlib.contextmanager
    def _on_trial(self, nbytes: int) -> Iterator[None]:
        with self._memory.on_trial(nbytes), self._stream.on_trial():
            yield

    def _task(self, group: plan.Group) -> Task[Pages]:
        return self._tuner.task(group, functools.partial(self._routine, group))

    fused_elementwise = fused_reduction = matmul_epilogue = assign = concat = scan = scatter = sort = _task
    fused_matmul = rowwise = convolution = channels_last_convolution = fused_fft = composite = _task

    def in_place(self, group: plan.Group, pairs: InPlace) -> Task[Pages]:
        return self._tuner.task_in_place(group, functools.partial(self._routine, group, pairs=pairs))

    def host(self, group: plan.HostGroup) -> Task[Pages]:
        if group.routine not in KERNELS:
            raise Declined(f"{self.name} leaves {group.routine} to NumPy")
        if failure := failure_of(group):
            return Check.of_routine(self._cookbook.recipe(group, Choices()), failure, self._stream, self._memory)
        return self._task(group)

    def prepare(self, group: plan.Group) -> Task[Pages]:
        if isinstance(group, plan.CheckGroup):
            return Check.of(group, self._cookbook, self._stream, self._memory)
        return super().prepare(group)

    def compile(self, tasks: Sequence[Task[Pages]]) -> Steps:
        self._cookbook.end_plan()
        kernels = (each.kernel for task in tasks if isinstance(task, Routine) for each in task.dispatches)
        return self._compiler.compile(kernels, self._build)

    def _build(self, kernel: Kernel, build: Build) -> None:
        if self._warmup is None:
            self._driver.build(kernel)
            return
        with self._warmup.beside(kernel, build):
            self._driver.build(kernel)
        self._stream.pace.expect_new_kernel()

    def submit(self) -> None:
        self._stream.submit()

    def collect(self) -> float | None:
        return self._stream.collect()

    def finish(self) -> Latch | None:
        return self._stream.when_done()

    def trim(self) -> None:
        self._stream.drain()
        self._stream.deliver_all()
        self._memory.shrink()
        self._cookbook.trim(IDLE_SHARE)
        self._driver.rest()
        if self._warmup:
            self._warmup.rest()

    def counters(self) -> dict[str, int]:
        kept = self._memory.kept
        return {
            "kernels_compiled": self._compiler.compiled_count,
            "kernels_loaded": self._compiler.loaded_count,
            **self._tuner.profiles.counters(),
            "groups_to_profile": self.trials.due_count if self.trials else 0,
            "pipelines_built": self._driver.pipelines_built,
            "submissions": self._stream.submissions,
            "recordings_made": self._driver.recordings_made,
            "device_busy_us": round(1e6 * sum(self._stream.seconds.values())),
            **{f"device_{stage}_us": round(1e6 * seconds) for stage, seconds in self._stream.seconds.items()},
            "zero_copy_bytes": self._stream.zero_copy_nbytes,
            "pooled_bytes": self._memory.unused_nbytes + kept.nbytes,
            "kept_bytes": kept.nbytes,
            "preparations_kept": kept.made_count,
            "preparations_skipped": kept.skipped_count,
            "device_bytes": self._memory.taken_nbytes,
            "slabs_made": self._memory.slabs_made,
        }

    def timings(self) -> Iterable[Timing]:
        return self._stream.timings

    def close(self) -> None:
        self._compiler.close()
        self._imports.close()
        self._driver.close()
        self._device.close()
        if self._warmup:
            self._warmup.close()
