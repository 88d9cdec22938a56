"""Deciding which arrays a run writes over. To every observer they stay as they were, since there is none."""

from collections import Counter
from collections.abc import Collection, Sequence

from vkfuse_daemon.memory.promises import Share, shares_of
from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plans.stages import IN_USE, NO_ROOM, SHARED, Schedule
from vkfuse_daemon.residency import Resident
from vkfuse_plan.errors import OutOfMemory


def choose(
    placed: Placed,
    inputs: Sequence[Resident],
    donated: Collection[int],
    kept: Collection[int],
    *,
    has_room: bool = True,
) -> Schedule:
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
        elif not has_room:
            held[slot] = NO_ROOM
    return placed.schedule(held)


def needs(schedule: Schedule, placed: Placed, kept: Collection[int]) -> list[Share]:
    """Those of its stages from the first write on. Raises OutOfMemory if they are not known."""
    if schedule.needs is None or schedule.needs[0] != set(kept):
        schedule.needs = set(kept), shares_of(schedule.stages[-1 - len(schedule.committed) :], placed.slots, kept)
    shares: list[Share] = schedule.needs[1]
    return shares


def foresee(placed: Placed, inputs: Sequence[Resident], donated: Collection[int], kept: Collection[int]) -> Schedule:
    """`choose` for `explain`, which spills nothing to find out whether there is room."""
    schedule = choose(placed, inputs, donated, kept)
    try:
        for share in needs(schedule, placed, kept) if schedule.committed else ():
            if share.promiser is not None:
                share.promiser().end()
    except OutOfMemory:
        return choose(placed, inputs, donated, kept, has_room=False)
    return schedule
