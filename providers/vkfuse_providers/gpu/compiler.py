"""GLSL to SPIR-V through glslang, cached in memory and on disk."""

import contextlib
import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from vkfuse_providers.spec import Steps, Unavailable

log = logging.getLogger("vkfuse")

_MAX_FILES = 4096
_TIMEOUT_S = 120
_DIGEST_NBYTES = 32


@dataclass(eq=False)
class Shader:
    digest: str
    source: str
    spirv: bytes = b""
    compiling: Future[None] | None = None
    kernels: "weakref.WeakValueDictionary[tuple[int, ...], Kernel]" = field(default_factory=weakref.WeakValueDictionary)


@dataclass(eq=False)
class Kernel:
    """A shader with values for its specialization constants, by id. Equal kernels are one object."""

    shader: Shader
    constants: tuple[int, ...]


class Compiler:
    def __init__(self, cache_dir: Path) -> None:
        tool = shutil.which("glslangValidator") or shutil.which("glslang")
        if tool is None:
            raise Unavailable("glslang is missing: install it (apt install glslang-tools)")
        self._tool = tool
        self._identity = f"{os.path.realpath(tool)} {os.stat(tool).st_size}\n"
        self._folder = cache_dir / "kernels"
        self._shaders: weakref.WeakValueDictionary[str, Shader] = weakref.WeakValueDictionary()
        # glslang links all files of one call into one shader, so several are compiled side by side.
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "vkfuse-compile")
        self._compiled: list[None] = []

    @property
    def compiled_count(self) -> int:
        return len(self._compiled)

    def kernel(self, source: str, constants: tuple[int, ...]) -> Kernel:
        """Nothing is compiled until `compile` is called."""
        digest = hashlib.sha256((self._identity + source).encode()).hexdigest()
        shader = self._shaders.setdefault(digest, Shader(digest, source))
        return shader.kernels.setdefault(constants, Kernel(shader, constants))

    def compile(self, kernels: Iterable[Kernel]) -> Steps:
        shaders = [shader for shader in {kernel.shader for kernel in kernels} if not shader.spirv]
        for shader in shaders:
            if shader.compiling is None or shader.compiling.done():
                shader.compiling = self._pool.submit(self._fill, shader)
        for shader in shaders:
            yield shader.compiling

    def _fill(self, shader: Shader) -> None:
        # A file is a checksum and then the SPIR-V: a driver may crash on a damaged shader.
        path = self._folder / f"{shader.digest}.spv"
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[_DIGEST_NBYTES:] and hashlib.sha256(stored[_DIGEST_NBYTES:]).digest() == stored[:_DIGEST_NBYTES]:
                shader.spirv = stored[_DIGEST_NBYTES:]
                path.touch()
        if shader.spirv:
            return
        shader.spirv = self._run_glslang(shader.source)
        self._compiled.append(None)
        try:
            self._store(path, hashlib.sha256(shader.spirv).digest() + shader.spirv)
        except OSError as error:
            log.warning("a compiled kernel could not be cached: %s", error)

    def _run_glslang(self, source: str) -> bytes:
        with tempfile.NamedTemporaryFile(suffix=".spv") as output:
            command = [self._tool, "--stdin", "-S", "comp", "-V", "--target-env", "vulkan1.1", "-o", output.name]
            done = subprocess.run(command, input=source, capture_output=True, text=True, timeout=_TIMEOUT_S)
            if done.returncode:
                raise RuntimeError(f"glslang failed: {(done.stdout + done.stderr)[:2000]}")
            return output.read()

    def _store(self, path: Path, data: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as partial:
            partial.write(data)
        os.replace(partial.name, path)
        if len(os.listdir(self._folder)) > _MAX_FILES:
            for stale in sorted(self._folder.iterdir(), key=os.path.getmtime)[: _MAX_FILES // 4]:
                stale.unlink(missing_ok=True)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
