"""Dispatches for convolutions whose groups have too few filters to fill a tile, as depthwise ones do."""

import math

from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS, Source, dense_targets, loads_of, traffic
from vkfuse_providers.gpu.kernels.products.product import Product, pair, write_product

# Without tiles, each term is a load from the cache. In bytes of memory traffic:
_WORK_PER_DIRECT_TERM = 2
# In a patch, so many terms take as long as one byte:
_PATCH_TERMS_PER_BYTE = 4
# What a thread's registers hold: a filter, and the pixels of a line under four outputs.
_MAX_TAPS, _MAX_SPAN = 81, 48
_FEW_TAPS, _TALL = 9, 32


def _term_by_term(program: Program, product: Product, outputs: Slots) -> None:
    source, text = write_product(program, "convolve.comp", product, outputs)
    geometry = Geometry(product.spaces, source.accesses)
    modes = geometry.single_modes(2)
    modes[-len(outputs) :] = [Mode.GATHER] * len(outputs)
    stack, m, n = map(math.prod, product.spaces)
    tiles = -(-n // (4 * program.threads))
    words = geometry.words([m, n, product.k, tiles])
    work = stack * m * tiles * 4 * program.threads * (product.k * _WORK_PER_DIRECT_TERM + 4)
    source.dispatch(text, geometry.constants(modes), words, stack * m * tiles, work)


def _suits_patches(program: Program, group: plan.ConvolutionGroup) -> bool:
    """Each window is a kernel of its own to compile, which small images do not repay."""
    axes = zip(group.windows, group.w.shape[3:], strict=True)
    is_near = all(each.spacing == 1 and 3 * each.stride + (taps - 1) * each.dilation < _MAX_SPAN for each, taps in axes)
    fits_registers = group.x.shape[2] == 1 and group.k <= _MAX_TAPS and is_near
    return fits_registers and math.prod(group.shape) >= program.speeds.threads_to_fill // 16


def _patch(group: plan.ConvolutionGroup) -> tuple[int, int]:
    """A thread's rows and columns of outputs, which come to a multiple of four."""
    height, width = group.size
    if height < 4:
        return 1, 4
    if width % 4:
        return 8, 1
    if group.windows[0].stride > 1:
        return 2, 4
    # Narrow pixels come so quickly that a thread's set-up counts, and a tall patch shares it among more.
    is_light = ROWS[group.x.load.dtype].itemsize < 4 and group.k <= _FEW_TAPS
    return 8 if is_light and height >= _TALL else 4, 4


def _in_patches(program: Program, group: plan.ConvolutionGroup, product: Product, outputs: Slots) -> None:
    x, w, epilogue, (down, along) = group.x.load, product.a, group.epilogue, group.windows
    reads = [(x.operand, x.dtype), (w.operand, w.dtype), *loads_of(epilogue)]
    source = Source(program, reads, list(zip(outputs, epilogue.dtypes, strict=True)))
    source.access(Access(w.offset, (0, *w.strides[:2], 0, 0)))
    source.access(Access(x.offset, (*x.strides[:2], 0, 0, 0)))
    source.include("reals.glsl", product.dtype)
    targets = dense_targets(outputs, group.shape)
    rows, columns = _patch(group)
    patches = -(-group.size[0] // rows), -(-group.size[1] // columns)
    pairs = {"image": group.x.shape[3:], "size": group.size, "patches": patches, "pixel_steps": x.strides[3:]}
    pairs["padding"] = down.padding, along.padding
    text = REALS[product.dtype].source(
        "depthwise.comp",
        epilogue=source.expression("epilogue", epilogue, "Place", targets, result_dtypes=[product.dtype]),
        filters=source.name(w.operand),
        images=source.name(x.operand),
        as_real=operations.from_bits(x.dtype, "bits", is_plain=True),
        **{name: pair(source, *numbers) for name, numbers in pairs.items()},
    )
    geometry = Geometry([group.shape[:3], group.size], source.accesses)
    stores_quads = columns == 4 and group.size[1] % 4 == 0
    modes = geometry.modes(1) if stores_quads else geometry.single_modes(1)
    modes[-len(outputs) :] = [Mode.FLAT if stores_quads else Mode.GATHER] * len(outputs)
    steps, is_side_by_side = (x.offset, *x.strides[:2], x.strides[3], group.x.shape[4]), x.strides[4] == 1
    in_quads = is_side_by_side and columns * along.stride % 4 == 0 and all(step % 4 == 0 for step in steps)
    windows = (group.w.shape[3], down.stride, down.dilation, group.w.shape[4], along.stride, along.dilation)
    lead = -along.padding % 4 if in_quads else 0
    constants = (*geometry.constants(modes), rows, columns, *windows, in_quads, lead, is_side_by_side)
    planes = math.prod(group.shape[:3])
    work = traffic(epilogue, group.shape) + math.prod(group.shape) * (4 + group.k // _PATCH_TERMS_PER_BYTE)
    groups = -(-planes * math.prod(patches) // program.threads)
    source.dispatch(text, constants, geometry.words([planes, w.strides[2]]), groups, work, holds_parameters=True)


def convolve_directly(program: Program, group: plan.ConvolutionGroup, product: Product, outputs: Slots) -> None:
    if _suits_patches(program, group):
        _in_patches(program, group, product, outputs)
    else:
        _term_by_term(program, product, outputs)
