"""Waiting for replies in an asyncio event loop, which reads the link itself while any of its tasks waits."""

import asyncio
import contextlib
import os
import weakref
from typing import TypeVar

from vkfuse._client import lanes
from vkfuse._client.replies import Expected, Replies
from vkfuse._client.waiting import Waits

T = TypeVar("T")


class _Watch:
    """It has its own descriptor, since a loop must not be left with one that is closed and given out again."""

    def __init__(self, loop: asyncio.AbstractEventLoop, replies: Replies) -> None:
        self._loop, self._replies = loop, replies
        self.fd = os.dup(replies.link.fileno())
        self.waiters = 0
        self._is_reading = False
        loop.add_reader(self.fd, self._read)

    def _read(self) -> None:
        self._is_reading = True
        try:
            self._replies.take_in_all()
        finally:
            self._is_reading = False

    def wake(self, future: "asyncio.Future[None]") -> None:
        """On any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            if self._is_reading and asyncio._get_running_loop() is self._loop:  # noqa: SLF001 - it is in `__all__`
                _resolve(future)
            else:
                self._loop.call_soon_threadsafe(_resolve, future)

    def close(self) -> None:
        self._loop.remove_reader(self.fd)
        os.close(self.fd)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


_watches: dict[tuple[asyncio.AbstractEventLoop, Replies], _Watch] = {}
# Each lasts while a task has it or waits for it.
_turns = weakref.WeakValueDictionary[tuple[asyncio.AbstractEventLoop, int], asyncio.Semaphore]()


def _disown() -> None:
    """In a child, which would keep its parent's link open. The loops' own state is still the parent's."""
    while _watches:
        os.close(_watches.popitem()[1].fd)


os.register_at_fork(after_in_child=_disown)


async def _arrival(expected: Expected) -> None:
    loop = asyncio.get_running_loop()
    future, key = loop.create_future(), (loop, expected.replies)
    if (watch := _watches.get(key)) is None:
        try:
            watch = _watches[key] = _Watch(*key)
        except OSError:
            if expected.is_settled:  # another thread has closed the link
                return
            raise

    def wake() -> None:
        watch.wake(future)

    watch.waiters += 1
    expected.wakers.append(wake)
    try:
        if not expected.is_settled:
            await future
    finally:
        expected.wakers.remove(wake)
        watch.waiters -= 1
        if not watch.waiters and _watches.pop(key, None) is not None:
            watch.close()


async def _drive(waits: Waits[T]) -> T:
    try:
        while True:
            if isinstance(awaited := next(waits), float):
                await asyncio.sleep(awaited)
            elif not awaited.is_settled:
                await _arrival(awaited)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def finish_async(waits: Waits[T], at_once: int) -> T:
    """`waiting.finish` for asyncio. Of a loop's tasks that give the same `at_once`, that many go ahead at a time.

    The others queue here at no cost. Further on they would each poll for room, or take a segment of their own.
    """
    if (turns := _turns.get(key := (asyncio.get_running_loop(), at_once))) is None:
        turns = _turns[key] = asyncio.Semaphore(at_once)
    try:
        async with turns:
            return await _drive(waits)
    except asyncio.CancelledError:
        lanes.leave()
        raise
    finally:
        waits.close()
