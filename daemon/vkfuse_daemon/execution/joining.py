"""A schedule as one task of the main provider, and what a run of that task does to the plan's arrays."""

from collections import Counter
from collections.abc import Sequence

from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plans.stages import Schedule
from vkfuse_providers.spec import Declined, Provider
from vkfuse_providers.spec.joining import Joiner, Part

_MAX_SETS_OF_RESULTS = 4


class JoinedSchedule:
    """Its outer buffers are the plan's inputs, and then the results that get memory of their own."""

    def __init__(self, placed: Placed, schedule: Schedule, kept: Sequence[int], joiner: Joiner) -> None:
        input_count, stages = placed.source.input_count, schedule.stages
        # For each slot: the slot whose memory it has, and as bits the inputs and then the checks that it depends on.
        owner, depends = list(range(len(placed.slots))), [1 << slot for slot in range(input_count)]
        depends += [0] * (len(owner) - input_count)
        next_check = input_count
        for stage in stages:
            call, bits = stage.call, 0
            for slot in call.inputs:
                bits |= depends[slot]
            if call.group.kind == "check":
                bits, next_check = bits | 1 << next_check, next_check + 1
            for slot in call.outputs:
                depends[slot] = bits
            for output, operand in stage.in_place:
                owner[call.outputs[output]] = owner[call.inputs[operand]]
        outer = [*range(input_count), *(owner[slot] for slot in kept if owner[slot] >= input_count)]
        number = {slot: place for place, slot in enumerate(dict.fromkeys([*outer, *owner]))}

        def buffers(slots: Sequence[int]) -> list[int]:
            return [number[owner[slot]] for slot in slots]

        parts = [Part(x.task, buffers(x.call.inputs), buffers(x.call.outputs), x.call.scalars) for x in stages]
        self.task = joiner.join(parts, [placed.slots[slot].nbytes for slot in number], len(outer))
        # For each result: its slot, the input whose memory it takes over or else None, and those bits.
        self.results = [(placed.slots[x], owner[x] if owner[x] < input_count else None, depends[x]) for x in kept]
        self.overwritten = schedule.overwritten
        self.overwritten_nbytes = sum(placed.slots[slot].nbytes for slot in schedule.overwritten)
        self.new_nbytes = [placed.slots[slot].nbytes for slot in outer[input_count:]]
        self.kept_nbytes = sum(placed.slots[slot].nbytes for slot in kept)
        self.group_count = len(stages)
        self.in_place_count = sum(bool(stage.in_place) for stage in stages)
        self.copies = Counter[str]()
        for stage in stages:
            if stage.copies_because is not None:
                self.copies[stage.copies_because] += placed.slots[stage.call.outputs[0]].nbytes


def joined(placed: Placed, schedule: Schedule, kept: tuple[int, ...], main: Provider[object]) -> JoinedSchedule | None:
    """None if it has to run group by group. `kept` are distinct slots that the plan writes."""
    if kept not in schedule.joined:
        if len(schedule.joined) >= _MAX_SETS_OF_RESULTS:
            schedule.joined.clear()
        schedule.joined[kept] = None
        if main.joiner is not None and all(stage.provider is main for stage in schedule.stages):
            try:
                schedule.joined[kept] = JoinedSchedule(placed, schedule, kept, main.joiner)
            except Declined:
                return None
    found: JoinedSchedule | None = schedule.joined[kept]
    return found
