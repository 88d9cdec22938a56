"""GLSL to SPIR-V through glslang, cached in memory and on disk."""

import hashlib
import os
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from vkfuse_providers import diskcache
from vkfuse_providers.spec import Unavailable

_TIMEOUT_S = 120


@dataclass(eq=False)
class Shader:
    digest: str
    source: str
    # With the parameter buffer.
    bindings: int
    spirv: bytes = b""
    lock: threading.Lock = field(default_factory=threading.Lock)
    kernels: "weakref.WeakValueDictionary[tuple[int, ...], Kernel]" = field(default_factory=weakref.WeakValueDictionary)


@dataclass(eq=False)
class Kernel:
    """A shader with values for its specialization constants, by id. Equal kernels are one object."""

    shader: Shader
    constants: tuple[int, ...]
    is_ready: bool = False
    building: Future[None] | None = None


def find_glslang() -> str:
    tool = shutil.which("glslangValidator") or shutil.which("glslang")
    if tool is None:
        raise Unavailable("glslang is missing: install it (apt install glslang-tools)")
    return tool


class Compiler:
    def __init__(self, tool: str, cache_dir: Path) -> None:
        self._tool = tool
        self._identity = f"{os.path.realpath(tool)} {os.stat(tool).st_size}\n"
        self._folder = cache_dir / "kernels"
        self._shaders: weakref.WeakValueDictionary[str, Shader] = weakref.WeakValueDictionary()
        # glslang links all files of one call into one shader, so several are compiled side by side.
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "vkfuse-compile")
        self._counting = threading.Lock()
        self.compiled_count = self.loaded_count = 0

    def kernel(self, source: str, bindings: int, constants: tuple[int, ...]) -> Kernel:
        """Nothing is compiled until `compile` is called."""
        digest = hashlib.sha256((self._identity + source).encode()).hexdigest()
        shader = self._shaders.setdefault(digest, Shader(digest, source, bindings))
        return shader.kernels.setdefault(constants, Kernel(shader, constants))

    def compile(self, kernels: Iterable[Kernel], build: Callable[[Kernel], None]) -> list[Future[None]]:
        """`build` is the driver's own last step for a kernel whose SPIR-V is there."""
        futures = []
        for kernel in dict.fromkeys(kernels):
            if not kernel.is_ready:
                if kernel.building is None or kernel.building.done():
                    kernel.building = self._pool.submit(self._make_ready, kernel, build)
                futures.append(kernel.building)
        return futures

    def _make_ready(self, kernel: Kernel, build: Callable[[Kernel], None]) -> None:
        if kernel.is_ready:
            return
        shader, path = kernel.shader, self._folder / f"{kernel.shader.digest}.spv"
        with shader.lock:
            if not shader.spirv and (stored := diskcache.load(path)):
                shader.spirv = stored
                with self._counting:
                    self.loaded_count += 1
            if not shader.spirv:
                shader.spirv = self._run_glslang(shader.source)
                diskcache.store(path, shader.spirv)
        build(kernel)
        kernel.is_ready = True

    def _run_glslang(self, source: str) -> bytes:
        with tempfile.NamedTemporaryFile(suffix=".spv") as output:
            command = [self._tool, "--stdin", "-S", "comp", "-V", "--target-env", "vulkan1.1", "-o", output.name]
            done = subprocess.run(command, input=source, capture_output=True, text=True, timeout=_TIMEOUT_S)
            if done.returncode:
                raise RuntimeError(f"glslang failed: {(done.stdout + done.stderr)[:2000]}")
            with self._counting:
                self.compiled_count += 1
            return output.read()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
