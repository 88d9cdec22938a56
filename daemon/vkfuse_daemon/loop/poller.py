"""The descriptors that the event loop waits for. A look costs the same however many there are."""

import select
from collections.abc import Callable

# epoll counts whole milliseconds.
_FINE_S = 0.002
# How many times a look is repeated while it finds something, since a handler takes in one message.
_MAX_LOOKS = 32
_MAX_EVENTS = 256


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._handlers[fd] = handler
        self._epoll.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        del self._handlers[fd]
        self._epoll.unregister(fd)

    def has_events(self) -> bool:
        return bool(self._epoll.poll(0, 1))

    def poll(self, timeout_s: float) -> None:
        """Runs the handlers of what is ready, or becomes so within the timeout."""
        poll, handlers = self._epoll.poll, self._handlers
        if 0 < timeout_s < _FINE_S:
            select.select([self._epoll], [], [], timeout_s)
            timeout_s = 0
        events, taken = poll(timeout_s, _MAX_EVENTS), 0
        for _ in range(_MAX_LOOKS):
            for fd, _ in events:
                if fd in handlers:
                    handlers[fd]()
            if not events or (taken := taken + len(events)) >= _MAX_EVENTS or not (events := poll(0, _MAX_EVENTS)):
                return
