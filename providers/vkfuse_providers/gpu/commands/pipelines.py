"""A pipeline for each kernel, for as long as the kernel lives, and the driver's pipeline cache on disk."""

import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from vkfuse_providers import diskcache
from vkfuse_providers.gpu.compiling.compiler import Kernel
from vkfuse_providers.gpu.device.features import Device

# A cache that has grown past this starts afresh.
_MAX_CACHE_NBYTES = 64 << 20
# A flag of a shader stage, which the binding does not name.
_REQUIRE_FULL_SUBGROUPS = 2


class Layout(NamedTuple):
    descriptors: Any
    pipeline: Any


class Pipeline(NamedTuple):
    handle: Any
    layout: Layout


class Pipelines:
    """`build` may be called from several threads at once."""

    def __init__(self, physical: Device, device: Any, cache_dir: Path | None) -> None:
        self._vk, self._device = vk, _ = physical.vk, device
        self._cache_path = cache_dir and cache_dir / "pipelines" / bytes(physical.properties.pipelineCacheUUID).hex()
        self._subgroup_size = physical.cores.subgroup_size
        saved = diskcache.load(self._cache_path) if self._cache_path else b""
        saved = saved if len(saved) <= _MAX_CACHE_NBYTES else b""
        data = vk.ffi.from_buffer(saved)
        info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(saved), pInitialData=vk.ffi.cast("void*", data))
        self._cache = vk.vkCreatePipelineCache(device, info, None)
        self._lock = threading.Lock()
        self._layouts: dict[int, Layout] = {}
        self._pipelines: weakref.WeakKeyDictionary[Kernel, Pipeline] = weakref.WeakKeyDictionary()
        self._finalizers: weakref.WeakKeyDictionary[Kernel, weakref.finalize[Any, Kernel]] = weakref.WeakKeyDictionary()
        self.built = self._saved = 0

    def __getitem__(self, kernel: Kernel) -> Pipeline:
        return self._pipelines[kernel]

    def _layout(self, bindings: int) -> Layout:
        vk, stage = self._vk, self._vk.VK_SHADER_STAGE_COMPUTE_BIT
        if bindings not in self._layouts:
            kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
            slots = [
                vk.VkDescriptorSetLayoutBinding(binding=n, descriptorType=kind, descriptorCount=1, stageFlags=stage)
                for n in range(bindings)
            ]
            descriptors = vk.vkCreateDescriptorSetLayout(
                self._device, vk.VkDescriptorSetLayoutCreateInfo(pBindings=slots), None
            )
            pushed = vk.VkPushConstantRange(stageFlags=stage, offset=0, size=8)
            info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[descriptors], pPushConstantRanges=[pushed])
            self._layouts[bindings] = Layout(descriptors, vk.vkCreatePipelineLayout(self._device, info, None))
        return self._layouts[bindings]

    def build(self, kernel: Kernel) -> None:
        vk, ffi, spirv, count = self._vk, self._vk.ffi, kernel.shader.spirv, len(kernel.constants)
        with self._lock:
            layout = self._layout(kernel.shader.bindings)
        module = vk.vkCreateShaderModule(
            self._device, vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv), None
        )
        entries = ffi.new("VkSpecializationMapEntry[]", [(n, 4 * n, 4) for n in range(count)])
        values = ffi.new("uint32_t[]", kernel.constants)
        constants = ffi.new("VkSpecializationInfo*", (count, entries, 4 * count, values))
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main", pSpecializationInfo=constants
        )
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=self._subgroup_size)
        if kernel.shader.is_cooperative:
            stage.pNext, stage.flags = ffi.addressof(size), _REQUIRE_FULL_SUBGROUPS
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout.pipeline)
        try:
            (handle,) = vk.vkCreateComputePipelines(self._device, self._cache, 1, [info], None)
        finally:
            vk.vkDestroyShaderModule(self._device, module, None)
        with self._lock:
            if kernel in self._pipelines:  # by a build that was stopped too late
                vk.vkDestroyPipeline(self._device, handle, None)
                return
            self._pipelines[kernel] = Pipeline(handle, layout)
            # Recorded work holds its kernels, so nothing can still be using this pipeline then.
            self._finalizers[kernel] = weakref.finalize(kernel, vk.vkDestroyPipeline, self._device, handle, None)
            self.built += 1

    def save(self) -> None:
        if self._saved == self.built or self._cache_path is None:
            return
        self._saved, vk = self.built, self._vk
        nbytes = vk.ffi.new("size_t*")
        vk.lib.vkGetPipelineCacheData(self._device, self._cache, nbytes, vk.ffi.NULL)
        data = vk.ffi.new("char[]", nbytes[0])
        if vk.lib.vkGetPipelineCacheData(self._device, self._cache, nbytes, data) == vk.VK_SUCCESS:
            diskcache.store(self._cache_path, vk.ffi.buffer(data, nbytes[0])[:])

    def close(self) -> None:
        vk = self._vk
        self.save()
        for destroy in list(self._finalizers.values()):
            destroy()
        for layout in self._layouts.values():
            vk.vkDestroyPipelineLayout(self._device, layout.pipeline, None)
            vk.vkDestroyDescriptorSetLayout(self._device, layout.descriptors, None)
        vk.vkDestroyPipelineCache(self._device, self._cache, None)
