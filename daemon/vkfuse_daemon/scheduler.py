"""Clients take turns, and the work of all that are ready goes into one submission."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from vkfuse_daemon.client import Client
from vkfuse_providers.spec import Provider, Steps

_TURN_S = 0.001
# How long work may wait for more to join its submission.
_GATHER_S = 0.010


@dataclass(eq=False)
class _Job:
    client: Client
    steps: Steps
    awaited: Future[Any] | None = None
    is_cancelled: bool = False
    is_drained: bool = False


class Scheduler:
    """`serve` gives the steps that empty a client's queue. `drop` is called once a departed client's work has ended."""

    def __init__(self, device: Provider[Any], serve: Callable[[Client], Steps], drop: Callable[[Client], None]) -> None:
        self._device = device
        self._serve = serve
        self._drop = drop
        self._jobs: dict[Client, _Job] = {}
        self._ready: deque[_Job] = deque()
        self._thread = threading.get_ident()
        self._gathering_since: float | None = None
        self._submit_after = 0.0
        self._collect_in_s: float | None = None
        # Readable when a job was made ready by another thread.
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def notice(self, client: Client) -> None:
        """The client has new requests."""
        if client not in self._jobs:
            job = self._jobs[client] = _Job(client, self._serve(client))
            self._ready.append(job)

    def cancel(self, client: Client) -> None:
        # A job that waits on a thread ends only after it: the thread may still be writing to the job's buffers.
        client.requests.clear()
        self.notice(client)
        self._jobs[client].is_cancelled = True

    @property
    def is_idle(self) -> bool:
        return not self._jobs and not self._device.has_work and self._collect_in_s is None

    def timeout_s(self) -> float | None:
        """How long the event loop may sleep. None is until something happens."""
        if self._ready and not self._device.is_full:
            return 0
        if not self._device.has_work:
            return self._collect_in_s
        return self._pause_s() if self._collect_in_s is None else min(self._pause_s(), self._collect_in_s)

    def _pause_s(self) -> float:
        # A submission through kp holds the GIL, so threads that compile or compute get as long again between two.
        left_s = self._submit_after - time.monotonic()
        if left_s > 0 and any(job.awaited is not None and job.awaited.running() for job in self._jobs.values()):
            return left_s
        return 0

    def advance(self, *, more_may_come: bool) -> None:
        """Give each ready client one turn, then submit unless it pays to look for more work first."""
        device = self._device
        self._collect_in_s = device.collect()
        for _ in range(len(self._ready)):
            if device.is_full:
                break
            self._turn(self._ready.popleft())
        if not device.has_work:
            return
        now = time.monotonic()
        if self._gathering_since is None:
            self._gathering_since = now
        gathering = (more_may_come or self._ready) and not device.is_full and now - self._gathering_since < _GATHER_S
        if gathering or self._pause_s():
            return
        self._gathering_since = None
        device.submit()
        self._submit_after = 2 * time.monotonic() - now
        self._collect_in_s = device.collect()

    def _turn(self, job: _Job) -> None:
        deadline = time.monotonic() + _TURN_S
        awaited, job.awaited = job.awaited, None
        error = None if awaited is None else awaited.exception()
        try:
            while not job.is_cancelled:
                job.awaited = job.steps.send(None) if error is None else job.steps.throw(error)
                error = None
                if job.awaited is not None:
                    job.awaited.add_done_callback(lambda _: self._wake(job))
                    return
                if self._device.is_full or time.monotonic() > deadline:
                    self._ready.append(job)
                    return
        except StopIteration:
            pass
        if not job.is_cancelled:
            del self._jobs[job.client]
        elif not job.is_drained and (running := self._device.finish()) is not None:
            # A download to the departed client must not find its memory already in use by another.
            job.is_drained = True
            running.add_done_callback(lambda _: self._wake(job))
        else:
            del self._jobs[job.client]
            job.steps.close()
            self._drop(job.client)

    def _wake(self, job: _Job) -> None:
        self._ready.append(job)
        if threading.get_ident() != self._thread:
            os.eventfd_write(self.wakeup_fd, 1)
