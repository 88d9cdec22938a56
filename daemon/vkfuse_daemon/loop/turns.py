"""A queue in which clients take turns, and each client's lanes share its turns. For the loop's thread only."""

from collections import deque
from typing import Generic, TypeVar

from vkfuse_daemon.state.client import Client

T = TypeVar("T")


class Turns(Generic[T]):
    def __init__(self) -> None:
        # Those that have something waiting, in their order.
        self.clients: deque[Client] = deque()
        self.count = 0
        self._waiting: dict[Client, deque[T]] = {}

    def add(self, client: Client, item: T, *, is_first: bool = False) -> None:
        """A client that is already waiting keeps its place, so many lanes cannot bring it to the front each time."""
        if (own := self._waiting.get(client)) is None:
            own = self._waiting[client] = deque()
            (self.clients.appendleft if is_first else self.clients.append)(client)
        (own.appendleft if is_first else own.append)(item)
        self.count += 1

    def take(self) -> T:
        own = self._waiting[client := self.clients.popleft()]
        item = own.popleft()
        if own:
            self.clients.append(client)
        else:
            del self._waiting[client]
        self.count -= 1
        return item
