"""Running all groups of a plan in one call, whose cost does not grow with their number. It is optional."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vkfuse_providers.spec.steps import Awaited, Verdict


class Part(NamedTuple):
    """The numbers of one task's buffers and scalars."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    scalars: Sequence[int]


@dataclass(frozen=True, eq=False)
class Flow:
    """How a plan's tasks hand buffers on. Runs bring the first `outer_count`, and the rest are temporaries.

    A plan has the same object at all its sizes, and each part is then a check either always or never.
    """

    parts: Sequence[Part]
    outer_count: int


class Lasting(Protocol):
    """Input buffers that many runs have in common, such as a model's weights. They cost those runs nothing."""

    def close(self) -> None:
        """Called before any of them is freed or written over. A run that is under way still has them until it ends."""


class Bound(Protocol):
    """A joined plan with its lasting inputs.

    A run brings the outer buffers that are not lasting, in order, and gets a verdict for each part that is a check.
    It may raise Declined or OutOfMemory only before it has written, and then goes group by group.
    """

    def stage(self, values: Sequence[bytes], /) -> Sequence[Any]:
        """Buffers with these bytes, as inputs of the next run. Freeing the first frees all. It may decline."""

    def is_next(self) -> bool:
        """Whether a whole run could be handed over now."""

    def run(self, buffers: Sequence[Any], scalars: Sequence[bytes], /) -> Sequence[Verdict]:
        """A run, right after `is_next` has said so."""

    def steps(
        self, buffers: Sequence[Any], scalars: Sequence[bytes], /
    ) -> Generator[Awaited | None, None, Sequence[Verdict]]:
        """A run that may wait for room, or take several submissions."""


class Joiner(Protocol):
    # It declines a plan that reads a larger array whole.
    max_array_nbytes: int

    def join(self, flow: Flow, tasks: Sequence[Any], nbytes: Sequence[int]) -> Any:
        """There is one of the provider's own tasks for each part, and a size for each buffer. May decline."""

    def hold(self, buffers: Mapping[int, Any]) -> Lasting:
        """By their numbers."""

    def bind(self, joined: Any, lasting: Any) -> Bound:
        """For what `join` and `hold` have returned."""
