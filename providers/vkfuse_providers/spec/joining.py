"""Running all groups of a plan in one call, whose cost does not grow with their number. It is optional."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from vkfuse_providers.spec.steps import Awaited, Verdict


class Part(NamedTuple):
    """One of the provider's own tasks, with the numbers of its buffers and scalars."""

    task: Any
    inputs: Sequence[int]
    outputs: Sequence[int]
    scalars: Sequence[int]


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
    def join(self, parts: Sequence[Part], nbytes: Sequence[int], outer_count: int) -> Any:
        """Buffers have these sizes. Runs bring the first `outer_count`, and the rest are temporaries. May decline."""

    def hold(self, buffers: Mapping[int, Any]) -> Lasting:
        """By their numbers."""

    def bind(self, joined: Any, lasting: Any) -> Bound:
        """For what `join` and `hold` have returned."""
