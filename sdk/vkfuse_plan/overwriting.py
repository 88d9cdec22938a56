"""Which inputs of a plan's groups may give their memory to an output, so that a write costs what it writes."""

import math
from collections import Counter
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


def _read_in_step(
    last: plan.Expression, shape: layout.Shape, call: Call, slots: Sequence[Slot], slot_count: float
) -> list[int]:
    """The large operands that only `last` reads, and only at the index of the result that it is computing."""
    in_step = [
        step.operand
        for index, step in enumerate(last.steps)
        if isinstance(step, Load)
        and (slot := call.inputs[step.operand]) < slot_count
        and slots[slot].nbytes >= LARGE_NBYTES
        and step.dtype in last.dtypes
        and index not in last.outputs
        and _is_whole(step, shape, slots[slot])
    ]
    if not in_step:
        return []
    reads = Counter(call.inputs[step.operand] for step, _ in call.group.leaves() if isinstance(step, Load))
    return [each for each in sorted(set(in_step)) if in_step.count(each) == reads[call.inputs[each]]]


def is_candidate(call: Call, slots: Sequence[Slot]) -> bool:
    """A quick test. For a call that fails it, neither `written` nor `overwritable` finds anything."""
    for slot in call.outputs:
        if slots[slot].nbytes >= LARGE_NBYTES:
            return True
    return type(call.group) is plan.AssignGroup or type(call.group) is plan.ScatterGroup


def overwritable(call: Call, slots: Sequence[Slot], slot_count: float = math.inf) -> list[int]:
    """The operands in the first `slot_count` slots of which the group reads no element that it may have written."""
    match group := call.group:
        case plan.ElementwiseGroup():
            return _read_in_step(group.body, group.shape, call, slots, slot_count)
        case plan.MatmulGroup() | plan.FusedMatmulGroup() | plan.ConvolutionGroup():
            return _read_in_step(group.epilogue, group.shape, call, slots, slot_count)
        case plan.ReductionGroup():
            return _read_in_step(group.epilogue, group.kept, call, slots, slot_count)
    if (slot := written(call, slots)) is None or slot >= slot_count:
        return []
    reads = [step.operand for step, _ in group.leaves() if isinstance(step, Load) and call.inputs[step.operand] == slot]
    return reads if len(reads) == 1 else []
