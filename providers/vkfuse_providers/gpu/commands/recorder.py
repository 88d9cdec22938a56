"""Command buffers. They are recorded through the binding's raw functions, which cost a tenth of its wrappers."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from vkfuse_providers.gpu.commands.buffers import Buffer
from vkfuse_providers.gpu.commands.context import Context
from vkfuse_providers.gpu.commands.maker import Commands
from vkfuse_providers.gpu.commands.pipelines import Pipelines
from vkfuse_providers.gpu.device.fences import check
from vkfuse_providers.gpu.runtime.driver import Copy, Memory, Wave


class Recording(NamedTuple):
    """Dispatches that can be submitted again and again."""

    commands: Commands
    descriptor_pool: Any


def _handle(memory: Memory) -> Any:
    assert isinstance(memory, Buffer)
    return memory.handle


class Recorder:
    def __init__(self, context: Context, pipelines: Pipelines, parameters: Buffer) -> None:
        self._vk, self._device = vk, _ = context.vk, context.device
        self._pipelines = pipelines
        self._parameters = parameters
        self._maker = context.maker
        self._begin = vk.ffi.new("VkCommandBufferBeginInfo*", [vk.VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO])
        self._region = vk.ffi.new("VkBufferCopy*")
        self._stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        reads = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
        kind, null = vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, vk.ffi.NULL
        self._to_device = vk.ffi.new("VkMemoryBarrier*", (kind, null, writes, writes | reads))
        self._to_host = vk.ffi.new("VkMemoryBarrier*", (kind, null, writes, vk.VK_ACCESS_HOST_READ_BIT))

    def begin(self, commands: Any) -> None:
        check(self._vk.lib.vkBeginCommandBuffer(commands, self._begin), "vkBeginCommandBuffer")

    def end(self, commands: Any) -> None:
        check(self._vk.lib.vkEndCommandBuffer(commands), "vkEndCommandBuffer")

    def _barrier(self, commands: Any, barrier: Any, later_stages: int) -> None:
        null = self._vk.ffi.NULL
        self._vk.lib.vkCmdPipelineBarrier(commands, self._stages, later_stages, 0, 1, barrier, 0, null, 0, null)

    def copies(self, commands: Any, copies: Sequence[Copy], window: Buffer, *, is_upload: bool) -> None:
        """Copies that follow all earlier work. Downloads are then made visible to the host."""
        region, copy_buffer = self._region, self._vk.lib.vkCmdCopyBuffer
        self.begin(commands)
        self._barrier(commands, self._to_device, self._stages)
        for host, host_start, device, device_start, region.size in copies:
            if is_upload:
                region.srcOffset, region.dstOffset = host_start, device_start
                copy_buffer(commands, _handle(host or window), _handle(device), 1, region)
            else:
                region.srcOffset, region.dstOffset = device_start, host_start
                copy_buffer(commands, _handle(device), _handle(host or window), 1, region)
        if not is_upload:
            self._barrier(commands, self._to_host, self._vk.VK_PIPELINE_STAGE_HOST_BIT)
        self.end(commands)

    def _descriptor_set(self, pool: Any, layout: Any, memories: tuple[Memory, ...]) -> Any:
        vk, ffi, lib = self._vk, self._vk.ffi, self._vk.lib
        layouts, made = ffi.new("VkDescriptorSetLayout*", layout), ffi.new("VkDescriptorSet*")
        kind = vk.VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO
        info = ffi.new("VkDescriptorSetAllocateInfo*", (kind, ffi.NULL, pool, 1, layouts))
        check(lib.vkAllocateDescriptorSets(self._device, info, made), "vkAllocateDescriptorSets")
        whole = (1 << 64) - 1
        buffers = ffi.new(
            "VkDescriptorBufferInfo[]", [(_handle(each), 0, whole) for each in (self._parameters, *memories)]
        )
        # One write may run on through neighbouring bindings of the same type.
        write = ffi.new("VkWriteDescriptorSet*", [vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, ffi.NULL, made[0]])
        write.descriptorCount, write.descriptorType = len(buffers), vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        write.pBufferInfo = buffers
        lib.vkUpdateDescriptorSets(self._device, 1, write, 0, ffi.NULL)
        return made

    def dispatches(self, waves: tuple[Wave, ...], first_word: int) -> Recording:
        """Parameters start at `first_word` of the parameter buffer."""
        vk, ffi = self._vk, self._vk.ffi
        distinct = {launch.memories for wave in waves for launch, _ in wave}
        size = vk.VkDescriptorPoolSize(vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, sum(len(each) + 1 for each in distinct))
        info, made = (
            vk.VkDescriptorPoolCreateInfo(maxSets=len(distinct), pPoolSizes=[size]),
            ffi.new("VkDescriptorPool*"),
        )
        check(
            vk.lib.vkCreateDescriptorPool(self._device, ffi.addressof(info), ffi.NULL, made), "vkCreateDescriptorPool"
        )
        with contextlib.ExitStack() as unless_recorded:
            unless_recorded.callback(vk.vkDestroyDescriptorPool, self._device, made[0], None)
            unless_recorded.callback((commands := self._maker.commands()).destroy)
            self._record(commands.handle, made[0], waves, first_word)
            unless_recorded.pop_all()
        return Recording(commands, made[0])

    def _record(self, commands: Any, pool: Any, waves: tuple[Wave, ...], first_word: int) -> None:
        """Even within a wave, each dispatch follows a barrier.

        Whole slabs are bound so that a recording replays for other arrays, and to the validation layer two dispatches
        on one slab conflict.
        """
        vk, ffi, lib = self._vk, self._vk.ffi, self._vk.lib
        sets: dict[tuple[Memory, ...], Any] = {}
        pushed, compute = ffi.new("uint32_t[2]", [first_word]), vk.VK_PIPELINE_BIND_POINT_COMPUTE
        self.begin(commands)
        for (kernel, memories, grid, pushed[1]), layers in itertools.chain.from_iterable(waves):
            handle, layout, set_layout, _ = self._pipelines[kernel]
            if memories not in sets:
                sets[memories] = self._descriptor_set(pool, set_layout, memories)
            self._barrier(commands, self._to_device, self._stages)
            lib.vkCmdBindPipeline(commands, compute, handle)
            lib.vkCmdBindDescriptorSets(commands, compute, layout, 0, 1, sets[memories], 0, ffi.NULL)
            lib.vkCmdPushConstants(commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, 8, pushed)
            lib.vkCmdDispatch(commands, *grid, layers)
            pushed[0] += pushed[1] * layers
        self.end(commands)

    def discard(self, recording: Recording) -> None:
        recording.commands.destroy()
        self._vk.vkDestroyDescriptorPool(self._device, recording.descriptor_pool, None)
