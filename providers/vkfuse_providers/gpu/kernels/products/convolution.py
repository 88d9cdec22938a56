"""Dispatches for convolutions, as products of the filters and a matrix of patches that is never stored."""

import functools
import math
from collections.abc import Iterable

from msgspec import structs

import vkfuse_shaders
from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS, working_name
from vkfuse_providers.gpu.codegen.program import MAX_INDEX, Compute, Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.kernels.elementwise import copy, in_order
from vkfuse_providers.gpu.kernels.products.along_channels import convolve_along_channels
from vkfuse_providers.gpu.kernels.products.choice import methods_for
from vkfuse_providers.gpu.kernels.products.depthwise import convolve_directly
from vkfuse_providers.gpu.kernels.products.invariants import with_invariants_prepared
from vkfuse_providers.gpu.kernels.products.product import THIN, Product, pair
from vkfuse_providers.gpu.kernels.products.tiled_product import multiply
from vkfuse_providers.gpu.kernels.products.tiles import FOLD, PACKING
from vkfuse_providers.spec import Declined

_MAX_DIRECT_FILTERS = 16
# Longer sums are better split among workgroups, which only the tiled kernel does.
_MAX_DIRECT_TERMS = 16 * FOLD


def _filters(program: Program, w: plan.Operand) -> plan.Load:
    """`w` over (groups, filters, terms). A gradient's are flipped or transposed, and have to be copied."""
    load = w.load
    _, (steps,) = layout.collapse(w.shape[2:], [load.strides[2:]])
    if len(steps) == 1:
        return plan.Load(load.dtype, load.operand, load.offset, (*load.strides[:2], *steps))
    slot = program.new_slot(math.prod(w.shape) * ROWS[load.dtype].itemsize)
    copy(program, load, w.shape, [slot])
    return plan.Load(load.dtype, slot, 0, (*layout.dense(w.shape).strides[:2], 1))


def _include_windows(group: plan.ConvolutionGroup, source: Source, *, inner_channels: int = 1) -> None:
    windows, strides = group.windows, group.x.load.strides
    pairs: dict[str, Iterable[int]] = {
        "image": group.x.shape[3:],
        "taps": group.w.shape[3:],
        "size": group.size,
        "strides": (each.stride for each in windows),
        "dilations": (each.dilation for each in windows),
        "spacings": (each.spacing for each in windows),
        "padding_steps": (-(-each.padding // each.spacing) for each in windows),
        "padding_rest": (-each.padding % each.spacing for each in windows),
        "pixel_steps": strides[3:],
        "outer_steps": (strides[0], strides[2]),
    }
    holes = {name: pair(source, *numbers) for name, numbers in pairs.items()}
    holes["inner_channels"] = f"{pair(source, inner_channels, 0)}.x"
    source.include_text(vkfuse_shaders.source("windows.glsl", terms_ahead=FOLD, **holes))


def _product(
    group: plan.ConvolutionGroup, filters: plan.Load, channel_step: int = 0, inner_channels: int = 1
) -> Product:
    """The epilogue's lanes run along the columns, which are whichever the results have side by side."""
    x = group.x.load
    windows = plan.Load(x.dtype, x.operand, x.offset, (x.strides[1], 0, channel_step))
    return Product(
        *((windows, filters) if group.is_channels_last else (filters, windows)),
        dtype=working_name(x.dtype),
        k=group.k,
        shape=group.shape,
        axes=((3,), (0, 1, 2), (4,)) if group.is_channels_last else ((1,), (2,), (0, 3, 4)),
        epilogue=group.epilogue,
        include_windows=functools.partial(_include_windows, group, inner_channels=inner_channels),
        convolution=group,
    )


def _by_taps(program: Program, group: plan.ConvolutionGroup) -> Product:
    """For images with their channels last: a tap's terms follow each other, and are loaded in fours if they align."""
    with program.preparation():
        w = in_order(program, group.w, (0, 1, 3, 4, 2))
    x, channels = group.x.load, group.x.shape[2]
    is_aligned = all(step % 4 == 0 for step in (channels, x.offset, *x.strides[:2], *x.strides[3:]))
    return _product(group, plan.Load(w.dtype, w.operand, w.offset, (*w.strides[:2], 1)), int(is_aligned), channels)


def convolution(program: Program, group: plan.ConvolutionGroup, outputs: Slots, compute: Compute) -> None:
    if group.k > MAX_INDEX:
        raise Declined(f"a convolution on the GPU sums at most {MAX_INDEX} terms")
    if math.prod(group.shape) >= program.speeds.threads_to_fill:  # or a further dispatch might take longer
        axes = (3, 4) if group.is_channels_last else (1, 2)
        group = structs.replace(group, epilogue=with_invariants_prepared(program, group.epilogue, group.shape, axes))
    product, filters = _product(group, _filters(program, group.w)), group.w.shape[1]
    usual, possible = methods_for(program, product, outputs)
    if filters <= _MAX_DIRECT_FILTERS and group.k <= _MAX_DIRECT_TERMS:
        usual, possible = "reduction" if filters <= THIN else usual, [*possible, "reduction"]
    if (method := program.choices.pick("product", usual, possible)) != "reduction":
        is_by_taps = method not in PACKING and group.x.load.strides[2] == 1
        multiply(program, method, _by_taps(program, group) if is_by_taps else product, outputs, compute)
    elif group.is_channels_last:
        convolve_along_channels(program, group, outputs)
    elif group.reads_channels_last and math.prod(group.x.shape[3:]) > 1:
        planar = structs.replace(group, x=plan.Operand(group.x.shape, in_order(program, group.x, range(5))))
        convolve_directly(program, planar, _product(planar, product.a), outputs)
    else:
        convolve_directly(program, group, product, outputs)
