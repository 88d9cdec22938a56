"""Lists the Vulkan devices. It runs as a process of its own, since loading a driver can crash or hang."""

import os
import sys
from dataclasses import dataclass

import msgspec

_KINDS = {1: "integrated GPU", 2: "discrete GPU", 3: "virtual GPU"}
_SOFTWARE = "software"


@dataclass(frozen=True)
class Device:
    name: str
    kind: str
    version: tuple[int, int]

    @property
    def is_hardware(self) -> bool:
        return self.kind != _SOFTWARE


@dataclass(frozen=True)
class Survey:
    has_loader: bool
    devices: tuple[Device, ...] = ()
    # What the loader answered, if it gave no devices.
    refusal: str = ""


def _survey() -> Survey:
    try:
        import vulkan as vk
    except OSError:
        return Survey(has_loader=False)
    application = vk.VkApplicationInfo(pApplicationName="vkfuse", apiVersion=vk.VK_MAKE_VERSION(1, 1, 0))
    try:
        instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        found = [vk.vkGetPhysicalDeviceProperties(each) for each in vk.vkEnumeratePhysicalDevices(instance)]
    except vk.VkError as error:
        return Survey(has_loader=True, refusal=type(error).__name__)
    vk.vkDestroyInstance(instance, None)
    devices = tuple(
        Device(each.deviceName, _KINDS.get(each.deviceType, _SOFTWARE), divmod(each.apiVersion >> 12, 1024))
        for each in found
    )
    return Survey(True, devices, "" if devices else "it lists no device")


if __name__ == "__main__":
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answer:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # drivers and layers print too
        answer.write(msgspec.json.encode(_survey()))
