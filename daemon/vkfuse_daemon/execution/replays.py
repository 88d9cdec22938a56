"""Running a plan again, at a cost that grows neither with its groups nor with the inputs that it had last time too.

Whatever is unusual about a run, be it a failure, a lack of room or a bad request, sends it to `runs.py` untouched.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from vkfuse_daemon.execution import donations
from vkfuse_daemon.execution.definitions import Definitions
from vkfuse_daemon.execution.habits import MAX_READY, Habit, Split
from vkfuse_daemon.execution.joining import JoinedSchedule, Joining
from vkfuse_daemon.execution.runs import OVERWRITTEN, Runs
from vkfuse_daemon.memory.eviction import Eviction
from vkfuse_daemon.memory.verdicts import inherited
from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Residency, Resident, unbind
from vkfuse_daemon.state.counters import Counters
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Work
from vkfuse_plan.errors import OutOfMemory
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire.messages import Run
from vkfuse_providers.spec import Declined, Steps, Verdict
from vkfuse_providers.spec.joining import Bound

_slot_of, _id_of = operator.itemgetter(0), operator.itemgetter(1)


class _Ready(NamedTuple):
    valid: ValidPlan
    schedule: JoinedSchedule
    bound: Bound
    split: Split
    # Those of the changing inputs.
    slots: list[Slot]


class Replays:
    def __init__(
        self,
        providers: Providers,
        residency: Residency,
        eviction: Eviction,
        counters: Counters,
        definitions: Definitions,
    ) -> None:
        self._main, self._name = providers.main, providers.main.name
        self._residency, self._eviction, self._counters, self._definitions = residency, eviction, counters, definitions
        self._joining = Joining(providers.main)
        self._by_group = Runs(providers, residency, eviction, counters, definitions).run
        self.run = self._by_group if providers.main.joiner is None else self._run

    def _run(self, lane: Lane, command: Run) -> Steps:
        habit = lane.client.habits.get(command.plan_id)
        if habit is None or len(command.inputs) != len(habit.last_ids):
            self._begin_habit(lane, command)
            return self._by_group(lane, command)
        if (found := self._match(lane, command, split := habit.follow(command))) is None:
            return self._by_group(lane, command, replay=functools.partial(self._at_new_size, lane, command, split))
        ready, inputs = found
        for array in inputs:
            if array.verdicts or self._name not in array.copies:
                return self._run_in_steps(lane, command, ready, inputs)
        if not ready.bound.is_next():
            return self._run_in_steps(lane, command, ready, inputs)
        new: list[Any] = []
        try:
            checks = ready.bound(self._buffers(lane, command, ready, inputs, new), command.scalars)
        except (Declined, OutOfMemory):
            self._free(new)
            return self._by_group(lane, command)
        self._conclude(lane, command, ready, inputs, new, (), checks)
        return ()

    def _at_new_size(self, lane: Lane, command: Run, split: Split) -> Steps | None:
        """While it was made ready, another lane may have given the id to another plan, which ends the split."""
        found = None if split.has_ended else self._match(lane, command, split)
        return None if found is None else self._run_in_steps(lane, command, *found)

    def _begin_habit(self, lane: Lane, command: Run) -> None:
        client, joiner = lane.client, self._main.joiner
        assert joiner is not None
        if (habit := client.habits.pop(command.plan_id, None)) is not None:
            habit.end()
        # What is kept of a run that makes no sense is no larger than a plan that the client has defined.
        if len(command.inputs) < client.plan_nbytes.get(command.plan_id, 0):
            client.habits[command.plan_id] = Habit(lane.account, command.inputs, joiner, self._name)

    def _match(self, lane: Lane, command: Run, split: Split) -> tuple[_Ready, list[Resident]] | None:
        """What the run needs and its changing inputs, if nothing about it is unusual."""
        ids, outputs, arrays, inputs, slots = command.inputs, command.outputs, lane.account.arrays, [], []
        for place in split.changing:
            array = arrays.get(ids[place])
            if array is None or array.missing_nbytes or array.failure is not None:
                return None
            inputs.append(array)
            slots.append(array.slot)
        holders = _holders(command.donated, split, inputs) if command.donated else ()
        if holders is None or self._eviction.is_contested:
            return None
        key = command.sizes, tuple(map(_slot_of, outputs)), holders
        ready: _Ready | None = split.ready[key] if key in split.ready else self._prepare(lane, command, split, key)
        if ready is None or slots != ready.slots or list(map(len, command.scalars)) != ready.valid.scalar_nbytes:
            return None
        for _, array_id in outputs:
            if array_id in arrays:
                return None
        if len(outputs) > 1 and len(set(map(_id_of, outputs))) < len(outputs):
            return None
        if ready.valid.is_small and ready.valid.stays_on_host([*inputs, *split.arrays]):
            return None
        return ready, inputs

    def _prepare(self, lane: Lane, command: Run, split: Split, key: Any) -> _Ready | None:
        """What holds for all runs with this key is remembered, be it that they cannot be replayed."""
        valid, kept, main = self._definitions.known(lane.client, command), key[1], self._main
        if valid is None or (placed := valid.placed[False]) is None:
            return None
        inputs = list(map(lane.account.arrays.__getitem__, command.inputs))
        if [array.slot for array in inputs] != valid.input_slots:
            return None
        if len(set(kept)) < len(kept) or not all(len(inputs) <= slot < len(valid.source.slots) for slot in kept):
            return None
        schedule = placed.usual or donations.choose(placed, inputs, command.donated, kept)
        if not schedule.is_compiled:
            return None
        assert main.joiner is not None
        ready, slots = None, [valid.input_slots[place] for place in split.changing]
        if (found := self._joining.joined(placed, schedule, kept)) is not None:
            ready = _Ready(valid, found, main.joiner.bind(found.task, split.lasting), split, slots)
        elif not placed.has_run:
            return None
        if len(split.ready) >= MAX_READY:
            del split.ready[next(iter(split.ready))]
        split.ready[key] = ready
        return ready

    def _run_in_steps(self, lane: Lane, command: Run, ready: _Ready, inputs: list[Resident]) -> Work[None]:
        """It may wait for its inputs' checks, for those that are on the host, and for room in submissions."""
        split, residency = ready.split, self._residency
        verdicts, failure = yield from inherited([verdict for array in inputs for verdict in array.verdicts])
        if failure is None and not self._eviction.is_contested:
            residency.pin(lane, self._name, [*inputs, *split.arrays])
            try:
                with contextlib.suppress(Declined, OutOfMemory):
                    for array in inputs:
                        if self._name not in array.copies:
                            yield from self._eviction.bring(lane, array, self._main)
                    # Meanwhile others may have spilled its inputs, or come to hold them.
                    if not split.has_ended and self._match(lane, command, split) == (ready, inputs):
                        return (yield from self._take_steps(lane, command, ready, inputs, verdicts))
            finally:
                residency.unpin(lane)
        # Meanwhile another lane may have given the id to another plan, which ends the split too.
        yield from self._by_group(lane, command, ready.valid)

    def _take_steps(
        self, lane: Lane, command: Run, ready: _Ready, inputs: list[Resident], verdicts: Sequence[Verdict]
    ) -> Work[None]:
        account, schedule, new = lane.account, ready.schedule, list[Any]()
        overwritten = [account.arrays[command.inputs[place]] for place in schedule.overwritten]
        gained_nbytes = 0
        try:
            buffers = self._buffers(lane, command, ready, inputs, new)
            gained_nbytes = max(0, schedule.kept_nbytes - schedule.overwritten_nbytes)
            account.coming_nbytes += gained_nbytes
            for array in overwritten:
                array.is_claimed = True
            checks = yield from ready.bound.steps(buffers, command.scalars)
        except BaseException:
            self._free(new)
            raise
        finally:
            account.coming_nbytes -= gained_nbytes
            for array in overwritten:
                array.is_claimed = False
        self._conclude(lane, command, ready, inputs, new, verdicts, checks)

    def _buffers(self, lane: Lane, command: Run, ready: _Ready, inputs: list[Resident], new: list[Any]) -> list[Any]:
        """Those that it allocates go into `new` too, even if it then raises OutOfMemory."""
        schedule, residency, name, buffers = ready.schedule, self._residency, self._name, []
        if residency.has_limit and command.outputs:
            residency.check_room(lane.account, schedule.kept_nbytes, schedule.overwritten_nbytes)
        for place in schedule.overwritten:
            unbind(lane.account.arrays[command.inputs[place]])
        now = ready.split.used_at = residency.tick()
        for array in inputs:
            array.used_at = now
            buffers.append(array.copies[name])
        for nbytes in schedule.new_nbytes:
            new.append(self._main.allocate(nbytes))
        return buffers + new

    def _free(self, buffers: Sequence[Any]) -> None:
        for buffer in buffers:
            self._main.free(buffer)

    def _conclude(
        self,
        lane: Lane,
        command: Run,
        ready: _Ready,
        inputs: list[Resident],
        new: list[Any],
        verdicts: Sequence[Verdict],
        checks: Sequence[Verdict],
    ) -> None:
        """The run has been handed over. `verdicts` are the open ones of its inputs, and `checks` its own."""
        residency, counters, account, schedule = self._residency, self._counters, lane.account, ready.schedule
        name, ids, buffers = self._name, command.inputs, iter(new)
        concerns = _concerns(ready.split, inputs, verdicts, checks) if verdicts or checks else None
        for (_, array_id), (slot, taken, depends) in zip(command.outputs, schedule.results):  # noqa: B905
            result = Resident(slot)
            if taken is None:
                residency.place(result, name, next(buffers))
            else:
                residency.place(result, *residency.displace(account.arrays[ids[taken]], name))
            if concerns:
                result.verdicts = tuple([verdict for verdict, bits in concerns if bits & depends])
            residency.add(account, array_id, result)
        for place in schedule.overwritten:
            self._eviction.free(residency.fail(account, ids[place], OVERWRITTEN))
        counters.count_run(lane.client, ready.valid)
        counters.plans_replayed += 1
        counters.groups_run[name] += schedule.group_count
        counters.writes_in_place += schedule.in_place_count
        if schedule.copies:
            counters.write_copies.update(schedule.copies)


def _holders(donated: Sequence[int], split: Split, inputs: list[Resident]) -> tuple[object, ...] | None:
    """All that `donations.choose` asks about the inputs that are given up. None if one is lasting or on the move."""
    by_place, found = dict(zip(split.changing, inputs, strict=True)), []
    counts = Counter(inputs) if len(set(inputs)) < len(inputs) else None
    for place in dict.fromkeys(donated):
        if (array := by_place.get(place)) is None or array.moving is not None or array.is_claimed:
            return None
        is_read_twice = (counts is not None and counts[array] > 1) or split in (array.bindings or ())
        found.append((place, is_read_twice, sum(array.holds.values()) > 1, len(array.holds) > 1))
    return tuple(found)


def _concerns(
    split: Split, inputs: Sequence[Resident], verdicts: Sequence[Verdict], checks: Sequence[Verdict]
) -> list[tuple[Verdict, int]]:
    """Each open verdict, with a bit for each input that it concerns, or for its own check."""
    bits = dict.fromkeys(verdicts, 0)
    for place, array in zip(split.changing, inputs, strict=True):
        for verdict in array.verdicts:
            if verdict in bits:
                bits[verdict] |= 1 << place
    first = len(split.changing) + len(split.held)
    return [*bits.items(), *((verdict, 1 << bit) for bit, verdict in enumerate(checks, first))]
