"""What fusion did for a plan, counted from its groups: the memory traffic that it saved, and where it had to stop."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import astuple

from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.fusion import lowering
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Expression, Group, Plan


def _intermediates(expression: Expression, shape: Shape, *, is_stored: bool) -> Iterator[int]:
    """For each computed step, the bytes that it would write and its readers read if it ran alone."""
    reads = Counter(arg for step in expression.steps if isinstance(step, plan.Apply) for arg in step.args)
    if not is_stored:
        reads.update(expression.outputs)
    # Alone, a step would span only the axes along which it varies.
    varying: list[frozenset[int]] = []
    for index, step in enumerate(expression.steps):
        if isinstance(step, plan.Apply):
            axes = frozenset().union(*(varying[arg] for arg in step.args))
        elif isinstance(step, plan.Result):
            axes = frozenset(range(len(shape)))
        else:
            axes = frozenset(axis for axis, stride in enumerate(getattr(step, "strides", ())) if stride)
        varying.append(axes)
        if axes and isinstance(step, plan.Apply | plan.Result):
            passes = reads[index] + (not is_stored or index not in expression.outputs)
            yield passes * ROWS[step.dtype].itemsize * math.prod(shape[axis] for axis in axes)


def saved_nbytes(group: Group) -> int:
    """A pattern counts as its definition's groups do, whatever more its own kernel may save."""
    if isinstance(group, plan.Pattern):
        return sum(saved_nbytes(call.group) for call in lowering.lower(group).calls)
    shapes = {id(step): shape for step, shape in group.leaves()}
    expressions = [field for field in astuple(group) if isinstance(field, Expression)]
    stored = group.body if isinstance(group, plan.ElementwiseGroup) else getattr(group, "epilogue", None)
    return sum(sum(_intermediates(x, shapes[id(x.steps[0])], is_stored=x is stored)) for x in expressions)


def _a(kind: str) -> str:
    return f"an {kind}" if kind[0] in "aeio" else f"a {kind}"


def _reason(writer: str, readers: list[str]) -> str:
    if writer != "elementwise":
        return f"{_a(writer)} group has to finish before its result is read"
    if len(readers) > 1:
        return "an elementwise result is read by several groups"
    if readers[0] not in ("elementwise", "reduction"):
        return f"{_a(readers[0])} group reads its operands from memory"
    return "an elementwise chain was cut: it was asked for, too long, broadcast or reshaped, or fusion was off"


def breaks(source: Plan) -> list[tuple[str, int]]:
    """The bytes that groups store for later groups of the plan, by reason."""
    readers = defaultdict(list)
    for call in source.calls:
        for slot in call.inputs:
            readers[slot].append(call.group.kind)
    found = Counter[str]()
    for call in source.calls:
        for slot in filter(readers.get, call.outputs):
            found[_reason(call.group.kind, readers[slot])] += source.slots[slot].nbytes
    return list(found.items())
