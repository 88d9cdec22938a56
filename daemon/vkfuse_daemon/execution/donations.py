"""Deciding which arrays a run writes over. To every observer they stay as they were, since there is none."""

from collections import Counter
from collections.abc import Collection, Sequence

from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plans.stages import IN_USE, NO_ROOM, SHARED, Schedule, peak_nbytes
from vkfuse_daemon.residency import Resident
from vkfuse_plan.errors import OutOfMemory


def _has_room(schedule: Schedule, placed: Placed, kept: Collection[int]) -> bool:
    if schedule.peak is None or schedule.peak[0] != set(kept):
        schedule.peak = set(kept), peak_nbytes(schedule.committed, placed.slots, kept)
    try:
        for provider, nbytes in schedule.peak[1].items():
            provider.free(provider.allocate(nbytes))
    except OutOfMemory:
        return False
    return True


def choose(placed: Placed, inputs: Sequence[Resident], donated: Collection[int], kept: Collection[int]) -> Schedule:
    """`donated` are the inputs that the client has no further use for, and `kept` the results that it wants."""
    held, given_up, counts = {}, set(donated), Counter(inputs)
    for slot in placed.schedules.deciding:
        if slot >= placed.source.input_count:
            if slot in kept:
                held[slot] = IN_USE
        elif slot not in given_up or slot >= len(inputs) or counts[array := inputs[slot]] > 1:
            held[slot] = IN_USE
        elif sum(array.holds.values()) > 1:
            held[slot] = SHARED if len(array.holds) > 1 else IN_USE
    schedule = placed.schedule(held)
    if schedule.committed and not _has_room(schedule, placed, kept):
        inputs_left = {slot: NO_ROOM for slot in placed.schedules.deciding if slot < placed.source.input_count}
        return placed.schedule(inputs_left | held)
    return schedule
