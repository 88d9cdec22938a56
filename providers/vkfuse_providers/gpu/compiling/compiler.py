"""GLSL to SPIR-V through glslang, cached in memory and on disk."""

import functools
import hashlib
import logging
import os
import struct
import subprocess
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from vkfuse_providers import diskcache
from vkfuse_providers.gpu.compiling.builds import Build, Builders, Wait
from vkfuse_providers.gpu.device.features import Feature
from vkfuse_providers.gpu.device.float_controls import Controls, asking_for
from vkfuse_providers.spec import Steps, Unavailable
from vkfuse_settings import glslang

log = logging.getLogger("vkfuse")

LEAST_GLSLANG: dict[Feature, tuple[int, int]] = {"cooperative_matrix": (12, 3), "cooperative_matrix2": glslang.WANTED}
_TIMEOUT_S = 120
_SPIRV_MAGIC = struct.pack("I", 0x07230203)


@dataclass(eq=False)
class Shader:
    digest: str
    source: str
    # With the parameter buffer.
    bindings: int
    # One with cooperative matrices is for Vulkan 1.3, and needs full subgroups.
    is_cooperative: bool
    spirv: bytes = b""
    lock: threading.Lock = field(default_factory=threading.Lock)
    kernels: "weakref.WeakValueDictionary[tuple[int, ...], Kernel]" = field(default_factory=weakref.WeakValueDictionary)


@dataclass(eq=False)
class Kernel:
    """A shader with values for its specialization constants, by id. Equal kernels are one object."""

    shader: Shader
    constants: tuple[int, ...]
    is_ready: bool = False
    building: Build | None = None


# The last step for a kernel whose SPIR-V is there.
Finish: TypeAlias = Callable[[Kernel, Build], None]


def find_glslang(named: Path | None = None) -> str:
    if (found := glslang.find(named)) is None:
        raise Unavailable(f"glslang is missing: run `{glslang.INSTALL}`")
    if found.version is None:
        cure = "correct or remove the setting glslang" if named else f"run `{glslang.INSTALL}`"
        raise Unavailable(f"{found.path} does not run: {cure}")
    return found.path


def features_beyond(tool: str) -> list[Feature]:
    """Those whose shaders this glslang is too old for."""
    version = glslang.at(tool).version or (0, 0)
    return [feature for feature, least in LEAST_GLSLANG.items() if version < least]


def too_old(tool: str, lost: Collection[Feature], *, is_named: bool) -> str:
    """For users, what this glslang costs them and what cures that."""
    loss = "tensor cores are off" if "cooperative_matrix" in lost else "some kernels for tensor cores are off"
    cure = "remove the setting glslang, " * is_named + f"run `{glslang.INSTALL}`, then `vkfuse stop`"
    return f"{loss}, because {glslang.at(tool)} is too old: {cure}"


class Compiler:
    def __init__(self, tool: str, controls: Controls, cache_dir: Path, dump_dir: Path | None = None) -> None:
        self._tool = tool
        self._controls = controls
        self._dump_dir = dump_dir
        if dump_dir is not None:
            try:
                dump_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise Unavailable(f"dump_shaders: {dump_dir} cannot be made: {error.strerror}") from None
        self._identity = f"{os.path.realpath(tool)} {os.stat(tool).st_size}\n"
        self._folder = cache_dir / "kernels"
        self._shaders: weakref.WeakValueDictionary[str, Shader] = weakref.WeakValueDictionary()
        self._builders = Builders()
        self._counting = threading.Lock()
        self.compiled_count = self.loaded_count = 0

    def kernel(self, source: str, bindings: int, constants: tuple[int, ...], is_cooperative: bool = False) -> Kernel:
        """Nothing is compiled until `compile` is called."""
        digest = hashlib.sha256((self._identity + source).encode()).hexdigest()
        shader = self._shaders.setdefault(digest, Shader(digest, source, bindings, is_cooperative))
        return shader.kernels.setdefault(constants, Kernel(shader, constants))

    def start(self, kernels: Iterable[Kernel], finish: Finish) -> list[Build]:
        """The builds of those that are not ready, with the caller counted as waiting for each."""
        builds: list[Build] = []
        for kernel in dict.fromkeys(kernels):
            if not kernel.is_ready:
                if kernel.building is None or kernel.building.done() or kernel.building.is_stopped:
                    kernel.building = Build(functools.partial(self._make_ready, kernel, finish))
                    self._builders.start(kernel.building, len(builds))
                kernel.building.waiter_count += 1
                builds.append(kernel.building)
        return builds

    def compile(self, kernels: Iterable[Kernel], finish: Finish) -> Steps:
        builds = self.start(kernels, finish)
        try:
            yield from map(Wait, builds)
        finally:
            for build in builds:
                build.leave()

    def _make_ready(self, kernel: Kernel, finish: Finish, build: Build) -> None:
        if kernel.is_ready:
            return
        shader = kernel.shader
        self._dump(shader, ".comp", shader.source.encode())  # first, to be there if glslang refuses it
        with shader.lock:
            shader.spirv = shader.spirv or asking_for(self._controls, self._load_or_compile(shader))
        self._dump(shader, ".spv", shader.spirv)
        self._dump(shader, f".{'-'.join(map(str, kernel.constants))}.constants", b"")
        finish(kernel, build)
        kernel.is_ready = True

    def _load_or_compile(self, shader: Shader) -> bytes:
        """The cache holds what glslang made of the text and nothing else, so any device can share it."""
        path = self._folder / f"{shader.digest}.spv"
        if spirv := diskcache.load(path):
            with self._counting:
                self.loaded_count += 1
        else:
            spirv = self._run_glslang(shader)
            diskcache.store(path, spirv)
        return spirv

    def _dump(self, shader: Shader, suffix: str, data: bytes) -> None:
        if self._dump_dir is None:
            return
        try:
            self._dump_dir.mkdir(parents=True, exist_ok=True)
            (self._dump_dir / (shader.digest[:16] + suffix)).write_bytes(data)
        except OSError as error:
            log.warning("a shader could not be dumped in %s: %s", self._dump_dir, error.strerror)

    def _run_glslang(self, shader: Shader) -> bytes:
        # It writes only to a named file. A pipe needs no folder, which could be gone or full. Its messages take stdout.
        target = "vulkan1.3" if shader.is_cooperative else "vulkan1.1"
        command = [self._tool, "--stdin", "-S", "comp", "-V", "--target-env", target, "-o", "/proc/self/fd/2"]
        done = subprocess.run(command, input=shader.source.encode(), capture_output=True, timeout=_TIMEOUT_S)
        _warnings, magic, rest = done.stderr.partition(_SPIRV_MAGIC)
        if done.returncode or not magic:
            raise RuntimeError(f"glslang failed: {(done.stdout + done.stderr).decode(errors='replace')[:2000]}")
        with self._counting:
            self.compiled_count += 1
        return magic + rest

    def close(self) -> None:
        self._builders.close()
