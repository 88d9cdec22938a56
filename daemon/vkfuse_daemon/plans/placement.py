"""Deciding where each group of a plan runs."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from vkfuse_daemon.plans.stages import Schedule, Schedules, Stage
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.waiting import Work
from vkfuse_plan import plan
from vkfuse_plan.describe import describe
from vkfuse_plan.fusion import lowering
from vkfuse_plan.plan import Call, Plan, Slot
from vkfuse_plan.recent import Recent
from vkfuse_plan.wire import messages
from vkfuse_providers.extensions import Prepared
from vkfuse_providers.spec import Declined, InPlace, PluginError, Provider, Steps, Task
from vkfuse_providers.spec.provider import check_slot

_CROWDED = "the device had no room for it, even with all idle arrays spilled"
_MAX_SCHEDULES = 8
# A call of a group that has its task already takes too little time to be worth a pause of its own.
_CALLS_AT_ONCE = 64
_call_of, _fallback_of = operator.attrgetter("call"), operator.attrgetter("fallback")


def _refuse(reason: str, *_: object) -> Steps:
    raise PluginError(reason)


class Placed:
    """A valid plan, with a provider and a task for each group."""

    def __init__(self, source: Plan, providers: Providers, *, on_host: bool) -> None:
        self.source = source
        self.slots: list[Slot] = list(source.slots)
        self.slot_nbytes = [slot.nbytes for slot in self.slots]
        self.stages: list[Stage] = []
        self._providers = providers
        self._first = providers.host if on_host else providers.main
        self._capacity_nbytes = nbytes = self._first.capacity_nbytes
        self._too_large = f"its arrays pass the {nbytes} bytes that the device may hold (memory_limit)"
        self._tasks: dict[tuple[str, int], tuple[plan.Group, Prepared]] = {}
        self._lowered = functools.cache(lowering.lower)
        # The slots that the first provider cannot hold, with its reasons.
        self._unfit: dict[Slot, str] = {}
        self._tasks_in_place: dict[tuple[str, int, InPlace], Task[Any]] = {}
        self._schedules = Recent[tuple[tuple[int, str], ...], Schedule](_MAX_SCHEDULES)
        self.has_run = self._was_declined = False

    def prepare(self, other: "Placed | None" = None) -> Steps:
        """`other` may be the same plan at other sizes, on the same provider. Equal groups keep their tasks."""
        distinct = list(set(self.slots))
        for first in range(0, len(distinct), _CALLS_AT_ONCE):
            self._check(distinct[first : first + _CALLS_AT_ONCE])
            yield None
        earlier = other.stages if other is not None and self._can_follow(other) else ()
        for number, (call, old) in enumerate(itertools.zip_longest(self.source.calls, earlier), 1):
            task_count = len(self._tasks)
            self._place(call, old)
            if len(self._tasks) > task_count or self.stages[-1].fallback or number % _CALLS_AT_ONCE == 0:
                yield None
        self._note_expiries(earlier if self.is_plain() else ())
        self.schedules = Schedules(self.stages, self.slots, self.source.input_count, self._in_place)
        # The one schedule of a plan that can write over nothing.
        self.usual = None if self.schedules.deciding else self.schedule({})

    def is_plain(self) -> bool:
        """Whether each call is one stage on the first provider."""
        stages, calls = self.stages, self.source.calls
        is_whole = len(stages) == len(calls) and all(map(operator.is_, map(_call_of, stages), calls))
        return is_whole and not any(map(_fallback_of, stages))

    def _can_follow(self, other: "Placed") -> bool:
        if self._providers.verifies or not other.is_plain():
            return False
        ours, theirs = self.source, other.source
        if (ours.input_count, len(ours.calls)) != (theirs.input_count, len(theirs.calls)):
            return False
        pairs = zip(ours.calls, theirs.calls, strict=True)
        return all(a is b or (a.inputs, a.outputs) == (b.inputs, b.outputs) for a, b in pairs)

    def _note_expiries(self, earlier: Sequence[Stage]) -> None:
        if earlier:
            for stage, old in zip(self.stages, earlier, strict=True):
                stage.expires = old.expires
            return
        last_use = {slot: stage for stage in self.stages for slot in (*stage.call.inputs, *stage.call.outputs)}
        for slot, stage in last_use.items():
            if slot >= self.source.input_count:
                stage.expires += (slot,)

    def schedule(self, held: dict[int, str]) -> Schedule:
        key = tuple(held.items())
        return self._schedules.get(key) or self._schedules.put(key, self.schedules.make(held))

    def renewed(self) -> Work["Placed"]:
        """With the tasks that the providers would make now, and ready for whatever runs this one is ready for."""
        new = Placed(self.source, self._providers, on_host=self._first is not self._providers.main)
        yield from new.prepare()
        for held, old in self._schedules.items():
            if old.is_compiled:
                yield from new.compile((schedule := new.schedule(dict(held))).stages)
                schedule.is_compiled = True
        return new

    def note_first_run(self) -> None:
        """A provider that times a group's variants declines to write in place only until the group has run."""
        self.has_run = True
        if self._was_declined:
            self._schedules.trim(0)

    def _check(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            try:
                check_slot(self._first, slot)
            except Declined as declined:
                self._unfit[slot] = str(declined)

    def _checked(self, stage: Stage) -> Stage:
        """Under `--verify`, with a task that compares its results."""
        group, provider, plugin, providers = stage.call.group, stage.provider, stage.plugin, self._providers
        if providers.verifies and (plugin or provider is not providers.host) and group.kind != "check":
            from vkfuse_daemon.plans.verification import Verified

            runner = provider.name if plugin is None else f"{provider.name}, by plugin {plugin},"
            title = f"group {stage.number + 1} ({group.kind} {describe(group)}) on {runner}"
            slots = [self.slots[each] for each in stage.call.inputs]
            stage.task = Verified(stage.task, title, group, slots, provider, providers)
        return stage

    def _stage(self, call: Call, provider: Provider[Any], fallback: str | None, nbytes: int, number: int) -> Stage:
        # Layers and loops repeat their groups.
        if (found := self._tasks.get(key := (provider.name, id(call.group)))) is None:
            found = self._tasks[key] = call.group, self._providers.extensions.prepare(provider, call.group)
        task, plugin, notes = found[1]
        stage = Stage(call, provider, task, task, fallback, nbytes, number, plugin, notes)
        return self._checked(stage) if self._providers.verifies else stage

    def _in_place(self, stage: Stage, pairs: InPlace) -> Stage:
        saved_nbytes = sum(self.slots[stage.call.outputs[output]].nbytes for output, _ in pairs)
        if stage.fallback is self._too_large and stage.nbytes - saved_nbytes <= self._capacity_nbytes:
            with contextlib.suppress(Declined):
                on_device = self._stage(stage.call, self._first, None, stage.nbytes, stage.number)
                return self._in_place(replace(on_device, expires=stage.expires), pairs)
        if stage.plugin is not None:
            raise Declined(f"the code of plugin {stage.plugin} makes a new array")
        if (task := self._tasks_in_place.get(key := (stage.provider.name, id(stage.call.group), pairs))) is None:
            try:
                task = self._tasks_in_place[key] = stage.provider.in_place(stage.call.group, pairs)
            except Declined:
                self._was_declined = True
                raise
        return self._checked(replace(stage, own_task=task, task=task, in_place=pairs))

    def crowded_out(self, stage: Stage) -> Work[Stage]:
        """`stage` on the host, ready to run."""
        stage = self._stage(stage.call, self._providers.host, _CROWDED, stage.nbytes, stage.number)
        yield from self.compile([stage])
        return stage

    def _place(self, call: Call, old: Stage | None = None) -> None:
        main, host, extensions = self._first, self._providers.host, self._providers.extensions
        if type(call.group) is plan.CustomGroup:
            try:
                extensions.check(call.group)
            except PluginError as error:  # only what depends on the group fails
                refuse = functools.partial(_refuse, str(error))
                self.stages.append(Stage(call, host, refuse, refuse, str(error), 0, len(self.stages)))
                return
        fits, nbytes = False, sum(map(self.slot_nbytes.__getitem__, {*call.inputs, *call.outputs}))
        try:
            for index in (*call.inputs, *call.outputs) if self._unfit else ():
                if (reason := self._unfit.get(self.slots[index])) is not None:
                    raise Declined(reason)
            if nbytes > self._capacity_nbytes:
                raise Declined(self._too_large)
            fits = True
            if extensions.wants_parts(main, call.group):
                raise Declined("a plugin takes its parts")
            if old is not None and old.call.group is call.group:
                self.stages.append(replace(old, call=call, nbytes=nbytes, number=len(self.stages), expires=()))
            else:
                self.stages.append(self._stage(call, main, None, nbytes, len(self.stages)))
        except Declined as declined:
            if not (isinstance(call.group, plan.Pattern) and (fits or extensions.wants_parts(host, call.group))):
                self.stages.append(self._stage(call, host, str(declined), nbytes, len(self.stages)))
                return
            lowered = self._lowered(call.group)
            numbers = [*call.inputs, *call.outputs, *range(len(self.slots), len(self.slots) + len(lowered.temporaries))]
            self.slots += lowered.temporaries
            self.slot_nbytes += [slot.nbytes for slot in lowered.temporaries]
            self._check(lowered.temporaries)
            for each in lowered.calls:
                self._place(lowering.renumber(each, numbers, call.scalars))

    def compile(self, stages: Sequence[Stage]) -> Steps:
        for provider in self._providers.all:
            own = (x.own_task for x in stages if x.provider is provider and x.nbytes)  # a refusal is nobody's task
            if tasks := {id(task): task for task in own}:
                yield from provider.compile(list(tasks.values()))

    def explain(self, schedule: Schedule, reason: str) -> list[messages.Placement]:
        def remarks(stage: Stage) -> list[str]:
            if stage.copies_because is not None:
                return [f"it copies the whole array, because {stage.copies_because}"]
            return ["it writes in place"] if stage.in_place else []

        def timing(stage: Stage) -> Sequence[str]:
            trials = stage.provider.trials
            return trials.remarks(stage.call.group, stage.own_task) if trials and stage.plugin is None else ()

        def advice(stage: Stage) -> list[str]:
            """Each at the first group that it concerns."""
            said.extend(new := [each for each in stage.provider.advice(stage.call.group) if each not in said])
            return new

        said: list[str] = []
        return [
            messages.Placement(
                stage.call.group.kind,
                stage.provider.name,
                "; ".join([stage.fallback or reason, *stage.notes, *remarks(stage), *timing(stage), *advice(stage)]),
                describe(stage.call.group),
                str(getattr(stage.task, "choices", "")),
            )
            for stage in schedule.stages
        ]
