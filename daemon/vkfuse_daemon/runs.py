"""Running a placed plan."""

import logging

from vkfuse_daemon.arrays import Arrays
from vkfuse_daemon.client import Client
from vkfuse_daemon.counters import Counters
from vkfuse_daemon.placement import Placed, Stage
from vkfuse_daemon.residency import Resident
from vkfuse_plan import messages
from vkfuse_plan.dtypes import DTYPES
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

    def _bind(self, client: Client, command: messages.Run, placed: Placed) -> dict[int, Resident]:
        source = placed.source
        inputs = [self._arrays.complete(client, array_id) for array_id in command.inputs]
        if tuple([array.slot for array in inputs]) != source.slots[: source.input_count]:
            raise ProtocolError("the arrays of a run do not have the sizes and dtypes of its plan")
        if list(map(len, command.scalars)) != [DTYPES[dtype].itemsize for dtype in source.scalars]:
            raise ProtocolError("the scalars of a run do not have the dtypes of its plan")
        slots, ids = {slot for slot, _ in command.outputs}, {array_id for _, array_id in command.outputs}
        if not len(slots) == len(ids) == len(command.outputs):
            raise ProtocolError("a run names an output twice")
        for slot, array_id in command.outputs:
            self._arrays.residency.check_unused(client.token, array_id)
            if not source.input_count <= slot < len(source.slots):
                raise ProtocolError(f"the plan does not write slot {slot}")
        return dict(enumerate(inputs))

    def run(self, client: Client, command: messages.Run) -> Steps:
        """A group that fails passes its failure on to what depends on it. The rest of the plan still runs."""
        placed = client.plans.get(command.plan_id)
        if placed is None:
            raise ProtocolError(f"no plan has id {command.plan_id}")
        if isinstance(placed, Placed):
            values = self._bind(client, command, placed)
            if not placed.is_compiled:
                try:
                    yield from placed.compile()
                except Exception as error:  # noqa: BLE001 - the reads that need the outputs raise it
                    placed = failure_of(error)
        if isinstance(placed, Failure):
            for _, array_id in command.outputs:
                self._arrays.residency.add(client.token, array_id, Resident(Slot("bool", 1), failure=placed))
            return
        kept = dict(command.outputs)
        try:
            for stage in placed.stages:
                inputs = [values[index] for index in stage.call.inputs]
                outputs = [Resident(placed.slots[index]) for index in stage.call.outputs]
                values.update(zip(stage.call.outputs, outputs, strict=True))
                yield from self._run_stage(client, stage, inputs, outputs, command.scalars)
                for index in stage.expires:
                    if index not in kept:
                        self._arrays.free(values.pop(index).vacate())
                yield None
            for index, array_id in kept.items():
                self._arrays.residency.add(client.token, array_id, values.pop(index))
            self._counters.plans_run += 1
        finally:
            for index, array in values.items():
                if index >= placed.source.input_count:
                    self._arrays.free(array.vacate())

    def _run_stage(
        self, client: Client, stage: Stage, inputs: list[Resident], outputs: list[Resident], scalars: list[bytes]
    ) -> Steps:
        provider, name = stage.provider, stage.provider.name
        failure = next((array.failure for array in inputs if array.failure is not None), None)
        if failure is None:
            try:
                for array in inputs:
                    if name not in array.copies:
                        yield from self._arrays.migrate(array, provider)
                for array in outputs:
                    array.copies[name] = provider.allocate(array.slot.nbytes)
                yield from stage.task(
                    [array.copies[name] for array in inputs],
                    [array.copies[name] for array in outputs],
                    [scalars[index] for index in stage.call.scalars],
                )
            except Exception as error:  # noqa: BLE001 - the reads that need the outputs raise it
                failure = failure_of(error)
        if failure is not None:
            for array in outputs:
                array.failure = failure
                self._arrays.free(array.vacate())
            return
        self._counters.groups_run[name] += 1
        if stage.fallback is not None:
            self._counters.fallbacks[stage.fallback] += 1
            if stage.nbytes >= _WARN_NBYTES and stage.fallback not in client.warned:
                client.warned.add(stage.fallback)
                client.warnings.append(f"a large {stage.call.group.kind} group ran on the CPU: {stage.fallback}")
