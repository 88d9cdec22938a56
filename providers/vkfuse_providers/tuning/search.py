"""Looking for a group's quickest variants, among those that its kernels offer."""

import logging
import math
from collections.abc import Callable, Generator, Mapping
from typing import Generic, TypeAlias, TypeVar

from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.spec import Awaited, Declined, Task
from vkfuse_providers.tuning.choices import Choices

log = logging.getLogger("vkfuse")

Buffer = TypeVar("Buffer")
Build: TypeAlias = Callable[[Choices], Task[Buffer]]
# Steps that end with whether the second task is to replace the first.
Contest: TypeAlias = Callable[[Task[Buffer], Task[Buffer]], Generator[Awaited | None, None, bool]]

# What a brief search tries of one family, and in all.
_FEW_OF_A_FAMILY, _FEW = 4, 12
# These seldom gain much, so they come last.
_MINOR = ("run", "loads", "join")


def _nearest_first(offered: list[str], made: list[str]) -> list[str]:
    """Families list like variants side by side. Those 1, 2, 4 or 8 places away come first, so that a few span it."""
    if (usual := made[0]) not in offered:  # an estimate may give a number that cannot be asked for
        below = sum(each.isdecimal() and usual.isdecimal() and int(each) < int(usual) for each in offered)
        offered = [*offered[:below], usual, *offered[below:]]
    away = {name: abs(place - offered.index(usual)) for place, name in enumerate(offered)}
    return sorted([name for name in offered if [name] != made], key=lambda x: (away[x].bit_count() > 1, away[x]))


class Search(Generic[Buffer]):
    """One family at a time, each starting from the best so far. Steps that are closed lose only their last contest."""

    def __init__(self, build: Build[Buffer], forced: Mapping[str, str], *, is_brief: bool) -> None:
        self._build, self._is_brief = build, is_brief
        self.best = dict(forced)
        self.tried_count = 0
        self._settled = set(forced)
        self._untried: list[dict[str, str]] = []

    def _has_more(self, choices: Choices) -> bool:
        families = sorted(choices.offered, key=_MINOR.__contains__)
        while not self._untried and (family := next((x for x in families if x not in self._settled), None)):
            self._settled.add(family)
            names = _nearest_first(list(choices.offered[family]), list(choices.made[family]))
            self._untried = [{family: name} for name in names[: _FEW_OF_A_FAMILY if self._is_brief else None]]
        return bool(self._untried) and self.tried_count < (_FEW if self._is_brief else math.inf)

    def steps(self, contest: Contest[Buffer]) -> Generator[Awaited | None, None, None]:
        leader = self._build(choices := Choices(self.best))
        while self._has_more(choices):
            tried = Choices(wanted := self.best | self._untried[0])
            try:
                if (yield from contest(leader, rival := self._build(tried))):
                    self.best, leader, choices = wanted, rival, tried
            except (Declined, OutOfMemory):
                pass
            except Exception as error:  # noqa: BLE001 - a driver may refuse a variant that nobody has asked for
                log.warning("%s is passed over: %r", tried, error)
            del self._untried[0]
            self.tried_count += 1
