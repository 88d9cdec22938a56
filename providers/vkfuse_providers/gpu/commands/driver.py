"""Submissions of recorded commands. None waits: the daemon looks at their fences as it goes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vkfuse_providers.gpu.commands.buffers import HOST, LOCAL, READABLE, Buffer
from vkfuse_providers.gpu.commands.context import Context, OpenMaker
from vkfuse_providers.gpu.commands.maker import Commands
from vkfuse_providers.gpu.commands.pipelines import Pipelines
from vkfuse_providers.gpu.commands.recorder import Recorder
from vkfuse_providers.gpu.commands.recordings import PART_NBYTES, SUBMISSION_NBYTES, Recordings
from vkfuse_providers.gpu.compiling.compiler import Compiler, Kernel
from vkfuse_providers.gpu.device.features import Device
from vkfuse_providers.gpu.device.fences import Fence, check
from vkfuse_providers.gpu.runtime.driver import (
    Copy,
    Driver,
    Finished,
    Memory,
    Submission,
)
from vkfuse_settings import Settings

_FRAMES = 3


class _Copies:
    """A command buffer of copies. It is recorded again only when they change."""

    def __init__(self, recorder: Recorder, commands: Any, window: Buffer, *, is_upload: bool) -> None:
        self._recorder = recorder
        self._is_upload = is_upload
        self._commands = commands
        self.window = window
        self.recorded: Sequence[Copy] = ()

    def commands(self, copies: Sequence[Copy]) -> Any:
        if copies != self.recorded:
            self.recorded = ()  # in case that fails
            self._recorder.copies(self._commands, copies, self.window, is_upload=self._is_upload)
            self.recorded = copies
        return self._commands


@dataclass
class _Frame:
    uploads: _Copies
    downloads: _Copies
    fence: Fence
    # Command buffers that write the timestamps before and after a submission, if the queue has a clock.
    opening: list[Any]
    closing: list[Any]
    is_timed: bool = False


class RecordingDriver(Driver):
    parameter_nbytes = SUBMISSION_NBYTES

    def __init__(self, open_maker: OpenMaker, device: Device, _compiler: Compiler, settings: Settings) -> None:
        self.features = device.features
        self._context = context = Context(device, open_maker)
        self._vk, self._device = vk, logical = context.vk, context.device
        self._pipelines = Pipelines(device, context.maker, settings.cache_dir)
        self._parameters = context.buffers.mapped(_FRAMES * PART_NBYTES, [HOST | LOCAL, HOST], is_storage=True)
        self._recorder = Recorder(context, self._pipelines, self._parameters, overlaps="overlap" in self.features)
        self._recordings = Recordings(self._recorder, self._parameters.bytes)
        clock = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2 * _FRAMES)
        self._clock = vk.vkCreateQueryPool(logical, clock, None)
        self._tick_s = device.properties.limits.timestampPeriod * 1e-9
        self._is_hardware = device.is_hardware
        # For each frame that is running, its part of the parameter buffer.
        self._in_flight: dict[int, int] = {}
        self._ticks = vk.ffi.new("uint64_t[2]")
        self._lasting: list[Commands] = []
        self._frames = [self._new_frame(number, device.limits.staging_nbytes // 2) for number in range(_FRAMES)]
        self.upload_windows = [frame.uploads.window.bytes for frame in self._frames]
        self._submitted = vk.ffi.new("VkCommandBuffer[5]")
        self._submit_info = vk.ffi.new("VkSubmitInfo*", [vk.VK_STRUCTURE_TYPE_SUBMIT_INFO])
        self._submit_info.pCommandBuffers = self._submitted

    def _lasting_commands(self) -> Any:
        self._lasting.append(commands := self._context.maker.commands())
        return commands.handle

    def _new_frame(self, number: int, window_nbytes: int) -> _Frame:
        vk, context, recorder = self._vk, self._context, self._recorder
        windows = [context.buffers.mapped(window_nbytes, READABLE, is_storage=False) for _ in range(2)]
        uploads = _Copies(recorder, self._lasting_commands(), windows[0], is_upload=True)
        downloads = _Copies(recorder, self._lasting_commands(), windows[1], is_upload=False)
        stamps = [self._lasting_commands() for _ in range(2 if context.timestamp_bits else 0)]
        for query, commands in enumerate(stamps, 2 * number):
            recorder.begin(commands)
            vk.vkCmdResetQueryPool(commands, self._clock, query, 1)
            vk.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._clock, query)
            recorder.end(commands)
        return _Frame(uploads, downloads, Fence(vk, self._device), stamps[:1], stamps[1:])

    def allocate(self, nbytes: int) -> Memory:
        return self._context.buffers.on_device(nbytes)

    def import_host(self, memory: memoryview) -> Memory | None:
        return self._context.import_host(memory)

    def release(self, memories: Sequence[Memory]) -> None:
        self._recordings.drop_those_with(set(memories))
        for frame in self._frames:
            frame.uploads.recorded = frame.downloads.recorded = ()
        for memory in memories:
            assert isinstance(memory, Buffer)
            self._context.buffers.release(memory)

    def build(self, kernel: Kernel) -> None:
        self._pipelines.build(kernel)
        self.pipelines_built = self._pipelines.built

    def submit(self, submission: Submission) -> None:
        number, uploads, waves, downloads = submission.frame, submission.uploads, submission.waves, submission.downloads
        frame, lib = self._frames[number], self._vk.lib
        commands = [frame.uploads.commands(uploads)] if uploads else []
        # Frames take turns, but work that waits for each result always gets the first part, and needs one recording.
        taken = self._in_flight.values()
        part = 0 if 0 not in taken else 1 if 1 not in taken else 2
        if waves:
            commands.append(self._recordings.filled(waves, part).commands.handle)
            self.recordings_made = self._recordings.made
        if downloads:
            commands.append(frame.downloads.commands(downloads))
        frame.is_timed = submission.is_timed and bool(frame.opening)
        if frame.is_timed:
            commands = frame.opening + commands + frame.closing
        self._submitted[0 : len(commands)] = commands
        self._submit_info.commandBufferCount = len(commands)
        check(lib.vkQueueSubmit(self._context.queue, 1, self._submit_info, frame.fence.handle), "vkQueueSubmit")
        self._in_flight[number] = part

    def forget(self) -> None:
        self._recordings.trim(0)

    def finished(self, frame: int, *, wait: bool) -> Finished | None:
        vk, lib, device, running = self._vk, self._vk.lib, self._device, self._frames[frame]
        if not running.fence.take(wait=wait):
            return None
        ticks, elapsed_s = self._ticks, None
        del self._in_flight[frame]
        # Asked for a timestamp, lavapipe waits for the later submissions too, and the event loop with it.
        is_timed = running.is_timed and (self._is_hardware or not self._in_flight)
        if is_timed and not lib.vkGetQueryPoolResults(
            device, self._clock, 2 * frame, 2, 16, ticks, 8, vk.VK_QUERY_RESULT_64_BIT
        ):
            elapsed_s = (ticks[1] - ticks[0]) % (1 << self._context.timestamp_bits) * self._tick_s
        return Finished(running.downloads.window.bytes, elapsed_s)

    def rest(self) -> None:
        self._recordings.trim()
        self._pipelines.save()

    def close(self) -> None:
        vk = self._vk
        vk.lib.vkDeviceWaitIdle(self._device)
        self.forget()
        for frame in self._frames:
            frame.fence.close()
        vk.vkDestroyQueryPool(self._device, self._clock, None)
        for commands in self._lasting:
            commands.destroy()
        self._pipelines.close()
        self._context.close()
