"""Plugins for the commands to catch out. The `run` fixture installs them in the processes that it starts."""

import os
import signal

import numpy as np

from vkfuse_providers.cpu.provider import CpuProvider
from vkfuse_providers.spec import ProviderInfo, Unavailable, hookimpl


class Skewed(CpuProvider):
    """Every read, or each one of SKEWED_NBYTES bytes, comes back a thousandth too large."""

    name = "skewed"

    def download(self, buffer, start, out):
        yield from super().download(buffer, start, out)
        if int(os.environ.get("SKEWED_NBYTES", len(out.bytes))) == len(out.bytes) and len(out.bytes) % 4 == 0:
            np.frombuffer(out.bytes, np.float32)[:] *= 1.001


class Idle(CpuProvider):
    """Leaves its elementwise work to the CPU."""

    name = "idle"

    def fused_elementwise(self, group):
        raise self._lacks(group)


class Leaky(CpuProvider):
    """Loses a descriptor for each segment that a client leaves."""

    name = "leaky"

    def forget(self, segment):
        os.dup(0)


class Swelling(CpuProvider):
    """Each time that it is asked for its figures, it has taken more of the memory that SWELLING names."""

    name = "swelling"

    def __init__(self):
        super().__init__()
        self._kept = []

    def counters(self):
        self._kept.append(b"x" * (40 << 20 if os.environ["SWELLING"] == "host" else 1))
        return {**super().counters(), "device_bytes": len(self._kept) * (os.environ["SWELLING"] == "device")}


def _absent(_settings, _named):
    raise Unavailable("its card is unplugged")


def _crash(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Doomed(CpuProvider):
    """Starts, and dies of its first upload."""

    name = "doomed"
    upload = _crash


class _Plugin:
    VKFUSE_API_VERSION = 1

    def __init__(self, name, open_provider):
        self._info = ProviderInfo(name, -1, open_provider)

    @hookimpl
    def vkfuse_provider(self):
        return self._info


skewed = _Plugin("skewed", lambda _settings, _named: Skewed())
idle = _Plugin("idle", lambda _settings, _named: Idle())
leaky = _Plugin("leaky", lambda _settings, _named: Leaky())
swelling = _Plugin("swelling", lambda _settings, _named: Swelling())
absent = _Plugin("absent", _absent)
crashing = _Plugin("crashing", _crash)
doomed = _Plugin("doomed", lambda _settings, _named: Doomed())
