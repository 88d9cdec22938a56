"""The logical device, and buffers with their memory."""

import ctypes
from dataclasses import dataclass
from typing import Any

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.gpu import float_controls
from vkfuse_providers.gpu.cores import MATRIX, MATRIX2, MATRIX_NEEDS, matrix2_features
from vkfuse_providers.gpu.device import Device, Feature
from vkfuse_providers.spec import Unavailable

_EXTENSIONS: dict[Feature, list[str]] = {
    "float16": ["VK_KHR_shader_float16_int8"],
    "float_controls": [float_controls.EXTENSION],
    "cooperative_matrix": [MATRIX],
    "cooperative_matrix2": [MATRIX2],
    "host_import": ["VK_EXT_external_memory_host"],
}


@dataclass(eq=False)
class Buffer:
    handle: Any
    memory: Any
    # The host's view, if it has one. For imported memory this also keeps the mapping alive.
    bytes: memoryview


class Context:
    """A device with the features that `physical` lists, and one queue."""

    def __init__(self, physical: Device) -> None:
        self.vk = vk = physical.vk
        features, self.subgroup_size = physical.features, physical.cores.subgroup_size
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical.physical)
        self.family = next(n for n, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        self.timestamp_bits: int = families[self.family].timestampValidBits
        # The binding forgets what a nested struct points to, so each stays in a variable until the call returns.
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, pQueuePriorities=[1.0])
        core = vk.VkPhysicalDeviceFeatures(shaderFloat64="float64" in features, shaderInt64="int64" in features)
        needs: dict[str, tuple[str, ...]] = (
            {"ShaderFloat16Int8Features": ("shaderFloat16",)} if "float16" in features else {}
        )
        needs |= MATRIX_NEEDS if "cooperative_matrix" in features else {}
        structs, last = [], None
        if "cooperative_matrix2" in features:
            structs.append(matrix2_features())
            last = vk.ffi.cast("void*", ctypes.addressof(structs[-1]))
        for part, names in needs.items():
            structs.append(getattr(vk, f"VkPhysicalDevice{part}")(pNext=last, **dict.fromkeys(names, True)))
            last = vk.ffi.addressof(structs[-1])
        extensions = [name for feature in sorted(features) for name in _EXTENSIONS.get(feature, ())]
        extensions += physical.extensions & {"VK_KHR_portability_subset"}
        info = vk.VkDeviceCreateInfo(
            pNext=last,
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=extensions,
            pEnabledFeatures=core,
        )
        try:
            self.device = vk.vkCreateDevice(physical.physical, info, None)
        except vk.VkError as error:
            raise Unavailable(f"{physical.name} cannot be opened: {type(error).__name__}") from None
        self.queue = vk.vkGetDeviceQueue(self.device, self.family, 0)
        memory = vk.vkGetPhysicalDeviceMemoryProperties(physical.physical)
        self._memory_types = [memory.memoryTypes[n].propertyFlags for n in range(memory.memoryTypeCount)]
        self._buffers: set[Buffer] = set()
        self.host_flags = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        if "host_import" in features:
            importing = physical.query("Properties", "ExternalMemoryHostPropertiesEXT")
            self._import_alignment: int = importing.minImportedHostPointerAlignment
            address = vk.lib.vkGetDeviceProcAddr(self.device, b"vkGetMemoryHostPointerPropertiesEXT")
            self._pointer_properties = vk.ffi.cast("PFN_vkGetMemoryHostPointerPropertiesEXT", address)

    def _buffer(self, nbytes: int, usage: int, extra: Any = None) -> tuple[Any, Any]:
        vk = self.vk
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        handle = vk.vkCreateBuffer(self.device, vk.VkBufferCreateInfo(pNext=extra, size=nbytes, usage=usage), None)
        return handle, vk.vkGetBufferMemoryRequirements(self.device, handle)

    def _back(self, handle: Any, nbytes: int, allowed: int, choices: list[int], extra: Any = None) -> Any:
        """Memory for the buffer, with the first of `choices` of flags that can be had. None if there is none."""
        vk = self.vk
        for flags in choices:
            # Vulkan lists memory types so that the first to fit is the plainest.
            index = next(
                (n for n, has in enumerate(self._memory_types) if allowed >> n & 1 and has & flags == flags), None
            )
            if index is None:
                continue
            info = vk.VkMemoryAllocateInfo(pNext=extra, allocationSize=nbytes, memoryTypeIndex=index)
            memory = vk.ffi.new("VkDeviceMemory*")
            if vk.lib.vkAllocateMemory(self.device, vk.ffi.addressof(info), vk.ffi.NULL, memory) == vk.VK_SUCCESS:
                if vk.lib.vkBindBufferMemory(self.device, handle, memory[0], 0) == vk.VK_SUCCESS:
                    return memory[0]
                vk.vkFreeMemory(self.device, memory[0], None)
        vk.vkDestroyBuffer(self.device, handle, None)
        return None

    def allocate(self, nbytes: int, choices: list[int], *, is_storage: bool) -> Buffer:
        """It is mapped if its flags make it visible to the host."""
        vk = self.vk
        handle, needs = self._buffer(nbytes, vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT * is_storage)
        memory = self._back(handle, needs.size, needs.memoryTypeBits, choices)
        if memory is None:
            raise OutOfMemory(f"the device refused {nbytes} bytes")
        mapped = vk.vkMapMemory(self.device, memory, 0, nbytes, 0) if choices[0] & self.host_flags else b""
        self._buffers.add(buffer := Buffer(handle, memory, memoryview(mapped)))
        return buffer

    def import_host(self, host: memoryview) -> Buffer | None:
        vk, ffi = self.vk, self.vk.ffi
        kind, pointer = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT, ffi.from_buffer(host)
        if (int(ffi.cast("uintptr_t", pointer)) | len(host)) % self._import_alignment:
            return None
        usable = vk.VkMemoryHostPointerPropertiesEXT()
        if self._pointer_properties(self.device, kind, pointer, ffi.addressof(usable)) != vk.VK_SUCCESS:
            return None
        external = vk.VkExternalMemoryBufferCreateInfo(handleTypes=kind)
        handle, needs = self._buffer(len(host), 0, ffi.addressof(external))
        source = vk.VkImportMemoryHostPointerInfoEXT(handleType=kind, pHostPointer=ffi.cast("void*", pointer))
        allowed = needs.memoryTypeBits & usable.memoryTypeBits if needs.size <= len(host) else 0
        memory = self._back(handle, len(host), allowed, [self.host_flags], ffi.addressof(source))
        if memory is None:
            return None
        self._buffers.add(buffer := Buffer(handle, memory, host))
        return buffer

    def release(self, buffer: Buffer) -> None:
        self._buffers.remove(buffer)
        self.vk.vkDestroyBuffer(self.device, buffer.handle, None)
        self.vk.vkFreeMemory(self.device, buffer.memory, None)

    def close(self) -> None:
        for buffer in list(self._buffers):
            self.release(buffer)
        self.vk.vkDestroyDevice(self.device, None)
