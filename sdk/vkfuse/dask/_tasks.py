"""Running a worker's tasks: each ends with its result evaluated, and goes round again if the daemon let it down."""

import asyncio
import logging
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import dask
from dask.typing import Key
from distributed import Reschedule, Status, Worker
from distributed.worker_state_machine import ExecuteFailureEvent, RescheduleEvent, StateMachineEvent

from vkfuse._array import Array
from vkfuse._core import runs
from vkfuse._core.runs import settle
from vkfuse._functions.control import sync
from vkfuse._sharing.by_value import parked, parked_values
from vkfuse.dask._chunks import LOST, Chunks
from vkfuse.dask._results import converted, leaves_of, needs_daemon
from vkfuse_plan.errors import ArrayLost, DaemonLost, Error, OutOfMemory, drop_frames

log = logging.getLogger("vkfuse.dask")


def _wait(arrays: list[Array]) -> None:
    if arrays := list(filter(needs_daemon, arrays)):
        runs.wait([each.node for each in arrays])
        for each in arrays:
            settle(each)


def _own(x: Array) -> Array:
    """A view would keep all of its base resident, beyond what Dask knows of."""
    return x if x.alias is None and type(x) is Array else x.copy()


def _has_parked(value: object) -> bool:
    return any(parked_values(each) is not None for each in leaves_of(value))


def _is_readable(value: object) -> bool:
    try:
        _wait(leaves_of(value))
    except LOST:
        return False
    return True


class _Attempt:
    """Stands in for a task's `run_spec`, and so runs on its thread and within its measured time."""

    is_coro = False

    def __init__(self, task: Callable[[dict[Key, object]], object]) -> None:
        self.task = task
        # Dependencies that were parked, and that the task has taken into the daemon.
        self.uploaded: dict[Key, object] = {}
        self.setback: Error | None = None

    def __repr__(self) -> str:
        return repr(self.task)

    def _run(self, data: dict[Key, object]) -> object:
        # An upload that fails takes the values with it, so the task gets arrays of its own for them.
        fresh = {
            key: converted(lambda x: x if needs_daemon(x) else parked(x), value)
            for key, value in data.items()
            if _has_parked(value)
        }
        result = self.task(data | fresh)
        if any(result is each for each in data.values()):  # Dask's graphs are full of aliases
            return result
        result = converted(_own, result)
        _wait(leaves_of(result))
        uploaded = {key: value for key, value in fresh.items() if not _has_parked(value)}
        _wait([each for value in uploaded.values() for each in leaves_of(value)])
        self.uploaded = uploaded
        return result

    def __call__(self, data: dict[Key, object]) -> object:
        try:
            return self._run(data)
        except Exception as error:
            causes = error, error.__cause__  # Dask's rechunking wraps what its tasks raise
            self.setback = next((each for each in causes if isinstance(each, (*LOST, OutOfMemory))), None)
            if self.setback is None:
                traceback.clear_frames(error.__traceback__)  # Dask keeps them in a cycle, and with them their arrays
                raise
            drop_frames(self.setback, "In the task")  # their arrays are to make room
        raise Reschedule


class Tasks:
    def __init__(self, worker: Worker, chunks: Chunks) -> None:
        self._worker = worker
        self._chunks = chunks
        self._execute = worker.execute
        # For each task, the setbacks that nothing but the task itself explains.
        self._failures: Counter[Key] = Counter()
        self._allowed_failures: int = dask.config.get("distributed.scheduler.allowed-failures")
        self._retiring: asyncio.Task[Any] | None = None

    async def execute(self, key: Key, *, stimulus_id: str) -> StateMachineEvent:
        task, store = self._worker.state.tasks.get(key), self._chunks.store
        if task is None or any(each.key not in store for each in task.dependencies):  # lost since it became ready
            return RescheduleEvent(key=key, stimulus_id=stimulus_id)
        spec: Any = task.run_spec
        if spec.is_coro or (task.annotations or {}).get("executor", "default") != "default":
            return await self._execute(key, stimulus_id=stimulus_id)
        run_id, needed, attempt = task.run_id, [each.key for each in task.dependencies], _Attempt(spec)
        task.run_spec = attempt  # type: ignore[assignment]
        self._chunks.running.add(ended := asyncio.get_running_loop().create_future())
        try:
            event = await self._execute(key, stimulus_id=stimulus_id)
        finally:
            self._chunks.running.remove(ended)
            ended.set_result(attempt.setback is None)
            if task.run_spec is attempt:  # type: ignore[comparison-overlap]
                task.run_spec = spec
        store.update({each: value for each, value in attempt.uploaded.items() if each in store.host})
        if attempt.setback is not None:
            try:
                await self._recover(key, needed, attempt.setback)
                return event
            except Exception as error:  # noqa: BLE001 - Dask waits for ever on a task without an event
                event = ExecuteFailureEvent.from_exception(error, key=key, run_id=run_id, stimulus_id=stimulus_id)
        del self._failures[key]
        return event

    async def _recover(self, key: Key, needed: list[Key], setback: Error) -> None:
        """Clear the way for another attempt, or raise."""
        if isinstance(setback, OutOfMemory):
            is_explained = await self._chunks.make_room()
        else:
            await self._chunks.give_up_lost()
            if not await self._reconnect():
                return
            await self._give_up_unreadable(needed)
            is_explained = isinstance(setback, ArrayLost) and any(each not in self._chunks.store for each in needed)
        self._failures[key] += not is_explained
        if self._failures[key] > self._allowed_failures:
            setback.add_note(f"task {key!r} was tried {self._failures[key]} times on {self._worker.address}")
            raise setback

    async def _give_up_unreadable(self, keys: list[Key]) -> None:
        """A chunk whose ticket outlived its daemon is lost too, but only the new daemon can tell."""
        resident = self._chunks.store.resident
        for key in keys:
            if (value := resident.get(key)) is not None and not await asyncio.to_thread(_is_readable, value):
                self._chunks.give_up({key: value})

    async def _reconnect(self) -> bool:
        """Whether the daemon came back. If not the worker retires, or raises where no other could take over."""
        if self._worker.status == Status.closing_gracefully:
            return False
        try:
            await asyncio.to_thread(sync)
        except Error as error:
            if self._chunks.daemon() is not None and isinstance(error, DaemonLost):  # lost again, and restarting
                return True
            if not await self._chunks.any_daemon_runs():
                raise
            if self._retiring is None:
                log.error("%s retires: %s", self._worker.address, error)
                self._retiring = asyncio.create_task(self._worker.close_gracefully(restart=False, reason="no-daemon"))
            return False
        return True
