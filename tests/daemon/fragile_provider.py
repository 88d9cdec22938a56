"""A provider that fails on demand: an upload of 16 bytes may spell a fault, and a file may hold one for the start."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vkfuse_providers.cpu.provider import CpuProvider
from vkfuse_providers.spec import DeviceLost, Latch, ProviderInfo, Unavailable, hookimpl

VKFUSE_API_VERSION = 1


class Fragile(CpuProvider):
    name = "fragile"
    _stuck = None

    def upload(self, buffer, start, data):
        match bytes(data.bytes[:16]).split():
            case [b"segfault"]:
                ctypes.string_at(0)
            case [b"lose", b"device"]:
                raise DeviceLost("the card fell out")
            case [b"hold", b"gil"]:
                ctypes.PyDLL(None).sleep(1000)
            case [b"hang", b"device"]:
                self._stuck = Latch()
            case [b"work", seconds]:
                yield ThreadPoolExecutor(1).submit(time.sleep, float(seconds))
            case [b"raise"]:
                raise RuntimeError("no upload today")
        yield from super().upload(buffer, start, data)

    def fused_reduction(self, group):
        raise RuntimeError("no preparing today\n<0>forged\x1b[2J")

    def matmul_epilogue(self, group):
        return lambda *_: [ThreadPoolExecutor(1).submit(getattr, 1, "nonesuch")]

    def download(self, buffer, start, out):
        if len(out.bytes) == 13:
            raise RuntimeError("no download today")
        return super().download(buffer, start, out)

    def finish(self):
        return self._stuck


def _open(_settings, _named):
    provider, file = Fragile(), Path(os.environ["FRAGILE_START"])
    match file.read_text():
        case "refuse" | "refuse once" as fault:
            file.write_text("" if fault == "refuse once" else fault)
            raise Unavailable("its card is unplugged")
        case "move":
            provider.device = "a pocket calculator"
        case "dawdle":
            file.write_text(str(os.getpid()))
            time.sleep(1000)
    return provider


@hookimpl
def vkfuse_provider():
    return ProviderInfo("fragile", -1, _open)
