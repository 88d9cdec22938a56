"""From a graph to a plan: each cluster is written out as a group."""

import functools
import math
from collections.abc import Callable, Sequence

from vkfuse_plan import layout, ops, plan
from vkfuse_plan.clusters import Cluster, merge_units, refit
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout
from vkfuse_plan.plan import Call, Expression, Group, Load, Slot, Step
from vkfuse_plan.refs import Ref
from vkfuse_plan.rows import Rows, join_rows, rows_of
from vkfuse_plan.units import BODY_ARGS, Unit, choose_units, is_number_argument


class _Arguments:
    """Numbers one call's arrays and scalars in the order that its group first uses them."""

    def __init__(self, slot_of: dict[Node, int]) -> None:
        self.slot_of = slot_of
        self.inputs: dict[int, int] = {}
        self.scalars: dict[int, int] = {}

    def load(self, ref: Ref) -> Load:
        slot = ref.node.attr if ref.node.op == ops.INPUT else self.slot_of[ref.node]
        operand = self.inputs.setdefault(slot, len(self.inputs))
        return Load(NAMES[ref.node.dtype], operand, ref.layout.offset, ref.layout.strides)

    def number(self, node: Node) -> plan.Scalar | plan.Constant:
        if node.op == ops.CONSTANT:
            return plan.Constant(NAMES[node.dtype], node.attr.tobytes())
        return plan.Scalar(NAMES[node.dtype], self.scalars.setdefault(node.attr, len(self.scalars)))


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
        if not unit.is_elementwise:
            terms.append(step)
            step = writer.add(plan.Result(NAMES[node.dtype], len(reduces)))
            reduces.append(plan.Reduce(node.op, node.attr[1]))
        writer.computed[node] = step
    body = writer.expression([*terms, *(writer.computed[node] for node in cluster.stores)])
    per_row = tuple(node.size < math.prod(rows.shape) for node in cluster.stores)
    return plan.RowwiseGroup(*rows, body, tuple(reduces), per_row)


def _group_with_body(unit: Unit, arguments: _Arguments) -> Group:
    node, writer = unit.node, _Writer(arguments, functools.partial(refit, shape=unit.shape))
    body = writer.expression(writer.write(unit))
    if node.op == ops.SCAN:
        return plan.ScanGroup(node.shape, body, *node.attr)
    return plan.ScatterGroup(node.shape, arguments.load(unit.sources[2]), unit.shape, body, node.attr)


def _whole_array_group(unit: Unit, arguments: _Arguments) -> Group:
    node, dtype = unit.node, NAMES[unit.node.dtype]
    shapes = [arg.shape for arg in node.args]
    first = arguments.load(unit.sources[0])

    def load(index: int) -> Load:
        return arguments.load(unit.sources[index])

    def number(index: int) -> plan.Number:
        return arguments.number(node.args[index]) if is_number_argument(node, node.args[index]) else load(index)

    def operands() -> tuple[plan.Operand, ...]:
        return tuple(plan.Operand(shape, load(index)) for index, shape in enumerate(shapes))

    match node.op:
        case ops.COVARIANCE:
            rows, columns = shapes[0]
            return plan.CovarianceGroup(dtype, rows, columns, first, load(1) if shapes[1:] else None, *node.attr)
        case ops.IMAGE_NORMALIZE:
            axes, names = node.attr
            given = {name: number(index) for index, name in enumerate(names, 1)}
            numbers = (given.get(name) for name in ("eps", "gain", "bias", "gamma"))
            return plan.ImageNormalizeGroup(dtype, node.shape, axes, first, *numbers)
        case ops.POWER_STEP:
            return plan.PowerStepGroup(shapes[0][0], shapes[0][1], shapes[1][1], first, load(1), number(2))
        case ops.EXPLAINED_VARIANCE:
            return plan.ExplainedVarianceGroup(shapes[0][0], shapes[0][1], first, load(1))
        case ops.ASSIGN:
            strides, offset = node.attr
            return plan.AssignGroup(node.shape, first, shapes[1], load(1), offset, strides)
        case ops.CONCAT:
            return plan.ConcatGroup(operands(), node.attr)
        case ops.SORT:
            return plan.SortGroup(shapes[0], first, node.shape[-1], *node.attr)
        case ops.HOST:
            return plan.HostGroup(operands(), Slot(dtype, node.size), *node.attr)
        case ops.CUSTOM:
            return plan.CustomGroup(node.attr.name, operands(), node.attr.options, node.shape, dtype)
        case _:
            assert node.op == ops.CHECK
            fault, size = node.attr
            return plan.CheckGroup(first, fault, load(1) if shapes[1:] else None, size)


def _group(cluster: Cluster, arguments: _Arguments) -> Group:
    head = cluster.units[0]
    if cluster.is_rowwise and (rows := rows_of(cluster)) is not None:
        return _rowwise_group(cluster, rows, arguments)
    if cluster.shape is None:
        return (_group_with_body if head.node.op in BODY_ARGS else _whole_array_group)(head, arguments)
    if head.is_elementwise:
        return plan.ElementwiseGroup(cluster.shape, _epilogue(cluster, arguments))
    if head.node.op == ops.MATMUL:
        *batch, m, n = cluster.shape
        a, b = map(arguments.load, head.sources)
        return plan.MatmulGroup(tuple(batch), m, head.shape[-1], n, a, b, _epilogue(cluster, arguments))
    if head.node.op == ops.CONVOLUTION:
        x, w = (plan.Operand(ref.layout.shape, arguments.load(ref)) for ref in head.sources)
        *_, height, width = cluster.shape
        return plan.ConvolutionGroup(x, w, head.node.attr, (height, width), _epilogue(cluster, arguments))
    reductions = [unit for unit in cluster.units if not unit.is_elementwise]
    writer = _Writer(arguments, functools.partial(refit, shape=head.shape))
    body = writer.expression([writer.write(unit)[0] for unit in reductions])
    reduces = tuple(plan.Reduce(unit.node.op, unit.node.attr[1]) for unit in reductions)
    return plan.ReductionGroup(head.shape, head.node.attr[0], body, reduces, _epilogue(cluster, arguments))


def write_calls(
    roots: Sequence[Node], first_slot: int, *, fused: bool = True, rowwise: bool = True
) -> tuple[list[Call], list[Slot], dict[Node, int]]:
    """The calls that compute `roots`, the slots they write from `first_slot` on, and the slot of each stored node.

    An input node's `attr` is its slot, and a scalar node's its number.
    """
    calls: list[Call] = []
    slots: list[Slot] = []
    slot_of: dict[Node, int] = {}
    clusters = merge_units(choose_units(roots, fused=fused), roots, fused=fused)
    for cluster in join_rows(clusters, roots) if fused and rowwise else clusters:
        arguments = _Arguments(slot_of)
        group = _group(cluster, arguments)
        outputs = tuple(range(first_slot + len(slots), first_slot + len(slots) + len(cluster.stores)))
        slots += group.results()
        slot_of.update(zip(cluster.stores, outputs, strict=True))
        calls.append(Call(group, tuple(arguments.inputs), outputs, tuple(arguments.scalars)))
    return calls, slots, slot_of
