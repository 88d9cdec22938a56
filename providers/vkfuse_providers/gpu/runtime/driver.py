"""The little that a GPU provider must do for itself. Everything above it is shared."""

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from vkfuse_providers.gpu.compiling.compiler import Kernel
from vkfuse_providers.gpu.device.features import Feature

# How a dispatch's three lengths are packed.
GRID = struct.Struct("<3I")
# A driver may use this much at the start of each window for itself.
WINDOW_HEADER_NBYTES = 256
# An idle driver keeps this share of its caches.
IDLE_SHARE = 1 / 8

# A whole buffer, as the driver knows it.
Memory: TypeAlias = Hashable


class Launch(NamedTuple):
    """A dispatch without its grid and parameters. `memories` are bound after the parameter buffer."""

    kernel: Kernel
    memories: tuple[Memory, ...]
    parameter_words: int
    # Whether it needs no barrier after the launch before it in its chain.
    is_beside: bool = False


class Chain:
    """Launches in steps that each follow the one before. Equal chains are one object, so comparing costs nothing."""

    __slots__ = ("__weakref__", "launches", "memories", "parameter_nbytes", "step_count")

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self.memories = frozenset().union(*[each.memories for each in launches])
        self.parameter_nbytes = 4 * sum([each.parameter_words for each in launches])
        self.step_count = 1 + sum([not each.is_beside for each in launches[1:]])


class Layers(Struct):
    """The runs of a chain that share its dispatches, each as one layer of their grids."""

    # For each run, those of all its launches in order.
    parameters: list[bytes]
    # Their grids, without repeats: three 32-bit lengths for each launch. A workgroup that its run lacks does nothing.
    grids: list[bytes]

    def grid(self) -> bytes:
        """The one that covers all runs."""
        if len(self.parameters) == 1:
            return self.grids[0]
        return _covering(len(self.parameters), *self.grids)


@functools.lru_cache(256)
def _covering(layers: int, *grids: bytes) -> bytes:
    lengths = np.frombuffer(b"".join(grids), np.uint32).reshape(len(grids), -1).max(axis=0)
    lengths[2::3] = layers
    return bytes(lengths)


# Chains that do not depend on each other.
Wave: TypeAlias = dict[Chain, Layers]


class Copy(Struct, gc=False):
    """Bytes between a slab and the host: imported memory, or the frame's own window if `host` is None."""

    host: Memory | None
    host_start: int
    device: Memory
    device_start: int
    nbytes: int


class Submission(Struct):
    """Uploads, then each wave in turn, then downloads, all after everything that was submitted before."""

    frame: int
    uploads: Sequence[Copy]
    waves: Sequence[Wave]
    downloads: Sequence[Copy]
    download_window_nbytes: int
    is_timed: bool


class Finished(Struct):
    download_window: memoryview
    # How long the device took, if it can tell.
    elapsed_s: float | None
    # Whether building a pipeline may be mixed into that time.
    includes_builds: bool = False


class Driver(ABC):
    """A frame holds the host's side of one submission. One is being filled while the others may be running."""

    features: frozenset[Feature]
    # The most that a submission's dispatches may have in parameters.
    parameter_nbytes: int
    # One for each of three frames, of equal length. Download windows are as long.
    upload_windows: Sequence[memoryview]
    pipelines_built = 0
    # Submissions that could not replay an earlier one's commands.
    recordings_made = 0
    # How long it pays to wait for more work, so that jobs share a submission's cost. Once they would keep the device
    # busy for the second time, it is better that it starts, and that it, the daemon and the clients overlap.
    gather_s, enough_s = 0.0005, 0.00003

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Raises OutOfMemory if the device refuses."""

    def import_host(self, memory: memoryview) -> Memory | None:
        """Page-aligned host memory that copies can reach directly, if the device allows. Called on any thread."""
        return None

    @abstractmethod
    def release(self, memories: Sequence[Memory]) -> None:
        """No submission is using them."""

    @abstractmethod
    def build(self, kernel: Kernel) -> None:
        """Called on a worker thread before a kernel is first launched."""

    @abstractmethod
    def submit(self, submission: Submission) -> None:
        """May raise NoMemory."""

    @abstractmethod
    def forget(self) -> None:
        """Drop all recorded commands. No submission is running."""

    @abstractmethod
    def finished(self, frame: int, *, wait: bool) -> Finished | None:
        """None while the frame's submission is running."""

    def rest(self) -> None:  # noqa: B027
        """The daemon is idle."""

    @abstractmethod
    def close(self) -> None: ...


def grid_for(groups: int, limit: int) -> tuple[int, int, int]:
    rows = -(-groups // limit)
    return -(-groups // rows), rows, 1
