"""Which inputs of a plan's groups may give their memory to an output, so that a write costs what it writes."""

import math
from collections.abc import Sequence

from vkfuse_plan import layout, plan
from vkfuse_plan.plan import Call, Load, Slot

# Writing over a smaller array saves too little to be worth a kernel of its own, or a further group.
LARGE_NBYTES = 512 << 10


def _is_whole(load: Load, shape: layout.Shape, slot: Slot) -> bool:
    return slot.size == math.prod(shape) and layout.strided(shape, load.strides, load.offset) == layout.dense(shape)


def written(call: Call, slots: Sequence[Slot]) -> int | None:
    """The slot of the array that an assignment or a scatter writes into, unless it starts from a view of that."""
    if isinstance(group := call.group, plan.AssignGroup | plan.ScatterGroup):
        slot = call.inputs[group.base.operand]
        return slot if _is_whole(group.base, group.shape, slots[slot]) else None
    return None


def overwritable(call: Call, slots: Sequence[Slot]) -> list[int]:
    """The operands of which the group reads no element that it may have written by then."""
    if isinstance(group := call.group, plan.ElementwiseGroup):
        dtypes = group.body.dtypes
        found = {
            operand
            for operand, slot in enumerate(map(slots.__getitem__, call.inputs))
            if slot.nbytes >= LARGE_NBYTES and slot.dtype in dtypes
        }
        for index, step in enumerate(group.body.steps if found else ()):
            if isinstance(step, plan.Lookup):
                found.discard(step.table.operand)
            elif isinstance(step, Load) and (
                index in group.body.outputs or not _is_whole(step, group.shape, slots[call.inputs[step.operand]])
            ):
                found.discard(step.operand)
        return [operand for operand in sorted(found) if call.inputs.count(call.inputs[operand]) == 1]
    if (slot := written(call, slots)) is None:
        return []
    reads = [step.operand for step, _ in group.leaves() if isinstance(step, Load) and call.inputs[step.operand] == slot]
    return reads if len(reads) == 1 else []
