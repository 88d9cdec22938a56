"""Rewriting groups to write or read an array whose channels are last. Each function gives None if strides cannot."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from vkfuse_plan import layout, ops, plan
from vkfuse_plan.layout import Layout, Shape, Strides
from vkfuse_plan.limits import MAX_GROUP_COST, MAX_GROUP_STEPS, MAX_RANK
from vkfuse_plan.plan import Expression, Group, Load, Position, Step

# The groups whose axes can be split.
_Splittable: TypeAlias = plan.ElementwiseGroup | plan.ReductionGroup


class Images(NamedTuple):
    """An array of (batch, channels, pixels), in whatever shape it is seen, stored as (batch, pixels, channels)."""

    batch: int
    channels: int
    pixels: int

    def moved(self, seen_as: Layout) -> Layout | None:
        """Where the elements that `seen_as` picks are stored."""
        return layout.compose(seen_as, layout.strided(self, (self.channels * self.pixels, 1, self.channels)))

    def order(self, shape: Shape) -> tuple[list[int], int] | None:
        """The axes of the array's `shape` as they are stored, and how many at the end are those of the channels."""
        outer, channels, pixels = list[int](), list[int](), list[int]()
        for axis in range(len(shape)):
            step = math.prod(shape[axis + 1 :])
            (pixels if step < self.pixels else channels if step < self.pixels * self.channels else outer).append(axis)
        lengths = [math.prod([shape[axis] for axis in axes]) for axes in (channels, pixels)]
        return ([*outer, *pixels, *channels], len(channels)) if lengths == [self.channels, self.pixels] else None


class _Axis(NamedTuple):
    """All or part of the axis `source`, along which it takes steps of `step`."""

    source: int
    length: int
    step: int = 1


def _along(axes: Iterable[_Axis], strides: Strides) -> Strides:
    return tuple([strides[each.source] * each.step for each in axes])


def _split(shape: Shape, accesses: Iterable[Strides], images: Images) -> list[_Axis]:
    """The axes of `shape`, cut wherever an access passes from pixels to channels, or from those to the batch."""
    axes = [_Axis(*each) for each in enumerate(shape)]
    for strides in dict.fromkeys(accesses):
        for edge in (images.pixels, images.pixels * images.channels):
            for at, (source, n, step) in reversed(list(enumerate(axes))):
                stride = abs(strides[source]) * step
                if 0 < stride < edge <= stride * (n - 1) and edge % stride == 0 and n % (inner := edge // stride) == 0:
                    axes[at : at + 1] = _Axis(source, n // inner, step * inner), _Axis(source, inner, step)
    return axes


def _over(axes: Sequence[_Axis], expression: Expression) -> Expression:
    return expression.restrided([_along(axes, step.strides) for step in expression.indexed])


def _rearranged(group: _Splittable, axes: Sequence[_Axis]) -> _Splittable | None:
    """The same work over other axes. Its results lie in their order."""
    shape, body = tuple([each.length for each in axes]), _over(axes, group.body)
    if len(shape) > MAX_RANK:
        return None
    if isinstance(group, plan.ElementwiseGroup):
        return plan.ElementwiseGroup(shape, body)
    kept = [axis for axis in range(len(group.shape)) if axis not in group.axes]
    of_epilogue = [each._replace(source=kept.index(each.source)) for each in axes if each.source in kept]
    reduced = tuple([at for at, each in enumerate(axes) if each.source not in kept])
    return plan.ReductionGroup(shape, reduced, body, group.reduces, _over(of_epilogue, group.epilogue))


def _permuted(operand: plan.Operand, order: Sequence[int]) -> plan.Operand:
    shape, strides, _ = layout.permuted(Layout(operand.shape, operand.load.strides), order)
    return plan.Operand(shape, replace(operand.load, strides=strides))


def _writing_split(group: _Splittable, images: Images) -> tuple[Group, int] | None:
    reduced = group.axes if isinstance(group, plan.ReductionGroup) else ()
    written = layout.dense(layout.kept(group.shape, reduced, keepdims=True))
    axes = _split(group.shape, [written.strides], images)
    kept = [each for each in axes if each.source not in reduced]
    if (found := images.order(tuple([each.length for each in kept]))) is None:
        return None
    new = _rearranged(group, [*(each for each in axes if each.source in reduced), *(kept[at] for at in found[0])])
    return None if new is None else (new, found[1])


def writing(group: Group, images: Images) -> tuple[Group, int] | None:
    """`group` with all its results' channels last, and how many of its last axes then run along the channels."""
    if isinstance(group, _Splittable):
        return _writing_split(group, images)
    if isinstance(group, plan.ConvolutionGroup):
        return plan.ChannelsLastGroup.of(group), 2
    if not isinstance(group, plan.ConcatGroup | plan.AssignGroup) or (found := images.order(group.shape)) is None:
        return None
    order, count = found
    if isinstance(group, plan.ConcatGroup):
        return plan.ConcatGroup(tuple([_permuted(each, order) for each in group.parts]), order.index(group.axis)), count
    region = images.moved(Layout(group.region, group.strides, group.offset))
    if region is None or len(group.region) != len(group.shape):
        return None
    copied = (group.base, group.shape), (group.values, group.region)
    base, values = (_permuted(plan.Operand(shape, load), order) for load, shape in copied)
    _, strides, offset = layout.permuted(region, order)
    return plan.AssignGroup(base.shape, base.load, values.shape, values.load, offset, strides), count


def _start_of(expression: Expression, address: int) -> Position | None:
    """The first term of an address, from which `attributes.Within` counts."""
    while type(step := expression.steps[address]) is plan.Apply and step.op == "add":
        address = step.args[0]
    return step if isinstance(step, Position) else None


def table_starts(group: Group) -> list[tuple[int, Position]]:
    """The operands that the group's body looks up in, each with where it starts from if that can be told."""
    if not isinstance(group, _Splittable):
        return []
    lookups = [step for step in group.body.steps if isinstance(step, plan.Lookup)]
    return [(x.table.operand, start) for x in lookups if (start := _start_of(group.body, x.args[0])) is not None]


def _readdressed(body: Expression, shape: Shape, operand: int, images: Images) -> Expression | None:
    """The start of each address moves as a load does. The other terms count pixels, which now lie further apart."""
    steps, places = dict[Step, int](), list[int]()

    def add(step: Step) -> int:
        return steps.setdefault(step, len(steps))

    def address(index: int) -> int | None:
        if isinstance(step := body.steps[index], Position):
            start = images.moved(Layout(shape, step.strides, step.offset))
            return None if start is None else add(Position(step.dtype, start.offset, start.strides))
        if type(step) is not plan.Apply or step.op != "add" or (first := address(step.args[0])) is None:
            return None
        apart = add(Position(step.dtype, images.channels, (0,) * len(shape)))  # a constant could be no symbol
        return add(replace(step, args=(first, add(replace(step, op="multiply", args=(places[step.args[1]], apart))))))

    for step in body.steps:
        if isinstance(step, plan.Lookup) and step.table.operand == operand:
            if (found := address(step.args[0])) is None:
                return None
            step = replace(step, args=(found,))
        elif isinstance(step, plan.Apply):
            step = replace(step, args=tuple([places[arg] for arg in step.args]))
        places.append(add(step))
    new = Expression(tuple(steps), body.outputs).only([places[index] for index in body.outputs])
    cost = sum([ops.COSTS[step.op] for step in new.steps if isinstance(step, plan.Apply)])
    return new if cost <= MAX_GROUP_COST and len(new.steps) <= MAX_GROUP_STEPS else None


def _lookups(steps: Iterable[Step], operand: int) -> list[plan.Lookup]:
    return [step for step in steps if isinstance(step, plan.Lookup) and step.table.operand == operand]


def loads_of(group: Group) -> list[tuple[Load, Shape]]:
    """Those that are not the table of a lookup."""
    leaves = list(group.leaves())
    tables = {id(step.table) for step, _ in leaves if isinstance(step, plan.Lookup)}
    return [(step, shape) for step, shape in leaves if isinstance(step, Load) and id(step) not in tables]


def reading(group: Group, operand: int, images: Images) -> Group | None:
    """`group`, for an operand that has its channels last. Any lookup in that must stay among one channel's pixels."""
    lookups = _lookups((step for step, _ in group.leaves()), operand)
    if isinstance(group, _Splittable):
        accesses = [x.strides for x in group.body.indexed if isinstance(x, Load) and x.operand == operand]
        accesses += [start.strides for table, start in table_starts(group) if table == operand]
        split = _rearranged(group, _split(group.shape, accesses, images))
        if split is None or len(_lookups(group.body.steps, operand)) < len(lookups):
            return None
        if (body := _readdressed(split.body, split.shape, operand, images) if lookups else split.body) is None:
            return None
        group = replace(split, body=body)
    elif lookups:
        return None
    moved: dict[int, Load] = {}
    for load, shape in loads_of(group):
        if load.operand == operand:
            if (found := images.moved(Layout(shape, load.strides, load.offset))) is None:
                return None
            moved[id(load)] = replace(load, offset=found.offset, strides=found.strides)
    return plan.with_arguments(group, lambda step: moved.get(id(step), step))
