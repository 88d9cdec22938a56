"""Memory, pipelines and submissions through kp.

An Algorithm is tied to its tensors and its grid and costs half a millisecond, a used Sequence cannot be recorded again,
and the manager never forgets either. So both are cached, and everything that varies goes through one parameter tensor.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import kp
import numpy as np

from vkfuse_providers.gpu.device import Device
from vkfuse_providers.gpu.driver import DOWNLOAD_WINDOW, PARAMETER_NBYTES, UPLOAD_WINDOW, Driver, Launch, Memory, Wave
from vkfuse_providers.spec import DeviceLost

_MAX_ALGORITHMS = 2048
_MAX_SEQUENCES = 512
_MIN_WINDOW_NBYTES = 4096


class KomputeDriver(Driver):
    def __init__(self, device: Device) -> None:
        self._manager = kp.Manager(device.index)
        self._uploads = self._tensor(device.limits.staging_nbytes, kp.TensorTypes.host)
        self.upload_window = self._uploads.data().view(np.uint8).data
        self._parameters = self._tensor(PARAMETER_NBYTES, kp.TensorTypes.device)
        self._parameter_bytes = self._parameters.data().view(np.uint8).data
        # A `device` tensor copies to the host only whole, so there is one for each power of two.
        self._downloads: dict[int, tuple[Any, memoryview]] = {}
        # Python has no barrier operation. This one chains compute to transfer, and the next dispatch back to compute.
        self._barrier = kp.OpTensorSyncLocal([self._tensor(4, kp.TensorTypes.device)])
        self._algorithms: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
        self._sequences: OrderedDict[tuple[tuple[Wave, ...], int], Any] = OrderedDict()

    def _tensor(self, nbytes: int, kind: Any) -> Any:
        return self._manager.tensor_t(np.empty(-(-nbytes // 4), np.uint32), kind)

    def allocate(self, nbytes: int) -> Memory:
        tensor: Memory = self._tensor(nbytes, kp.TensorTypes.storage)
        return tensor

    def release(self, memories: Sequence[Any]) -> None:
        gone = set(memories)
        for key in [key for key in self._sequences if any(gone.intersection(x.memories) for w in key[0] for x in w)]:
            del self._sequences[key]
        for key in [key for key in self._algorithms if gone.intersection(key[1])]:
            del self._algorithms[key]
        for tensor in memories:
            tensor.destroy()

    def _algorithm(self, launch: Launch, downloads: Any) -> Any:
        windows = {UPLOAD_WINDOW: self._uploads, DOWNLOAD_WINDOW: downloads}
        tensors = tuple([windows.get(memory, memory) for memory in launch.memories])
        key = launch.kernel, tensors, launch.grid
        if key in self._algorithms:
            self._algorithms.move_to_end(key)
            return self._algorithms[key]
        # kp reads push constants with the dtype of the specialization constants.
        constants, pushed = np.array(launch.kernel.constants, np.uint32), np.zeros(1, np.uint32)
        spirv, grid = launch.kernel.shader.spirv, (*launch.grid, 1)
        algorithm = self._manager.algorithm([self._parameters, *tensors], spirv, grid, constants, pushed)
        self.pipelines_built += 1
        self._algorithms[key] = algorithm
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
                sequence.record(kp.OpAlgoDispatch(self._algorithm(launch, downloads), np.array([at], np.uint32)))
                at += launch.parameter_words
        return sequence.record(kp.OpTensorSyncLocal([downloads]))

    def run(self, waves: tuple[Wave, ...], parameters: bytes, download_nbytes: int) -> memoryview:
        size = max(_MIN_WINDOW_NBYTES, 1 << (download_nbytes - 1).bit_length())
        try:
            if size not in self._downloads:
                tensor = self._tensor(size, kp.TensorTypes.device)
                self._downloads[size] = tensor, tensor.data().view(np.uint8).data
            downloads, window = self._downloads[size]
            key = waves, size
            sequence = self._sequences[key] = self._sequences.pop(key, None) or self._record(waves, downloads)
            if len(self._sequences) > _MAX_SEQUENCES:
                self._sequences.popitem(last=False)
            self._parameter_bytes[: len(parameters)] = parameters
            sequence.eval()
        except RuntimeError as error:
            raise DeviceLost(f"Kompute could not run a submission: {error}") from error
        return window

    def close(self) -> None:
        self._sequences.clear()
        self._algorithms.clear()
        self._manager.destroy()
