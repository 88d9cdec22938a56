"""Ways for clients' steps to wait for each other."""

from collections import deque
from collections.abc import Generator, Hashable, Iterable
from typing import TypeAlias, TypeVar

from vkfuse_providers.spec import Awaited, Latch

T = TypeVar("T")
# Steps that end in a value.
Work: TypeAlias = Generator[Awaited | None, None, T]


class Gates:
    """Lets work with the same key through one at a time, in the order of arrival."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Latch] = {}

    def through(self, key: Hashable, work: Work[T]) -> Work[T]:
        before = self._last.get(key)
        mine = self._last[key] = Latch()
        try:
            if before is not None:
                yield before
            return (yield from work)
        finally:
            if self._last[key] is mine:
                del self._last[key]
            mine.open()


def side_by_side(works: Iterable[Work[None]]) -> Work[None]:
    """Each hands over its work before any waits for the device, so they share submissions.

    All run to their end before the first error is raised.
    """
    errors = []
    queue: deque[tuple[Work[None], Awaited | None]] = deque((work, None) for work in works)
    while queue:
        work, awaited = queue.popleft()
        failure = None
        if awaited is not None and not (isinstance(awaited, Latch) and awaited.done()):
            try:
                yield awaited
            except Exception as error:  # noqa: BLE001 - it belongs to the work that waited
                failure = error
        try:
            awaited = next(work) if failure is None else work.throw(failure)
            while awaited is None:
                yield None
                awaited = next(work)
        except StopIteration:
            pass
        except Exception as error:  # noqa: BLE001
            errors.append(error)
        else:
            queue.append((work, awaited))
    if errors:
        raise errors[0]
