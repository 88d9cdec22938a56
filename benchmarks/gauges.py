"""The memory that a team of processes takes: a GPU's, which CUDA counts over all processes, or else the host's."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import vkfuse as vf
from benchmarks.cases import NotMeasured, on_provider
from benchmarks.peers import Peer
from vkfuse._client.greeting import ask_daemon
from vkfuse_daemon.private import private_daemon
from vkfuse_settings import load_settings


def _host_nbytes(pids: Sequence[int]) -> int:
    """Pages that processes share count once."""
    texts = (Path(f"/proc/{pid}/smaps").read_text(errors="replace") for pid in pids)
    return 1024 * sum(int(kib) for text in texts for kib in re.findall(r"^Pss: +(\d+)", text, re.MULTILINE))


class Gauge:
    def __init__(self, peers: Sequence[Peer]) -> None:
        self._gpu = next((peer for peer in peers if peer.name == "torch" and peer.device.startswith("cuda")), None)
        self.is_gpu = self._gpu is not None
        self.name = f"{'GPU' if self.is_gpu else 'host'} memory"

    def nbytes(self, pids: Sequence[int]) -> int:
        if self._gpu is None:
            return _host_nbytes(pids)
        free, total = self._gpu.module.cuda.mem_get_info(self._gpu.device)
        return int(total - free)

    @contextlib.contextmanager
    def watching(self, provider: str | None) -> Iterator[Callable[[Sequence[int]], int]]:
        """Gives what some workers have added. With a `provider` they get a daemon of their own, which counts too."""
        settings = load_settings({})

        def used(pids: Sequence[int]) -> int:
            """Without what the other rows' daemon holds, which may give its pools and models back meanwhile."""
            others = ask_daemon(settings) if self.is_gpu else None
            return self.nbytes(pids) - (0 if others is None else int(others["device_bytes"]))

        before, pids = used([]), list[int]()

        def added(workers: Sequence[int]) -> int:
            if (nbytes := used([*pids, *workers]) - before) <= 0:
                raise NotMeasured(f"the memory in use changed by {nbytes} bytes: something else uses the device")
            return nbytes

        with contextlib.ExitStack() as stack:
            if provider is not None:
                pids.append(stack.enter_context(private_daemon(provider)).pid)
                pids.append(vf.stats()["pid"])
                stack.enter_context(on_provider())
            yield added
