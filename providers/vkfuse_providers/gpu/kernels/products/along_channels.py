"""The dispatch for a convolution whose channels are last, and whose groups have too few filters to fill a tile."""

import math

from vkfuse_plan import plan
from vkfuse_plan.dtypes import working_name
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS, Source, dense_targets, loads_of, traffic
from vkfuse_providers.gpu.kernels.elementwise import in_order
from vkfuse_providers.gpu.kernels.products.product import pair
from vkfuse_providers.gpu.kernels.products.tiles import FOLD

# What a thread's registers hold, for four filters: a block of taps, and the pixels of a line under a patch.
_MAX_TAPS, _MAX_SPAN = 25, 16
# With no more taps than this, the sums of a larger patch would cost more registers than they save loads.
_FEW_TAPS = 9
# So many terms take as long as one byte of memory traffic.
_TERMS_PER_BYTE = 2


def _unrolled(window: plan.Window, outputs: int, taps: int) -> tuple[int, int, int, int]:
    """Along one axis: the outputs of a patch and the taps of a block, if they lie near enough, and the step of each."""
    reach = (outputs - 1) * window.stride
    outputs, reach = (outputs, reach) if reach < _MAX_SPAN else (1, 0)
    taps = taps if reach + (taps - 1) * window.dilation < _MAX_SPAN else 1
    return outputs, taps, window.stride if outputs > 1 else 1, window.dilation if taps > 1 else 1


def _loops(program: Program, group: plan.ConvolutionGroup) -> list[tuple[int, int, int, int]]:
    """Each window that unrolls is a kernel of its own to compile, which small images do not repay."""
    if math.prod(group.shape) < program.speeds.threads_to_fill // 16:
        return [(1, 1, 1, 1)] * 2
    (down, along), (height, width) = group.windows, group.w.shape[3:]
    is_dense, taps = down.stride == along.stride == 1 and height > 1, height * width
    if not is_dense:
        rows, columns = 1, 4
    else:
        rows, columns = (2, 2) if taps <= _FEW_TAPS else (2, 4) if taps <= _MAX_TAPS else (1, 8)
    line = _unrolled(along, columns, width)
    # Only whole lines of a filter lie one after another, and only a block of several shares pixels among rows.
    has_lines = line[1] == width and taps <= (_MAX_TAPS if is_dense else _FEW_TAPS)
    return [_unrolled(down, rows, height) if has_lines else (1, 1, 1, 1), line]


def convolve_along_channels(program: Program, group: plan.ConvolutionGroup, outputs: Slots) -> None:
    x, epilogue, windows, dtype = group.x.load, group.epilogue, group.windows, working_name(group.x.load.dtype)
    if not group.reads_channels_last:
        x = in_order(program, group.x, plan.ChannelsLastGroup.AXES)
    with program.preparation():
        w = in_order(program, group.w, (2, 3, 4, 0, 1))
    reads = [(x.operand, x.dtype), (w.operand, w.dtype), *loads_of(epilogue)]
    source = Source(program, reads, list(zip(outputs, epilogue.dtypes, strict=True)))
    source.access(Access(w.offset, (0, 0, 0, *w.strides[:2])))
    source.access(Access(x.offset, (0, 0, 0, x.strides[1], 0)))
    source.include("reals.glsl", dtype)
    down, along = _loops(program, group)
    patches = -(-group.size[0] // down[0]), -(-group.size[1] // along[0])
    pairs = {
        "extent": [(n - 1) * each.spacing + 1 for n, each in zip(group.x.shape[3:], windows, strict=True)],
        "size": group.size,
        "patches": patches,
        "taps": group.w.shape[3:],
        "strides": [each.stride for each in windows],
        "dilations": [each.dilation for each in windows],
        "spacings": [each.spacing for each in windows],
        "padding": [each.padding for each in windows],
        "pixel_steps": x.strides[3:],
    }
    targets = dense_targets(outputs, group.shape)
    text = REALS[dtype].source(
        "along_channels.comp",
        epilogue=source.expression("epilogue", epilogue, "Place", targets, result_dtypes=[dtype]),
        filters=source.name(w.operand),
        images=source.name(x.operand),
        as_real=operations.from_bits(x.dtype, "bits", is_plain=True),
        fold=FOLD,
        **{name: pair(source, *numbers) for name, numbers in pairs.items()},
    )
    geometry, count = Geometry([group.shape[:3], group.shape[3:]], source.accesses), math.prod(group.shape[3:])
    modes = geometry.modes(1)
    if count % 4:
        modes[0], modes[-len(outputs) :] = Mode.GATHER, [Mode.GATHER] * len(outputs)
    if modes[1] != Mode.SPLAT and any(step % 4 for step in (x.strides[0], *x.strides[2:])):
        modes[1] = Mode.GATHER
    blocks, is_spaced = group.k // (down[1] * along[1]), any(each.spacing > 1 for each in windows)
    constants = (*geometry.constants(modes), *down, *along, is_spaced, blocks == 1)
    words = geometry.words([group.shape[0], count, blocks, x.strides[0], x.strides[2]])
    groups = -(-group.shape[0] * math.prod(patches) * -(-count // 4) // program.threads)
    work = traffic(epilogue, group.shape) + math.prod(group.shape) * (4 + group.k // _TERMS_PER_BYTE)
    source.dispatch(text, constants, words, groups, work, holds_parameters=True)
