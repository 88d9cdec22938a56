"""A lane for each thread and each asyncio task. The daemon runs a lane's requests in order, and lets lanes overtake."""

import itertools
import sys
import threading
from contextvars import ContextVar
from typing import Any

from vkfuse._client.replies import Expected

_numbers = itertools.count(1)
_current: ContextVar["Lane | None"] = ContextVar("lane", default=None)


class Lane:
    __slots__ = ("last_call", "number", "owner", "receipts", "unanswered")

    def __init__(self, owner: int) -> None:
        self.owner, self.number = owner, next(_numbers)
        # Its requests since the last that asked for a reply, and the replies that were asked for only to keep count.
        self.unanswered = 0
        self.receipts: tuple[Expected, ...] = ()
        # What `read_ahead.py` knows of its last request, if that was a jitted call.
        self.last_call: Any = None

    def slow_down(self, max_receipts: int) -> None:
        for receipt in self.receipts[:-max_receipts]:
            receipt.replies.wait(receipt)
        self.receipts = tuple([each for each in self.receipts if not each.is_settled])


def current() -> Lane:
    owner, lane = threading.get_ident(), _current.get()
    # Looked up and not imported, which is slow. It has these names only once its own import is far enough.
    if (names := getattr(sys.modules.get("asyncio"), "__dict__", None)) and "current_task" in names:
        owner = id(names["current_task"]()) ^ owner if names["_get_running_loop"]() else owner
    if lane is None or lane.owner != owner:  # a task starts with its parent's
        _current.set(lane := Lane(owner))
    return lane


def leave() -> None:
    """The caller has given up waiting, so what it does next is not to queue behind that work."""
    _current.set(None)
