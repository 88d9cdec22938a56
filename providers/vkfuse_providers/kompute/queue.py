"""Submitting kp's recorded sequences without waiting for them.

`Sequence.eval` holds the GIL until the device is done, checks no result, and makes and destroys a fence, which on
NVIDIA's driver takes half a millisecond. So the sequence's command buffer goes to Kompute's queue with a fence that is
kept.
"""

import ctypes
from typing import Any

from vkfuse_providers.gpu.device.fences import Fence, check
from vkfuse_providers.kompute.handles import SequenceMembers, inside


class Queue:
    """The queue of the manager that made `sequence`, with a fence for each frame."""

    def __init__(self, vk: Any, sequence: Any, frames: int) -> None:
        self._vk, ffi, members = vk, vk.ffi, inside(sequence, SequenceMembers)
        self._device, self._queue = members.device.get(vk, "Device"), members.queue.get(vk, "Queue")
        self.fences = [Fence(vk, self._device) for _ in range(frames)]
        self._info = ffi.new("VkSubmitInfo*", [vk.VK_STRUCTURE_TYPE_SUBMIT_INFO])
        self._info.commandBufferCount = 1

    def end_recording(self, sequence: Any) -> None:
        """`eval` would do this the first time, and is not to be called afterwards."""
        commands = inside(sequence, SequenceMembers).commands.get(self._vk, "CommandBuffer")
        check(self._vk.lib.vkEndCommandBuffer(commands), "vkEndCommandBuffer")

    def submit(self, frame: int, sequence: Any) -> None:
        """The caller keeps the sequence until the frame's fence has signalled."""
        vk, address = self._vk, ctypes.addressof(inside(sequence, SequenceMembers).commands.handle.contents)
        self._info.pCommandBuffers = vk.ffi.cast("VkCommandBuffer*", address)
        check(vk.lib.vkQueueSubmit(self._queue, 1, self._info, self.fences[frame].handle), "vkQueueSubmit")

    def close(self) -> None:
        self._vk.lib.vkDeviceWaitIdle(self._device)
        for fence in self.fences:
            fence.close()
