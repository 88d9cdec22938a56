"""Memory that a provider keeps for one run, which has written over an array and so must not run out."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias


class Change(NamedTuple):
    """One of a run's buffers is allocated. With a negative `nbytes`, the one of that `number` is freed."""

    number: int
    nbytes: int


class Promise(Protocol):
    def draw(self, is_drawing: bool, /) -> None:
        """Whether the calls that follow are that run's, and may have the memory."""

    def end(self) -> None:
        """What the run has not freed stays allocated, and the rest is anybody's again."""


# Raises OutOfMemory if there is no room.
Promiser: TypeAlias = Callable[[], Promise]
