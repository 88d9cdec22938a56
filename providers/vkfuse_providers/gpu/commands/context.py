"""The logical device."""

import ctypes
from collections.abc import Callable
from typing import TypeAlias

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.gpu.commands.buffers import Buffer, Buffers
from vkfuse_providers.gpu.commands.maker import DeviceWish, Maker
from vkfuse_providers.gpu.device import float_controls
from vkfuse_providers.gpu.device.cores import FLOAT16_NEEDS, MATRIX, MATRIX2, MATRIX_NEEDS, matrix2_features
from vkfuse_providers.gpu.device.features import Device, Feature

OpenMaker: TypeAlias = Callable[[Device, DeviceWish], Maker]

_EXTENSIONS: dict[Feature, list[str]] = {
    "float16": ["VK_KHR_shader_float16_int8"],
    "float_controls": [float_controls.EXTENSION],
    "cooperative_matrix": [MATRIX],
    "cooperative_matrix2": [MATRIX2],
    "host_import": ["VK_EXT_external_memory_host"],
}


class Context:
    """A device with the features that `physical` lists, and one queue."""

    def __init__(self, physical: Device, open_maker: OpenMaker) -> None:
        self.vk = vk = physical.vk
        features = physical.features
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical.physical)
        self.family = next(n for n, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        self.timestamp_bits: int = families[self.family].timestampValidBits
        core = vk.VkPhysicalDeviceFeatures(shaderFloat64="float64" in features, shaderInt64="int64" in features)
        needs = MATRIX_NEEDS if "cooperative_matrix" in features else FLOAT16_NEEDS if "float16" in features else {}
        structs, last = [], vk.ffi.NULL
        if "cooperative_matrix2" in features:
            structs.append(matrix2_features())
            last = vk.ffi.cast("void*", ctypes.addressof(structs[-1]))
        for part, names in needs.items():
            structs.append(getattr(vk, f"VkPhysicalDevice{part}")(pNext=last, **dict.fromkeys(names, True)))
            last = vk.ffi.addressof(structs[-1])
        extensions = [name for feature in sorted(features) for name in _EXTENSIONS.get(feature, ())]
        extensions += physical.extensions & {"VK_KHR_portability_subset"}
        self.maker = open_maker(physical, DeviceWish(self.family, extensions, vk.ffi.addressof(core), last))
        self.device = self.maker.device
        self.queue = vk.vkGetDeviceQueue(self.device, self.family, 0)
        self.buffers = Buffers(physical, self.maker)
        if "host_import" in features:
            importing = physical.query("Properties", "ExternalMemoryHostPropertiesEXT")
            self._import_alignment: int = importing.minImportedHostPointerAlignment
            address = vk.lib.vkGetDeviceProcAddr(self.device, b"vkGetMemoryHostPointerPropertiesEXT")
            self._pointer_properties = vk.ffi.cast("PFN_vkGetMemoryHostPointerPropertiesEXT", address)

    def import_host(self, host: memoryview) -> Buffer | None:
        vk, ffi = self.vk, self.vk.ffi
        kind, pointer = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT, ffi.from_buffer(host)
        if (int(ffi.cast("uintptr_t", pointer)) | len(host)) % self._import_alignment:
            return None
        usable = vk.VkMemoryHostPointerPropertiesEXT()
        if self._pointer_properties(self.device, kind, pointer, ffi.addressof(usable)) != vk.VK_SUCCESS:
            return None
        try:
            return self.buffers.imported(host, usable.memoryTypeBits)
        except OutOfMemory:
            return None

    def close(self) -> None:
        self.buffers.close()
        self.maker.close()
