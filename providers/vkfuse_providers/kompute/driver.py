"""Memory, pipelines and submissions through kp.

An Algorithm is tied to its tensors and its grid and costs half a millisecond, a used Sequence cannot be recorded again,
and the manager never forgets either. So both are cached, and everything that varies goes through one parameter tensor.
Slabs are `storage` tensors, which cannot be the end of a transfer, so copies are shaders.
"""

import struct
import time
from collections import OrderedDict
from collections.abc import Sequence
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
from vkfuse_providers.spec import DeviceLost
from vkfuse_settings import Settings

_MAX_ALGORITHMS = 2048
_MAX_SEQUENCES = 512
_MIN_WINDOW_NBYTES = 4096
_KEPT_WINDOW_NBYTES = 4 << 20
_MAX_COPY_GROUPS = 4096
_SERIAL = struct.Struct("<Q")
_COPY = struct.Struct("<5I")


class KomputeDriver(Driver):
    # A submission costs over half a millisecond and stops the daemon, so all that is on its way should join.
    gather_s = 0.010

    def __init__(self, device: Device, compiler: Compiler, _settings: Settings) -> None:
        # kp enables no device feature, and subgroups need none.
        self.features = device.features & {"subgroups"}
        self._copy = compiler.kernel(prelude() + vkfuse_shaders.source("copy.comp"), 3, (THREADS, 0))
        (compiling,) = compiler.compile([self._copy], self.build)
        self._copy_groups = min(device.limits.groups_per_axis, _MAX_COPY_GROUPS)
        self._manager = kp.Manager(device.index)
        self._uploads = self._tensor(WINDOW_HEADER_NBYTES + device.limits.staging_nbytes, kp.TensorTypes.host)
        self.upload_windows = [self._uploads.data().view(np.uint8).data]
        self._parameters = self._tensor(PARAMETER_NBYTES, kp.TensorTypes.device)
        self._parameter_bytes = self._parameters.data().view(np.uint8).data
        # A `device` tensor copies to the host only whole, so there is one for each power of two.
        self._downloads: dict[int, tuple[Any, memoryview]] = {}
        # Python has no barrier operation. This one chains compute to transfer, and the next dispatch back to compute.
        self._barrier = kp.OpTensorSyncLocal([self._tensor(4, kp.TensorTypes.device)])
        self._algorithms: OrderedDict[tuple[Launch, int], Any] = OrderedDict()
        self._sequences: OrderedDict[tuple[Wave, ...], Any] = OrderedDict()
        self._serial = 0
        self._finished: Finished | None = None
        compiling.result()

    def _tensor(self, nbytes: int, kind: Any) -> Any:
        return self._manager.tensor_t(np.empty(-(-nbytes // 4), np.uint32), kind)

    def allocate(self, nbytes: int) -> Memory:
        tensor: Memory = self._tensor(nbytes, kp.TensorTypes.storage)
        return tensor

    def release(self, memories: Sequence[Any]) -> None:
        gone = set(memories)
        for waves in [key for key in self._sequences if uses_any(key, gone)]:
            del self._sequences[waves]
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

    def _record(self, waves: tuple[Wave, ...], downloads: Any) -> Any:
        sequence = self._manager.sequence()
        self.recordings_made += 1
        sequence.record(kp.OpTensorSyncDevice([self._parameters]))
        at = 0
        for number, wave in enumerate(waves):
            if number:
                sequence.record(self._barrier)
            for launch, layers in wave:
                pushed = np.array([at, launch.parameter_words], np.uint32)
                sequence.record(kp.OpAlgoDispatch(self._algorithm(launch, layers), pushed))
                at += launch.parameter_words * layers
        return sequence.record(kp.OpTensorSyncLocal([downloads]))

    def _copies(self, copies: Sequence[tuple[Memory, int, Memory, int, int]], parameters: list[bytes]) -> Wave:
        """The wave for copies given as (source, start, target, start, nbytes). Their parameters are appended."""
        launches: dict[Launch, list[bytes]] = {}
        for source, source_start, target, target_start, nbytes in copies:
            groups = min(1 << (nbytes // (16 * THREADS)).bit_length(), self._copy_groups)
            launch = Launch(self._copy, (source, target), (groups, 1), _COPY.size // 4)
            launches.setdefault(launch, []).append(_COPY.pack(0, groups, source_start, target_start, nbytes))
        return stack_launches(launches, parameters)

    def submit(self, submission: Submission) -> None:
        wanted = max(submission.download_window_nbytes - WINDOW_HEADER_NBYTES, _MIN_WINDOW_NBYTES)
        size = WINDOW_HEADER_NBYTES + (1 << (wanted - 1).bit_length())
        if size not in self._downloads:
            tensor = self._tensor(size, kp.TensorTypes.device)
            self._downloads[size] = tensor, tensor.data().view(np.uint8).data
        uploads, (downloads, window) = self._uploads, self._downloads[size]
        # kp checks no result, so the last wave hands a serial number back. If it does not arrive, the device is lost.
        self._serial += 1
        serial = self.upload_windows[0][: _SERIAL.size] = _SERIAL.pack(self._serial)
        ups = [(uploads, each.host_start, each.device, each.device_start, each.nbytes) for each in submission.uploads]
        downs = [(x.device, x.device_start, downloads, x.host_start, x.nbytes) for x in submission.downloads]
        parts: list[bytes] = []
        first = self._copies(ups, parts)
        parts.append(submission.parameters)
        last = self._copies([*downs, (uploads, 0, downloads, 0, _SERIAL.size)], parts)
        waves, parameters = (*filter(None, [first]), *submission.waves, last), b"".join(parts)
        self._parameter_bytes[: len(parameters)] = parameters
        built = self.pipelines_built
        try:
            sequence = self._sequences[waves] = self._sequences.pop(waves, None) or self._record(waves, downloads)
            began = time.monotonic()
            sequence.eval()
        except RuntimeError as error:
            raise DeviceLost(f"Kompute could not run a submission: {error}") from error
        # A driver may finish building a pipeline only when it first runs.
        self._finished = Finished(window, time.monotonic() - began, self.pipelines_built != built)
        if len(self._sequences) > _MAX_SEQUENCES:
            self._sequences.popitem(last=False)
        if window[: _SERIAL.size] != serial:
            raise DeviceLost("the GPU did not finish a submission: the device is lost")

    def finished(self, frame: int, *, wait: bool) -> Finished | None:
        """kp cannot submit a recorded sequence without waiting for it."""
        return self._finished

    def rest(self) -> None:
        for cache, limit in ((self._sequences, _MAX_SEQUENCES), (self._algorithms, _MAX_ALGORITHMS)):
            while len(cache) > limit // 8:
                cache.popitem(last=False)
        self._finished = None
        self.release([self._downloads.pop(size)[0] for size in list(self._downloads) if size > _KEPT_WINDOW_NBYTES])

    def close(self) -> None:
        self._sequences.clear()
        self._algorithms.clear()
        self._manager.destroy()
