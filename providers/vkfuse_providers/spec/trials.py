"""Looking for quicker tasks while no client has work. It is optional."""

from collections.abc import Collection, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from vkfuse_plan import plan
from vkfuse_plan.dtypes import DTypeName
from vkfuse_providers.spec.steps import Awaited


class Use(NamedTuple):
    """A group as clients have run it."""

    group: plan.Group
    task: Any
    inputs: Sequence[plan.Slot]
    scalars: Sequence[DTypeName]
    # The places of the inputs that stay the same from run to run, such as weights.
    lasting: Collection[int]


class Trials(Protocol):
    @property
    def revision(self) -> int:
        """Rises whenever some of the provider's tasks may have become outdated."""

    @property
    def due_count(self) -> int:
        """How many trials wait for idle time."""

    def note(self, use: Use, run_count: int) -> None:
        """It has run that many more times."""

    def due(self) -> Iterable[Generator[Awaited | None, None, None]]:
        """Each trial's short steps, which have the device to themselves. A request closes them."""

    def is_outdated(self, group: plan.Group, task: Any) -> bool:
        """Whether the provider would now prepare a quicker task than this one."""

    def remarks(self, group: plan.Group, task: Any) -> Sequence[str]:
        """For `explain`: whether this task has been timed, or may yet change."""
