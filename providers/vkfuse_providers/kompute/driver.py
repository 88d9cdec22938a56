"""Memory, pipelines and submissions through kp.

An Algorithm is tied to its tensors and its grid and costs half a millisecond, a used Sequence cannot be recorded again,
and the manager never forgets either. So both are cached, and everything that varies goes through one parameter tensor.
Slabs are `storage` tensors, which cannot be the end of a transfer, so copies are shaders.

kp checks no result and cannot be asked whether a sequence has run, so each ends by handing a serial number back.
"""

import struct
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import kp
import numpy as np

import vkfuse_shaders
from vkfuse_providers.gpu.codegen import prelude
from vkfuse_providers.gpu.compiler import Compiler
from vkfuse_providers.gpu.device import THREADS, Device
from vkfuse_providers.gpu.driver import (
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
from vkfuse_providers.gpu.slabs import aligned
from vkfuse_providers.kompute.runner import Runner
from vkfuse_providers.spec import DeviceLost
from vkfuse_settings import Settings

_FRAMES = 3
_MAX_ALGORITHMS = 2048
_MAX_SEQUENCES = 512
_MIN_WINDOW_NBYTES = 4096
_KEPT_WINDOW_NBYTES = 4 << 20
_MAX_COPY_GROUPS = 4096
_SERIAL = struct.Struct("<Q")
# Where the serial number comes back, in the header of the upload window from whose start it left.
_ECHO_AT = 128
_COPY = struct.Struct("<5I")
# After this long without its serial number, a submission is waited for. If it still has none, the device is lost.
_PATIENCE_S = 1.0


@dataclass
class _Running:
    sequence: Any
    serial: bytes
    result: Finished
    submitted_at: float
    starting: Future[Any]
    ending: Future[Any] | None = None


class KomputeDriver(Driver):
    # A submission keeps kp's thread busy for half a millisecond, so what is on its way should join.
    gather_s = 0.0005

    def __init__(self, device: Device, compiler: Compiler, _settings: Settings) -> None:
        self._copy = compiler.kernel(prelude() + vkfuse_shaders.source("copy.comp"), 3, (THREADS, 0))
        (compiling,) = compiler.compile([self._copy], self.build)
        self._copy_groups = min(device.limits.groups_per_axis, _MAX_COPY_GROUPS)
        self._manager = kp.Manager(device.index)
        self._runner = Runner(is_async="async_submit" in device.features)
        # kp enables no device feature, and subgroups need none.
        self.features = device.features & ({"subgroups", "async_submit"} if self._runner.is_async else {"subgroups"})
        self._window_nbytes = nbytes = WINDOW_HEADER_NBYTES + aligned(device.limits.staging_nbytes // 2)
        self._uploads = self._tensor(_FRAMES * nbytes, kp.TensorTypes.host)
        windows = self._uploads.data().view(np.uint8).data
        self.upload_windows = [windows[frame * nbytes : (frame + 1) * nbytes] for frame in range(_FRAMES)]
        self._parameters = self._tensor(_FRAMES * PARAMETER_NBYTES, kp.TensorTypes.device)
        self._parameter_bytes = self._parameters.data().view(np.uint8).data
        # A `device` tensor copies to the host only whole, so each frame has one for each power of two.
        self._downloads: dict[tuple[int, int], tuple[Any, memoryview]] = {}
        # Python has no barrier operation. This one chains compute to transfer, and the next dispatch back to compute.
        self._barrier = kp.OpTensorSyncLocal([self._tensor(4, kp.TensorTypes.device)])
        self._algorithms: OrderedDict[tuple[Launch, int], Any] = OrderedDict()
        self._sequences: OrderedDict[tuple[int, tuple[Wave, ...]], Any] = OrderedDict()
        self._serial = 0
        self._running: dict[int, _Running] = {}
        compiling.result()

    def _tensor(self, nbytes: int, kind: Any) -> Any:
        return self._manager.tensor_t(np.empty(-(-nbytes // 4), np.uint32), kind)

    def allocate(self, nbytes: int) -> Memory:
        tensor: Memory = self._tensor(nbytes, kp.TensorTypes.storage)
        return tensor

    def release(self, memories: Sequence[Any]) -> None:
        gone = set(memories)
        self._runner.settle()
        for recorded in [key for key in self._sequences if uses_any(key[1], gone)]:
            del self._sequences[recorded]
        for key in [key for key in self._algorithms if uses_any([(key,)], gone)]:
            del self._algorithms[key]
        for tensor in memories:
            tensor.destroy()

    def _algorithm(self, launch: Launch, layers: int) -> Any:
        algorithm = self._algorithms.pop((launch, layers), None)
        if algorithm is None:
            # kp reads push constants with the dtype of the specialization constants.
            constants, pushed = np.array(launch.kernel.constants, np.uint32), np.zeros(2, np.uint32)
            tensors, spirv = [self._parameters, *launch.memories], launch.kernel.shader.spirv
            algorithm = self._manager.algorithm(tensors, spirv, (*launch.grid, layers), constants, pushed)
            self.pipelines_built += 1
        self._algorithms[launch, layers] = algorithm
        if len(self._algorithms) > _MAX_ALGORITHMS:
            self._algorithms.popitem(last=False)
        return algorithm

    def _record(self, frame: int, waves: tuple[Wave, ...], downloads: Any) -> Any:
        """The downloads reach the host before the last wave."""
        sequence = self._manager.sequence()
        self.recordings_made += 1
        sequence.record(self._barrier).record(kp.OpTensorSyncDevice([self._parameters]))
        at = frame * PARAMETER_NBYTES // 4
        for number, wave in enumerate(waves):
            if number == len(waves) - 1 and downloads is not None:
                sequence.record(kp.OpTensorSyncLocal([downloads]))
            elif number:
                sequence.record(self._barrier)
            for launch, layers in wave:
                pushed = np.array([at, launch.parameter_words], np.uint32)
                sequence.record(kp.OpAlgoDispatch(self._algorithm(launch, layers), pushed))
                at += launch.parameter_words * layers
        return sequence

    def _copies(self, copies: Sequence[tuple[Memory, int, Memory, int, int]], parameters: list[bytes]) -> Wave:
        """The wave for copies given as (source, start, target, start, nbytes). Their parameters are appended."""
        launches: dict[Launch, list[bytes]] = {}
        for source, source_start, target, target_start, nbytes in copies:
            groups = min(1 << (nbytes // (16 * THREADS)).bit_length(), self._copy_groups)
            launch = Launch(self._copy, (source, target), (groups, 1), _COPY.size // 4)
            launches.setdefault(launch, []).append(_COPY.pack(0, groups, source_start, target_start, nbytes))
        return stack_launches(launches, parameters)

    def _download_window(self, frame: int, nbytes: int) -> tuple[Any, memoryview]:
        wanted = max(nbytes - WINDOW_HEADER_NBYTES, _MIN_WINDOW_NBYTES)
        size = WINDOW_HEADER_NBYTES + (1 << (wanted - 1).bit_length())
        if (frame, size) not in self._downloads:
            tensor = self._tensor(size, kp.TensorTypes.device)
            self._downloads[frame, size] = tensor, tensor.data().view(np.uint8).data
        return self._downloads[frame, size]

    def submit(self, submission: Submission) -> None:
        frame, uploads, downloads, window = submission.frame, self._uploads, None, memoryview(b"")
        if submission.downloads:
            downloads, window = self._download_window(frame, submission.download_window_nbytes)
        self._serial += 1
        serial = self.upload_windows[frame][: _SERIAL.size] = _SERIAL.pack(self._serial)
        base, parts = frame * self._window_nbytes, list[bytes]()
        ups = [(uploads, base + x.host_start, x.device, x.device_start, x.nbytes) for x in submission.uploads]
        downs = [(x.device, x.device_start, downloads, x.host_start, x.nbytes) for x in submission.downloads]
        first = self._copies(ups, parts)
        parts.append(submission.parameters)
        last = self._copies(downs, parts)
        echo = self._copies([(uploads, base, uploads, base + _ECHO_AT, _SERIAL.size)], parts)
        waves, parameters = tuple(filter(None, [first, *submission.waves, last, echo])), b"".join(parts)
        self._parameter_bytes[frame * PARAMETER_NBYTES : frame * PARAMETER_NBYTES + len(parameters)] = parameters
        built, key = self.pipelines_built, (frame, waves)
        try:
            sequence = self._sequences[key] = self._sequences.pop(key, None) or self._record(frame, waves, downloads)
        except RuntimeError as error:
            raise DeviceLost(f"Kompute could not record a submission: {error}") from error
        # A driver may finish building a pipeline only when it first runs.
        result = Finished(window, None, self.pipelines_built != built)
        self._running[frame] = _Running(sequence, serial, result, time.monotonic(), self._runner.start(sequence))
        if len(self._sequences) > _MAX_SEQUENCES:
            self._sequences.popitem(last=False)

    def finished(self, frame: int, *, wait: bool) -> Finished | None:
        running, echo = self._running[frame], self.upload_windows[frame][_ECHO_AT : _ECHO_AT + _SERIAL.size]
        if running.ending is None:
            if not (wait or echo == running.serial or time.monotonic() > running.submitted_at + _PATIENCE_S):
                return None
            running.ending = self._runner.finish(running.sequence)
        if echo != running.serial:
            if not (wait or running.ending.done()):
                return None
            running.ending.result()
            if echo != running.serial:
                cause = running.starting.exception()
                raise DeviceLost("the GPU did not finish a submission: the device is lost") from cause
        return self._running.pop(frame).result

    def rest(self) -> None:
        for cache, limit in ((self._sequences, _MAX_SEQUENCES), (self._algorithms, _MAX_ALGORITHMS)):
            while len(cache) > limit // 8:
                cache.popitem(last=False)
        self.release([self._downloads.pop(key)[0] for key in list(self._downloads) if key[1] > _KEPT_WINDOW_NBYTES])

    def close(self) -> None:
        while self._running:
            if (running := self._running.popitem()[1]).ending is None:
                self._runner.finish(running.sequence)
        self._runner.close()
        self._sequences.clear()
        self._algorithms.clear()
        self._manager.destroy()
