"""Every kind of group as dispatches."""

from collections.abc import Sequence
from dataclasses import replace

from vkfuse_plan import formulas, graph, layout, lowering, ops, plan
from vkfuse_plan.dtypes import DTYPES, DType
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.lowering import Lowered
from vkfuse_providers.gpu.convolution import convolution
from vkfuse_providers.gpu.elementwise import assign, concat, elementwise
from vkfuse_providers.gpu.matmul import matmul, partial_products
from vkfuse_providers.gpu.product import Centred, Product, bare
from vkfuse_providers.gpu.program import MAX_INDEX, Program, Slots, rebound
from vkfuse_providers.gpu.reduction import reduction
from vkfuse_providers.gpu.rowwise import rowwise
from vkfuse_providers.gpu.scales import centred_scales
from vkfuse_providers.gpu.scans import scan
from vkfuse_providers.gpu.scatter import scatter
from vkfuse_providers.gpu.sorting import sort
from vkfuse_providers.gpu.tiling import choose_tiling, methods_for
from vkfuse_providers.spec import Declined


def _emit_lowered(program: Program, lowered: Lowered) -> None:
    for slot in lowered.temporaries:
        program.new_slot(slot.nbytes)
    for call in lowered.calls:
        emit(program, rebound(call), call.outputs)


def _compute(program: Program, targets: Sequence[tuple[Node, int]]) -> None:
    _emit_lowered(
        program, lowering.write_into([(graph.copy(node), slot) for node, slot in targets], len(program.pages))
    )


def _held(slot: int, shape: Shape, dtype: DType) -> Node:
    return Node(ops.INPUT, (), shape, dtype, slot)


def _covariance(program: Program, group: plan.CovarianceGroup, output: int) -> None:
    """One pass for the means, the upper tiles of the centred product in chunks of rows, then their sum, mirrored."""
    rows, columns, x = group.rows, group.columns, group.x
    data = graph.cast(lowering.as_node(x, (rows, columns)), DTYPES[group.dtype])
    weights = None if group.weights is None else lowering.as_node(group.weights, (rows,))
    centring = formulas.centring(data, weights, group.ddof, group.nan_policy)
    shrink, divisor = formulas.shrinking(data, centring)
    needed = (centring.centre, centring.error, centring.weights, shrink, divisor)
    slot_of = {node: program.new_slot(node.nbytes) for node in needed if node is not None}

    transposed = plan.Load(x.dtype, x.operand, x.offset, x.strides[::-1])
    weights_slot = None if centring.weights is None else slot_of[centring.weights]
    omits = group.nan_policy == "omit"
    centred = Centred(slot_of[centring.centre], slot_of[centring.error], slot_of[shrink], weights_slot, omits)
    gram_group = plan.MatmulGroup((), columns, rows, columns, transposed, x, bare(group.dtype))
    product = Product.of(gram_group, group.dtype, centred)
    method = program.choices.pick("product", *methods_for(program, product, [output]))
    if method == "halves":
        scales = graph.where(graph.apply("equal", shrink, 1), centred_scales(data, centring.centre), 0)
        slot_of[scales] = slot = program.new_slot(scales.nbytes)
        product = replace(product, scales=(slot, slot))
    _compute(program, list(slot_of.items()))

    tiling = choose_tiling(program, method, product)
    shape, partials = (tiling.chunks, columns, columns), partial_products(program, product, tiling)
    gram = _held(partials, shape, data.dtype)
    gram = graph.reduce("sum", gram, (0,)) if tiling.chunks > 1 else graph.view(gram, layout.dense(shape[1:]))
    divisor = _held(slot_of[divisor], (), data.dtype)
    _compute(program, [(graph.apply("divide", formulas.mirror_upper(gram), divisor), output)])


def emit(program: Program, group: plan.Group, outputs: Slots) -> None:
    """Add the dispatches of `group`, whose operand numbers are slots of `program`."""
    for slot in group.results():
        program.machine.check_array(slot)
    for step, shape in group.leaves():
        if isinstance(step, plan.Position) and layout.extent(Layout(shape, step.strides, step.offset))[1] > MAX_INDEX:
            raise Declined(f"positions on the GPU end at {MAX_INDEX}")
    match group:
        case plan.ElementwiseGroup():
            elementwise(program, group, outputs)
        case plan.ReductionGroup():
            reduction(program, group, outputs)
        case plan.MatmulGroup():
            matmul(program, group, outputs, _compute)
        case plan.RowwiseGroup() if program.choices.pick("fusion", "fused") == "fused":
            rowwise(program, group, outputs)
        case plan.ConvolutionGroup():
            convolution(program, group, outputs)
        case plan.AssignGroup():
            assign(program, group, outputs)
        case plan.ConcatGroup():
            concat(program, group, outputs)
        case plan.ScanGroup():
            scan(program, group, outputs)
        case plan.ScatterGroup():
            scatter(program, group, outputs)
        case plan.SortGroup():
            sort(program, group, outputs)
        case plan.CovarianceGroup() if group.nan_policy != "pairwise" and group.columns > 1:
            _covariance(program, group, outputs[0])
        case _:
            # For image_normalize that is one pass for both statistics and one to apply them, or one for short rows.
            assert isinstance(group, plan.Pattern)
            _emit_lowered(program, lowering.lower(group, rowwise=not isinstance(group, plan.RowwiseGroup)))
