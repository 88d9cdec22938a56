"""Buffers with their memory. Whatever the device refuses is `OutOfMemory`."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.gpu.commands.maker import BufferWish, Maker
from vkfuse_providers.gpu.device.features import Device

# VkMemoryPropertyFlags. HOST is both visible and coherent.
LOCAL, HOST, CACHED = 0b0001, 0b0110, 0b1000
# For what the host reads. AMD's drivers list write-combined memory first, and reading that is many times slower.
READABLE = (HOST | CACHED, HOST)
# A driver needs memory of its own to record and submit, where a refusal would cost the device.
_HEADROOM_NBYTES = 8 << 20


@dataclass(eq=False)
class Buffer:
    handle: Any
    memory: Any
    destroy: Callable[[], None]
    nbytes: int
    # The host's view, if it has one. For imported memory this also keeps the mapping alive.
    bytes: memoryview


def memory_choices(types: Sequence[int], allowed: int, choices: Sequence[int]) -> list[int]:
    """For each choice of flags, a bit for each `allowed` type that has them. `types` are the flags of each."""
    return [allowed & sum(1 << n for n, has in enumerate(types) if has & flags == flags) for flags in choices]


class Buffers:
    def __init__(self, physical: Device, maker: Maker) -> None:
        self._vk = vk = physical.vk
        self._maker = maker
        memory = vk.vkGetPhysicalDeviceMemoryProperties(physical.physical)
        self._types = [memory.memoryTypes[n].propertyFlags for n in range(memory.memoryTypeCount)]
        self._buffers: set[Buffer] = set()
        self._is_hardware = physical.is_hardware

    def _has_address_space(self, nbytes: int) -> bool:
        """Today's lavapipe reports success for memory that it could not map, and crashes when that is used."""
        try:
            if not self._is_hardware:
                mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE).close()
        except OSError:
            return False
        return True

    def _new(
        self,
        nbytes: int,
        usage: int,
        choices: Sequence[int],
        allowed: int = -1,
        external: Any = None,
        source: Any = None,
    ) -> Buffer:
        """`external` and `source` point to the structs that import memory."""
        vk, null = self._vk, self._vk.ffi.NULL
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        wish = BufferWish(
            nbytes, usage, memory_choices(self._types, allowed, choices), external or null, source or null
        )
        if not (source or self._has_address_space(nbytes)) or (made := self._maker.buffer(wish)) is None:
            raise OutOfMemory(f"the device refused {nbytes} bytes")
        self._buffers.add(buffer := Buffer(*made, nbytes, memoryview(b"")))
        return buffer

    def on_device(self, nbytes: int) -> Buffer:
        """Storage, if it leaves the driver some headroom."""
        storage = self._vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
        buffer = self._new(nbytes, storage, [LOCAL])
        try:
            self.release(self._new(_HEADROOM_NBYTES, storage, [LOCAL]))
        except OutOfMemory:
            self.release(buffer)
            raise
        return buffer

    def mapped(self, nbytes: int, choices: Sequence[int], *, is_storage: bool) -> Buffer:
        """With the first of `choices` of flags that can be had."""
        vk = self._vk
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
        buffer = self._new(nbytes, usage * is_storage, choices)
        try:
            buffer.bytes = memoryview(vk.vkMapMemory(self._maker.device, buffer.memory, 0, nbytes, 0))
        except vk.VkError:
            self.release(buffer)
            raise OutOfMemory(f"the device could not map {nbytes} bytes") from None
        return buffer

    def imported(self, host: memoryview, allowed: int) -> Buffer:
        """`allowed` has a bit for each memory type that can hold `host`."""
        vk, ffi = self._vk, self._vk.ffi
        kind, pointer = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT, ffi.from_buffer(host)
        external = vk.VkExternalMemoryBufferCreateInfo(handleTypes=kind)
        source = vk.VkImportMemoryHostPointerInfoEXT(handleType=kind, pHostPointer=ffi.cast("void*", pointer))
        buffer = self._new(len(host), 0, [HOST], allowed, ffi.addressof(external), ffi.addressof(source))
        buffer.bytes = host
        return buffer

    def release(self, buffer: Buffer) -> None:
        self._buffers.remove(buffer)
        buffer.destroy()

    def close(self) -> None:
        for buffer in list(self._buffers):
            self.release(buffer)
