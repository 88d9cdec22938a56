"""Deciding where each group of a plan runs, once for all clients that send that plan."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vkfuse_daemon.plugins import Providers
from vkfuse_plan import lowering, messages, plan
from vkfuse_plan.describe import describe
from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.plan import Call, Plan, Slot
from vkfuse_plan.validate import validate
from vkfuse_providers.spec import Declined, Provider, Steps, Task

_MAX_CACHED_PLANS = 1024
_MAX_CACHED_NBYTES = 16 << 20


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

    def __init__(self, source: Plan, providers: Providers) -> None:
        self.source = source
        self.slots: list[Slot] = list(source.slots)
        self.input_slots = self.slots[: source.input_count]
        self.scalar_nbytes = [DTYPES[dtype].itemsize for dtype in source.scalars]
        self.stages: list[Stage] = []
        self.is_compiled = False
        self._providers = providers
        self._tasks: dict[tuple[str, plan.Group], Task[Any]] = {}

    def prepare(self) -> Steps:
        for call in self.source.calls:
            self._place(call)
            yield None
        last_use = {slot: stage for stage in self.stages for slot in (*stage.call.inputs, *stage.call.outputs)}
        for slot, stage in last_use.items():
            if slot >= self.source.input_count:
                stage.expires += (slot,)

    def _stage(self, call: Call, provider: Provider[Any], fallback: str | None) -> None:
        key = provider.name, call.group  # a long loop repeats its groups
        if key not in self._tasks:
            self._tasks[key] = provider.prepare(call.group)
        nbytes = sum(self.slots[index].nbytes for index in (*call.inputs, *call.outputs))
        self.stages.append(Stage(call, provider, self._tasks[key], fallback, nbytes))

    def _place(self, call: Call) -> None:
        main, host = self._providers.main, self._providers.host
        fits = False
        try:
            for index in (*call.inputs, *call.outputs):
                main.check_array(self.slots[index])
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

    def explain(self) -> list[messages.Placement]:
        return [
            messages.Placement(
                stage.call.group.kind,
                stage.provider.name,
                stage.fallback or self._providers.reason,
                describe(stage.call.group),
            )
            for stage in self.stages
        ]


class PlanCache:
    """Recent plans by their bytes, so that the workers of a pool share one."""

    def __init__(self, providers: Providers) -> None:
        self._providers = providers
        self._plans: OrderedDict[bytes, Placed] = OrderedDict()
        self._nbytes = 0

    def get(self, encoded: bytes) -> Placed | None:
        if encoded in self._plans:
            self._plans.move_to_end(encoded)
        return self._plans.get(encoded)

    def decode(self, encoded: bytes) -> Placed:
        source = messages.decode_plan(encoded)
        validate(source)
        return Placed(source, self._providers)

    def add(self, encoded: bytes, placed: Placed) -> None:
        if encoded not in self._plans:
            self._plans[encoded] = placed
            self._nbytes += len(encoded)
        while len(self._plans) > _MAX_CACHED_PLANS or self._nbytes > _MAX_CACHED_NBYTES:
            self._nbytes -= len(self._plans.popitem(last=False)[0])
