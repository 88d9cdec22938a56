"""Builds a provider's tasks with the variants that the settings ask for, or that have been timed."""

import contextlib
import logging
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from vkfuse_plan import plan
from vkfuse_providers.spec import Awaited, Declined, Latch, Steps, Task
from vkfuse_providers.tuning.choices import FAMILIES, Choices, check_variants
from vkfuse_providers.tuning.profiles import Profiles, shape_class
from vkfuse_providers.tuning.search import Build, Search
from vkfuse_settings import Settings

log = logging.getLogger("vkfuse")

Buffer = TypeVar("Buffer")
# Steps that end with the seconds that they measured.
Timed: TypeAlias = Generator[Awaited | None, None, float]

# By selection, the elements in a group's largest operand from which it is timed. Others take as long in any variant.
_MIN_SIZES = {"profile": 1 << 14, "idle": 1 << 16}
# A variant must gain more than timing's noise.
_MARGIN = 1.03


def largest_size(group: plan.Group) -> int:
    return max(math.prod(shape) for _, shape in group.leaves())


def multiplies(group: plan.Group) -> bool:
    """Whether its time may go into products of matrices."""
    products = plan.MatmulGroup | plan.FusedMatmulGroup
    return isinstance(group, products | plan.ConvolutionGroup | plan.CompositeGroup | plan.CovarianceGroup)


def _computes_much(group: plan.Group) -> bool:
    """Most others run at the speed of memory in any variant."""
    return multiplies(group) or isinstance(group, plan.SortGroup)


class Tuner(Generic[Buffer]):
    """`device` names all that timings depend on.

    `time` measures the steps that its first argument gives, warm. The second lists the buffers that stand for weights.
    """

    def __init__(
        self,
        settings: Settings,
        device: str,
        compile: Callable[[Sequence[Task[Buffer]]], Steps],
        time: Callable[[Callable[[], Steps], Sequence[Buffer]], Timed],
        *,
        auto: str = "estimate",
    ) -> None:
        check_variants(settings.variants)
        self.forced = settings.variants
        self.selection = auto if settings.selection == "auto" else settings.selection
        identity = device, self.selection, FAMILIES, sorted(self.forced.items())
        self.profiles = Profiles(settings.cache_dir / "profiles", identity, self.forced)
        self.compile, self._time = compile, time
        # Each opens when its profile is made or abandoned.
        self._in_progress: dict[bytes, Latch] = {}

    def key(self, group: plan.Group) -> bytes | None:
        """Its class of shapes, if such groups are timed."""
        is_timed = self.selection == "profile" or (self.selection == "idle" and _computes_much(group))
        return shape_class(group) if is_timed and largest_size(group) >= _MIN_SIZES[self.selection] else None

    def task(self, group: plan.Group, build: Build[Buffer]) -> Task[Buffer]:
        """`build` gives the task the attribute `choices`, from which `explain` names its variants."""
        if (key := self.key(group)) is None:
            return build(Choices(self.forced))
        task = self.built(build, best := self.profiles.get(key))
        return _Untimed(self, key, build) if best is None and self.selection == "profile" else task

    def built(self, build: Build[Buffer], best: Mapping[str, str] | None) -> Task[Buffer]:
        if best:
            with contextlib.suppress(Declined):  # they were timed at another size
                return build(Choices(best))
        return build(Choices(self.forced))

    def task_in_place(self, group: plan.Group, build: Build[Buffer]) -> Task[Buffer]:
        """Timing runs a task again and again on the same inputs, so it cannot be one that writes over them."""
        if isinstance(task := self.task(group, build), _Untimed):
            raise Declined("its variants are still to be timed")
        return task

    def time(self, task: Task[Buffer], run: Callable[[Task[Buffer]], Steps], lasting: Sequence[Buffer] = ()) -> Timed:
        seconds = yield from self._time(lambda: run(task), lasting)
        log.info("timed %s: %.1f us", getattr(task, "choices", task), 1e6 * seconds)
        return seconds

    def profile(self, key: bytes, build: Build[Buffer], *arguments: Any) -> Generator[Any, None, Mapping[str, str]]:
        """The quickest variants for a task's arguments. Whoever comes second gets the same, and so the same bits."""
        while key in self._in_progress:
            yield self._in_progress[key]
        if (best := self.profiles.get(key)) is None:
            self._in_progress[key] = Latch()
            try:
                self.profiles.put(key, best := (yield from self._search(build, *arguments)))
            finally:
                self._in_progress.pop(key).open()
        return best

    def _search(self, build: Build[Buffer], *arguments: Any) -> Generator[Any, None, dict[str, str]]:
        def time(task: Task[Buffer]) -> Timed:
            yield from self.compile([task])
            return (yield from self.time(task, lambda each: each(*arguments)))

        best_s, search = (yield from time(build(Choices(self.forced)))), Search(build, self.forced, is_brief=False)

        def contest(_leader: Task[Buffer], rival: Task[Buffer]) -> Generator[Any, None, bool]:
            nonlocal best_s
            if is_quicker := _MARGIN * (seconds := (yield from time(rival))) < best_s:
                best_s = seconds
            return is_quicker

        yield from search.steps(contest)
        return search.best


class _Untimed(Generic[Buffer]):
    """A task whose first run times its variants, on that run's own arrays."""

    def __init__(self, tuner: Tuner[Buffer], key: bytes, build: Build[Buffer]) -> None:
        self._tuner, self._key, self._build = tuner, key, build
        self.chosen: Task[Buffer] | None = None

    @property
    def choices(self) -> object:
        return getattr(self.chosen, "choices", "to be timed")

    @property
    def scratch(self) -> Sequence[int] | None:
        return getattr(self.chosen, "scratch", None)

    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], scalars: Sequence[bytes], /) -> Steps:
        if self.chosen is None:
            best = yield from self._tuner.profile(self._key, self._build, inputs, outputs, scalars)
            yield from self._tuner.compile([task := self._tuner.built(self._build, best)])
            self.chosen = task
        yield from self.chosen(inputs, outputs, scalars)


def settled(task: Task[Buffer]) -> Task[Buffer]:
    """The task that has won, if this one has timed its variants. Otherwise itself."""
    return task.chosen if isinstance(task, _Untimed) and task.chosen is not None else task
