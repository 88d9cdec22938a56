"""The little that a GPU provider must do for itself. Everything above it is shared."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from vkfuse_providers.gpu.compiler import Kernel

PARAMETER_NBYTES = 128 << 10

# A whole buffer, as the driver knows it.
Memory: TypeAlias = Hashable
# Stand-ins, in a launch, for the two host-visible windows of its submission.
UPLOAD_WINDOW: Memory = "upload"
DOWNLOAD_WINDOW: Memory = "download"


class Launch(NamedTuple):
    """A dispatch without its parameters. `memories` are bound from binding 1 on, after the parameter buffer."""

    kernel: Kernel
    memories: tuple[Memory, ...]
    grid: tuple[int, int]
    parameter_words: int


# Launches that do not depend on each other.
Wave: TypeAlias = tuple[Launch, ...]


class Driver(ABC):
    # Where the host puts the bytes that the next submission uploads.
    upload_window: memoryview
    pipelines_built = 0

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def release(self, memories: Sequence[Memory]) -> None:
        """No submission is using them."""

    @abstractmethod
    def run(self, waves: tuple[Wave, ...], parameters: bytes, download_nbytes: int) -> memoryview:
        """Run the waves in order and return the download window. Each launch's parameters follow the last one's."""

    @abstractmethod
    def close(self) -> None: ...
