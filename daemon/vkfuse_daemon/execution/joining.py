"""A schedule as one task of the main provider, and what a run of that task does to the plan's arrays."""

import operator
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence

from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plans.stages import Schedule, Stage
from vkfuse_providers.spec import Declined, Provider
from vkfuse_providers.spec.joining import Flow, Joiner, Part

_MAX_SETS_OF_RESULTS = 4
_without_sizes = operator.attrgetter(
    "call.inputs", "call.outputs", "call.scalars", "call.group.__class__", "in_place", "is_check"
)


class _Buffers:
    """Which buffer each slot of a schedule is. The outer ones are the inputs, then results with their own memory."""

    def __init__(self, stages: Sequence[Stage], slot_count: int, input_count: int, kept: Sequence[int]) -> None:
        # For each slot: the slot whose memory it has, and as bits the inputs and then the checks that it depends on.
        owner, depends = list(range(slot_count)), [1 << slot for slot in range(input_count)]
        depends += [0] * (len(owner) - input_count)
        next_check = input_count
        for stage in stages:
            call, bits = stage.call, 0
            for slot in call.inputs:
                bits |= depends[slot]
            if stage.is_check:
                bits, next_check = bits | 1 << next_check, next_check + 1
            for slot in call.outputs:
                depends[slot] = bits
            for output, operand in stage.in_place:
                owner[call.outputs[output]] = owner[call.inputs[operand]]
        outer = [*range(input_count), *(owner[slot] for slot in kept if owner[slot] >= input_count)]
        number = {slot: place for place, slot in enumerate(dict.fromkeys([*outer, *owner]))}

        def buffers(slots: Sequence[int]) -> list[int]:
            return [number[owner[slot]] for slot in slots]

        parts = [Part(buffers(x.call.inputs), buffers(x.call.outputs), x.call.scalars) for x in stages]
        self.flow = Flow(parts, len(outer))
        # For each buffer, the first slot that has it.
        self.slots = list(number)
        # For each result: the input whose memory it takes over or else None, and those bits.
        self.results = [(owner[slot] if owner[slot] < input_count else None, depends[slot]) for slot in kept]


class JoinedSchedule:
    def __init__(
        self, placed: Placed, schedule: Schedule, kept: Sequence[int], buffers: _Buffers, joiner: Joiner
    ) -> None:
        stages, nbytes = schedule.stages, list(map(placed.slot_nbytes.__getitem__, buffers.slots))
        # Other sizes find them as long as this holds them.
        self._buffers = buffers
        self.task = joiner.join(buffers.flow, [stage.task for stage in stages], nbytes)
        self.results = [(placed.slots[slot], *rest) for slot, rest in zip(kept, buffers.results, strict=True)]
        self.overwritten = schedule.overwritten
        self.overwritten_nbytes = sum(placed.slots[slot].nbytes for slot in schedule.overwritten)
        self.new_nbytes = nbytes[placed.source.input_count : buffers.flow.outer_count]
        self.kept_nbytes = sum(placed.slots[slot].nbytes for slot in kept)
        self.group_count = len(stages)
        self.in_place_count = len([stage for stage in stages if stage.in_place])
        self.copies = Counter[str]()
        for stage in stages:
            if stage.copies_because is not None:
                self.copies[stage.copies_because] += placed.slots[stage.call.outputs[0]].nbytes


class Joining:
    def __init__(self, main: Provider[object]) -> None:
        self._main = main
        self._buffers = weakref.WeakValueDictionary[Hashable, _Buffers]()

    def joined(self, placed: Placed, schedule: Schedule, kept: tuple[int, ...]) -> JoinedSchedule | None:
        """None if it has to run group by group. `kept` are distinct slots that the plan writes."""
        found: JoinedSchedule | None = schedule.joined.get(kept)
        if kept not in schedule.joined:
            found = self._join(placed, schedule, kept)
            if len(schedule.joined) >= _MAX_SETS_OF_RESULTS:
                schedule.joined.clear()
            if found is not None or placed.has_run:  # the first run may still have variants to time
                schedule.joined[kept] = found
        return found

    def _join(self, placed: Placed, schedule: Schedule, kept: tuple[int, ...]) -> JoinedSchedule | None:
        stages, counts, joiner = schedule.stages, (len(placed.slots), placed.source.input_count), self._main.joiner
        if joiner is None or [stage for stage in stages if stage.provider is not self._main]:
            return None
        if (buffers := self._buffers.get(key := (counts, kept, *map(_without_sizes, stages)))) is None:
            buffers = self._buffers[key] = _Buffers(stages, *counts, kept)
        try:
            return JoinedSchedule(placed, schedule, kept, buffers, joiner)
        except Declined:
            return None
