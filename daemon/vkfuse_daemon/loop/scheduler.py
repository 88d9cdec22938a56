"""Clients take turns, and the work of all that are ready goes into one submission.

A client that has filled a submission and wants more is heavy. Others go first, and their work is submitted without
its own; it has the next submission. Nor may it fill one that cannot start yet, which others would have to sit out.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeAlias

from vkfuse_daemon.state.client import Client
from vkfuse_providers.spec import Awaited, Latch, PluginError, Provider, Stoppable

# What a client's steps yield when its queue is empty.
IDLE = "idle"
ClientSteps: TypeAlias = Generator[Awaited | str | None, None, None]

_TURN_S = 0.001


def _refusal(yielded: object) -> Future[Any]:
    """Most likely a plugin's task has returned an array, whose rows are being taken for steps."""
    failed: Future[Any] = Future()
    rule = "a task writes to its outputs, and yields only None, a Future or a Latch"
    failed.set_exception(PluginError(f"a plugin's steps gave a {type(yielded).__name__}: {rule}"))
    return failed


class _Job:
    """One client's place in the scheduler."""

    def __init__(self, client: Client, steps: ClientSteps, scheduler: "Scheduler") -> None:
        self.client = client
        self.steps = steps
        self.is_idle = True
        self.is_cancelled = self.is_drained = False
        # When its last turn ended, and when it could have had the next.
        self.left_at = self.ready_at = 0.0
        # Set while another thread works for the job.
        self.future: Future[Any] | None = None
        self._scheduler = scheduler

    def stop_if_cancelled(self) -> None:
        if self.is_cancelled and isinstance(self.future, Stoppable) and not self.client.uninterruptible.depth:
            self.future.stop()

    def resume(self, _done: object) -> None:
        self.ready_at, ready = time.monotonic(), self._scheduler.ready
        # First in line if that is fair: it most likely has only a reply to send, and its client can then get on.
        (ready.append if self._scheduler.is_crowded else ready.appendleft)(self)
        if threading.get_ident() != self._scheduler.thread:
            os.eventfd_write(self._scheduler.wakeup_fd, 1)


class Scheduler:
    """`serve` gives the endless steps that work through a client's queue. `drop` follows a departed client's last."""

    def __init__(
        self, device: Provider[Any], serve: Callable[[Client], ClientSteps], drop: Callable[[Client], None]
    ) -> None:
        self._device = device
        self._serve = serve
        self._drop = drop
        self._jobs: dict[Client, _Job] = {}
        self._busy_count = 0
        self._threaded: set[_Job] = set()
        self._submit_by: float | None = None
        self._submit_after = 0.0
        self.ready: deque[_Job] = deque()
        self._heavy: deque[_Job] = deque()
        # Submissions since a heavy client last had a turn, and whether one has had a turn in the next.
        self._passed_over = 0
        self._has_heavy_work = False
        # Whether the last submission had no room for all who were ready.
        self.is_crowded = False
        self.thread = threading.get_ident()
        # Readable when a job was made ready by another thread.
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.is_idle = True

    def notice(self, client: Client) -> _Job:
        """The client has new requests."""
        job = self._jobs.get(client)
        if job is None:
            job = self._jobs[client] = _Job(client, self._serve(client), self)
        if job.is_idle:
            job.is_idle = self.is_idle = False
            self._busy_count += 1
            job.ready_at = time.monotonic()
            self.ready.append(job)
        return job

    def cancel(self, client: Client) -> None:
        # A job that waits on a thread ends only after it: the thread may still be writing to the job's buffers.
        client.requests.clear()
        (job := self.notice(client)).is_cancelled = True
        job.stop_if_cancelled()

    def advance(self, more_may_come: Callable[[], object]) -> float | None:
        """Give each ready client a turn, then submit unless it pays to take in more work first.

        Returns how long the event loop may sleep, where None is until something happens.
        """
        device, ready, heavy = self._device, self.ready, self._heavy
        sleep_s = device.collect()
        if heavy and self._passed_over > 1:
            self._heavy_turns()
        for _ in range(len(ready)):
            if device.is_full:
                break
            self._turn(ready.popleft(), ready)
            if self._submit_by is None:
                self._submit_by = time.monotonic() + device.gather_s if device.has_work else None
            elif time.monotonic() > self._submit_by and device.has_work and not self._threaded:
                break
        if heavy and not device.is_backed_up and (self._passed_over or self._has_heavy_work or not device.has_work):
            self._heavy_turns()
        if device.has_work:
            now = time.monotonic()
            more_is_near = ready or (heavy and self._has_heavy_work)
            if self._threaded and now < self._submit_after:
                sleep_s = min(self._submit_after - now, sleep_s if sleep_s is not None else 1)
            elif device.is_full or now > (self._submit_by or 0) or not (more_is_near or more_may_come()):
                self._passed_over = self._passed_over + 1 if heavy and not self._has_heavy_work else 0
                self.is_crowded = device.is_full and bool(ready)
                self._submit_by, self._has_heavy_work, sleep_s = None, False, 0
                device.submit()
                # A blocking submission holds the GIL, so threads that compile or compute get as long before the next.
                self._submit_after = 2 * time.monotonic() - now
            else:
                sleep_s = 0
        elif heavy and not (device.is_backed_up or device.is_full):
            sleep_s = 0
        self.is_idle = sleep_s is None and not self._busy_count
        return 0 if ready and not device.is_full else sleep_s

    def _heavy_turns(self) -> None:
        device, heavy = self._device, self._heavy
        for _ in range(len(heavy)):
            if device.is_full:
                break
            self._turn(heavy.popleft(), heavy)
            self._passed_over, self._has_heavy_work = 0, True
        if self._submit_by is None and device.has_work:
            self._submit_by = time.monotonic() + device.gather_s

    def _turn(self, job: _Job, queue: deque[_Job]) -> None:
        client, error, now = job.client, None, time.monotonic()
        if job.future is not None:
            error, job.future = job.future.exception(), None
            self._threaded.remove(job)
            client.active_s += job.ready_at - job.left_at
            client.threaded_at = None
        client.clock_origin = now - client.active_s
        if job.is_cancelled and not client.uninterruptible.depth:
            self._end(job)
            return
        client.queued_s += now - job.ready_at
        deadline = now + _TURN_S
        awaited = next(job.steps) if error is None else job.steps.throw(error)
        while awaited is None and not (job.is_cancelled or self._device.is_full or time.monotonic() > deadline):
            awaited = next(job.steps)
        job.left_at = job.ready_at = now = time.monotonic()
        client.active_s = now - client.clock_origin
        if awaited is None:
            (self._heavy if self._device.is_full else queue).append(job)
        elif isinstance(awaited, Latch):
            awaited.add_done_callback(job.resume)
        elif awaited is not IDLE:
            job.future, client.threaded_at = awaited if isinstance(awaited, Future) else _refusal(awaited), now
            self._threaded.add(job)
            job.future.add_done_callback(job.resume)
            job.stop_if_cancelled()
        elif job.is_cancelled:
            self.ready.append(job)
        else:
            job.is_idle = True
            self._busy_count -= 1

    def _end(self, job: _Job) -> None:
        if not job.is_drained and (running := self._device.finish()) is not None:
            # A download to the departed client must not find its memory already in use by another.
            job.is_drained = True
            running.add_done_callback(job.resume)
            return
        del self._jobs[job.client]
        self._busy_count -= 1
        job.steps.close()
        self._drop(job.client)
        # A finished future may keep the job, but must not keep the client's memory mapped. In Python 3.12, even a
        # closed generator can hold on to its variables.
        del job.client, job.steps
