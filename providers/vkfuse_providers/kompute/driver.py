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
from vkfuse_providers.gpu.driver import PARAMETER_NBYTES, Driver, Finished, Launch, Memory, Submission, Wave, grid_for
from vkfuse_providers.spec import DeviceLost
from vkfuse_settings import Settings

_MAX_ALGORITHMS = 2048
_MAX_SEQUENCES = 512
_MIN_WINDOW_NBYTES = 4096
_SERIAL = struct.Struct("<Q")
_COPY = struct.Struct("<5I")


class KomputeDriver(Driver):
    def __init__(self, device: Device, compiler: Compiler, _settings: Settings) -> None:
        # kp enables no device feature, and subgroups need none.
        self.features = device.features & {"subgroups"}
        self._copy = compiler.kernel(prelude() + vkfuse_shaders.source("copy.comp"), 3, (THREADS, 0))
        compiling = next(compiler.compile([self._copy], self.build))
        self._groups_per_axis = device.limits.groups_per_axis
        self._manager = kp.Manager(device.index)
        self._uploads = self._tensor(device.limits.staging_nbytes, kp.TensorTypes.host)
        self.upload_windows = [self._uploads.data().view(np.uint8).data]
        self._parameters = self._tensor(PARAMETER_NBYTES, kp.TensorTypes.device)
        self._parameter_bytes = self._parameters.data().view(np.uint8).data
        # A `device` tensor copies to the host only whole, so there is one for each power of two.
        self._downloads: dict[int, tuple[Any, memoryview]] = {}
        # Python has no barrier operation. This one chains compute to transfer, and the next dispatch back to compute.
        self._barrier = kp.OpTensorSyncLocal([self._tensor(4, kp.TensorTypes.device)])
        self._algorithms: OrderedDict[Launch, Any] = OrderedDict()
        self._sequences: OrderedDict[tuple[Wave, ...], Any] = OrderedDict()
        self._serial = 0
        self._finished: Finished | None = None
        assert compiling is not None
        compiling.result()

    def _tensor(self, nbytes: int, kind: Any) -> Any:
        return self._manager.tensor_t(np.empty(-(-nbytes // 4), np.uint32), kind)

    def allocate(self, nbytes: int) -> Memory:
        tensor: Memory = self._tensor(nbytes, kp.TensorTypes.storage)
        return tensor

    def release(self, memories: Sequence[Any]) -> None:
        gone = set(memories)
        for waves in [key for key in self._sequences if any(gone.intersection(x.memories) for w in key for x in w)]:
            del self._sequences[waves]
        for launch in [key for key in self._algorithms if gone.intersection(key.memories)]:
            del self._algorithms[launch]
        for tensor in memories:
            tensor.destroy()

    def _algorithm(self, launch: Launch) -> Any:
        algorithm = self._algorithms.pop(launch, None)
        if algorithm is None:
            # kp reads push constants with the dtype of the specialization constants.
            constants, pushed = np.array(launch.kernel.constants, np.uint32), np.zeros(1, np.uint32)
            tensors, spirv = [self._parameters, *launch.memories], launch.kernel.shader.spirv
            algorithm = self._manager.algorithm(tensors, spirv, (*launch.grid, 1), constants, pushed)
            self.pipelines_built += 1
        self._algorithms[launch] = algorithm
        if len(self._algorithms) > _MAX_ALGORITHMS:
            self._algorithms.popitem(last=False)
        return algorithm

    def _record(self, waves: tuple[Wave, ...], downloads: Any) -> Any:
        sequence = self._manager.sequence()
        sequence.record(kp.OpTensorSyncDevice([self._parameters]))
        at = 0
        for number, wave in enumerate(waves):
            if number:
                sequence.record(self._barrier)
            for launch in wave:
                sequence.record(kp.OpAlgoDispatch(self._algorithm(launch), np.array([at], np.uint32)))
                at += launch.parameter_words
        return sequence.record(kp.OpTensorSyncLocal([downloads]))

    def _copies(self, copies: Sequence[tuple[Memory, int, Memory, int, int]], parameters: list[bytes]) -> Wave:
        """Launches for copies given as (source, start, target, start, nbytes). Their parameters are appended."""
        launches = []
        for source, source_start, target, target_start, nbytes in copies:
            grid = grid_for(min(-(-nbytes // (16 * THREADS)), self._groups_per_axis), self._groups_per_axis)
            launches.append(Launch(self._copy, (source, target), grid, _COPY.size // 4))
            parameters.append(_COPY.pack(0, grid[0], source_start, target_start, nbytes))
        return tuple(launches)

    def submit(self, submission: Submission) -> None:
        size = max(_MIN_WINDOW_NBYTES, 1 << (submission.download_window_nbytes - 1).bit_length())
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
        self._finished = Finished(window, time.monotonic() - began if self.pipelines_built == built else None)
        if len(self._sequences) > _MAX_SEQUENCES:
            self._sequences.popitem(last=False)
        if window[: _SERIAL.size] != serial:
            raise DeviceLost("the GPU did not finish a submission: the device is lost")

    def finished(self, frame: int, *, wait: bool) -> Finished | None:
        """kp cannot submit a recorded sequence without waiting for it."""
        return self._finished

    def close(self) -> None:
        self._sequences.clear()
        self._algorithms.clear()
        self._manager.destroy()
