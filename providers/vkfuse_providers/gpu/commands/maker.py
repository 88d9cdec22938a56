"""What tells `kompute` from `vulkan`: who makes the device, the buffers, the pipelines and the command buffers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vkfuse_providers.gpu.compiling.compiler import Kernel


class DeviceWish(NamedTuple):
    """One queue of `family`. The other two point to `VkPhysicalDeviceFeatures`, and to a chain of further features."""

    family: int
    extensions: Sequence[str]
    features: Any
    chain: Any


class BufferWish(NamedTuple):
    nbytes: int
    usage: int
    # Sets of memory types, as bits. The first of each that can hold the buffer is tried.
    memory_choices: Sequence[int]
    # These point to the structs that import memory, or are null.
    external: Any
    source: Any


class MadeBuffer(NamedTuple):
    handle: Any
    memory: Any
    destroy: Callable[[], None]


class Pipeline(NamedTuple):
    """Its set has a storage buffer at each of the kernel's bindings, and it takes two words of push constants."""

    handle: Any
    layout: Any
    set_layout: Any
    destroy: Callable[[], None]


class Commands(NamedTuple):
    """A command buffer that can be recorded again."""

    handle: Any
    destroy: Callable[[], None]


class Maker(ABC):
    """It is made from a `Device` and a `DeviceWish`, or raises Unavailable. Only `commands` needs the loop's thread."""

    device: Any

    @abstractmethod
    def buffer(self, wish: BufferWish) -> MadeBuffer | None:
        """None if the device refuses."""

    @abstractmethod
    def pipeline(self, kernel: Kernel, cache: Any, stage_flags: int, stage_chain: Any) -> Pipeline:
        """Raises the binding's errors."""

    @abstractmethod
    def commands(self) -> Commands:
        """May raise NoMemory."""

    @abstractmethod
    def close(self) -> None:
        """After all that it has made has been destroyed."""
