"""Vulkan objects, straight from the API."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from vkfuse_providers.gpu.commands.maker import BufferWish, Commands, DeviceWish, MadeBuffer, Maker, Pipeline
from vkfuse_providers.gpu.compiling.compiler import Kernel
from vkfuse_providers.gpu.device.features import Device
from vkfuse_providers.gpu.device.fences import check
from vkfuse_providers.spec import Unavailable


def memory_types(choices: Sequence[int], usable: int) -> list[int]:
    """Vulkan lists memory types so that the first to fit is the plainest."""
    fitting = filter(None, (choice & usable for choice in choices))
    return list(dict.fromkeys((bits & -bits).bit_length() - 1 for bits in fitting))


class VulkanMaker(Maker):
    def __init__(self, physical: Device, wish: DeviceWish) -> None:
        self._vk = vk = physical.vk
        # The binding forgets what a nested struct points to, so each stays in a variable until the call returns.
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=wish.family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=wish.chain, pQueueCreateInfos=[queue], ppEnabledExtensionNames=wish.extensions
        )
        info.pEnabledFeatures = wish.features
        try:
            self.device = vk.vkCreateDevice(physical.physical, info, None)
        except vk.VkError as error:
            raise Unavailable(f"{physical.name} cannot be opened: {type(error).__name__}") from None
        flags = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool = vk.VkCommandPoolCreateInfo(flags=flags, queueFamilyIndex=wish.family)
        self._pool = vk.vkCreateCommandPool(self.device, pool, None)
        self._lock = threading.Lock()
        # For each number of bindings, the layouts of a pipeline and of its set.
        self._layouts: dict[int, tuple[Any, Any]] = {}

    def _destroy_buffer(self, handle: Any, memory: Any) -> None:
        self._vk.vkDestroyBuffer(self.device, handle, None)
        self._vk.vkFreeMemory(self.device, memory, None)

    def buffer(self, wish: BufferWish) -> MadeBuffer | None:
        vk, ffi, lib, device = self._vk, self._vk.ffi, self._vk.lib, self.device
        info, handle = (
            vk.VkBufferCreateInfo(pNext=wish.external, size=wish.nbytes, usage=wish.usage),
            ffi.new("VkBuffer*"),
        )
        if lib.vkCreateBuffer(device, ffi.addressof(info), ffi.NULL, handle) != vk.VK_SUCCESS:
            return None
        needs, memory = vk.vkGetBufferMemoryRequirements(device, handle[0]), ffi.new("VkDeviceMemory*")
        is_too_short = wish.source and needs.size > wish.nbytes
        for index in memory_types(wish.memory_choices, 0 if is_too_short else needs.memoryTypeBits):
            asked = vk.VkMemoryAllocateInfo(pNext=wish.source, allocationSize=needs.size, memoryTypeIndex=index)
            if lib.vkAllocateMemory(device, ffi.addressof(asked), ffi.NULL, memory) == vk.VK_SUCCESS:
                if lib.vkBindBufferMemory(device, handle[0], memory[0], 0) == vk.VK_SUCCESS:
                    return MadeBuffer(
                        handle[0], memory[0], functools.partial(self._destroy_buffer, handle[0], memory[0])
                    )
                vk.vkFreeMemory(device, memory[0], None)
        vk.vkDestroyBuffer(device, handle[0], None)
        return None

    def _layout(self, bindings: int) -> tuple[Any, Any]:
        vk, stage = self._vk, self._vk.VK_SHADER_STAGE_COMPUTE_BIT
        if bindings not in self._layouts:
            kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
            slots = [
                vk.VkDescriptorSetLayoutBinding(binding=n, descriptorType=kind, descriptorCount=1, stageFlags=stage)
                for n in range(bindings)
            ]
            of_set = vk.vkCreateDescriptorSetLayout(
                self.device, vk.VkDescriptorSetLayoutCreateInfo(pBindings=slots), None
            )
            pushed = vk.VkPushConstantRange(stageFlags=stage, offset=0, size=8)
            info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[of_set], pPushConstantRanges=[pushed])
            self._layouts[bindings] = vk.vkCreatePipelineLayout(self.device, info, None), of_set
        return self._layouts[bindings]

    def pipeline(self, kernel: Kernel, cache: Any, stage_flags: int, stage_chain: Any) -> Pipeline:
        vk, ffi, spirv, count = self._vk, self._vk.ffi, kernel.shader.spirv, len(kernel.constants)
        with self._lock:
            layout, of_set = self._layout(kernel.shader.bindings)
        module = vk.vkCreateShaderModule(
            self.device, vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv), None
        )
        entries = ffi.new("VkSpecializationMapEntry[]", [(n, 4 * n, 4) for n in range(count)])
        values = ffi.new("uint32_t[]", kernel.constants)
        constants = ffi.new("VkSpecializationInfo*", (count, entries, 4 * count, values))
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main", pSpecializationInfo=constants
        )
        stage.pNext, stage.flags = stage_chain, stage_flags
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout)
        try:
            (handle,) = vk.vkCreateComputePipelines(self.device, cache, 1, [info], None)
        finally:
            vk.vkDestroyShaderModule(self.device, module, None)
        return Pipeline(handle, layout, of_set, functools.partial(vk.vkDestroyPipeline, self.device, handle, None))

    def commands(self) -> Commands:
        vk, made = self._vk, self._vk.ffi.new("VkCommandBuffer*")
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        check(vk.lib.vkAllocateCommandBuffers(self.device, vk.ffi.addressof(info), made), "vkAllocateCommandBuffers")
        return Commands(made[0], functools.partial(vk.lib.vkFreeCommandBuffers, self.device, self._pool, 1, made))

    def close(self) -> None:
        vk = self._vk
        for layout, of_set in self._layouts.values():
            vk.vkDestroyPipelineLayout(self.device, layout, None)
            vk.vkDestroyDescriptorSetLayout(self.device, of_set, None)
        vk.vkDestroyCommandPool(self.device, self._pool, None)
        vk.vkDestroyDevice(self.device, None)
