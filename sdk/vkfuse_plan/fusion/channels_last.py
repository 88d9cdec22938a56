"""Choosing the arrays between convolutions that are stored with the channels of each pixel side by side.

One pass from the last call to the first. A convolution asks for its images in that order. A call that is asked stores
its results so, if none is a result of the plan and all their readers can follow, and then asks for what it reads.
Fusion is settled by then, so a plan has the same groups either way.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from vkfuse_plan import graph, ops, plan
from vkfuse_plan.attributes import Within
from vkfuse_plan.dtypes import DTypeName
from vkfuse_plan.fusion import reordering
from vkfuse_plan.fusion.reordering import Images
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Strides
from vkfuse_plan.plan import Call, Group, Slot

# Those of the convolutions that gain, which are the ones that tensor cores take.
DTYPES: frozenset[DTypeName] = frozenset({"float16", "bfloat16"})
# With fewer, neighbouring threads are better off along the pixels.
MIN_CHANNELS = 16


def _as_read(strides: Strides, count: int, size: int) -> Images | None:
    """An array of `size` as images, for a reader whose last `count` axes run along the channels."""
    pixels = min([abs(step) for step in strides[-count:] if step], default=1)
    if pixels == 1:
        return None
    image = min([abs(step) for step in strides[:-count] if abs(step) > pixels], default=size)
    is_whole = image % pixels == 0 and size % image == 0
    return Images(size // image, image // pixels, pixels) if is_whole else None


def _accesses(group: Group) -> Iterator[tuple[int, Strides]]:
    """The operands that a group whose channels are last reads in step with its results, and how."""
    if isinstance(group, plan.ChannelsLastGroup):
        yield from ((step.operand, step.strides) for step in group.epilogue.indexed if isinstance(step, plan.Load))
    else:
        yield from ((load.operand, load.strides) for load, _ in reordering.loads_of(group))
        yield from ((operand, start.strides) for operand, start in reordering.table_starts(group))


def _runs_along_channels(group: Group, operand: int) -> bool:
    """Whether a reader's neighbouring results come from neighbouring channels, as those of a global mean do."""
    reduced = group.axes if isinstance(group, plan.ReductionGroup) else ()
    found = [
        [step for axis, step in enumerate(load.strides) if shape[axis] > 1 and axis not in reduced][-1:]
        for load, shape in reordering.loads_of(group)
        if load.operand == operand
    ]
    return bool(found) and all(each == [1] for each in found)


def _is_hindered(group: Group, operand: int) -> bool:
    """Whether a convolution takes the array as anything but images, as those of the filters' gradients do."""
    if not isinstance(group, plan.ConvolutionGroup):
        return False
    return group.w.load.operand == operand or (group.x.load.operand == operand and not group.reads_channels_last)


class _Chooser:
    def __init__(self, calls: Sequence[Call], slots: Sequence[Slot], spans: Mapping[int, list[int | None]]) -> None:
        self.calls = list(calls)
        self.slots = slots
        # By slot: the span of each lookup in it, the calls that read it, and how the last of those would have it.
        self.spans = spans
        self.readers = defaultdict[int, list[int]](list)
        self.asked: dict[int, Images] = {}
        for number, call in enumerate(calls):
            for slot in call.inputs:
                self.readers[slot].append(number)

    def ask(self, slot: int, strides: Strides, count: int) -> None:
        if slot not in self.asked and (images := _as_read(strides, count, self.slots[slot].size)) is not None:
            self.asked[slot] = images

    def offer(self, call: Call) -> Images | None:
        """How the call's results would be stored."""
        if isinstance(group := call.group, plan.ConvolutionGroup):
            images = Images(group.shape[0], math.prod(group.shape[1:3]), math.prod(group.size))
            return images if group.x.load.dtype in DTYPES and images.pixels > 1 else None
        return next((self.asked[slot] for slot in call.outputs if slot in self.asked), None)

    def followers(self, call: Call, images: Images) -> dict[int, Group] | None:
        """The readers of the call's results as they would be, if all can follow and the change is worth making."""
        groups, are_content = dict[int, Group](), True
        for slot in call.outputs:
            if any(span is None or images.pixels % span for span in self.spans.get(slot, ())):
                return None
            for number in self.readers[slot]:
                operand = (reader := self.calls[number]).inputs.index(slot)
                group = reordering.reading(groups.get(number, reader.group), operand, images)
                if group is None or _is_hindered(group, operand):
                    return None
                groups[number] = group
                are_content = are_content and _runs_along_channels(group, operand)
        return groups if are_content or not self.asked.keys().isdisjoint(call.outputs) else None

    def reorder(self, number: int) -> bool:
        call = self.calls[number]
        if (images := self.offer(call)) is None or images.channels < MIN_CHANNELS:
            return False
        followers = self.followers(call, images)
        if followers is None or (written := reordering.writing(call.group, images)) is None:
            return False
        for at, group in (followers | {number: written[0]}).items():
            self.calls[at] = replace(self.calls[at], group=group)
        for operand, strides in _accesses(written[0]):
            self.ask(call.inputs[operand], strides, written[1])
        return True

    def ask_for_images(self, call: Call) -> None:
        """A convolution with few filters in a group runs along its results, so its images should lie as those do."""
        if not isinstance(group := call.group, plan.ConvolutionGroup) or (x := group.x.load).dtype not in DTYPES:
            return
        if group.is_channels_last or group.w.shape[1] >= MIN_CHANNELS:
            self.ask(call.inputs[x.operand], tuple([x.strides[axis] for axis in plan.ChannelsLastGroup.AXES]), 2)


def put_channels_last(
    calls: Sequence[Call], slots: Sequence[Slot], slot_of: Mapping[Node, int], roots: Sequence[Node]
) -> tuple[list[Call], set[int]]:
    """The same work, and the slots that now have their channels last."""
    if not any(isinstance(x.group, plan.ConvolutionGroup) and x.group.x.load.dtype in DTYPES for x in calls):
        return list(calls), set()
    spans = defaultdict[int, list[int | None]](list)
    for node in graph.toposort(roots):
        if node.op in ops.LOOKUPS and node.args[1] in slot_of:
            spans[slot_of[node.args[1]]].append(node.attr.span if isinstance(node.attr, Within) else None)
    chooser, results, reordered = _Chooser(calls, slots, spans), {slot_of.get(node) for node in roots}, set[int]()
    for number, call in reversed(list(enumerate(calls))):
        if results.isdisjoint(call.outputs) and chooser.reorder(number):
            reordered.update(call.outputs)
        chooser.ask_for_images(chooser.calls[number])
    return chooser.calls, reordered
