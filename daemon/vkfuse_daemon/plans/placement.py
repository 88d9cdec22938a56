"""Deciding where each group of a plan runs."""

import functools
from dataclasses import dataclass
from typing import Any

from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.waiting import Work
from vkfuse_plan import plan
from vkfuse_plan.describe import describe
from vkfuse_plan.fusion import lowering
from vkfuse_plan.plan import Call, Plan, Slot
from vkfuse_plan.wire import messages
from vkfuse_providers.extensions import Prepared
from vkfuse_providers.spec import Declined, PluginError, Provider, Steps, Task
from vkfuse_providers.spec.provider import check_slot

_CROWDED = "the device had no room for it, even with all idle arrays spilled"


@dataclass(slots=True)
class Stage:
    call: Call
    provider: Provider[Any]
    task: Task[Any]
    # Why it does not run on the main provider, if it does not.
    fallback: str | None
    nbytes: int
    # Whose code runs, if plugins had a say.
    notes: tuple[str, ...] = ()
    # The slots that nothing after this stage reads.
    expires: tuple[int, ...] = ()


def _refuse(reason: str, *_: object) -> Steps:
    raise PluginError(reason)


class Placed:
    """A valid plan, with a provider and a task for each group."""

    def __init__(self, source: Plan, providers: Providers, *, on_host: bool) -> None:
        self.source = source
        self.slots: list[Slot] = list(source.slots)
        self.stages: list[Stage] = []
        self.is_compiled = False
        self._providers = providers
        self._first = providers.host if on_host else providers.main
        self._tasks: dict[tuple[str, plan.Group, str], Prepared] = {}

    def prepare(self) -> Steps:
        for call in self.source.calls:
            self._place(call)
            yield None
        last_use = {slot: stage for stage in self.stages for slot in (*stage.call.inputs, *stage.call.outputs)}
        for slot, stage in last_use.items():
            if slot >= self.source.input_count:
                stage.expires += (slot,)

    def _prepared(self, group: plan.Group, provider: Provider[Any]) -> Prepared:
        # A long loop repeats its groups. Options that compare equal, as 1 and 1.0 do, need not mean the same.
        key = provider.name, group, repr(getattr(group, "options", ()))
        if key not in self._tasks:
            self._tasks[key] = self._providers.extensions.prepare(provider, group)
        return self._tasks[key]

    def _nbytes(self, call: Call) -> int:
        return sum(self.slots[index].nbytes for index in {*call.inputs, *call.outputs})

    def _stage(self, call: Call, provider: Provider[Any], fallback: str | None, index: int) -> Stage:
        group, providers = call.group, self._providers
        task, plugin, notes = self._prepared(group, provider)
        if providers.verifies and (plugin or provider is not providers.host) and group.kind != "check":
            from vkfuse_daemon.plans.verification import Verified

            runner = provider.name if plugin is None else f"{provider.name}, by plugin {plugin},"
            title = f"group {index + 1} ({group.kind} {describe(group)}) on {runner}"
            task = Verified(task, title, group, [self.slots[each] for each in call.inputs], provider, providers)
        return Stage(call, provider, task, fallback, self._nbytes(call), notes)

    def crowded_out(self, stage: Stage) -> Work[Stage]:
        """`stage` on the host, ready to run."""
        host = self._providers.host
        yield from host.compile([self._prepared(stage.call.group, host).task])
        return self._stage(stage.call, host, _CROWDED, self.stages.index(stage))

    def _place(self, call: Call) -> None:
        main, host = self._first, self._providers.host
        if isinstance(call.group, plan.CustomGroup):
            try:
                self._providers.extensions.check(call.group)
            except PluginError as error:  # only what depends on the group fails
                self.stages.append(Stage(call, host, functools.partial(_refuse, str(error)), str(error), 0))
                return
        fits = False
        try:
            for index in (*call.inputs, *call.outputs):
                check_slot(main, self.slots[index])
            if self._nbytes(call) > main.capacity_nbytes:
                raise Declined(
                    f"its arrays pass the {main.capacity_nbytes} bytes that the device may hold (memory_limit)"
                )
            fits = True
            self.stages.append(self._stage(call, main, None, len(self.stages)))
        except Declined as declined:
            if not (fits and isinstance(call.group, plan.Pattern)):
                self.stages.append(self._stage(call, host, str(declined), len(self.stages)))
                return
            lowered = lowering.lower(call.group)
            numbers = [*call.inputs, *call.outputs, *range(len(self.slots), len(self.slots) + len(lowered.temporaries))]
            self.slots += lowered.temporaries
            for each in lowered.calls:
                self._place(lowering.renumber(each, numbers, call.scalars))

    def compile(self) -> Steps:
        for provider in self._providers.all:
            if tasks := [each.task for key, each in self._tasks.items() if key[0] == provider.name]:
                yield from provider.compile(tasks)
        self.is_compiled = True

    def explain(self, reason: str) -> list[messages.Placement]:
        return [
            messages.Placement(
                stage.call.group.kind,
                stage.provider.name,
                "; ".join([stage.fallback or reason, *stage.notes]),
                describe(stage.call.group),
                str(getattr(stage.task, "choices", "")),
            )
            for stage in self.stages
        ]
