"""Memory, pipelines and submissions through kp.

An Algorithm is tied to its tensors and its grid and costs half a millisecond, a used Sequence cannot be recorded again,
and the manager never forgets either. So both are cached, and everything that varies goes through one parameter tensor.
kp copies a tensor only from its start, so copies are shaders. The buffers and pipelines are lent: see `handles`.

Without `async_submit`, kp runs each sequence itself and checks no result, so each ends by handing a serial number back.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import kp
import numpy as np

import vkfuse_shaders
from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.codegen.shader import prelude
from vkfuse_providers.gpu.commands.buffers import HOST, READABLE, Buffer, Buffers
from vkfuse_providers.gpu.commands.pipelines import Pipelines
from vkfuse_providers.gpu.compiling.compiler import Compiler, Kernel
from vkfuse_providers.gpu.device import float_controls
from vkfuse_providers.gpu.device.features import THREADS, Device
from vkfuse_providers.gpu.runtime.driver import (
    IDLE_SHARE,
    PARAMETER_NBYTES,
    WINDOW_HEADER_NBYTES,
    Driver,
    Finished,
    Launch,
    Memory,
    Submission,
    Wave,
    stack_launches,
    uses_any,
)
from vkfuse_providers.gpu.runtime.slabs import aligned
from vkfuse_providers.kompute.handles import AlgorithmMembers, SequenceMembers, TensorMembers, check_release, inside
from vkfuse_providers.kompute.queue import Queue
from vkfuse_providers.spec import DeviceLost
from vkfuse_settings import Settings

_FRAMES = 3
_MAX_ALGORITHMS = 2048
_MAX_SEQUENCES = 512
_MIN_WINDOW_NBYTES = 4096
_MAX_COPY_GROUPS = 4096
_SERIAL = struct.Struct("<Q")
# Where the serial number comes back, in the header of the upload window from whose start it left.
_ECHO_AT = 128
_COPY = struct.Struct("<5I")
# A submission that kp runs itself stops the daemon for a millisecond, so all that is on its way should join.
_BLOCKING_GATHER_S = 0.002


class _Twins(NamedTuple):
    """A `device` tensor, its buffer on the device, and its twin on the host."""

    tensor: Any
    buffer: Buffer
    bytes: memoryview


class KomputeDriver(Driver):
    def __init__(self, device: Device, compiler: Compiler, settings: Settings) -> None:
        check_release()
        self._copy = compiler.kernel(prelude() + vkfuse_shaders.source("copy.comp"), 3, (THREADS, 0))
        self._empty = compiler.kernel(prelude() + vkfuse_shaders.source("empty.comp"), 1, (1, 0))
        compiling = compiler.start([self._copy, self._empty], lambda *_: None)
        self._copy_groups = min(device.limits.groups_per_axis, _MAX_COPY_GROUPS)
        # kp enables no device feature. These need none, or only an extension.
        self.features = device.features & {"float_controls", "subnormals", "subgroups", "async_submit", "warmup"}
        self._manager = kp.Manager(device.index, [], [float_controls.EXTENSION] * ("float_controls" in self.features))
        self._vk, sequence = device.vk, self._manager.sequence()
        self._device = inside(sequence, SequenceMembers).device.get(device.vk, "Device")
        self._queue = Queue(device.vk, sequence, _FRAMES) if "async_submit" in self.features else None
        if self._queue is None:
            self.gather_s = _BLOCKING_GATHER_S
        self._pipelines = Pipelines(device, self._device, settings.cache_dir)
        self._buffers = buffers = Buffers(device, self._device)
        self._window_nbytes = nbytes = WINDOW_HEADER_NBYTES + aligned(device.limits.staging_nbytes // 2)
        self._uploads = uploads = buffers.mapped(_FRAMES * nbytes, [HOST], is_storage=True)
        self.upload_windows = [uploads.bytes[frame * nbytes : (frame + 1) * nbytes] for frame in range(_FRAMES)]
        # They are all made now, because spilling needs them just when the device has nothing to give.
        self._downloads = [self._twins(nbytes, READABLE) for _ in range(_FRAMES)]
        self._parameters = self._twins(_FRAMES * PARAMETER_NBYTES, [HOST])
        # A tensor for each binding after the parameters, which stands for whichever buffer is bound there.
        self._bindings = [self._tensor() for _ in range(device.limits.bindings - 1)]
        # Python has no barrier operation. This one chains compute to transfer, and the next dispatch back to compute.
        self._barrier = kp.OpTensorSyncLocal([self._manager.tensor_t(np.zeros(1, np.uint32), kp.TensorTypes.device)])
        self._algorithms = Recent[tuple[Launch, int], Any](_MAX_ALGORITHMS)
        self._sequences = Recent[tuple[int, tuple[Wave, ...], int], Any](_MAX_SEQUENCES)
        self._serial = 0
        self._is_hardware = device.is_hardware
        self._running: dict[int, tuple[Any, Finished]] = {}
        for build in compiling:
            build.result()
        self.build(self._copy)

    def _tensor(self, staging: Buffer | None = None) -> Any:
        """A tensor without a buffer on the device, for `_point` to give it one."""
        vk, kind = self._vk, kp.TensorTypes.storage if staging is None else kp.TensorTypes.device
        members = inside(tensor := self._manager.tensor_t(np.zeros(1, np.uint32), kind), TensorMembers)
        vk.vkDestroyBuffer(self._device, members.primary.take_over(vk, "Buffer"), None)
        vk.vkFreeMemory(self._device, members.primary_memory.take_over(vk, "DeviceMemory"), None)
        if staging is not None:
            vk.vkDestroyBuffer(self._device, members.staging.take_over(vk, "Buffer"), None)
            members.staging.lend(vk, staging.handle)
        return tensor

    def _point(self, tensor: Any, buffer: Any, nbytes: int | None = None) -> Any:
        """kp looks at a tensor only while it makes an algorithm or records an operation."""
        members = inside(tensor, TensorMembers)
        members.size = (nbytes or buffer.nbytes) // 4
        members.primary.lend(self._vk, buffer.handle)
        return tensor

    def _twins(self, nbytes: int, choices: Sequence[int]) -> _Twins:
        staging, primary = self._buffers.mapped(nbytes, choices, is_storage=False), self._buffers.on_device(nbytes)
        return _Twins(self._point(self._tensor(staging), primary), primary, staging.bytes)

    def allocate(self, nbytes: int) -> Memory:
        return self._buffers.on_device(nbytes)

    def build(self, kernel: Kernel) -> None:
        self._pipelines.build(kernel)

    def release(self, memories: Sequence[Any]) -> None:
        gone = set(memories)
        self._sequences.drop(lambda key: uses_any(key[1], gone))
        self._algorithms.drop(lambda key: uses_any([(key,)], gone))
        for buffer in memories:
            self._buffers.release(buffer)

    def _algorithm(self, launch: Launch, layers: int) -> Any:
        """It can be recorded until the next is asked for, since all share the tensors of their bindings."""
        bound = list(map(self._point, self._bindings, launch.memories))
        if (algorithm := self._algorithms.get((launch, layers))) is None:
            # kp reads push constants with the dtype of the specialization constants.
            constants, pushed = np.array(self._empty.constants, np.uint32), np.zeros(2, np.uint32)
            tensors, spirv = [self._parameters.tensor, *bound], self._empty.shader.spirv
            algorithm = self._manager.algorithm(tensors, spirv, (*launch.grid, layers), constants, pushed)
            # Its layout is defined as kp defines its own, which makes the two compatible.
            pipeline = inside(algorithm, AlgorithmMembers).pipeline
            self._vk.vkDestroyPipeline(self._device, pipeline.take_over(self._vk, "Pipeline"), None)
            pipeline.lend(self._vk, self._pipelines[launch.kernel].handle)
            self.pipelines_built += 1
            self._algorithms.put((launch, layers), algorithm)
        return algorithm

    def _record(self, frame: int, waves: tuple[Wave, ...], download_nbytes: int) -> Any:
        sequence = self._manager.sequence()
        self.recordings_made += 1
        sequence.record(self._barrier).record(kp.OpTensorSyncDevice([self._parameters.tensor]))
        at = frame * PARAMETER_NBYTES // 4
        for number, wave in enumerate(waves):
            if number:
                sequence.record(self._barrier)
            for launch, layers in wave:
                pushed = np.array([at, launch.parameter_words], np.uint32)
                sequence.record(kp.OpAlgoDispatch(self._algorithm(launch, layers), pushed))
                at += launch.parameter_words * layers
        if download_nbytes:
            # kp copies as much as the tensor says that it holds.
            tensor, buffer, _ = self._downloads[frame]
            sequence.record(kp.OpTensorSyncLocal([self._point(tensor, buffer, download_nbytes)]))
        if self._queue is not None:
            self._queue.end_recording(sequence)
        return sequence

    def _copies(self, copies: Sequence[tuple[Memory, int, Memory, int, int]], parameters: list[bytes]) -> Wave:
        """The wave for copies given as (source, start, target, start, nbytes). Their parameters are appended."""
        launches: dict[Launch, list[bytes]] = {}
        for source, source_start, target, target_start, nbytes in copies:
            groups = min(1 << (nbytes // (16 * THREADS)).bit_length(), self._copy_groups)
            launch = Launch(self._copy, (source, target), (groups, 1), _COPY.size // 4)
            launches.setdefault(launch, []).append(_COPY.pack(0, groups, source_start, target_start, nbytes))
        return stack_launches(launches, parameters)

    def _rounded_window(self, nbytes: int) -> int:
        """Few sizes come up, so that recorded work replays."""
        wanted = max(nbytes - WINDOW_HEADER_NBYTES, _MIN_WINDOW_NBYTES)
        return min(WINDOW_HEADER_NBYTES + (1 << (wanted - 1).bit_length()), self._window_nbytes)

    def submit(self, submission: Submission) -> None:
        frame, uploads = submission.frame, self._uploads
        _, downloads, window = self._downloads[frame]
        download_nbytes = self._rounded_window(submission.download_window_nbytes) if submission.downloads else 0
        base, parts = frame * self._window_nbytes, list[bytes]()
        ups = [(uploads, base + x.host_start, x.device, x.device_start, x.nbytes) for x in submission.uploads]
        downs = [(x.device, x.device_start, downloads, x.host_start, x.nbytes) for x in submission.downloads]
        if self._queue is None:
            downs.append((uploads, base, uploads, base + _ECHO_AT, _SERIAL.size))
        first = self._copies(ups, parts)
        parts.append(submission.parameters)
        waves, parameters = tuple(filter(None, [first, *submission.waves, self._copies(downs, parts)])), b"".join(parts)
        self._parameters.bytes[frame * PARAMETER_NBYTES : frame * PARAMETER_NBYTES + len(parameters)] = parameters
        built, key = self.pipelines_built, (frame, waves, download_nbytes)
        try:
            sequence = self._sequences.get(key) or self._sequences.put(key, self._record(*key))
        except RuntimeError as error:
            raise DeviceLost(f"Kompute could not record a submission: {error}") from error
        # The time that kp takes over an Algorithm would count as the device's. Beside lavapipe's it is nothing.
        self._running[frame] = sequence, Finished(window, None, self._is_hardware and self.pipelines_built != built)
        if self._queue is None:
            self._run_blocking(frame, sequence)
        else:
            self._queue.submit(frame, sequence)

    def _run_blocking(self, frame: int, sequence: Any) -> None:
        self._serial += 1
        window = self.upload_windows[frame]
        _SERIAL.pack_into(window, 0, self._serial)
        sequence.eval()
        if _SERIAL.unpack_from(window, _ECHO_AT) != (self._serial,):
            raise DeviceLost("the GPU did not finish a submission: the device is lost")

    def forget(self) -> None:
        self._running.clear()
        self._sequences.trim(0)
        self._algorithms.trim(0)

    def finished(self, frame: int, *, wait: bool) -> Finished | None:
        is_done = self._queue is None or self._queue.fences[frame].take(wait=wait)
        return self._running.pop(frame)[1] if is_done else None

    def rest(self) -> None:
        self._sequences.trim(IDLE_SHARE)
        self._algorithms.trim(IDLE_SHARE)
        self._pipelines.save()

    def close(self) -> None:
        if self._queue is not None:
            self._queue.close()
        self.forget()
        self._pipelines.close()
        self._buffers.close()
        self._manager.destroy()
