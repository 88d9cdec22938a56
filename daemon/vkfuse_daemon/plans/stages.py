"""A placed group, and the stages of one run: which of them write over their inputs depends on who else holds those."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vkfuse_plan import overwriting
from vkfuse_plan.plan import AssignGroup, Call, ScatterGroup, Slot
from vkfuse_providers.spec import Declined, InPlace, Provider, Task

IN_USE = "another array, or a result that has not been computed yet, still needs the old value"
SHARED = "another process, a published name or a pickle holds the old value"
NO_ROOM = "the rest of its plan might not have fitted in memory, and a failure has to leave the old value"
_READ_LATER = "its plan reads much of the old value during the write or after it"


class Stage(Struct, eq=False, gc=False):
    """Nothing that it holds leads back to it, and each size of a plan has many, so the garbage collector skips it."""

    call: Call
    provider: Provider[Any]
    # As the provider or a plugin made it, and as it is run.
    own_task: Task[Any]
    task: Task[Any]
    # Why it does not run on the main provider, if it does not.
    fallback: str | None
    nbytes: int
    # Its place in the plan.
    number: int
    # The plugin whose code runs, and what plugins had to say.
    plugin: str | None = None
    notes: tuple[str, ...] = ()
    # The slots that nothing after this stage reads.
    expires: tuple[int, ...] = ()
    # The outputs that take over an input's memory.
    in_place: InPlace = ()
    # For a write that copies its whole array, why.
    copies_because: str | None = None

    @property
    def is_check(self) -> bool:
        """Whether its task gives a verdict."""
        return self.call.group.kind == "check" or hasattr(self.own_task, "record_nbytes")


@dataclass(slots=True)
class Schedule:
    stages: list[Stage]
    # The plan's inputs that it writes over.
    overwritten: list[int]
    # The stages after the first such write, which must not fail for want of memory.
    committed: list[Stage]
    is_compiled: bool = False
    # What `execution/donations.py` has worked out of their memory.
    needs: Any = None
    # And what `execution/joining.py` has made of them, by the slots that are kept.
    joined: dict[tuple[int, ...], Any] = dataclasses.field(default_factory=dict)


def _could_write_over(call: Call, slots: Sequence[Slot], theirs: set[int]) -> bool:
    """A quick test. Other groups than writes take over only an equal array of a client's."""
    if isinstance(call.group, AssignGroup | ScatterGroup):
        return True
    outputs = [slots[each] for each in call.outputs]
    return any(slots[each] in outputs for each in theirs.intersection(call.inputs))


class Schedules:
    """`in_place` gives a stage's twin that writes over inputs, or raises Declined."""

    def __init__(
        self, stages: list[Stage], slots: Sequence[Slot], input_count: int, in_place: Callable[[Stage, InPlace], Stage]
    ) -> None:
        self._stages, self._slots, self._input_count, self._in_place = stages, slots, input_count, in_place
        last_reader = {slot: stage for stage in stages for slot in stage.call.inputs}
        # By the numbers of stages that write or could: the slot that each writes into, if any, and the operands that
        # it could write over if nobody else wants them.
        self._writes: dict[int, tuple[int | None, list[int]]] = {}
        # The slots whose memory may have been a client's.
        theirs = set(range(input_count))
        for stage in stages:
            if overwriting.is_candidate(call := stage.call, slots) and _could_write_over(call, slots, theirs):
                operands = [x for x in overwriting.overwritable(call, slots) if last_reader[call.inputs[x]] is stage]
                if (written := overwriting.written(call, slots)) is not None or operands:
                    self._writes[stage.number] = written, operands
                    theirs.update(call.outputs)
        # The slots whose other holders decide a run's schedule.
        self.deciding = frozenset(
            stages[number].call.inputs[each] for number, (_, operands) in self._writes.items() for each in operands
        )

    def make(self, held: dict[int, str]) -> Schedule:
        """`held` says why some of the deciding slots must stay as they are."""
        stages, overwritten, first = self._stages.copy(), [], None
        # Other groups than writes take over only memory that a client has given up. Temporaries come from a pool.
        given_up = set(range(self._input_count))
        for number, (written, operands) in self._writes.items():
            stage = stages[number]
            call, reason = stage.call, _READ_LATER
            free = [each for each in operands if call.inputs[each] not in held]
            if written is None:
                free = [each for each in free if call.inputs[each] in given_up]
            elif operands and not free:
                reason = held[call.inputs[operands[0]]]
            if pairs := self._paired(call, free):
                try:
                    stage = self._in_place(stage, pairs)
                except Declined as declined:
                    reason = str(declined)
            for output, operand in stage.in_place:
                if (slot := call.inputs[operand]) in given_up:
                    given_up.add(call.outputs[output])
                if slot < self._input_count:
                    overwritten.append(slot)
                    first = number if first is None else first
            if written is not None and not stage.in_place:
                stage = replace(stage, copies_because=reason)
            stages[number] = stage
        return Schedule(stages, overwritten, [] if first is None else stages[first + 1 :])

    def _paired(self, call: Call, operands: list[int]) -> InPlace:
        pairs = []
        for output, slot in enumerate(call.outputs):
            if alike := [each for each in operands if self._slots[call.inputs[each]] == self._slots[slot]]:
                operands.remove(alike[0])
                pairs.append((output, alike[0]))
        return tuple(pairs)
