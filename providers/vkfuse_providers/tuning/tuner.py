"""Builds a provider's tasks with the variants that the settings ask for."""

import contextlib
import hashlib
import logging
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec

from vkfuse_plan import plan
from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers import diskcache
from vkfuse_providers.spec import Awaited, Declined, Latch, Steps, Task
from vkfuse_providers.tuning.choices import FAMILIES, Choices, check_variants
from vkfuse_settings import Settings

log = logging.getLogger("vkfuse")

Buffer = TypeVar("Buffer")
# Steps that end with the seconds that they measured.
Timed: TypeAlias = Generator[Awaited | None, None, float]
_Build: TypeAlias = Callable[[Choices], Task[Buffer]]

# A group with fewer elements in its largest operand takes as long in any variant.
_MIN_PROFILED_SIZE = 1 << 14
# A variant must gain more than timing's noise.
_MARGIN = 1.03


def _shape_class(group: plan.Group) -> list[object]:
    """What a group computes, its lengths to within a factor of two, and how its operands lie."""

    def of(step: plan.Step, shape: Sequence[int]) -> object:
        if not isinstance(step, plan.Load):
            return step.dtype, getattr(step, "op", type(step).__name__)
        lengths = [(round(math.log2(n)), n % 8 == 0) for n in shape]
        return step.dtype, lengths, [min(abs(stride), 2) for stride in step.strides], step.offset % 8 == 0

    details = [getattr(group, name, None) for name in ("axes", "axis", "windows", "reduces")]
    return [group.kind, *details, *getattr(group, "options", ()), *(of(*leaf) for leaf in group.leaves())]


class Tuner(Generic[Buffer]):
    """`device` names all that timings depend on. `time` measures the steps that its argument gives, warm."""

    def __init__(
        self,
        settings: Settings,
        device: str,
        compile: Callable[[Sequence[Task[Buffer]]], Steps],
        time: Callable[[Callable[[], Steps]], Timed],
    ) -> None:
        check_variants(settings.variants)
        self._forced = settings.variants
        self._is_profiling = settings.selection == "profile"
        self._folder = settings.cache_dir / "profiles"
        self._identity = device, FAMILIES, sorted(self._forced.items())
        self.compile, self._time = compile, time
        # Each opens when its profile is made or abandoned.
        self._in_progress: dict[str, Latch] = {}
        self.profiled_count = 0
        # Those made here, which the disk may not take or keep.
        self._made: dict[str, dict[str, str]] = {}

    def task(self, group: plan.Group, build: _Build[Buffer]) -> Task[Buffer]:
        """`build` gives the task the attribute `choices`, from which `explain` names its variants."""
        if not self._is_profiling or max(math.prod(shape) for _, shape in group.leaves()) < _MIN_PROFILED_SIZE:
            return build(Choices(self._forced))
        key = hashlib.sha256(msgspec.json.encode([self._identity, _shape_class(group)])).hexdigest()
        task = build(Choices((stored := self._stored(key)) or self._forced))
        return task if stored is not None else _Untimed(self, key, build)

    def task_in_place(self, group: plan.Group, build: _Build[Buffer]) -> Task[Buffer]:
        """Timing runs a task again and again on the same inputs, so it cannot be one that writes over them."""
        if isinstance(task := self.task(group, build), _Untimed):
            raise Declined("its variants are still to be timed")
        return task

    def _stored(self, key: str) -> dict[str, str] | None:
        raw = diskcache.load(self._folder / key)
        return msgspec.json.decode(raw, type=dict[str, str]) if raw else self._made.get(key)

    def profile(self, key: str, build: _Build[Buffer], *arguments: Any) -> Generator[Any, None, Mapping[str, str]]:
        """The quickest variants for a task's arguments. Whoever comes second gets the same, and so the same bits."""
        while key in self._in_progress:
            yield self._in_progress[key]
        if (best := self._stored(key)) is None:
            self._in_progress[key] = Latch()
            try:
                best = self._made[key] = yield from self._search(build, *arguments)
                diskcache.store(self._folder / key, msgspec.json.encode(best))
                self.profiled_count += 1
            finally:
                self._in_progress.pop(key).open()
        return best

    def _search(self, build: _Build[Buffer], *arguments: Any) -> Generator[Any, None, dict[str, str]]:
        """One family at a time, each starting from the best so far."""

        def time(choices: Choices) -> Timed:
            yield from self.compile([task := build(choices)])
            seconds = yield from self._time(lambda: task(*arguments))
            log.info("timed %s: %.1f us", choices, 1e6 * seconds)
            return seconds

        best, settled = dict(self._forced), set(self._forced)
        best_s = yield from time(choices := Choices(best))
        while family := next((each for each in choices.offered if each not in settled), None):
            settled.add(family)
            for name in [each for each in choices.offered[family] if [each] != list(choices.made[family])]:
                with contextlib.suppress(Declined, OutOfMemory):
                    seconds = yield from time(tried := Choices(wanted := best | {family: name}))
                    if _MARGIN * seconds < best_s:
                        best, best_s, choices = wanted, seconds, tried
        return best


class _Untimed(Generic[Buffer]):
    """A task whose first run times its variants, on that run's own arrays."""

    def __init__(self, tuner: Tuner[Buffer], key: str, build: _Build[Buffer]) -> None:
        self._tuner, self._key, self._build = tuner, key, build
        self.chosen: Task[Buffer] | None = None
        self.choices: object = "to be timed"

    @property
    def scratch(self) -> Sequence[int] | None:
        return getattr(self.chosen, "scratch", None)

    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], scalars: Sequence[bytes], /) -> Steps:
        if self.chosen is None:
            choices = Choices((yield from self._tuner.profile(self._key, self._build, inputs, outputs, scalars)))
            task = self._build(choices)
            yield from self._tuner.compile([task])
            self.chosen, self.choices = task, choices
        yield from self.chosen(inputs, outputs, scalars)


def settled(task: Task[Buffer]) -> Task[Buffer]:
    """The task that has won, if this one has timed its variants. Otherwise itself."""
    return task.chosen if isinstance(task, _Untimed) and task.chosen is not None else task
