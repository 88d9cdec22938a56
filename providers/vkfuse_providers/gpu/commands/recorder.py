"""Command buffers. They are recorded through the binding's raw functions, which cost a tenth of its wrappers."""

import array
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from vkfuse_providers.gpu.commands.buffers import Buffer
from vkfuse_providers.gpu.commands.context import Context
from vkfuse_providers.gpu.commands.maker import Commands
from vkfuse_providers.gpu.commands.pipelines import Pipelines
from vkfuse_providers.gpu.compiling.compiler import Kernel
from vkfuse_providers.gpu.device.fences import check
from vkfuse_providers.gpu.runtime.driver import GRID, Chain, Copy, Memory

# A launch's kernel and memories, its first word, the words from one layer to the next, and where its grid lies.
_Placed: TypeAlias = tuple[Kernel, tuple[Memory, ...], int, int, int]


class Place(NamedTuple):
    """Where a chain's parameters and its grids lie in the parameter buffer, and for how many runs there is room."""

    parameters_at: int
    grids_at: int
    run_count: int


class Recording(NamedTuple):
    """Dispatches that can be submitted again and again."""

    commands: Commands
    descriptor_pool: Any


def _handle(memory: Memory) -> Any:
    assert isinstance(memory, Buffer)
    return memory.handle


def _steps(chain: Chain, place: Place) -> list[list[_Placed]]:
    word, steps = place.parameters_at // 4, list[list[_Placed]]()
    for number, (kernel, memories, word_count, is_beside) in enumerate(chain.launches):
        if not (is_beside and steps):
            steps.append([])
        steps[-1].append((kernel, memories, word, chain.parameter_nbytes // 4, place.grids_at + GRID.size * number))
        word += word_count
    return steps


class Recorder:
    def __init__(self, context: Context, pipelines: Pipelines, parameters: Buffer, *, overlaps: bool) -> None:
        self._overlaps = overlaps
        self._vk, self._device = vk, _ = context.vk, context.device
        self._pipelines = pipelines
        self._parameters = parameters
        self._maker = context.maker
        self._begin = vk.ffi.new("VkCommandBufferBeginInfo*", [vk.VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO])
        self._regions_type = vk.ffi.typeof("VkBufferCopy[]")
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
        regions: dict[tuple[Any, Any], list[int]] = {}
        for each in copies:
            if is_upload:
                ends, region = (each.host or window, each.device), (each.host_start, each.device_start, each.nbytes)
            else:
                ends, region = (each.device, each.host or window), (each.device_start, each.host_start, each.nbytes)
            regions.setdefault(ends, []).extend(region)
        self.begin(commands)
        self._barrier(commands, self._to_device, self._stages)
        for (source, target), numbers in regions.items():
            listed = self._vk.ffi.from_buffer(self._regions_type, array.array("Q", numbers))
            self._vk.lib.vkCmdCopyBuffer(commands, source.handle, target.handle, len(listed), listed)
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

    def dispatches(self, waves: Sequence[Mapping[Chain, Place]]) -> Recording:
        vk, ffi = self._vk, self._vk.ffi
        distinct = {launch.memories for wave in waves for chain in wave for launch in chain.launches}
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
            self._record(commands.handle, made[0], waves)
            unless_recorded.pop_all()
        return Recording(commands, made[0])

    def _record(self, commands: Any, pool: Any, waves: Sequence[Mapping[Chain, Place]]) -> None:
        """The chains of a wave go in step, so that their dispatches share barriers and run side by side."""
        vk, ffi, lib = self._vk, self._vk.ffi, self._vk.lib
        sets: dict[tuple[Memory, ...], Any] = {}
        pushed, compute = ffi.new("uint32_t[2]"), vk.VK_PIPELINE_BIND_POINT_COMPUTE
        self.begin(commands)
        rows = (itertools.zip_longest(*itertools.starmap(_steps, wave.items()), fillvalue=()) for wave in waves)
        for step in itertools.chain.from_iterable(rows):
            for number, (kernel, memories, pushed[0], pushed[1], grid_at) in enumerate(itertools.chain(*step)):
                handle, layout, set_layout, _ = self._pipelines[kernel]
                if memories not in sets:
                    sets[memories] = self._descriptor_set(pool, set_layout, memories)
                if not (number and self._overlaps):
                    self._barrier(commands, self._to_device, self._stages)
                lib.vkCmdBindPipeline(commands, compute, handle)
                lib.vkCmdBindDescriptorSets(commands, compute, layout, 0, 1, sets[memories], 0, ffi.NULL)
                lib.vkCmdPushConstants(commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, 8, pushed)
                lib.vkCmdDispatchIndirect(commands, self._parameters.handle, grid_at)
        self.end(commands)

    def discard(self, recording: Recording) -> None:
        recording.commands.destroy()
        self._vk.vkDestroyDescriptorPool(self._device, recording.descriptor_pool, None)
