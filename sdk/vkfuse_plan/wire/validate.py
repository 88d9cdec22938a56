"""Checks a plan from a client. A plan that passes reads and writes only inside its own arrays."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import get_type_hints

import msgspec

from vkfuse_plan import layout, ops, plan
from vkfuse_plan.composites import routines, transforms
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import DTYPES, EXTRA, NAMES, ROWS, DTypeName
from vkfuse_plan.errors import LimitExceeded, ProtocolError
from vkfuse_plan.fusion.clusters import MAX_REDUCTIONS
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.limits import MAX_ELEMENTS, MAX_GROUP_COST, MAX_GROUP_OPERANDS, MAX_WINDOW_REACH
from vkfuse_plan.plan import Expression, Group, Plan, Slot, Step

_ADDRESSES = ("int32", "int64")
# How a composite's shape rule annotates its numbers.
_NUMBERS = (ArrayType, ArrayType | None)


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise ProtocolError(f"invalid plan: {rule}")


def _check_reach(seen_as: Layout, size: int) -> None:
    _require(len(seen_as.strides) == len(seen_as.shape), f"strides {seen_as.strides} do not fit {seen_as.shape}")
    lowest, highest = layout.extent(seen_as)
    _require(lowest >= 0 and highest < size, f"elements {lowest} to {highest} lie outside an array of {size}")


def _check_leaf(step: Step, shape: Shape, inputs: Sequence[Slot], scalars: Sequence[DTypeName]) -> None:
    match step:
        case plan.Load():
            _require(step.operand < len(inputs), f"a load of operand {step.operand} among {len(inputs)}")
            _require(inputs[step.operand].dtype == step.dtype, f"a load reads another dtype as {step.dtype}")
            _check_reach(Layout(shape, step.strides, step.offset), inputs[step.operand].size)
        case plan.Position():
            _require(step.dtype in _ADDRESSES, f"positions in {step.dtype}")
            _check_reach(Layout(shape, step.strides, step.offset), 1 << 31 if step.dtype == "int32" else MAX_ELEMENTS)
        case plan.Scalar():
            _require(step.index < len(scalars) and scalars[step.index] == step.dtype, f"no {step.dtype} scalar there")
        case plan.Constant():
            _require(len(step.value) == ROWS[step.dtype].itemsize, f"a constant that is no {step.dtype}")


def _check_apply(step: plan.Apply, args: list[DTypeName]) -> None:
    if isinstance(step, plan.Lookup):
        table = step.table
        _require((table.offset, table.strides) == (0, layout.dense((step.size,)).strides), "a table is not dense")
        if step.op == ops.TAKE:
            valid = len(args) == 1 and args[0] in _ADDRESSES and step.dtype == table.dtype
        else:
            valid = step.op in ops.LOOKUPS and args == [table.dtype] and step.dtype == "int64"
            valid = valid and table.dtype not in EXTRA
    elif step.op == ops.CAST:
        valid = len(args) == 1
    elif step.op == ops.WHERE:
        valid = args == ["bool", step.dtype, step.dtype]
    else:
        _require(step.op in ops.ARITIES, f"unknown operation {step.op[:40]!r}")
        types = tuple(DTYPES[name] for name in args)
        try:
            valid = len(args) == ops.ARITIES[step.op] and ops.signature(step.op, *types) == (*types, step.dtype)
        except TypeError:
            valid = False
    _require(valid, f"{step.op[:40]} does not take {args[:4]} to {step.dtype}")


def _check_expression(expression: Expression, results: Sequence[DTypeName] = ()) -> None:
    steps = expression.steps
    for index, step in enumerate(steps):
        if isinstance(step, plan.Apply):
            _require(all(arg < index for arg in step.args), "a step uses one that does not come before it")
            _check_apply(step, [steps[arg].dtype for arg in step.args])
        elif isinstance(step, plan.Result):
            _require(step.index < len(results) and results[step.index] == step.dtype, f"no {step.dtype} result there")
    _require(all(index < len(steps) for index in expression.outputs), "an output names no step")
    _require(len(expression.outputs) <= MAX_GROUP_OPERANDS, "too many outputs in one group")
    cost = sum(ops.COSTS[step.op] for step in steps if isinstance(step, plan.Apply))
    _require(cost <= MAX_GROUP_COST, "too much arithmetic in one group")


def _check_axes(axes: tuple[int, ...], shape: Shape) -> None:
    _require(list(axes) == sorted(set(axes)) and all(axis < len(shape) for axis in axes), f"axes do not fit {shape}")


def _check_reducer(op: str, dtype: DTypeName) -> None:
    known = op in ops.REDUCERS and ROWS[dtype].kind in ops.REDUCERS[op].kinds
    _require(known and ROWS[dtype].computed_in is None, f"no reduction {op[:40]!r} of {dtype}")


def _check_reduces(group: plan.ReductionGroup | plan.RowwiseGroup, further_outputs: int = 0) -> None:
    body = group.body
    _check_axes(group.axes, group.shape)
    _require(all(index < len(body.steps) for index in body.outputs), "an output names no step")
    _require(len(group.reduces) + further_outputs == len(body.outputs), "each output of the body needs one use")
    for reduce, dtype in zip(group.reduces, body.dtypes, strict=False):
        _check_reducer(reduce.op, dtype)
        _require(math.isfinite(reduce.ddof), "ddof is not finite")


def _check_rowwise(group: plan.RowwiseGroup) -> None:
    _check_reduces(group, len(group.per_row))
    _check_expression(group.body, group.result_dtypes)
    _require(layout.has_short_rows(group.shape, group.axes), "its rows are not those of one workgroup")
    _require(len(group.reduces) <= MAX_REDUCTIONS, "too many reductions in one group")
    for index, step in enumerate(group.body.steps):
        if isinstance(step, plan.Result):
            _require(group.body.outputs[step.index] < index, "a result comes before its terms")


def _check_convolution(group: plan.ConvolutionGroup) -> None:
    x, w, dtype = group.x.shape, group.w.shape, group.x.load.dtype
    _require(len(x) == len(w) == 5 and x[1:3] == (w[0], w[2]), f"filters of shape {w} do not fit images of shape {x}")
    _require(dtype == group.w.load.dtype and ROWS[dtype].kind == "f", "a convolution takes floats of one dtype")
    _check_expression(group.epilogue, [group.epilogue.product_dtype(dtype)])
    reaches = [
        (count - 1) * each.stride + (taps - 1) * each.dilation + abs(each.padding) + (n + 1) * each.spacing
        for each, n, taps, count in zip(group.windows, x[3:], w[3:], group.size, strict=True)
    ]
    if max(*reaches, math.prod(each.spacing for each in group.windows)) >= MAX_WINDOW_REACH:
        raise LimitExceeded(f"convolution: an axis and its windows together reach past {MAX_WINDOW_REACH} positions")


def _check_fused_matmul(group: plan.FusedMatmulGroup) -> None:
    _check_expression(group.a)
    _check_expression(group.b)
    dtype, *others = group.a.dtypes + group.b.dtypes
    _require(others == [dtype] and dtype != "bool", "matmul takes two values of one numeric dtype")
    _require(group.terms, "a product has no axis to sum over")
    _check_expression(group.epilogue, [group.epilogue.product_dtype(dtype)])


def _check_fft(group: plan.FftGroup) -> None:
    _check_axes((group.axis,), group.shape)
    _check_expression(group.body)
    _require(len(group.body.outputs) == 1, "an FFT transforms one value")
    _require(group.shape[group.axis] <= plan.fft_lengths(group.name, group.n)[0], "an FFT is given too many points")
    try:
        dtype = transforms.result_dtype(group.name, DTYPES[group.body.dtypes[0]])
    except TypeError as error:
        raise ProtocolError(f"invalid plan: {error}") from None
    _check_expression(group.epilogue, [NAMES[dtype]])


def _check_concat(group: plan.ConcatGroup) -> None:
    for part in group.parts:
        _check_axes((group.axis,), part.shape)
    across = {(part.load.dtype, layout.kept(part.shape, (group.axis,))) for part in group.parts}
    _require(len(across) == 1, "the parts of a concat differ in dtype, or along another axis")


def _check_keywords(group: plan.CompositeGroup, hints: dict[str, object]) -> None:
    """Against the annotations of the shape rule. Every other group has had its fields checked by the decoder."""
    names = [name for name, _ in (*group.numbers, *group.options)]
    _require(len(set(names)) == len(names), f"{group.name} is given a keyword twice")
    for name, _ in group.numbers:
        _require(hints.get(name) in _NUMBERS, f"{group.name} has no number {name[:40]!r}")
    for name, value in group.options:
        _require(name in hints and hints[name] not in _NUMBERS, f"{group.name} has no option {name[:40]!r}")
        msgspec.convert(value, hints[name])


def _check_composite(group: plan.BaseComposite) -> None:
    name, arrays, numbers, options, outputs = group.signature()
    composite = COMPOSITES.get(name) or routines.COMPOSITES.get(name) or transforms.COMPOSITES.get(name)
    if composite is None or composite.group is not type(group):
        raise ProtocolError(f"invalid plan: unknown composite or routine {name[:40]!r}")
    operands = [ArrayType(each.shape, DTYPES[each.load.dtype]) for each in arrays]
    named = {key: ArrayType((), DTYPES[step.dtype]) for key, step in numbers.items()}
    try:
        if isinstance(group, plan.CompositeGroup):
            _check_keywords(group, get_type_hints(composite.shape))
        types = composite.shape(*operands, **named, **options)
    except (TypeError, ValueError, LookupError) as error:
        raise ProtocolError(f"invalid plan: {str(error)[:400]}") from None
    _require(list(types) == [(x.shape, DTYPES[x.dtype]) for x in outputs], f"the results of {name} do not fit")


def _check_group(group: Group) -> None:
    match group:
        case plan.ElementwiseGroup():
            _check_expression(group.body)
        case plan.ReductionGroup():
            _check_expression(group.body)
            _check_reduces(group)
            _check_expression(group.epilogue, group.result_dtypes)
        case plan.RowwiseGroup():
            _check_rowwise(group)
        case plan.ConvolutionGroup():
            _check_convolution(group)
        case plan.MatmulGroup():
            _require(group.a.dtype == group.b.dtype != "bool", "matmul takes two arrays of one numeric dtype")
            _check_expression(group.epilogue, [group.epilogue.product_dtype(group.a.dtype)])
        case plan.FusedMatmulGroup():
            _check_fused_matmul(group)
        case plan.AssignGroup():
            _require(group.base.dtype == group.values.dtype, "an assignment changes dtype")
            region = Layout(group.region, group.strides, group.offset)
            _check_reach(region, math.prod(group.shape))
            _require(not layout.may_overlap(region), "an assignment writes some element twice")
        case plan.ScanGroup():
            _check_axes((group.axis,), group.shape)
            _check_expression(group.body)
            _require(group.op in ops.SCANS and len(group.body.outputs) == 1, f"no scan {group.op[:40]!r} of one value")
            _check_reducer(group.op, group.body.dtypes[0])
        case plan.FftGroup():
            _check_fft(group)
        case plan.ScatterGroup():
            _check_expression(group.body)
            address, *values = group.body.dtypes
            _require(address in _ADDRESSES and values == [group.base.dtype], "a scatter takes addresses and values")
            _require(group.combine != "add" or ROWS[group.base.dtype].itemsize >= 4, "a scatter adds whole words")
        case plan.ConcatGroup():
            _check_concat(group)
        case plan.SortGroup():
            _require(group.shape and group.keep <= group.shape[-1], "a sort keeps more than a row holds")
            _require(group.x.dtype not in EXTRA, f"no sort of {group.x.dtype}")
        case plan.CustomGroup():  # the daemon holds it to its plugin's shape rule
            pass
        case plan.BaseComposite():
            _check_composite(group)
        case plan.CheckGroup():
            _require(group.found is None or ROWS[group.found.dtype].kind in "iu", "a check reports an integer")
            _require(group.fault in ops.FAULTS and group.faulty.dtype == "bool", "unknown check")


def _check_use(group: Group, inputs: Sequence[Slot], scalars: Sequence[DTypeName]) -> None:
    _check_group(group)
    read = set()
    for step, shape in group.leaves():
        if math.prod(shape) > MAX_ELEMENTS:
            raise LimitExceeded(f"{group.kind}: shape {shape} has more than {MAX_ELEMENTS} elements")
        _check_leaf(step, shape, inputs, scalars)
        if isinstance(step, plan.Load):
            read.add(step.operand)
    _require(len(read) == len(inputs), "a call has an input that its group never reads")


def validate(checked: Plan) -> None:
    """Raises ProtocolError or LimitExceeded, naming the first rule that the plan breaks."""
    for _ in validating(checked):
        pass


def validating(checked: Plan) -> Iterator[None]:
    """`validate`, with a pause before each call, so that a long plan need not hold up other clients."""
    _require(checked.version == plan.PLAN_VERSION, f"version {checked.version}; this daemon runs {plan.PLAN_VERSION}")
    _require(checked.input_count <= len(checked.slots), "more inputs than slots")
    written = set(range(checked.input_count))
    # Of calls that share one group, those with the same slots and scalars are checked once.
    seen: set[Hashable] = set()
    for call in checked.calls:
        yield None
        _require(written.issuperset(call.inputs), "a slot is read before it is written")
        _require(len(call.inputs) + len(call.outputs) <= MAX_GROUP_OPERANDS, "too many arrays in one group")
        _require(all(index < len(checked.scalars) for index in call.scalars), "a call names no scalar of the plan")
        inputs = tuple([checked.slots[index] for index in call.inputs])
        scalars = tuple([checked.scalars[index] for index in call.scalars])
        if (use := (id(call.group), inputs, scalars)) not in seen:
            _check_use(call.group, inputs, scalars)
            seen.add(use)
        for index in call.outputs:
            _require(index < len(checked.slots) and index not in written, f"slot {index} cannot be written")
            written.add(index)
        _require([checked.slots[index] for index in call.outputs] == call.group.results(), "outputs do not fit slots")
    _require(len(written) == len(checked.slots), "a slot is never written")
