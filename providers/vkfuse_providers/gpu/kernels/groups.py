"""Every kind of group as dispatches."""

from collections.abc import Sequence

from vkfuse_plan import graph, layout, plan
from vkfuse_plan.fusion import lowering
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout
from vkfuse_providers.gpu.codegen.operations import PARTS
from vkfuse_providers.gpu.codegen.program import MAX_INDEX, Program, Slots
from vkfuse_providers.gpu.kernels.complex_parts import running_sum, scatter_parts
from vkfuse_providers.gpu.kernels.composites import KERNELS
from vkfuse_providers.gpu.kernels.elementwise import assign, concat, elementwise
from vkfuse_providers.gpu.kernels.fft.transform import fft
from vkfuse_providers.gpu.kernels.products.convolution import convolution
from vkfuse_providers.gpu.kernels.products.matmul import fused_matmul, matmul
from vkfuse_providers.gpu.kernels.reduction import reduction
from vkfuse_providers.gpu.kernels.rowwise import rowwise
from vkfuse_providers.gpu.kernels.scans import scan
from vkfuse_providers.gpu.kernels.scatter import scatter
from vkfuse_providers.gpu.kernels.sorting import sort
from vkfuse_providers.spec import Declined


def _compute(program: Program, targets: Sequence[tuple[Node, int]], *, rowwise: bool = False) -> None:
    lowered = lowering.write_into(targets, len(program.pages), rowwise=rowwise)
    for slot in lowered.temporaries:
        program.new_slot(slot.nbytes)
    for call in lowered.calls:
        emit(program, lowering.rebound(call), call.outputs)


def _compute_copies(program: Program, targets: Sequence[tuple[Node, int]]) -> None:
    _compute(program, [(graph.copy(node), slot) for node, slot in targets], rowwise=True)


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
            matmul(program, group, outputs, _compute_copies)
        case plan.FusedMatmulGroup():
            fused_matmul(program, group, outputs, _compute_copies)
        case plan.RowwiseGroup() if program.choices.pick("fusion", "fused") == "fused":
            rowwise(program, group, outputs)
        case plan.ConvolutionGroup():
            convolution(program, group, outputs, _compute_copies)
        case plan.AssignGroup():
            assign(program, group, outputs)
        case plan.ConcatGroup():
            concat(program, group, outputs)
        case plan.ScanGroup() if group.op == "sum" and group.body.dtypes[0] in PARTS:
            running_sum(program, group, outputs, emit)
        case plan.ScatterGroup() if group.base.dtype in PARTS:
            scatter_parts(program, group, outputs, emit)
        case plan.SortGroup() if group.x.dtype in PARTS:
            raise Declined("it sorts only real numbers")
        case plan.ScanGroup():
            scan(program, group, outputs)
        case plan.FftGroup():
            fft(program, group, outputs)
        case plan.ScatterGroup():
            scatter(program, group, outputs)
        case plan.SortGroup():
            sort(program, group, outputs)
        case plan.BaseComposite() if (kernel := KERNELS.get(group.signature().name)) and kernel.takes(program, group):
            kernel.emit(program, group, outputs, _compute_copies)
        case _:
            if not isinstance(group, plan.Pattern):
                raise Declined("its kernel leaves these operands to NumPy")
            targets = list(zip(lowering.definition(group), outputs, strict=True))
            _compute(program, targets, rowwise=not isinstance(group, plan.RowwiseGroup))
