"""A pipeline for each kernel, for as long as the kernel lives, and the driver's pipeline cache on disk."""

import threading
import weakref
from pathlib import Path
from typing import Any

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers import diskcache
from vkfuse_providers.gpu.commands.maker import Maker, Pipeline
from vkfuse_providers.gpu.compiling.compiler import Kernel
from vkfuse_providers.gpu.device.features import Device

# A cache that has grown past this starts afresh.
_MAX_CACHE_NBYTES = 64 << 20
# A flag of a shader stage, which the binding does not name.
_REQUIRE_FULL_SUBGROUPS = 2


class Pipelines:
    """`build` may be called from several threads at once."""

    def __init__(self, physical: Device, maker: Maker, cache_dir: Path | None) -> None:
        self._vk, self._device = vk, device = physical.vk, maker.device
        self._maker = maker
        self._cache_path = cache_dir and cache_dir / "pipelines" / bytes(physical.properties.pipelineCacheUUID).hex()
        self._subgroup_size = physical.cores.subgroup_size
        saved = diskcache.load(self._cache_path) if self._cache_path else b""
        saved = saved if len(saved) <= _MAX_CACHE_NBYTES else b""
        data = vk.ffi.from_buffer(saved)
        info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(saved), pInitialData=vk.ffi.cast("void*", data))
        self._cache = vk.vkCreatePipelineCache(device, info, None)
        self._lock = threading.Lock()
        self._pipelines: weakref.WeakKeyDictionary[Kernel, Pipeline] = weakref.WeakKeyDictionary()
        self._finalizers: weakref.WeakKeyDictionary[Kernel, weakref.finalize[Any, Kernel]] = weakref.WeakKeyDictionary()
        self.built = self._saved = 0

    def __getitem__(self, kernel: Kernel) -> Pipeline:
        return self._pipelines[kernel]

    def build(self, kernel: Kernel) -> None:
        vk = self._vk
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=self._subgroup_size)
        stage = (_REQUIRE_FULL_SUBGROUPS, vk.ffi.addressof(size)) if kernel.shader.is_cooperative else (0, vk.ffi.NULL)
        try:
            pipeline = self._maker.pipeline(kernel, self._cache, *stage)
        except (vk.VkErrorOutOfHostMemory, vk.VkErrorOutOfDeviceMemory):
            raise OutOfMemory("the driver could not build a pipeline for want of memory") from None
        with self._lock:
            if kernel in self._pipelines:  # by a build that was stopped too late
                pipeline.destroy()
                return
            self._pipelines[kernel] = pipeline
            # Recorded work holds its kernels, so nothing can still be using this pipeline then.
            self._finalizers[kernel] = weakref.finalize(kernel, pipeline.destroy)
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
        self.save()
        for destroy in list(self._finalizers.values()):
            destroy()
        self._vk.vkDestroyPipelineCache(self._device, self._cache, None)
