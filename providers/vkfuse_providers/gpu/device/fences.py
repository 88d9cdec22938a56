"""Raw Vulkan calls around a submission, where most failures leave the device's state unknown."""

from typing import Any

from vkfuse_providers.spec import DeviceLost

_FOREVER = (1 << 64) - 1
# VK_ERROR_OUT_OF_HOST_MEMORY and VK_ERROR_OUT_OF_DEVICE_MEMORY.
_NO_MEMORY = (-1, -2)


class NoMemory(DeviceLost):
    """The driver had none for its own objects. A submission that ends so has not begun, and can be tried again."""


def check(result: int, call: str) -> None:
    if result in _NO_MEMORY:
        raise NoMemory(f"the driver had no memory for {call}")
    if result < 0:
        raise DeviceLost(f"{call} failed with VkResult {result}: the device is lost")


class Fence:
    """One that is used again and again."""

    def __init__(self, vk: Any, device: Any) -> None:
        self._vk, self._device = vk, device
        self.handle = vk.vkCreateFence(device, vk.VkFenceCreateInfo(), None)
        self._pointer = vk.ffi.new("VkFence*", self.handle)

    def take(self, *, wait: bool) -> bool:
        """Whether it has signalled. If so, it is ready for the next submission."""
        lib, device = self._vk.lib, self._device
        if wait:
            status = lib.vkWaitForFences(device, 1, self._pointer, 1, _FOREVER)
        else:
            status = lib.vkGetFenceStatus(device, self.handle)
        if status:
            check(status, "waiting for a submission")
            return False
        check(lib.vkResetFences(device, 1, self._pointer), "vkResetFences")
        return True

    def close(self) -> None:
        self._vk.vkDestroyFence(self._device, self.handle, None)
