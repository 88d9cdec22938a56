"""Running a plan again, at a cost that grows neither with its groups nor with the inputs that it had last time too.

Whatever is unusual about a run, be it a failure, a lack of room or a bad request, sends it to `runs.py` untouched.
The arrays that a run brings go straight to the device if it is replayed at once, and are uploaded if it is not.
"""

import contextlib
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from vkfuse_daemon.execution import donations
from vkfuse_daemon.execution.definitions import Definitions, defined
from vkfuse_daemon.execution.foresight import Foresight
from vkfuse_daemon.execution.habits import Habit, Split
from vkfuse_daemon.execution.joining import JoinedSchedule, Joining
from vkfuse_daemon.execution.runs import OVERWRITTEN, STAGES_WORTH_JOINING, Runs
from vkfuse_daemon.memory.eviction import Eviction
from vkfuse_daemon.memory.transfers import Transfers
from vkfuse_daemon.memory.verdicts import inherited, is_sound
from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Residency, Resident, claim, unbind, unclaim
from vkfuse_daemon.state.client import Defined
from vkfuse_daemon.state.counters import Counters
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Work
from vkfuse_plan.errors import OutOfMemory
from vkfuse_plan.plan import Slot
from vkfuse_plan.templates import Template
from vkfuse_plan.wire.messages import GIVEN, Given, Run, Span
from vkfuse_providers.spec import Declined, Steps, Verdict
from vkfuse_providers.spec.joining import Bound

_slot_of, _id_of = operator.itemgetter(0), operator.itemgetter(1)
_slot_held, _given_nbytes = operator.attrgetter("slot"), operator.attrgetter("slot.nbytes")
# Among a run's inputs, this stands for each that it has brought. Being claimed, it is never written over.
_BROUGHT = Resident(Slot("bool", 1))
_BROUGHT.is_claimed = True
# The results of a plan with so many sizes get one of a few, so that they find the memory that earlier ones have left.
_MANY_SIZES, _MAX_ROOMY_NBYTES, _SIGNIFICANT_BITS = 8, 8 << 20, 3


class _Ready(Struct, eq=False):
    valid: ValidPlan
    schedule: JoinedSchedule
    bound: Bound
    split: Split
    # Those of the changing inputs.
    slots: list[Slot]
    # For each result, whether it depends on each of the plan's checks.
    checked_by: list[list[int]]
    # What to allocate for those that need memory of their own.
    new_nbytes: Sequence[int]


class Replays:
    def __init__(
        self,
        providers: Providers,
        residency: Residency,
        eviction: Eviction,
        transfers: Transfers,
        counters: Counters,
        definitions: Definitions,
    ) -> None:
        self._main, self._name = providers.main, providers.main.name
        self._residency, self._eviction, self._counters, self._definitions = residency, eviction, counters, definitions
        self._joining = Joining(providers.main)
        self.foresight = Foresight(definitions, self._joining)
        self._by_group = Runs(providers, residency, eviction, counters, definitions).run
        self._with_given = transfers.with_given

    def run(self, lane: Lane, command: Run, split: Split | None = None) -> Steps:
        if split is None or split.has_ended:
            habit = lane.client.habits.get(command.plan_id)
            split = habit.follow(command) if habit and len(command.inputs) == len(habit.last_ids) else None
        found = split and self._match(lane, command, split)
        if found and self._run_at_once(lane, command, *found):
            return ()
        plan = lane.client.plans.get(command.plan_id)
        if split is not None and isinstance(plan, Template) and self.foresight.is_at(plan, command.sizes):
            return self._after_foresight(lane, plan, split, command)
        if command.given:
            plan = defined(lane.client, command.plan_id)
            return self._with_given(lane, command, functools.partial(self._after_wait, lane, plan, split))
        if found:
            return self._run_in_steps(lane, command, *found)
        if split is None:
            self._begin_habit(lane, command)
            return self._by_group(lane, command)
        return self._by_group(lane, command, replay=functools.partial(self._at_new_size, lane, command, split))

    def _run_at_once(self, lane: Lane, command: Run, ready: _Ready, inputs: list[Resident]) -> bool:
        """Whether it has been handed over."""
        for array in inputs:
            if (array.verdicts and not is_sound(array)) or (self._name not in array.copies and array is not _BROUGHT):
                return False
        staged: Sequence[Any] = ()
        new: list[Any] = []
        passing: list[Any] = []
        nbytes = 0
        try:
            if command.given:
                nbytes = sum(map(_given_nbytes, command.given))
                if self._residency.has_limit:
                    self._residency.check_room(lane.account, nbytes + ready.schedule.kept_nbytes)
                staged = self._stage(lane, command.given, ready.bound, passing)
            if not ready.bound.is_next():
                return False
            checks = ready.bound.run(self._buffers(lane, command, ready, inputs, new, iter(staged)), command.scalars)
        except (Declined, OutOfMemory):
            self._free(new)
            return False
        finally:
            self._free(passing)
        self._counters.uploaded_bytes += nbytes
        lane.client.uploaded_nbytes += nbytes
        self._conclude(lane, command, ready, new, checks)
        return True

    def _stage(self, lane: Lane, given: Sequence[Given], bound: Bound, passing: list[Any]) -> Sequence[Any]:
        """Buffers with these arrays. Those to be freed after the run go into `passing`, even if it then raises."""
        inline = [each.data for each in given if isinstance(each.data, bytes)]
        if len(inline) < len(given) and not bound.is_next():
            raise Declined("the submission has no room for the run")
        staged = list(bound.stage(inline)) if inline else []
        passing += staged[:1]
        for place, each in enumerate(given) if len(inline) < len(given) else ():
            if isinstance(each.data, Span):
                host, main, client = lane.client.segments.bytes_at(each.data), self._main, lane.client
                passing.append(buffer := main.allocate(_roomy(each.nbytes)))
                if main.upload(buffer, 0, host) != ():
                    raise Declined("its upload takes steps")
                assert host.segment is not None
                client.uploading = main.keeps_reading(host.segment) or client.uploading
                staged.insert(place, buffer)
        return staged

    def _after_foresight(self, lane: Lane, plan: Defined, split: Split, command: Run) -> Steps:
        yield from self.foresight.finish()
        yield from self._after_wait(lane, plan, split, command)

    def _after_wait(self, lane: Lane, plan: Defined, split: Split | None, command: Run) -> Steps:
        """Meanwhile another lane may have given the id to another plan."""
        if lane.client.plans.get(command.plan_id) is plan:
            yield from self.run(lane, command, split)
        else:
            yield from self._by_group(lane, command, (yield from self._definitions.find(lane, command, plan)))

    def _at_new_size(self, lane: Lane, command: Run, split: Split) -> Steps | None:
        """While it was made ready, another lane may have given the id to another plan, which ends the split."""
        found = None if split.has_ended else self._match(lane, command, split)
        return None if found is None else self._run_in_steps(lane, command, *found)

    def _begin_habit(self, lane: Lane, command: Run) -> None:
        client, joiner = lane.client, self._main.joiner
        if (habit := client.habits.pop(command.plan_id, None)) is not None:
            habit.end()
        # What is kept of a run that makes no sense is no larger than a plan that the client has defined.
        if joiner is not None and len(command.inputs) < client.plan_nbytes.get(command.plan_id, 0):
            client.habits[command.plan_id] = Habit(lane.account, command.inputs, joiner, self._name)

    def _match(self, lane: Lane, command: Run, split: Split) -> tuple[_Ready, list[Resident]] | None:
        """What the run needs and its changing inputs, if nothing about it is unusual."""
        ids, outputs, arrays, inputs, slots = command.inputs, command.outputs, lane.account.arrays, [], []
        given = command.given[::-1]
        for place in split.changing:
            if (array := arrays.get(ids[place])) is not None and not array.missing_nbytes and array.failure is None:
                inputs.append(array)
                slots.append(array.slot)
            elif ids[place] == GIVEN and given and (each := given.pop()).nbytes == each.slot.nbytes:
                inputs.append(_BROUGHT)
                slots.append(each.slot)
            else:
                return None
        holders = _holders(command.donated, split, inputs) if command.donated else ()
        if given or holders is None or self._eviction.is_contested:
            return None
        key = command.sizes, tuple(map(_slot_of, outputs)), holders
        if (ready := split.ready.get(key)) is None and key not in split.ready:
            ready = self._prepare(lane, command, split, key, slots)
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

    def _prepare(self, lane: Lane, command: Run, split: Split, key: Any, slots: list[Slot]) -> _Ready | None:
        """What holds for all runs with this key is remembered, be it that they cannot be replayed.

        `slots` are those of the changing inputs.
        """
        valid, kept, main = self._definitions.known(lane.client, command), key[1], self._main
        if valid is None or (placed := valid.placed[False]) is None:
            return None
        inputs = list(map(lane.account.arrays.get, command.inputs, itertools.repeat(_BROUGHT)))
        input_slots = list(map(_slot_held, inputs))
        for place, slot in zip(split.changing, slots, strict=True):
            input_slots[place] = slot
        if input_slots != valid.input_slots:
            return None
        if len(set(kept)) < len(kept) or not all(len(inputs) <= slot < len(valid.source.slots) for slot in kept):
            return None
        schedule = placed.usual or donations.choose(placed, inputs, command.donated, kept)
        if not schedule.is_compiled:
            return None
        assert main.joiner is not None
        ready = None
        if (found := self._joining.joined(placed, schedule, kept)) is not None:
            bound, nbytes = main.joiner.bind(found.task, split.lasting), found.new_nbytes
            nbytes = list(map(_roomy, nbytes)) if len(split.ready) >= _MANY_SIZES else nbytes
            ready = _Ready(valid, found, bound, split, slots, _checks(found, inputs), nbytes)
        elif not placed.has_run:
            return None
        valid.lasting = frozenset(split.held)
        split.add_ready(key, ready, len(schedule.stages))
        if ready is not None and len(schedule.stages) >= STAGES_WORTH_JOINING:
            plan, sizes = lane.client.plans[command.plan_id], split.sizes_after(command.sizes)
            if sizes is not None and isinstance(plan, Template):
                self.foresight.begin(plan, command.sizes, sizes, kept)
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
            buffers = self._buffers(lane, command, ready, inputs, new, iter(()))
            gained_nbytes = max(0, schedule.kept_nbytes - schedule.overwritten_nbytes)
            claim(account, overwritten, gained_nbytes)
            checks = yield from ready.bound.steps(buffers, command.scalars)
        except BaseException:
            self._free(new)
            raise
        finally:
            unclaim(account, overwritten, gained_nbytes)
        self._conclude(lane, command, ready, new, checks)
        if verdicts:
            concerns = _concerns(ready.split, inputs, verdicts)
            for (_, array_id), (_, _, depends) in zip(command.outputs, schedule.results, strict=True):
                result = account.arrays[array_id]
                result.verdicts = (*[verdict for verdict, bits in concerns if bits & depends], *result.verdicts)

    def _buffers(
        self, lane: Lane, command: Run, ready: _Ready, inputs: list[Resident], new: list[Any], staged: Iterator[Any]
    ) -> list[Any]:
        """Those that it allocates go into `new` too, even if it then raises OutOfMemory."""
        schedule, residency, name, buffers = ready.schedule, self._residency, self._name, []
        if residency.has_limit and command.outputs:
            residency.check_room(lane.account, schedule.kept_nbytes, schedule.overwritten_nbytes)
        for place in schedule.overwritten:
            unbind(lane.account.arrays[command.inputs[place]])
        now = ready.split.used_at = residency.tick()
        for array in inputs:
            array.used_at = now
            buffers.append(next(staged) if array is _BROUGHT else array.copies[name])
        for nbytes in ready.new_nbytes:
            new.append(self._main.allocate(nbytes))
        return buffers + new

    def _free(self, buffers: Sequence[Any]) -> None:
        for buffer in buffers:
            self._main.free(buffer)

    def _conclude(self, lane: Lane, command: Run, ready: _Ready, new: list[Any], checks: Sequence[Verdict]) -> None:
        """The run has been handed over."""
        residency, counters, account, schedule = self._residency, self._counters, lane.account, ready.schedule
        name, ids, buffers = self._name, command.inputs, iter(new)
        for (_, array_id), (slot, taken, _), checked_by in zip(command.outputs, schedule.results, ready.checked_by):  # noqa: B905
            buffer = next(buffers) if taken is None else residency.displace(account.arrays[ids[taken]], name)[1]
            result = residency.add_result(account, array_id, slot, buffer)
            if checks:
                result.verdicts = tuple(itertools.compress(checks, checked_by))
        for place in schedule.overwritten:
            self._eviction.free(residency.fail(account, ids[place], OVERWRITTEN))
        counters.count_run(lane.client, ready.valid)
        counters.plans_replayed += 1
        counters.groups_run[name] += schedule.group_count
        counters.writes_in_place += schedule.in_place_count
        if schedule.copies:
            counters.write_copies.update(schedule.copies)


@functools.lru_cache(64)
def _roomy(nbytes: int) -> int:
    unit = 1 << max(nbytes.bit_length() - _SIGNIFICANT_BITS, 0)
    return nbytes + -nbytes % unit if nbytes < _MAX_ROOMY_NBYTES else nbytes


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


def _checks(schedule: JoinedSchedule, inputs: Sequence[Resident]) -> list[list[int]]:
    return [[bits >> bit & 1 for bit in range(len(inputs), bits.bit_length())] for _, _, bits in schedule.results]


def _concerns(split: Split, inputs: Sequence[Resident], verdicts: Sequence[Verdict]) -> list[tuple[Verdict, int]]:
    """Each open verdict, with a bit for each input that it concerns."""
    bits = dict.fromkeys(verdicts, 0)
    for place, array in zip(split.changing, inputs, strict=True):
        for verdict in array.verdicts:
            if verdict in bits:
                bits[verdict] |= 1 << place
    return list(bits.items())
