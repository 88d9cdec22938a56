"""A line of one client's commands that run in order. It is what takes turns, waits, and pins arrays."""

import time
from typing import TypeAlias

from vkfuse_daemon.state.client import Client, Times
from vkfuse_plan.wire.messages import Answer

# A moment, and the origin of a lane's clock then.
Mark: TypeAlias = tuple[float, float]


class Uninterruptible:
    """While it is entered, a lane's steps go on even if the client has gone."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class Lane(Times):
    def __init__(self, client: Client) -> None:
        super().__init__()
        self.client, self.account = client, client.account
        self.uninterruptible = Uninterruptible()
        # For the reply to its current request.
        self.answer: Answer = None
        # Whether it is at a read that ends its request.
        self.is_answering = False
        # During a turn, `time.monotonic()` less this is its active time.
        self.clock_origin = 0.0
        client.lanes.add(self)

    def mark(self) -> Mark:
        return time.monotonic(), self.clock_origin

    def end(self) -> None:
        self.client.lanes.remove(self)
        self.client.ended.active_s += self.active_s
        self.client.ended.queued_s += self.queued_s
