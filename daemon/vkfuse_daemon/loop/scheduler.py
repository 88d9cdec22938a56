"""Clients take turns, each with its next lane, and the work of all that are ready goes into one submission.

A lane that has filled a submission and wants more is heavy. Others go first, and their work is submitted without
its own; it has the next submission. Nor may it fill one that cannot start yet, which others would have to sit out.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeAlias

from vkfuse_daemon.loop.turns import Turns
from vkfuse_daemon.state.lane import Lane
from vkfuse_providers.spec import Awaited, Latch, PluginError, Provider, Stoppable

# What a lane's steps yield when its queue is empty.
IDLE = "idle"
_OVER = "over"
LaneSteps: TypeAlias = Generator[Awaited | str | None, None, None]

_TURN_S = 0.001
# How long after others last had to go ahead of a heavy lane the device is still told to keep submissions short.
_CONTENTION_S = 1.0


def _refusal(yielded: object) -> Future[Any]:
    """Most likely a plugin's task has returned an array, whose rows are being taken for steps."""
    failed: Future[Any] = Future()
    rule = "a task writes to its outputs, and yields only None, a Future or a Latch"
    failed.set_exception(PluginError(f"a plugin's steps gave a {type(yielded).__name__}: {rule}"))
    return failed


class _Job:
    """One lane's place in the scheduler."""

    def __init__(self, lane: Lane, steps: LaneSteps, scheduler: "Scheduler") -> None:
        self.lane = lane
        self.steps = steps
        self.is_idle = True
        self.is_cancelled = self.is_drained = False
        # When its last turn ended, and when it could have had the next.
        self.left_at = self.ready_at = 0.0
        # Set while another thread works for the job.
        self.future: Future[Any] | None = None
        self._scheduler = scheduler

    def stop_if_cancelled(self) -> None:
        if self.is_cancelled and isinstance(self.future, Stoppable) and not self.lane.uninterruptible.depth:
            self.future.stop()

    def resume(self, _done: object) -> None:
        self.ready_at, scheduler = time.monotonic(), self._scheduler
        if threading.get_ident() != scheduler.thread:
            scheduler.woken.append(self)
            os.eventfd_write(scheduler.wakeup_fd, 1)
        elif self.lane.is_answering and not self.lane.client.requests:
            scheduler.answering.append(self)
        else:
            # First in line if that is fair: it most likely has little left to do, and its client can then get on.
            scheduler.ready.add(self.lane.client, self, is_first=not scheduler.is_crowded)


class Scheduler:
    """`drop` follows a lane's last step."""

    def __init__(self, device: Provider[Any], drop: Callable[[Lane], None]) -> None:
        self._device = device
        self._drop = drop
        self._jobs: dict[Lane, _Job] = {}
        self._busy_count = 0
        self._threaded: set[_Job] = set()
        # Since when the device has had work that is not submitted.
        self._work_since: float | None = None
        self._submit_after = 0.0
        self._contended_until = math.inf
        self.ready, self._heavy = Turns[_Job](), Turns[_Job]()
        # Those that another thread has made ready.
        self.woken: deque[_Job] = deque()
        # Those that have only a reply left to send. They need no room in a submission, and so do not queue.
        self.answering: deque[_Job] = deque()
        # Submissions since a heavy client last had a turn, and whether one has had a turn in the next.
        self._passed_over = 0
        self._has_heavy_work = False
        # Whether work is waiting for the running submission to end.
        self._is_held = False
        # Whether the last submission had no room for all who were ready.
        self.is_crowded = False
        self.thread = threading.get_ident()
        # Readable when a job was made ready by another thread.
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.is_idle = True

    @property
    def has_time_to_spare(self) -> bool:
        """Whether no lane can go on, and the device has been given all its work."""
        return not (self.ready.count or self._heavy.count or self.answering or self._device.has_work)

    def add(self, lane: Lane, steps: LaneSteps) -> None:
        self._jobs[lane] = _Job(lane, steps, self)

    def notice(self, lane: Lane) -> _Job:
        """The lane has new work."""
        job = self._jobs[lane]
        if job.is_idle:
            job.is_idle = self.is_idle = False
            self._busy_count += 1
            job.ready_at = time.monotonic()
            self.ready.add(lane.client, job)
        return job

    def cancel(self, lane: Lane) -> None:
        # A job that waits on a thread ends only after it: the thread may still be writing to the job's buffers.
        (job := self.notice(lane)).is_cancelled = True
        job.stop_if_cancelled()

    def advance(self, more_may_come: Callable[[], object]) -> float | None:
        """Give each ready client a turn, then submit unless it pays to take in more work first.

        Further lanes get one only while the round is short, since no new request is heard until it ends.
        Returns how long the event loop may sleep, where None is until something happens.
        """
        device, ready, heavy = self._device, self.ready, self._heavy.clients
        while self.woken:
            job = self.woken.popleft()
            ready.add(job.lane.client, job, is_first=not self.is_crowded)
        sleep_s = device.collect()
        if self._is_held and sleep_s is None and device.has_work:  # before the replies, so that the device goes on
            sleep_s = self._submit(time.monotonic())
        while self.answering:
            self._turn(self.answering.popleft(), ready)
        if heavy and self._passed_over > 1:
            self._heavy_turns()
        client_count, end = len(ready.clients), 0.0
        for taken in range(ready.count):
            if device.is_full or (taken >= client_count and time.monotonic() > end):
                break
            now = self._turn(ready.take(), ready)
            end = end or now + _TURN_S
            if (since := self._work_since) is None:
                self._work_since = now if device.has_work else None
            elif not (self._is_held or self._threaded) and now > since + device.gather_s and device.has_work:
                break
        if heavy and not device.is_backed_up and (self._passed_over or self._has_heavy_work or not device.has_work):
            self._heavy_turns()
        self._is_held = False
        if device.has_work:
            now = time.monotonic()
            self._work_since = self._work_since or now
            more_is_near = ready.count or (heavy and self._has_heavy_work)
            if self._threaded and now < self._submit_after:
                sleep_s = min(self._submit_after - now, sleep_s if sleep_s is not None else 1)
            elif sleep_s is not None and device.gathers_while_busy and not (device.is_full or heavy):
                self._is_held = True
            elif device.is_full or now > self._work_since + device.gather_s or not (more_is_near or more_may_come()):
                sleep_s = self._submit(now)
            else:
                sleep_s = 0
        elif heavy and not (device.is_backed_up or device.is_full):
            sleep_s = 0
        self.is_idle = sleep_s is None and not self._busy_count
        return 0 if self.answering or (ready.count and not device.is_full) else sleep_s

    def _submit(self, now: float) -> float:
        """Returns how long the event loop may sleep."""
        device, goes_ahead = self._device, self._heavy.count and not self._has_heavy_work
        if goes_ahead or now > self._contended_until:
            self._contended_until = now + _CONTENTION_S if goes_ahead else math.inf
            device.note_contention(bool(goes_ahead))
        self._passed_over = self._passed_over + 1 if goes_ahead else 0
        self.is_crowded = device.is_full and bool(self.ready.count)
        self._work_since, self._has_heavy_work, self._is_held = None, False, False
        device.submit()
        # A blocking submission holds the GIL, so threads that compile or compute get as long before the next.
        self._submit_after = 2 * time.monotonic() - now
        return 0

    def _heavy_turns(self) -> None:
        device, heavy = self._device, self._heavy
        for _ in range(len(heavy.clients)):
            if device.is_full:
                break
            self._turn(heavy.take(), heavy)
            self._passed_over, self._has_heavy_work = 0, True

    def _turn(self, job: _Job, queue: Turns[_Job]) -> float:
        """Returns when it ended."""
        lane, error, now = job.lane, None, time.monotonic()
        if job.future is not None:
            error, job.future = job.future.exception(), None
            self._threaded.remove(job)
            lane.active_s += job.ready_at - job.left_at
            lane.threaded_at = None
        lane.clock_origin = now - lane.active_s
        if job.is_cancelled and not lane.uninterruptible.depth:
            self._end(job)
            return now
        lane.queued_s += now - job.ready_at
        deadline = now + _TURN_S
        try:
            awaited = next(job.steps) if error is None else job.steps.throw(error)
            while awaited is None and not (job.is_cancelled or self._device.is_full or time.monotonic() > deadline):
                awaited = next(job.steps)
        except StopIteration:
            awaited = _OVER
        job.left_at = job.ready_at = now = time.monotonic()
        lane.active_s = now - lane.clock_origin
        if awaited is IDLE and not job.is_cancelled:
            job.is_idle = True
            self._busy_count -= 1
        elif awaited is None:
            (self._heavy if self._device.is_full else queue).add(lane.client, job)
        elif isinstance(awaited, Latch):
            awaited.add_done_callback(job.resume)
        elif awaited is _OVER and not job.is_cancelled:
            self._remove(job)
        elif awaited is not IDLE and awaited is not _OVER:
            job.future, lane.threaded_at = awaited if isinstance(awaited, Future) else _refusal(awaited), now
            self._threaded.add(job)
            job.future.add_done_callback(job.resume)
            job.stop_if_cancelled()
        else:  # it has been cancelled
            self.ready.add(lane.client, job)
        return now

    def _end(self, job: _Job) -> None:
        if not job.is_drained and (running := self._device.finish()) is not None:
            # A download to the departed client must not find its memory already in use by another.
            job.is_drained = True
            running.add_done_callback(job.resume)
        else:
            self._remove(job)

    def _remove(self, job: _Job) -> None:
        del self._jobs[job.lane]
        self._busy_count -= 1
        job.steps.close()
        self._drop(job.lane)
        # A finished future may keep the job, but must not keep the client's memory mapped. In Python 3.12, even a
        # closed generator can hold on to its variables.
        del job.lane, job.steps
