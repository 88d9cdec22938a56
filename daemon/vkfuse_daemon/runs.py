"""Running a placed plan."""

import logging

from vkfuse_daemon.arrays import Arrays
from vkfuse_daemon.client import Client
from vkfuse_daemon.counters import Counters
from vkfuse_daemon.placement import Placed, Stage
from vkfuse_daemon.residency import Resident
from vkfuse_plan import messages
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.messages import Failure
from vkfuse_plan.plan import Slot
from vkfuse_providers.spec import Steps

log = logging.getLogger("vkfuse")

# A group this large that falls to the CPU is worth a warning.
_WARN_NBYTES = 4 << 20


def failure_of(error: Exception) -> Failure:
    """`error` for the client. One that is nobody's stated error is a fault here, and is logged with its traceback."""
    failure = Failure.of(error)
    if failure.kind == "Error":
        log.error("a request failed", exc_info=error)
    return failure


class Runs:
    def __init__(self, arrays: Arrays, counters: Counters) -> None:
        self._arrays = arrays
        self._counters = counters

    def _bind(self, client: Client, command: messages.Run, placed: Placed, kept: dict[int, int]) -> list[Resident]:
        source, arrays = placed.source, self._arrays
        inputs = [arrays.complete(client, array_id) for array_id in command.inputs]
        if [array.slot for array in inputs] != placed.input_slots:
            raise ProtocolError("the arrays of a run do not have the sizes and dtypes of its plan")
        if list(map(len, command.scalars)) != placed.scalar_nbytes:
            raise ProtocolError("the scalars of a run do not have the dtypes of its plan")
        if len(set(kept.values())) != len(command.outputs):
            raise ProtocolError("a run names an output twice")
        for slot, array_id in command.outputs:
            arrays.residency.check_unused(client.token, array_id)
            if not source.input_count <= slot < len(source.slots):
                raise ProtocolError(f"the plan does not write slot {slot}")
        return inputs

    def run(self, client: Client, command: messages.Run) -> Steps:
        """A group that fails passes its failure on to what depends on it. The rest of the plan still runs."""
        placed, kept, arrays = client.plans.get(command.plan_id), dict(command.outputs), self._arrays
        if placed is None:
            raise ProtocolError(f"no plan has id {command.plan_id}")
        if isinstance(placed, Placed):
            values = dict(enumerate(self._bind(client, command, placed, kept)))
            if not placed.is_compiled:
                try:
                    yield from placed.compile()
                except Exception as error:  # noqa: BLE001 - the reads that need the outputs raise it
                    placed = failure_of(error)
        if isinstance(placed, Failure):
            for array_id in kept.values():
                arrays.residency.add(client.token, array_id, Resident(Slot("bool", 1), failure=placed))
            return
        try:
            for stage in placed.stages:
                yield from self._run_stage(client, stage, placed.slots, values, command.scalars)
                for index in stage.expires:
                    if index not in kept:
                        arrays.free(values.pop(index).vacate())
                if stage is not placed.stages[-1]:
                    yield None
        except BaseException:
            for index, array in values.items():
                if index >= placed.source.input_count:
                    arrays.free(array.vacate())
            raise
        for index, array_id in kept.items():
            arrays.residency.add(client.token, array_id, values[index])
        self._counters.plans_run += 1

    def _run_stage(
        self, client: Client, stage: Stage, slots: list[Slot], values: dict[int, Resident], scalars: list[bytes]
    ) -> Steps:
        call, provider, name = stage.call, stage.provider, stage.provider.name
        inputs, outputs, failure = [], [], None
        try:
            for index in call.inputs:
                array = values[index]
                if name not in array.copies:
                    if (failure := array.failure) is not None:
                        break
                    yield from self._arrays.migrate(array, provider)
                inputs.append(array.copies[name])
            else:
                for index in call.outputs:
                    array = values[index] = Resident(slots[index])
                    array.copies[name] = buffer = provider.allocate(array.nbytes)
                    outputs.append(buffer)
                yield from stage.task(inputs, outputs, [scalars[index] for index in call.scalars])
        except Exception as error:  # noqa: BLE001 - the reads that need the outputs raise it
            failure = failure_of(error)
        if failure is not None:
            for buffer in outputs:
                provider.free(buffer)
            values.update((index, Resident(slots[index], failure=failure)) for index in call.outputs)
            return
        self._counters.groups_run[name] += 1
        if stage.fallback is not None:
            self._counters.fallbacks[stage.fallback] += 1
            if stage.nbytes >= _WARN_NBYTES and stage.fallback not in client.warned:
                client.warned.add(stage.fallback)
                client.warnings += (f"a large {call.group.kind} group ran on the CPU: {stage.fallback}",)
