"""Choosing one of the machine's Vulkan devices, and asking it about itself."""

from typing import Any

from vkfuse_providers.spec import Unavailable

API_1_3 = (1 << 22) | (3 << 12)
AMD, NVIDIA, INTEL, MESA = 0x1002, 0x10DE, 0x8086, 0x10005
# Vulkan's device types, best first: discrete, integrated, virtual. The rest are software.
_HARDWARE = (2, 1, 3)
# Integrated and CPU.
_IN_HOST_MEMORY = (1, 4)
# Left for the driver's own needs and for the display.
_USABLE_SHARE = 0.9


def _load_binding() -> Any:
    try:
        import vulkan
    except OSError:
        raise Unavailable("the Vulkan loader is missing: install it (apt install libvulkan1)") from None
    return vulkan


class Physical:
    """The device that `wanted`, a value of the setting `device`, picks. Unless `named`, software does not count."""

    def __init__(self, wanted: str, named: bool) -> None:
        self.vk = vk = _load_binding()
        application = vk.VkApplicationInfo(pApplicationName="vkfuse", apiVersion=API_1_3)
        try:
            self.instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
            found = list(vk.vkEnumeratePhysicalDevices(self.instance))
        except vk.VkError as error:
            cure = "install your GPU's Vulkan driver (for AMD and Intel: apt install mesa-vulkan-drivers)"
            raise Unavailable(f"no Vulkan driver works ({type(error).__name__}): {cure}") from None
        properties = [vk.vkGetPhysicalDeviceProperties(each) for each in found]
        self.index = self._choose(properties, wanted, named)
        self.physical = found[self.index]
        chosen = properties[self.index]
        self.name: str = chosen.deviceName
        self.is_hardware = chosen.deviceType in _HARDWARE
        self.is_in_host_memory = chosen.deviceType in _IN_HOST_MEMORY
        self.extensions = {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(self.physical, None)}
        self.properties = chosen

    def query(self, kind: str, part: str) -> Any:
        """The struct `VkPhysicalDevice<part>`, filled in. `kind` is Properties or Features."""
        answer = getattr(self.vk, f"VkPhysicalDevice{part}")()
        self.fill(kind, self.vk.ffi.addressof(answer))
        return answer

    def fill(self, kind: str, address: Any) -> None:
        outer = getattr(self.vk, f"VkPhysicalDevice{kind}2")(pNext=address)
        getattr(self.vk.lib, f"vkGetPhysicalDevice{kind}2")(self.physical, self.vk.ffi.addressof(outer))

    @staticmethod
    def _choose(properties: list[Any], wanted: str, named: bool) -> int:
        listing = ", ".join(f"{index}: {each.deviceName}" for index, each in enumerate(properties)) or "none"
        indices = list(range(len(properties)))
        if wanted.isdecimal():
            indices = [index for index in indices if index == int(wanted)]
        elif wanted.lower() != "auto":
            indices = [index for index in indices if wanted.lower() in properties[index].deviceName.lower()]
        elif not named:
            indices = [index for index in indices if properties[index].deviceType in _HARDWARE]
        if not indices:
            missing = "no hardware GPU" if wanted.lower() == "auto" else f"no device {wanted!r}"
            raise Unavailable(f"{missing} among the Vulkan devices ({listing})")
        types = [properties[index].deviceType for index in indices]
        return indices[types.index(next((kind for kind in _HARDWARE if kind in types), types[0]))]

    def memory_nbytes(self, taken_nbytes: int) -> tuple[int, int]:
        """How much device memory can safely be used at all, and how much more now that `taken_nbytes` are."""
        vk = self.vk
        budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        knows_budget = "VK_EXT_memory_budget" in self.extensions
        answer = vk.VkPhysicalDeviceMemoryProperties2(pNext=vk.ffi.addressof(budget) if knows_budget else None)
        vk.lib.vkGetPhysicalDeviceMemoryProperties2(self.physical, vk.ffi.addressof(answer))
        memory = answer.memoryProperties
        types = (memory.memoryTypes[index] for index in range(memory.memoryTypeCount))
        heap = next(each.heapIndex for each in types if each.propertyFlags & vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
        usable = int(_USABLE_SHARE * memory.memoryHeaps[heap].size)
        if knows_budget:
            return usable, int(_USABLE_SHARE * budget.heapBudget[heap] - max(taken_nbytes, budget.heapUsage[heap]))
        return usable, usable - taken_nbytes

    def close(self) -> None:
        self.vk.vkDestroyInstance(self.instance, None)
