"""The life of a worker process: it runs one group after another for the daemon, until it is killed."""

import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from vkfuse_plan.wire.messages import Failure
from vkfuse_providers.cpu.memory import Bytes, aligned
from vkfuse_providers.cpu.provider import CpuProvider
from vkfuse_providers.cpu.running.placement import InWorker
from vkfuse_providers.helper_process import Channel
from vkfuse_providers.spec import Task
from vkfuse_settings import system_calls
from vkfuse_settings.processes import end_with


class _Runner:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._provider = CpuProvider(channel.receive(), InWorker().place)
        self._prepared = functools.lru_cache(64)(self._prepare)

    def _prepare(self, recipe: bytes) -> tuple[Task[Bytes], list[int]]:
        prepare, group = pickle.loads(recipe)
        return prepare(self._provider, group), [slot.nbytes for slot in group.results()]

    def _results(self, recipe: bytes, inputs: Sequence[Bytes], scalars: Sequence[bytes]) -> list[Bytes]:
        task, sizes = self._prepared(recipe)
        for awaited in task(inputs, outputs := list(map(aligned, sizes)), scalars):
            if isinstance(awaited, Future):
                awaited.result()
        return outputs

    def run_next(self) -> None:
        recipe, sizes, scalars = self._channel.receive()
        for buffer in (inputs := list(map(aligned, sizes))):
            self._channel.read_into(buffer.data)
        try:
            outputs = self._results(recipe, inputs, scalars)
        except Exception as error:  # noqa: BLE001 - it is the request's failure
            self._channel.send((Failure.of(error), traceback.format_exc()))
        else:
            self._channel.send((None, ""))
            for buffer in outputs:
                self._channel.write(buffer.data)


def main(fd: int, daemon_pid: str) -> None:
    system_calls.name_process("vkfuse-worker")
    if not end_with(int(daemon_pid)):
        return
    faulthandler.enable()
    # A signal to the whole group or unit is for the daemon, which finishes the work that it has accepted.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # If the machine runs out of memory all the same, the kernel is to kill this and not the daemon.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # A program that a plugin starts must not keep the socket open after a crash.
    os.set_inheritable(fd, False)
    with contextlib.suppress(ConnectionError):
        runner = _Runner(channel := Channel(socket.socket(fileno=fd)))
        channel.send(True)
        while True:
            runner.run_next()
