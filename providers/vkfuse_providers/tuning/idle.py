"""Timing a few variants of the groups that clients run most, while the daemon has nothing else to do."""

import contextlib
import functools
import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from vkfuse_plan import plan
from vkfuse_plan.errors import OutOfMemory
from vkfuse_plan.recent import Recent
from vkfuse_providers.spec import Awaited, Provider, Task, Use
from vkfuse_providers.tuning.choices import Choices
from vkfuse_providers.tuning.samples import Sample, agree
from vkfuse_providers.tuning.search import Search
from vkfuse_providers.tuning.tuner import Timed, Tuner, largest_size

log = logging.getLogger("vkfuse")

Buffer = TypeVar("Buffer")

_MIN_RUNS = 3
_MAX_TRIALS = 1024
# The winner serves other sizes too, so it must gain more than timing's noise.
_MARGIN = 1.05
# After so many tries in a row that were cut short before one contest had ended, it rests until its group runs again.
_MAX_SETBACKS = 8
# No contest begins once the runs that have been timed add up to this. Each of them is made about three times.
_MAX_TIMED_S = 2.0


@dataclass
class _Trial(Generic[Buffer]):
    key: bytes
    use: Use
    search: Search[Buffer]
    run_count: int = 0
    setbacks: int = 0
    timed_s: float = 0.0

    @property
    def is_due(self) -> bool:
        return self.run_count >= _MIN_RUNS and self.setbacks < _MAX_SETBACKS


def _scratch_nbytes(task: object) -> int:
    return sum(getattr(task, "scratch", ()))


class IdleTrials(Generic[Buffer]):
    """The provider's `trials`.

    A variant may take `spare_nbytes` of scratch beyond the usual one's. Each trial runs within `isolated(nbytes)`,
    which raises OutOfMemory if the device cannot spare its arrays.
    """

    def __init__(
        self,
        provider: Provider[Buffer],
        tuner: Tuner[Buffer],
        build: Callable[[plan.Group, Choices], Task[Buffer]],
        spare_nbytes: int,
        isolated: Callable[[int], contextlib.AbstractContextManager[object]],
    ) -> None:
        self._provider, self._tuner, self._build, self._spare_nbytes = provider, tuner, build, spare_nbytes
        self._isolated = isolated
        self._trials = Recent[bytes, _Trial[Buffer]](_MAX_TRIALS)

    @property
    def revision(self) -> int:
        return self._tuner.profiles.improved_count

    @property
    def due_count(self) -> int:
        return sum(each.is_due for each in self._trials.values())

    def _key(self, group: plan.Group, task: Any) -> bytes | None:
        """Its class, if that is timed and the task has rivals."""
        if (key := self._tuner.key(group)) is None:
            return None
        offered, forced = task.choices.offered, self._tuner.forced
        return key if any(len(names) > 1 and family not in forced for family, names in offered.items()) else None

    def note(self, use: Use, run_count: int) -> None:
        tuner = self._tuner
        if (key := self._key(use.group, use.task)) is not None and tuner.profiles.get(key) is None:
            trial = self._trials.get(key)
            earlier_count = trial.run_count if trial else 0
            # Until its search has begun, a class is stood for by the size that has run most.
            if trial is None or (run_count > earlier_count and not trial.search.tried_count):
                search = Search(functools.partial(self._build, use.group), tuner.forced, is_brief=True)
                trial = self._trials.put(key, _Trial(key, use._replace(task=None), search))
            trial.run_count, trial.setbacks = earlier_count + run_count, min(trial.setbacks, _MAX_SETBACKS - 1)

    def is_outdated(self, group: plan.Group, task: Any) -> bool:
        key = self._tuner.key(group)
        return key is not None and self._tuner.profiles.get(key) not in (None, task.choices.wanted)

    def remarks(self, group: plan.Group, task: Any) -> Sequence[str]:
        if (key := self._tuner.key(group)) is not None and task.choices.wanted == self._tuner.profiles.get(key):
            return ["its variants were chosen by timing"]
        return ["its variants may change once the idle daemon has timed them"] if self._key(group, task) else []

    def due(self) -> Iterable[Generator[Awaited | None, None, None]]:
        def rank(trial: _Trial[Buffer]) -> tuple[bool, int]:
            return 2 * trial.setbacks >= _MAX_SETBACKS, -trial.run_count * largest_size(trial.use.group)

        return map(self._steps, sorted([each for each in self._trials.values() if each.is_due], key=rank))

    def _steps(self, trial: _Trial[Buffer]) -> Generator[Awaited | None, None, None]:
        profiles, search, group = self._tuner.profiles, trial.search, trial.use.group
        tried_count, nbytes = search.tried_count, sum(slot.nbytes for slot in (*trial.use.inputs, *group.results()))
        try:
            with self._isolated(nbytes), profiles.if_fatal(trial.key):
                yield from self._search(trial)
        except OutOfMemory:
            return
        except Exception as error:  # noqa: BLE001 - the other trials go on, and this one is not made again
            log.warning("the variants of a %s group could not be timed: %r", group.kind, error)
        finally:
            trial.setbacks = trial.setbacks + 1 if search.tried_count == tried_count else 0
        self._trials.drop(trial.key.__eq__)
        profiles.put(trial.key, search.best)

    def _search(self, trial: _Trial[Buffer]) -> Generator[Awaited | None, None, None]:
        usual = self._build(trial.use.group, Choices(self._tuner.forced))
        with contextlib.ExitStack() as stack:
            yield from self._provider.compile([usual])
            yield from (sample := Sample(self._provider, trial.use, stack)).fill()
            expected = yield from sample.ends(usual)

            def time(task: Task[Buffer]) -> Timed:
                seconds = yield from self._tuner.time(task, sample.run, sample.lasting)
                trial.timed_s += seconds
                return seconds

            def contest(leader: Task[Buffer], rival: Task[Buffer]) -> Generator[Awaited | None, None, bool]:
                """The leader is timed before and after, since an idle GPU's clock rises while it is being timed."""
                yield None
                if trial.timed_s > _MAX_TIMED_S or _scratch_nbytes(rival) > _scratch_nbytes(usual) + self._spare_nbytes:
                    return False
                yield from self._provider.compile([leader, rival])
                before_s, rival_s = (yield from time(leader)), (yield from time(rival))
                if _MARGIN * rival_s >= before_s or _MARGIN * rival_s >= (yield from time(leader)):
                    return False
                if not (is_sound := agree(trial.use, expected, (yield from sample.ends(rival)))):
                    log.warning("%s is passed over: its results differ", getattr(rival, "choices", rival))
                return is_sound

            yield from trial.search.steps(contest)
