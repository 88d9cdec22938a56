"""One pass for the means, the upper tiles of the centred product in chunks of rows, then their sum, mirrored."""

from vkfuse_plan import attributes, graph, layout, ops, plan
from vkfuse_plan.composites import covariance
from vkfuse_plan.dtypes import DTYPES, DType
from vkfuse_plan.fusion import lowering
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.kernels.products.choice import choose_tiling, methods_for
from vkfuse_providers.gpu.kernels.products.product import Centred, Product, bare
from vkfuse_providers.gpu.kernels.products.tiled_product import partial_products

# With so many in float64, the definition is quicker: it stores the centred values, so its tiles have only to multiply.
_MIN_STORED_COLUMNS = 512


def _held(slot: int, shape: Shape, dtype: DType) -> Node:
    return Node(ops.INPUT, (), shape, dtype, attributes.Input(slot))


def takes(program: Program, group: plan.CovarianceGroup) -> bool:
    is_wide = group.dtype == "float64" and group.weights is None and group.columns >= _MIN_STORED_COLUMNS
    if is_wide and group.nan_policy == "propagate" and 8 * group.rows * group.columns <= program.machine.spare_nbytes:
        return False
    return group.nan_policy != "pairwise" and group.columns > 1


def emit(program: Program, group: plan.CovarianceGroup, outputs: Slots, compute: Compute) -> None:
    rows, columns, x = group.rows, group.columns, group.x
    data = graph.cast(lowering.as_node(x, (rows, columns)), DTYPES[group.dtype])
    weights = None if group.weights is None else lowering.as_node(group.weights, (rows,))
    centring = covariance.centring(data, weights, group.ddof, group.nan_policy)
    shrink, divisor = covariance.shrinking(data, centring)
    needed = (centring.centre, centring.error, centring.weights, shrink, divisor)
    slot_of = {node: program.new_slot(node.nbytes) for node in needed if node is not None}

    transposed = plan.Load(x.dtype, x.operand, x.offset, x.strides[::-1])
    weights_slot = None if centring.weights is None else slot_of[centring.weights]
    omits = group.nan_policy == "omit"
    centred = Centred(slot_of[centring.centre], slot_of[centring.error], slot_of[shrink], weights_slot, omits)
    gram_group = plan.MatmulGroup((), columns, rows, columns, transposed, x, bare(group.dtype))
    product = Product.of(gram_group, group.dtype, centred)
    method = program.choices.pick("product", *methods_for(program, product, outputs))
    compute(program, list(slot_of.items()))

    tiling = choose_tiling(program, method, product)
    shape, partials = (tiling.chunks, columns, columns), partial_products(program, product, tiling, compute)
    gram = _held(partials, shape, data.dtype)
    gram = graph.reduce("sum", gram, (0,)) if tiling.chunks > 1 else graph.view(gram, layout.dense(shape[1:]))
    divisor = _held(slot_of[divisor], (), data.dtype)
    compute(program, [(graph.apply("divide", covariance.mirror_upper(gram), divisor), outputs[0])])
