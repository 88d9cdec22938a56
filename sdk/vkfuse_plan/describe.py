"""A group in one line of text."""

import math
from collections import Counter

from vkfuse_plan import plan
from vkfuse_plan.plan import Expression, Group


def _operations(expression: Expression) -> list[str]:
    counts = Counter(step.op for step in expression.steps if isinstance(step, plan.Apply))
    return [op if count == 1 else f"{op} x{count}" for op, count in counts.items()]


def describe(group: Group) -> str:
    match group:
        case plan.ElementwiseGroup():
            parts = [f"over {group.shape}", *(_operations(group.body) or ["copy"])]
        case plan.ReductionGroup():
            reduces = [reduce.op for reduce in group.reduces]
            parts = [f"axes {group.axes} of {group.shape}", *_operations(group.body), *reduces]
            parts += _operations(group.epilogue)
        case plan.MatmulGroup() | plan.FusedMatmulGroup():
            parts = [f"{(*group.batch, group.m, group.k)} @ {(*group.batch, group.k, group.n)}"]
            if isinstance(group, plan.FusedMatmulGroup):
                parts += [*_operations(group.a), *_operations(group.b), "matmul"]
            parts += _operations(group.epilogue)
        case plan.RowwiseGroup():
            parts = [f"axes {group.axes} of {group.shape}", *(reduce.op for reduce in group.reduces)]
            parts += _operations(group.body)
        case plan.ConvolutionGroup():
            order = " with channels last" if group.reads_channels_last and math.prod(group.x.shape[3:]) > 1 else ""
            parts = [f"{group.x.shape}{order} under {group.w.shape}", *_operations(group.epilogue)]
        case plan.ImageNormalizeGroup():
            parts = [f"axes {group.axes} of {group.shape}"]
        case plan.ScanGroup():
            parts = [f"axis {group.axis} of {group.shape}", *_operations(group.body), group.op]
        case plan.FftGroup():
            parts = [f"axis {group.axis} of {group.shape}", *_operations(group.body), f"{group.name} of {group.n}"]
            parts += _operations(group.epilogue)
        case plan.ScatterGroup():
            parts = [f"{group.updates} into {group.shape}", *_operations(group.body), group.combine]
        case plan.ConcatGroup():
            parts = [f"{len(group.parts)} parts along axis {group.axis} of {group.shape}"]
        case plan.SortGroup():
            parts = [f"rows of {group.shape}", group.order, *[f"first {group.keep}"] * (group.keep < group.shape[-1])]
            parts += ["indices"] * group.gives_indices
        case plan.BaseComposite():
            name, arrays, _, options, _ = group.signature()
            parts = ["of " + " and ".join(str(each.shape) for each in arrays)]
            if isinstance(group, plan.CompositeGroup):
                parts += [f"{key}={value}" for key, value in options.items()]
            elif not isinstance(group, plan.Pattern):
                parts.append(name)
        case plan.CheckGroup():
            parts = [f"of {group.fault}"]
        case _:
            parts = ["of " + " and ".join(str(shape) for _, shape in group.leaves() if shape)]
    results = ", ".join(slot.dtype for slot in group.results())
    return f"{parts[0]}{': ' if parts[1:] else ''}{', '.join(parts[1:])} -> {results}"
