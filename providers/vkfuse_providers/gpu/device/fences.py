"""Raw Vulkan calls around a submission, where any failure leaves the device's state unknown."""

from typing import Any

from vkfuse_providers.spec import DeviceLost

_FOREVER = (1 << 64) - 1


def check(result: int, call: str) -> None:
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
