"""Running a placed plan."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from vkfuse_daemon.execution import donations
from vkfuse_daemon.execution.definitions import Definitions
from vkfuse_daemon.memory.eviction import Eviction
from vkfuse_daemon.memory.promises import Room
from vkfuse_daemon.memory.transfers import complete
from vkfuse_daemon.memory.verdicts import first_failure, inherited
from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plans.stages import NO_ROOM, Schedule, Stage
from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Residency, Resident, claim, unclaim
from vkfuse_daemon.state.counters import Counters
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Work
from vkfuse_plan.errors import OutOfMemory, ProtocolError
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Failure
from vkfuse_providers.spec import Steps, Verdict

log = logging.getLogger("vkfuse")

# A group this large that falls to the CPU is worth a warning.
_WARN_NBYTES = 4 << 20
# A pause may end a submission. If the clock alone said where, a run would seldom find its commands recorded.
_STAGES_AT_ONCE = 64
# With fewer, a run that may be the only one at its size is over sooner than its groups are joined.
STAGES_WORTH_JOINING = 8
OVERWRITTEN = Failure("ArrayLost", "this array was given up to a computation that has written over it")


def failure_of(error: Exception) -> Failure:
    """`error` for the client. One that is nobody's stated error is a fault here, and is logged with its traceback."""
    failure = Failure.of(error)
    if failure.kind == "Error":
        log.error("a request failed", exc_info=error)
    return failure


@dataclasses.dataclass(slots=True)
class _Run:
    lane: Lane
    placed: Placed
    # Its arrays, by slot.
    values: dict[int, Resident]
    kept: dict[int, int]
    scalars: list[bytes]
    # After OutOfMemory the client may send it again, so it writes over nothing more.
    may_be_repeated: bool = False


class Runs:
    def __init__(
        self,
        providers: Providers,
        residency: Residency,
        eviction: Eviction,
        counters: Counters,
        definitions: Definitions,
    ) -> None:
        self._definitions = definitions
        self._host = providers.host
        self._residency = residency
        self._eviction = eviction
        self._counters = counters

    def _bind(self, lane: Lane, command: messages.Run, valid: ValidPlan, kept: dict[int, int]) -> list[Resident]:
        source = valid.source
        inputs, slots = [], []
        for array_id in command.inputs:
            inputs.append(array := complete(lane, array_id))
            slots.append(array.slot)
        if slots != valid.input_slots and (
            len(inputs) != source.input_count
            or any(x.failure is None and x.slot != slot for x, slot in zip(inputs, valid.input_slots, strict=True))
        ):
            raise ProtocolError("the arrays of a run do not have the sizes and dtypes of its plan")
        if list(map(len, command.scalars)) != valid.scalar_nbytes:
            raise ProtocolError("the scalars of a run do not have the dtypes of its plan")
        if len(set(kept.values())) != len(command.outputs):
            raise ProtocolError("a run names an output twice")
        for slot, array_id in command.outputs:
            self._residency.check_unused(lane.account, array_id)
            if not source.input_count <= slot < len(source.slots):
                raise ProtocolError(f"the plan does not write slot {slot}")
        return inputs

    def _fail(self, lane: Lane, kept: dict[int, int], failure: Failure) -> None:
        for array_id in kept.values():
            self._residency.add(lane.account, array_id, Resident(Slot("bool", 1), failure))

    def run(
        self,
        lane: Lane,
        command: messages.Run,
        found: ValidPlan | Failure | None = None,
        replay: Callable[[], Steps | None] | None = None,
    ) -> Steps:
        """A group that fails passes its failure on to what depends on it. The rest of the plan still runs.

        Once a long plan is ready for its first run at these sizes, `replay` may give steps that do the run instead.
        """
        valid, kept = found or (yield from self._definitions.find(lane, command)), dict(command.outputs)
        residency, counters, free = self._residency, self._counters, self._eviction.free
        if isinstance(valid, Failure):
            self._fail(lane, kept, valid)
            return
        inputs = self._bind(lane, command, valid, kept)
        values, on_host = dict(enumerate(inputs)), valid.is_small and valid.stays_on_host(inputs)
        gained_nbytes = 0
        try:
            placed = valid.placed[on_host] or (yield from valid.place(on_host))
            while True:  # who holds the inputs may change while kernels are built
                schedule = placed.usual or donations.choose(placed, inputs, command.donated, kept)
                if residency.has_limit and kept:
                    freed_nbytes = sum(inputs[index].nbytes for index in schedule.overwritten)
                    residency.check_room(
                        lane.account, nbytes := sum(placed.slots[x].nbytes for x in kept), freed_nbytes
                    )
                    gained_nbytes = max(0, nbytes - freed_nbytes)
                if schedule.is_compiled:
                    break
                mark = lane.mark()
                yield from placed.compile(schedule.stages)
                schedule.is_compiled = True
                counters.timeline.add(lane, "compile", mark, "kernels")
        except Exception as error:  # noqa: BLE001 - the reads that need the outputs raise it
            self._fail(lane, kept, failure_of(error))
            return
        if replay and not placed.has_run and len(schedule.stages) >= STAGES_WORTH_JOINING and (steps := replay()):
            yield from steps
            return
        claim(lane.account, overwritten := [inputs[index] for index in schedule.overwritten], gained_nbytes)
        try:
            run = _Run(lane, placed, values, kept, command.scalars)
            if schedule.committed:
                yield from self._run_writes(run, schedule, inputs, command.donated)
            else:
                yield from self._run_stages(run, schedule.stages)
        except BaseException as error:
            for index, array in values.items():
                if index >= placed.source.input_count:
                    free(residency.vacate(array))
            if not isinstance(error, Exception):
                raise
            self._fail(lane, kept, failure_of(error))
            return
        finally:
            unclaim(lane.account, overwritten, gained_nbytes)
            for index in schedule.overwritten:
                if not inputs[index].copies and inputs[index].failure is None:
                    free(residency.fail(lane.account, command.inputs[index], OVERWRITTEN))
        for index, array_id in kept.items():
            residency.add(lane.account, array_id, values[index])
        if not (placed.has_run or run.may_be_repeated):
            placed.note_first_run()
        counters.count_run(lane.client, valid)

    def _run_writes(self, run: _Run, schedule: Schedule, inputs: list[Resident], donated: list[int]) -> Work[None]:
        """A run with stages after a write over an input makes that write only once it is sure of their memory."""
        first = len(schedule.stages) - 1 - len(schedule.committed)
        yield from self._run_stages(run, schedule.stages[:first])
        if not run.may_be_repeated:
            room = Room(self._eviction, self._host, run.lane, run.values)
            try:
                yield from room.take(donations.needs(schedule, run.placed, run.kept))
            except MemoryError:
                schedule = donations.choose(run.placed, inputs, donated, run.kept, has_room=False)
            else:
                return (yield from room.use(self._run_stages(run, schedule.stages[first:])))
            if not schedule.is_compiled:
                yield from run.placed.compile(schedule.stages)
                schedule.is_compiled = True
        yield from self._run_stages(run, schedule.stages[first:])

    def _run_stages(self, run: _Run, stages: Sequence[Stage]) -> Work[None]:
        placed, values = run.placed, run.values
        for stage in stages:
            if run.may_be_repeated and stage.in_place:
                yield from placed.compile([stage := placed.stages[stage.number]])
                stage = replace(stage, copies_because=NO_ROOM)
            failure = yield from self._run_stage(run.lane, placed, stage, values, run.scalars)
            if failure is not None and failure.kind == "OutOfMemory":
                run.may_be_repeated = True
            for index in stage.expires:
                if index not in run.kept:
                    self._eviction.free(self._residency.vacate(values.pop(index)))
            if stage is not stages[-1] and (
                (stage.number + 1) % _STAGES_AT_ONCE == 0 or not stage.provider.has_work or stage.provider.is_full
            ):
                yield None

    def _run_stage(
        self, lane: Lane, placed: Placed, stage: Stage, values: dict[int, Resident], scalars: list[bytes]
    ) -> Work[Failure | None]:
        call, failure = stage.call, None
        inputs, outputs, numbers = [], [], list(map(scalars.__getitem__, call.scalars))
        verdicts: tuple[Verdict, ...] = ()
        for index in call.inputs:
            inputs.append(array := values[index])
            failure = failure or array.failure
            verdicts += array.verdicts
        if verdicts and failure is None:
            verdicts, failure = yield from inherited(verdicts)
        if failure is None:
            for index in call.outputs:
                array = values[index] = Resident(placed.slots[index])
                array.verdicts = verdicts
                outputs.append(array)
            try:
                if self._eviction.exclusive_use is not None and stage.provider is not self._host:
                    yield from self._eviction.wait_for_device()
                try:
                    yield from self._attempt(lane, stage, inputs, outputs, numbers)
                except OutOfMemory:
                    stage = yield from self._find_room(lane, placed, stage, inputs, outputs, numbers)
            except Exception as error:  # noqa: BLE001 - the reads that need the outputs raise it
                failure = (yield from first_failure(verdicts)) or failure_of(error)
        if failure is not None:
            values.update((index, Resident(placed.slots[index], failure)) for index in call.outputs)
            return failure
        if stage.in_place:
            self._counters.writes_in_place += 1
        elif stage.copies_because is not None:
            self._counters.write_copies[stage.copies_because] += outputs[0].nbytes
        self._counters.groups_run[stage.provider.name] += 1
        if stage.fallback is not None:
            self._counters.fallbacks[stage.fallback] += 1
            if stage.nbytes >= _WARN_NBYTES and stage.fallback not in lane.client.warned:
                lane.client.warned.add(stage.fallback)
                lane.client.warnings += (f"a large {call.group.kind} group ran on the CPU: {stage.fallback}",)
        return None

    def _attempt(
        self,
        lane: Lane,
        stage: Stage,
        inputs: list[Resident],
        outputs: list[Resident],
        scalars: list[bytes],
        has_room: Callable[[], None] | None = None,
    ) -> Work[None]:
        provider, name, residency = stage.provider, stage.provider.name, self._residency
        is_on_device = provider is not self._host
        taken = {outputs[output]: inputs[operand] for output, operand in stage.in_place} if stage.in_place else {}
        residency.pin(lane, name, inputs + outputs)
        try:
            sources, targets = [], []
            for array in inputs:
                if name not in array.copies:
                    yield from self._eviction.bring(lane, array, provider)
                elif is_on_device:
                    residency.touch(array)
                sources.append(array.copies[name])
            for array in outputs:
                if array in taken:
                    while taken[array].moving is not None:  # another client had begun to spill it
                        yield taken[array].moving
                    targets.append(taken[array].copies[name])
                else:
                    targets.append(buffer := provider.allocate(array.nbytes))
                    residency.place(array, name, buffer)
            if has_room is not None:
                has_room()
            if not is_on_device:
                mark = lane.mark()
                try:
                    yield from stage.task(sources, targets, scalars)
                finally:  # or the work of a client that was killed would count as overhead
                    self._counters.timeline.add(lane, "compute", mark, stage.call.group.kind)
            else:  # the device times its own work
                steps: Any = stage.task(sources, targets, scalars)
                if type(verdict := (yield from steps)) is Verdict:
                    outputs[0].verdicts += (verdict,)
        except BaseException as error:
            # A task raises OutOfMemory only before it writes.
            for array in outputs if isinstance(error, OutOfMemory) else (*outputs, *taken.values()):
                self._eviction.free(residency.vacate(array))
            raise
        else:
            for array, old in taken.items():
                residency.place(array, *residency.displace(old, name))
                self._eviction.free(residency.vacate(old))
        finally:
            residency.unpin(lane)

    def _find_room(
        self,
        lane: Lane,
        placed: Placed,
        stage: Stage,
        inputs: list[Resident],
        outputs: list[Resident],
        scalars: list[bytes],
    ) -> Work[Stage]:
        """Run a stage that found no memory at once. Returns the stage as it ran."""
        eviction, name = self._eviction, stage.provider.name
        if stage.provider is not self._host:

            def attempt() -> Work[None]:
                return self._attempt(lane, stage, inputs, outputs, scalars, lambda: eviction.note_room(lane))

            missing_nbytes = sum(array.nbytes for array in (*inputs, *outputs) if name not in array.copies)
            with contextlib.suppress(OutOfMemory):
                yield from eviction.make_for(lane, attempt, missing_nbytes, inputs)
                return stage
            stage = yield from placed.crowded_out(stage)
        yield from eviction.make_host_room(
            sum(array.nbytes for array in (*inputs, *outputs) if self._host.name not in array.copies)
        )
        yield from self._attempt(lane, stage, inputs, outputs, scalars)
        return stage
