"""From a graph to a plan: each cluster is written out as a group."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from vkfuse_plan import attributes, layout, ops, plan
from vkfuse_plan.composites import Use
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.expressions import refs
from vkfuse_plan.expressions.refs import Ref
from vkfuse_plan.fusion.clusters import Cluster, merge_units, refit
from vkfuse_plan.fusion.operands import as_load, of_loads
from vkfuse_plan.fusion.producers import Intake
from vkfuse_plan.fusion.rows import Rows, join_rows, rows_of
from vkfuse_plan.fusion.units import BODY_ARGS, Unit, choose_units
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout
from vkfuse_plan.plan import Call, Expression, Group, Load, Slot, Step


class _Arguments:
    """Numbers one call's arrays and scalars in the order that its group first uses them."""

    def __init__(self, slot_of: dict[Node, int]) -> None:
        self.slot_of = slot_of
        self.inputs: dict[int, int] = {}
        self.scalars: dict[int, int] = {}

    def load(self, ref: Ref) -> Load:
        slot = attr.slot if type(attr := ref.node.attr) is attributes.Input else self.slot_of[ref.node]
        operand = self.inputs.setdefault(slot, len(self.inputs))
        return Load(NAMES[ref.node.dtype], operand, ref.layout.offset, ref.layout.strides)

    def operand(self, ref: Ref) -> plan.Operand:
        return plan.Operand(ref.layout.shape, self.load(ref))

    def number(self, node: Node) -> plan.Scalar | plan.Constant:
        if type(attr := node.attr) is attributes.Scalar:
            return plan.Scalar(NAMES[node.dtype], self.scalars.setdefault(attr.number, len(self.scalars)))
        assert isinstance(attr, np.generic)
        return plan.Constant(NAMES[node.dtype], attr.tobytes())


class _Writer:
    """Builds one expression. Equal steps are written once. `refit` takes a unit's index maps to the group's shape."""

    def __init__(self, arguments: _Arguments, refit: Callable[[Layout], Layout | None]) -> None:
        self.arguments = arguments
        self.refit = refit
        self.steps: dict[Step, int] = {}
        self.computed: dict[Node, int] = {}
        self.loaded: dict[Ref, int] = {}

    def add(self, step: Step) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def leaf(self, ref: Ref) -> int:
        node = ref.node
        if node.op in (ops.CONSTANT, ops.SCALAR):
            return self.add(self.arguments.number(node))
        if node in self.computed and node.op != ops.POSITION:
            return self.computed[node]
        if ref in self.loaded:
            return self.loaded[ref]
        fitted = self.refit(ref.layout)
        assert fitted is not None  # the cluster took the unit on that condition
        if node.op == ops.POSITION:
            return self.add(plan.Position(NAMES[node.dtype], fitted.offset, fitted.strides))
        step = self.loaded[ref] = self.add(self.arguments.load(Ref(node, fitted)))
        return step

    def write(self, unit: Unit) -> list[int]:
        """Write what is inlined into `unit`, and return the steps that hold the sources that are evaluated here."""
        values: dict[Ref, int] = {}

        def steps_of(wanted: Sequence[Ref]) -> tuple[int, ...]:
            return tuple([values[each] if each in values else self.leaf(each) for each in wanted])

        for ref, operands in reversed(unit.inlined):
            dtype, op = NAMES[ref.node.dtype], ref.node.op
            if op in ops.LOOKUPS:
                args, table = steps_of(operands[:1]), operands[1].node
                whole = self.arguments.load(Ref(table, layout.dense((table.size,))))
                values[ref] = self.add(plan.Lookup(dtype, op, args, whole, table.size))
            else:
                values[ref] = self.add(plan.Apply(dtype, op, steps_of(operands)))
        if unit.intake is not None:
            return [values[x] if x in values else self.add(self.arguments.load(x)) for x in unit.sources]
        return list(steps_of(unit.sources[: BODY_ARGS.get(unit.node.op, 1)]))

    def expression(self, outputs: Sequence[int]) -> Expression:
        return Expression(tuple(self.steps), tuple(outputs))


def _epilogue(cluster: Cluster, arguments: _Arguments) -> Expression:
    assert cluster.shape is not None
    writer = _Writer(arguments, functools.partial(refit, shape=cluster.shape))
    for index, unit in enumerate(unit for unit in cluster.units if not unit.is_elementwise):
        writer.computed[unit.node] = writer.add(plan.Result(NAMES[unit.node.dtype], index))
    for unit in cluster.units:
        if unit.is_elementwise:
            (writer.computed[unit.node],) = writer.write(unit)
    return writer.expression([writer.computed[node] for node in cluster.stores])


def _rowwise_group(cluster: Cluster, rows: Rows, arguments: _Arguments) -> Group:
    writer = _Writer(arguments, rows.refit)
    reduces: list[plan.Reduce] = []
    terms = []
    for unit in cluster.units:
        node, (step,) = unit.node, writer.write(unit)
        if isinstance(node.attr, attributes.Reduction):
            terms.append(step)
            step = writer.add(plan.Result(NAMES[node.dtype], len(reduces)))
            reduces.append(plan.Reduce(node.op, node.attr.ddof))
        writer.computed[node] = step
    body = writer.expression([*terms, *(writer.computed[node] for node in cluster.stores)])
    per_row = tuple(node.size < math.prod(rows.shape) for node in cluster.stores)
    return plan.RowwiseGroup(*rows, body, tuple(reduces), per_row)


def _body(units: Sequence[Unit], arguments: _Arguments) -> Expression:
    writer = _Writer(arguments, functools.partial(refit, shape=units[0].shape))
    return writer.expression([step for unit in units for step in writer.write(unit)])


def _fused_matmul(cluster: Cluster, intake: Intake, arguments: _Arguments) -> Group:
    """If its split axes are all that it needs, as for repeated heads, a plain product."""
    assert cluster.shape is not None
    writer, (*_, m, n) = _Writer(arguments, lambda seen_as: seen_as), cluster.shape
    both = writer.expression(writer.write(cluster.units[0]))
    a, b = (both.only([index]) for index in both.outputs)
    epilogue = _epilogue(cluster, arguments)
    finer = [refit(Layout(cluster.shape, step.strides), (*intake.batch, m, n)) for step in epilogue.indexed]
    epilogue = epilogue.restrided([each.strides for each in finer if each is not None])
    group = plan.FusedMatmulGroup(intake.batch, m, intake.terms, n, a, b, epilogue)
    left, right = as_load(a, group.terms), as_load(b, group.terms)
    return group if left is None or right is None else of_loads(group, left, right)


def _group_without_epilogue(unit: Unit, arguments: _Arguments) -> Group:
    node, shapes = unit.node, [arg.shape for arg in unit.node.args]

    def load(index: int) -> Load:
        return arguments.load(unit.sources[index])

    match node.attr:
        case attributes.Scan(op, axis):
            return plan.ScanGroup(node.shape, _body([unit], arguments), op, axis)
        case attributes.Scatter(combine):
            body = _body([unit], arguments)
            return plan.ScatterGroup(node.shape, load(2), unit.shape, body, combine)
        case attributes.Assign(strides, offset):
            return plan.AssignGroup(node.shape, load(0), shapes[1], load(1), offset, strides)
        case attributes.Concat(axis):
            return plan.ConcatGroup(tuple(map(arguments.operand, unit.sources)), axis)
        case attributes.Sort(order, gives_indices):
            return plan.SortGroup(shapes[0], load(0), node.shape[-1], order, gives_indices)
        case attributes.Check(fault, size):
            return plan.CheckGroup(load(0), fault, load(1) if shapes[1:] else None, size)
    raise AssertionError(f"no group computes {node.op}")


def _composite_group(unit: Unit, use: Use, arguments: _Arguments) -> Group:
    given, named = use.bound(unit.sources)
    arrays = tuple(map(arguments.operand, given))
    numbers = {name: arguments.number(x.node) if refs.is_number(x) else arguments.load(x) for name, x in named.items()}
    outputs = tuple([plan.Output(shape, NAMES[dtype]) for shape, dtype in use.types])
    options = {name: x.item() if isinstance(x, np.generic) else x for name, x in use.options}
    signature = plan.Signature(use.composite.name, arrays, numbers, options, outputs)
    return cast(Group, use.composite.group.of(signature))


def _group(cluster: Cluster, arguments: _Arguments) -> Group:
    head = cluster.units[0]
    if cluster.is_rowwise and (rows := rows_of(cluster)) is not None:
        return _rowwise_group(cluster, rows, arguments)
    if cluster.shape is None:
        return _group_without_epilogue(head, arguments)
    if head.is_elementwise:
        return plan.ElementwiseGroup(cluster.shape, _epilogue(cluster, arguments))
    if head.intake is not None:
        return _fused_matmul(cluster, head.intake, arguments)
    if head.node.op == ops.MATMUL:
        *batch, m, n = cluster.shape
        a, b = map(arguments.load, head.sources)
        return plan.MatmulGroup(tuple(batch), m, head.shape[-1], n, a, b, _epilogue(cluster, arguments))
    if isinstance(attr := head.node.attr, attributes.Convolution):
        x, w = map(arguments.operand, head.sources)
        *_, height, width = cluster.shape
        return plan.ConvolutionGroup(x, w, attr.windows, (height, width), _epilogue(cluster, arguments))
    if isinstance(attr, attributes.Fft):
        body = _body([head], arguments)
        return plan.FftGroup(head.shape, body, attr.name, attr.axis, attr.n, attr.norm, _epilogue(cluster, arguments))
    reductions = {unit: each for unit in cluster.units if isinstance(each := unit.node.attr, attributes.Reduction)}
    body = _body(list(reductions), arguments)
    reduces = tuple(plan.Reduce(unit.node.op, each.ddof) for unit, each in reductions.items())
    return plan.ReductionGroup(head.shape, reductions[head].axes, body, reduces, _epilogue(cluster, arguments))


def write_calls(
    roots: Sequence[Node], first_slot: int, *, fused: bool = True, rowwise: bool = True, producers: bool = False
) -> tuple[list[Call], list[Slot], dict[Node, int]]:
    """The calls that compute `roots`, the slots they write from `first_slot` on, and the slot of each stored node."""
    calls: list[Call] = []
    slots: list[Slot] = []
    slot_of: dict[Node, int] = {}
    # The slots of each composite. If it has several outputs, all are written for the first that is wanted.
    shared: dict[tuple[tuple[Node, ...], Use], tuple[int, ...]] = {}

    def add(group: Group, arguments: _Arguments, results: Sequence[Slot]) -> tuple[int, ...]:
        outputs = tuple(range(first_slot + len(slots), first_slot + len(slots) + len(results)))
        slots.extend(results)
        calls.append(Call(group, tuple(arguments.inputs), outputs, tuple(arguments.scalars)))
        return outputs

    def slot_of_composite(unit: Unit, use: Use, arguments: _Arguments) -> int:
        key = unit.node.args, use.of_output(0)
        if len(use.types) == 1 or key not in shared:
            results = [Slot(NAMES[dtype], math.prod(shape)) for shape, dtype in use.types]
            shared[key] = add(_composite_group(unit, use, arguments), arguments, results)
        return shared[key][use.output]

    clusters = merge_units(choose_units(roots, fused=fused, producers=producers), roots, fused=fused)
    for cluster in join_rows(clusters, roots) if fused and rowwise else clusters:
        arguments, head = _Arguments(slot_of), cluster.units[0]
        if isinstance(use := head.node.attr, Use):
            slot_of[head.node] = slot_of_composite(head, use, arguments)
        else:
            group = _group(cluster, arguments)
            slot_of.update(zip(cluster.stores, add(group, arguments, group.results()), strict=True))
    return calls, slots, slot_of
