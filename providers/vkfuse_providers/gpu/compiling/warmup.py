"""Having lavapipe compile a kernel anywhere but on the daemon's queue.

lavapipe runs LLVM at a pipeline's first dispatch, which stops its one queue for seconds. So a helper process runs each
new kernel first, and the daemon's own first dispatch finds the machine code in Mesa's disk cache.
"""

import contextlib
import logging
import signal
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from vkfuse_plan.errors import Error
from vkfuse_providers.gpu.compiling.builds import Build
from vkfuse_providers.gpu.compiling.compiler import Kernel
from vkfuse_providers.gpu.compiling.mesa_cache import MesaCache
from vkfuse_providers.helper_process import Channel, HelperProcess

log = logging.getLogger("vkfuse")


class DryRun(NamedTuple):
    """What a helper is sent. It answers with None."""

    device: int
    spirv: bytes
    bindings: int
    is_cooperative: bool
    constants: tuple[int, ...]


class Warmup:
    """Make it before the Vulkan instance that is to gain: Mesa reads its variables only then."""

    def __init__(self, device_index: int) -> None:
        self._device_index = device_index
        self._cache = MesaCache()
        self._idle: deque[HelperProcess] = deque()
        with contextlib.suppress(OSError):
            self._idle.append(self._start())

    def _start(self) -> HelperProcess:
        # In a group of its own, Ctrl-C leaves it to the daemon, which may still need it.
        return HelperProcess("vkfuse_providers.vulkan.dry_run", self._cache.temporary, process_group=0)

    def _take(self) -> HelperProcess:
        with contextlib.suppress(IndexError):
            while (helper := self._idle.pop()).process.poll() is not None:
                helper.end_now()
            return helper
        return self._start()

    @contextlib.contextmanager
    def beside(self, kernel: Kernel, build: Build) -> Iterator[None]:
        """A helper runs the kernel during the block, which ends only when it has. Called on any thread.

        A kernel that crashes the helper would crash the daemon, so that raises. Any other failure costs only time.
        """
        shader = kernel.shader
        request = DryRun(self._device_index, shader.spirv, shader.bindings, shader.is_cooperative, kernel.constants)
        self._cache.mend()
        try:
            helper = self._take()
        except OSError as error:
            log.warning("a kernel will be compiled on lavapipe's queue, as no helper starts: %s", error)
            yield
            return
        with contextlib.ExitStack() as unless_done:
            unless_done.callback(helper.end_now)
            with build.stopped_by(helper.process.kill):
                with contextlib.suppress(OSError):
                    Channel(helper.end).send(request)
                yield
                try:
                    Channel(helper.end).receive()
                except OSError:
                    if (status := helper.process.wait()) < 0:
                        raise Error(f"compiling a kernel ended with {signal.strsignal(-status)}") from None
                    log.warning("a kernel will be compiled on lavapipe's queue: its helper's status was %d", status)
                    return
            if not build.is_stopped:  # or it may have been killed just after it answered
                unless_done.pop_all()
                self._idle.append(helper)

    def rest(self, kept: int = 1) -> None:
        with contextlib.suppress(IndexError):
            while len(self._idle) > kept:
                self._idle.popleft().end_now()

    def close(self) -> None:
        self.rest(kept=0)
        self._cache.close()
