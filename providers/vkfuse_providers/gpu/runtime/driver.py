"""The little that a GPU provider must do for itself. Everything above it is shared."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence, Set
from typing import NamedTuple, TypeAlias

from vkfuse_providers.gpu.compiling.compiler import Kernel
from vkfuse_providers.gpu.device.features import Feature

PARAMETER_NBYTES = 128 << 10
# A driver may use this much at the start of each window for itself.
WINDOW_HEADER_NBYTES = 256
# An idle driver keeps this share of its caches.
IDLE_SHARE = 1 / 8

# A whole buffer, as the driver knows it.
Memory: TypeAlias = Hashable


class Launch(NamedTuple):
    """A dispatch without its parameters. `memories` are bound from binding 1 on, after the parameter buffer."""

    kernel: Kernel
    memories: tuple[Memory, ...]
    grid: tuple[int, int]
    parameter_words: int


# Launches that do not depend on each other, each with how many times it is made, as layers of one grid.
Wave: TypeAlias = tuple[tuple[Launch, int], ...]
# In a plain kp each number of layers is an Algorithm of its own.
_MAX_LAYERS = 16


class Copy(NamedTuple):
    """Bytes between a slab and the host: imported memory, or the frame's own window if `host` is None."""

    host: Memory | None
    host_start: int
    device: Memory
    device_start: int
    nbytes: int


class Submission(NamedTuple):
    """Uploads, then each wave in turn, then downloads, all after everything that was submitted before."""

    frame: int
    uploads: Sequence[Copy]
    waves: tuple[Wave, ...]
    # Those of each launch, in order.
    parameters: bytes
    downloads: Sequence[Copy]
    download_window_nbytes: int


class Finished(NamedTuple):
    download_window: memoryview
    # How long the device took, if it can tell.
    elapsed_s: float | None
    # Whether building a pipeline may be mixed into that time.
    includes_builds: bool = False


class Driver(ABC):
    """A frame holds the host's side of one submission. One is being filled while the others may be running."""

    features: frozenset[Feature]
    # One for each of three frames, of equal length. Download windows are as long.
    upload_windows: Sequence[memoryview]
    pipelines_built = 0
    # Submissions that could not replay an earlier one's commands.
    recordings_made = 0
    # How long it pays to wait for more work: a few jobs share a submission's cost, yet the GPU and the clients overlap.
    gather_s = 0.0001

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


def stack_launches(launches: dict[Launch, list[bytes]], parameters: list[bytes], cores: int = 0) -> Wave:
    """The wave of launches that are given with their parameters for each time. Those are appended to `parameters`.

    A grid too small for its share of the `cores` is filled up with idle workgroups, so that other sizes have the same.
    """
    wave, share = [], cores >> (sum(map(len, launches.values())) - 1).bit_length()
    for launch, words in launches.items():
        if launch.grid[0] < share:
            launch = Launch(launch.kernel, launch.memories, (share, launch.grid[1]), launch.parameter_words)
        parameters += words
        layers = len(words)
        while layers > _MAX_LAYERS:
            wave.append((launch, _MAX_LAYERS))
            layers -= _MAX_LAYERS
        wave.append((launch, layers))
    return tuple(wave)


def uses_any(waves: Sequence[Wave], memories: Set[Memory]) -> bool:
    return any(not memories.isdisjoint(launch.memories) for wave in waves for launch, _ in wave)


def grid_for(groups: int, limit: int) -> tuple[int, int]:
    """At least `groups`, rounded up so that few grids come up and recorded work replays."""
    rows = -(-groups // limit)
    if rows > 1:
        rows = min(limit, 1 << (rows - 1).bit_length())
    columns = -(-groups // rows)
    step = 1 << max(0, columns.bit_length() - 3)
    return min(limit, -(-columns // step) * step), rows
