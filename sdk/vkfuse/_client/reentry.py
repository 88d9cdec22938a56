"""What keeps the client whole when a signal handler or a destructor runs in the middle of a call to the daemon.

Such code may raise, or use arrays and return. The session's lock does not keep it out, since it runs in the thread that
has the lock, and it cannot be put off. Python starts it after any call and at any jump back, but never between plain
stores. So each piece of the client's work takes one of three ways:

- A change of state that is one run of plain stores needs nothing more. `Connection`, `Plans`, `Ring` and `Replies`
  are written so.
- A longer step that sends nothing goes through `undisturbed`, which repeats it.
- While `connecting` is held, a further call is refused.

That is a lock only because `with` takes and frees a lock without a gap for Ctrl-C.
"""

import threading
from collections.abc import Callable
from typing import Protocol, TypeVar

from vkfuse_plan.errors import Error

T = TypeVar("T")

connecting = threading.Lock()


class Sender(Protocol):
    # That of the last request.
    serial: int


def refuse_while_connecting() -> None:
    if connecting.locked():
        raise Error("a signal handler or destructor cannot use the daemon while this process is connecting to it")


def undisturbed(sender: Sender, step: Callable[[], T], undo: Callable[[T], None] | None = None) -> T:
    """The result of a run of `step` during which no request was sent. Those of other runs go to `undo`."""
    while True:
        serial = sender.serial
        result = step()
        if sender.serial == serial:
            return result
        if undo is not None:
            undo(result)


def remove_first(items: list[T], done: list[T]) -> None:
    """Takes `done` from the front of `items`, unless another call has dealt with them too."""
    if items[: (count := len(done))] == done:
        del items[:count]
