"""Submitting kp's recorded sequences without waiting for them.

`Sequence.eval` holds the GIL until the device is done, checks no result, and makes and destroys a fence, which on
NVIDIA's driver takes half a millisecond. So the sequence's command buffer goes to Kompute's queue with a fence that is
kept. kp does not hand out those handles: they are read from the C++ object, whose layout is known for one release.
"""

import ctypes
import importlib.metadata
from typing import Any

from vkfuse_providers.gpu.fences import Fence, check

KNOWN_RELEASE = "0.9.0"


class _Shared(ctypes.Structure):
    """A std::shared_ptr to a Vulkan handle."""

    _fields_ = (("handle", ctypes.POINTER(ctypes.c_void_p)), ("counts", ctypes.c_void_p))


class _Sequence(ctypes.Structure):
    """The first members of kp::Sequence."""

    _fields_ = (
        ("itself", _Shared),
        ("physical", _Shared),
        ("device", _Shared),
        ("queue", _Shared),
        ("family", ctypes.c_uint32),
        ("pool", _Shared),
        ("frees_pool", ctypes.c_bool),
        ("commands", _Shared),
    )


def knows_kp() -> bool:
    return [each.version for each in importlib.metadata.distributions(name="kp")][:1] == [KNOWN_RELEASE]


def _inside(sequence: Any) -> _Sequence:
    # pybind11 keeps the address of the C++ object just after Python's header.
    return ctypes.POINTER(_Sequence).from_address(id(sequence) + object.__basicsize__).contents


class Queue:
    """The queue of the manager that made `sequence`, with a fence for each frame."""

    def __init__(self, vk: Any, sequence: Any, frames: int) -> None:
        self._vk, ffi, inside = vk, vk.ffi, _inside(sequence)
        self._device = ffi.cast("VkDevice", inside.device.handle[0])
        self._queue = ffi.cast("VkQueue", inside.queue.handle[0])
        self.fences = [Fence(vk, self._device) for _ in range(frames)]
        self._info = ffi.new("VkSubmitInfo*", [vk.VK_STRUCTURE_TYPE_SUBMIT_INFO])
        self._info.commandBufferCount = 1

    def end_recording(self, sequence: Any) -> None:
        """`eval` would do this the first time, and is not to be called afterwards."""
        commands = self._vk.ffi.cast("VkCommandBuffer", _inside(sequence).commands.handle[0])
        check(self._vk.lib.vkEndCommandBuffer(commands), "vkEndCommandBuffer")

    def submit(self, frame: int, sequence: Any) -> None:
        """The caller keeps the sequence until the frame's fence has signalled."""
        vk, address = self._vk, ctypes.addressof(_inside(sequence).commands.handle.contents)
        self._info.pCommandBuffers = vk.ffi.cast("VkCommandBuffer*", address)
        check(vk.lib.vkQueueSubmit(self._queue, 1, self._info, self.fences[frame].handle), "vkQueueSubmit")

    def close(self) -> None:
        self._vk.lib.vkDeviceWaitIdle(self._device)
        for fence in self.fences:
            fence.close()
