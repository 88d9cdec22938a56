"""Deciding where each group of a plan runs."""

from dataclasses import dataclass, replace
from typing import Any

from vkfuse_daemon.plugins import Providers
from vkfuse_daemon.waiting import Work
from vkfuse_plan import lowering, messages, plan
from vkfuse_plan.describe import describe
from vkfuse_plan.plan import Call, Plan, Slot
from vkfuse_providers.spec import Declined, Provider, Steps, Task

_CROWDED = "the device had no room for it, even with all idle arrays spilled"


@dataclass(slots=True)
class Stage:
    call: Call
    provider: Provider[Any]
    task: Task[Any]
    # Why it does not run on the main provider, if it does not.
    fallback: str | None
    nbytes: int
    # The slots that nothing after this stage reads.
    expires: tuple[int, ...] = ()


class Placed:
    """A valid plan, with a provider and a task for each group."""

    def __init__(self, source: Plan, providers: Providers, *, on_host: bool) -> None:
        self.source = source
        self.slots: list[Slot] = list(source.slots)
        self.stages: list[Stage] = []
        self.is_compiled = False
        self._providers = providers
        self._first = providers.host if on_host else providers.main
        self._tasks: dict[tuple[str, plan.Group], Task[Any]] = {}

    def prepare(self) -> Steps:
        for call in self.source.calls:
            self._place(call)
            yield None
        last_use = {slot: stage for stage in self.stages for slot in (*stage.call.inputs, *stage.call.outputs)}
        for slot, stage in last_use.items():
            if slot >= self.source.input_count:
                stage.expires += (slot,)

    def _task(self, group: plan.Group, provider: Provider[Any]) -> Task[Any]:
        key = provider.name, group  # a long loop repeats its groups
        if key not in self._tasks:
            self._tasks[key] = provider.prepare(group)
        return self._tasks[key]

    def _nbytes(self, call: Call) -> int:
        return sum(self.slots[index].nbytes for index in {*call.inputs, *call.outputs})

    def _stage(self, call: Call, provider: Provider[Any], fallback: str | None) -> None:
        self.stages.append(Stage(call, provider, self._task(call.group, provider), fallback, self._nbytes(call)))

    def crowded_out(self, stage: Stage) -> Work[Stage]:
        """`stage` on the host, ready to run."""
        host = self._providers.host
        task = self._task(stage.call.group, host)
        yield from host.compile([task])
        return replace(stage, provider=host, task=task, fallback=_CROWDED)

    def _place(self, call: Call) -> None:
        main, host = self._first, self._providers.host
        fits = False
        try:
            for index in (*call.inputs, *call.outputs):
                main.check_array(self.slots[index])
            if self._nbytes(call) > main.capacity_nbytes:
                raise Declined(
                    f"its arrays pass the {main.capacity_nbytes} bytes that the device may hold (memory_limit)"
                )
            fits = True
            self._stage(call, main, None)
        except Declined as declined:
            if not (fits and isinstance(call.group, plan.Pattern)):
                self._stage(call, host, str(declined))
                return
            lowered = lowering.lower(call.group)
            numbers = [*call.inputs, *call.outputs, *range(len(self.slots), len(self.slots) + len(lowered.temporaries))]
            self.slots += lowered.temporaries
            for each in lowered.calls:
                self._place(lowering.renumber(each, numbers, call.scalars))

    def compile(self) -> Steps:
        for provider in self._providers.all:
            if tasks := [task for (name, _), task in self._tasks.items() if name == provider.name]:
                yield from provider.compile(tasks)
        self.is_compiled = True

    def explain(self, reason: str) -> list[messages.Placement]:
        return [
            messages.Placement(
                stage.call.group.kind,
                stage.provider.name,
                stage.fallback or reason,
                describe(stage.call.group),
            )
            for stage in self.stages
        ]
