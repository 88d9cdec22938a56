"""The helper process of `gpu.compiling.warmup`. It dispatches each kernel that it is sent, with nothing to do."""

import os
import queue
import shutil
import signal
import socket
import threading

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.gpu.commands.buffers import HOST
from vkfuse_providers.gpu.commands.context import Context
from vkfuse_providers.gpu.commands.pipelines import Pipelines
from vkfuse_providers.gpu.commands.recorder import Place, Recorder
from vkfuse_providers.gpu.compiling.compiler import Kernel, Shader
from vkfuse_providers.gpu.compiling.warmup import DryRun
from vkfuse_providers.gpu.device.features import Device
from vkfuse_providers.gpu.runtime.driver import GRID, Chain, Launch
from vkfuse_providers.helper_process import Channel
from vkfuse_providers.vulkan.maker import VulkanMaker
from vkfuse_settings import Settings

# More than any dispatch has in parameters.
_ZEROS_NBYTES = 128 << 10


def _run(request: DryRun) -> None:
    """On an instance of its own: only closing that waits until Mesa has written its cache."""
    device = Device(Settings(device=str(request.device)), named=True)
    vk, context = device.vk, Context(device, VulkanMaker)
    kernel = Kernel(Shader("", "", request.bindings, request.is_cooperative, request.spirv), request.constants)
    pipelines = Pipelines(device, context.maker, None)
    pipelines.build(kernel)
    # With parameters of zero, every workgroup is a spare one.
    zeros = context.buffers.mapped(_ZEROS_NBYTES + GRID.size, [HOST], is_storage=True)
    zeros.bytes[:] = bytes(_ZEROS_NBYTES) + GRID.pack(1, 1, 1)
    recorder = Recorder(context, pipelines, zeros, overlaps=False)
    chain = Chain([Launch(kernel, (zeros,) * (request.bindings - 1), 0)])
    recording = recorder.dispatches([{chain: Place(0, _ZEROS_NBYTES, 1)}])
    vk.vkQueueSubmit(context.queue, 1, [vk.VkSubmitInfo(pCommandBuffers=[recording.commands.handle])], None)
    vk.vkQueueWaitIdle(context.queue)
    recorder.discard(recording)
    for each in (pipelines, context, device):
        each.close()


def main(fd: int, temporary_folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager's is for the daemon, which first ends its work
    channel, requests = Channel(socket.socket(fileno=fd)), queue.SimpleQueue[DryRun]()

    def listen() -> None:
        """The helper goes with its daemon, even in the middle of a kernel, and clears up after one that was killed."""
        try:
            while True:
                requests.put(channel.receive())
        finally:
            shutil.rmtree(temporary_folder, ignore_errors=True)
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            _run(requests.get())
        except OutOfMemory:  # the daemon does without a helper
            os._exit(1)
        channel.send(None)
