"""The driver for a kp without vkfuse's addition. It has no device features, and each submission stops the daemon.

An Algorithm is tied to its tensors and its grid and costs half a millisecond, a used Sequence cannot be recorded again,
and the manager never forgets either. So both are cached, and everything that varies goes through one parameter tensor.
Slabs are `storage` tensors, which cannot be the end of a transfer, so copies are shaders. kp checks no result, so each
submission ends by handing a serial number back.
"""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import kp
import numpy as np

import vkfuse_shaders
from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.codegen.shader import prelude
from vkfuse_providers.gpu.compiling.compiler import Compiler, Kernel
from vkfuse_providers.gpu.device import float_controls
from vkfuse_providers.gpu.device.features import THREADS, Device
from vkfuse_providers.gpu.runtime.driver import (
    GRID,
    IDLE_SHARE,
    WINDOW_HEADER_NBYTES,
    Chain,
    Driver,
    Finished,
    Launch,
    Memory,
    Submission,
)
from vkfuse_providers.gpu.runtime.slabs import aligned
from vkfuse_providers.spec import DeviceLost
from vkfuse_settings import Settings

_MAX_ALGORITHMS = 2048
_MAX_SEQUENCES = 512
_MAX_GRIDS = 256
_MIN_WINDOW_NBYTES = 4096
_MAX_COPY_GROUPS = 4096
_SERIAL = struct.Struct("<Q")
# Where the serial number comes back, in the header of the upload window from whose start it left.
_ECHO_AT = 128
_COPY = struct.Struct("<5I")
# The tensor of parameters is copied whole at each submission. Its last part is for this driver's own copies.
_PARAMETER_NBYTES, _COPIES_NBYTES = 128 << 10, 12 << 10
# Each number of layers is an Algorithm of its own.
_MAX_LAYERS = 16


class _Dispatch(NamedTuple):
    kernel: Kernel
    memories: tuple[Memory, ...]
    grid: tuple[int, int, int]


# A chain with its rounded grids, and the parameters of each of its runs.
_Runs: TypeAlias = tuple[Chain, bytes, list[bytes]]
# Chains that do not depend on each other, each with those grids and its number of runs.
_Wave: TypeAlias = tuple[tuple[Chain, bytes, int], ...]
# Dispatches that need no barrier between them, each with its first word and the words from one layer to the next.
_Step: TypeAlias = tuple[tuple[_Dispatch, int, int], ...]


def _bytes_of(tensor: Any) -> memoryview:
    return memoryview(tensor.data().view(np.uint8))


def _steps(waves: Sequence[_Wave]) -> Iterator[_Step]:
    """For runs whose parameters follow each other in this order."""
    start = 0
    for wave in waves:
        rows = []
        for chain, grids, run_count in wave:
            stride = chain.parameter_nbytes // 4
            for first in range(0, run_count, _MAX_LAYERS):
                layers, word = min(run_count - first, _MAX_LAYERS), start + first * stride
                rows.append(row := list[tuple[_Dispatch, int, int]]())
                for launch, (x, y, _) in zip(chain.launches, GRID.iter_unpack(grids), strict=True):
                    row.append((_Dispatch(launch.kernel, launch.memories, (x, y, layers)), word, stride))
                    word += launch.parameter_words
            start += run_count * stride
        yield from (tuple(filter(None, step)) for step in itertools.zip_longest(*rows))


class PlainDriver(Driver):
    # A submission stops the daemon for a millisecond, so all that is on its way should join.
    gather_s, enough_s = 0.002, math.inf
    parameter_nbytes = _PARAMETER_NBYTES - _COPIES_NBYTES

    def __init__(self, device: Device, compiler: Compiler, _settings: Settings) -> None:
        self._copy = compiler.kernel(prelude() + vkfuse_shaders.source("copy.comp"), 3, (THREADS, 0))
        (compiling,) = compiler.start([self._copy], lambda *_: None)
        self._groups_per_axis = device.limits.groups_per_axis
        self._copy_groups = min(device.limits.groups_per_axis, _MAX_COPY_GROUPS)
        # These need no device feature, or only an extension.
        self.features = device.features & {"float_controls", "subnormals", "subgroups", "warmup", "kept_weights"}
        self._manager = kp.Manager(device.index, [], [float_controls.EXTENSION] * ("float_controls" in self.features))
        self._window_nbytes = nbytes = WINDOW_HEADER_NBYTES + aligned(device.limits.staging_nbytes // 2)
        # One window serves all frames, since a submission has run before the next is begun.
        self._uploads = self._tensor(nbytes, kp.TensorTypes.host)
        self.upload_windows = [_bytes_of(self._uploads)] * 3
        self._parameters = self._tensor(_PARAMETER_NBYTES, kp.TensorTypes.device)
        # A tensor copies to the host only whole. All sizes are made now: spilling needs them when memory is short.
        sizes = {self._rounded_window(nbytes >> shift) for shift in range(nbytes.bit_length())}
        self._downloads = {size: self._tensor(size, kp.TensorTypes.device) for size in sizes}
        # Python has no barrier operation. This one chains compute to transfer, and the next dispatch back to compute.
        self._barrier = kp.OpTensorSyncLocal([self._tensor(4, kp.TensorTypes.device)])
        self._algorithms = Recent[_Dispatch, Any](_MAX_ALGORITHMS)
        self._sequences = Recent[tuple[_Wave, ...], Any](_MAX_SEQUENCES)
        self._copy_chains: dict[tuple[Memory, Memory], Chain] = {}
        self._rounded_grids = functools.lru_cache(_MAX_GRIDS)(self._round_grids)
        self._serial = 0
        self._is_hardware = device.is_hardware
        self._finished: dict[int, Finished] = {}
        compiling.result()

    def _tensor(self, nbytes: int, kind: Any) -> Any:
        return self._manager.tensor_t(np.empty(-(-nbytes // 4), np.uint32), kind)

    def allocate(self, nbytes: int) -> Memory:
        tensor: Memory = self._tensor(nbytes, kp.TensorTypes.storage)
        return tensor

    def build(self, kernel: Kernel) -> None:
        """kp builds a pipeline with each algorithm."""

    def release(self, memories: Sequence[Any]) -> None:
        gone = set(memories)
        self._sequences.drop(lambda waves: any(not gone.isdisjoint(x.memories) for wave in waves for x, _, _ in wave))
        self._copy_chains = {ends: chain for ends, chain in self._copy_chains.items() if gone.isdisjoint(ends)}
        self._algorithms.drop(lambda dispatch: not gone.isdisjoint(dispatch.memories))
        for tensor in memories:
            tensor.destroy()

    def _algorithm(self, dispatch: _Dispatch) -> Any:
        if (algorithm := self._algorithms.get(dispatch)) is None:
            # kp reads push constants with the dtype of the specialization constants.
            constants, pushed = np.array(dispatch.kernel.constants, np.uint32), np.zeros(2, np.uint32)
            tensors, spirv = [self._parameters, *dispatch.memories], dispatch.kernel.shader.spirv
            algorithm = self._manager.algorithm(tensors, spirv, dispatch.grid, constants, pushed)
            self.pipelines_built += 1
            self._algorithms.put(dispatch, algorithm)
        return algorithm

    def _record(self, waves: Sequence[_Wave], downloads: Any) -> Any:
        sequence = self._manager.sequence()
        self.recordings_made += 1
        sequence.record(self._barrier).record(kp.OpTensorSyncDevice([self._parameters]))
        for number, step in enumerate(_steps(waves)):
            if number:
                sequence.record(self._barrier)
            for dispatch, *pushed in step:
                sequence.record(kp.OpAlgoDispatch(self._algorithm(dispatch), np.array(pushed, np.uint32)))
        if downloads is not None:
            sequence.record(kp.OpTensorSyncLocal([downloads]))
        return sequence

    def _rounded(self, groups: int) -> int:
        """Few grids come up, so that algorithms are used again."""
        step = 1 << max(0, groups.bit_length() - 3)
        return min(self._groups_per_axis, -(-groups // step) * step)

    def _round_grids(self, grids: bytes) -> bytes:
        return b"".join([GRID.pack(self._rounded(x), self._rounded(y), 1) for x, y, _ in GRID.iter_unpack(grids)])

    def _copy_chain(self, source: Memory, target: Memory) -> Chain:
        if (chain := self._copy_chains.get(ends := (source, target))) is None:
            chain = self._copy_chains[ends] = Chain([Launch(self._copy, ends, _COPY.size // 4)])
        return chain

    def _copies(self, copies: Sequence[tuple[Memory, int, Memory, int, int]]) -> list[_Runs]:
        """For copies given as (source, start, target, start, nbytes)."""
        alike: dict[tuple[Chain, int], list[bytes]] = {}
        for source, source_start, target, target_start, nbytes in copies:
            groups = min(1 << (nbytes // (16 * THREADS)).bit_length(), self._copy_groups)
            words = _COPY.pack(0, groups, source_start, target_start, nbytes)
            alike.setdefault((self._copy_chain(source, target), groups), []).append(words)
        return [(chain, GRID.pack(groups, 1, 1), runs) for (chain, groups), runs in alike.items()]

    def _rounded_window(self, nbytes: int) -> int:
        """Few sizes come up, so that recorded work replays."""
        wanted = max(nbytes - WINDOW_HEADER_NBYTES, _MIN_WINDOW_NBYTES)
        return min(WINDOW_HEADER_NBYTES + (1 << (wanted - 1).bit_length()), self._window_nbytes)

    def submit(self, submission: Submission) -> None:
        uploads, rounded = self._uploads, self._rounded_grids
        downloads = self._downloads[self._rounded_window(submission.download_window_nbytes)]
        ups = [(uploads, x.host_start, x.device, x.device_start, x.nbytes) for x in submission.uploads]
        downs = [(x.device, x.device_start, downloads, x.host_start, x.nbytes) for x in submission.downloads]
        last = self._copies([*downs, (uploads, 0, uploads, _ECHO_AT, _SERIAL.size)])
        own = ([(chain, rounded(x.grid()), x.parameters) for chain, x in wave.items()] for wave in submission.waves)
        every = [self._copies(ups), *own, last]
        waves = tuple([tuple([(chain, grids, len(runs)) for chain, grids, runs in wave]) for wave in every])
        parameters = b"".join([words for wave in every for _, _, runs in wave for words in runs])
        _bytes_of(self._parameters)[: len(parameters)] = parameters
        built = self.pipelines_built
        try:
            if (sequence := self._sequences.get(waves)) is None:
                sequence = self._sequences.put(waves, self._record(waves, downloads if downs else None))
        except RuntimeError as error:
            raise DeviceLost(f"Kompute could not record a submission: {error}") from error
        self._serial += 1
        _SERIAL.pack_into(self.upload_windows[0], 0, self._serial)
        sequence.eval()
        if _SERIAL.unpack_from(self.upload_windows[0], _ECHO_AT) != (self._serial,):
            raise DeviceLost("the GPU did not finish a submission: the device is lost")
        # The time that kp takes over an Algorithm would count as the device's. Beside lavapipe's it is nothing.
        includes_builds = self._is_hardware and self.pipelines_built != built
        # The next submission may run before these bytes are delivered.
        window = bytes(_bytes_of(downloads)[: submission.download_window_nbytes])
        self._finished[submission.frame] = Finished(memoryview(window), None, includes_builds)

    def forget(self) -> None:
        self._sequences.trim(0)
        self._algorithms.trim(0)

    def finished(self, frame: int, *, wait: bool) -> Finished | None:
        return self._finished.pop(frame)

    def rest(self) -> None:
        self._sequences.trim(IDLE_SHARE)
        self._algorithms.trim(IDLE_SHARE)

    def close(self) -> None:
        self.forget()
        self._manager.destroy()
