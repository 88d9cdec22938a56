"""Dispatches for convolutions, as products of the filters and a matrix of patches that is never stored."""

import math
from collections.abc import Iterable

import vkfuse_shaders
from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS, working_name
from vkfuse_providers.gpu.codegen.program import MAX_INDEX, Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.kernels.elementwise import copy
from vkfuse_providers.gpu.kernels.products.choice import methods_for
from vkfuse_providers.gpu.kernels.products.depthwise import convolve_directly
from vkfuse_providers.gpu.kernels.products.product import THIN, Product, pair
from vkfuse_providers.gpu.kernels.products.tiled_product import multiply
from vkfuse_providers.gpu.kernels.products.tiles import FOLD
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


def _include_windows(group: plan.ConvolutionGroup, source: Source) -> None:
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
    source.include_text(vkfuse_shaders.source("windows.glsl", terms_ahead=FOLD, **holes))


def convolution(program: Program, group: plan.ConvolutionGroup, outputs: Slots) -> None:
    if group.k > MAX_INDEX:
        raise Declined(f"a convolution on the GPU sums at most {MAX_INDEX} terms")
    x = group.x.load
    product = Product(
        a=_filters(program, group.w),
        b=plan.Load(x.dtype, x.operand, x.offset, (x.strides[1], 0, 0)),
        dtype=working_name(x.dtype),
        k=group.k,
        shape=group.shape,
        axes=((1,), (2,), (0, 3, 4)),
        epilogue=group.epilogue,
        include_windows=lambda source: _include_windows(group, source),
    )
    usual, possible = methods_for(program, product, outputs)
    if group.shape[2] <= _MAX_DIRECT_FILTERS and group.k <= _MAX_DIRECT_TERMS:
        usual, possible = "reduction" if group.shape[2] <= THIN else usual, [*possible, "reduction"]
    if (method := program.choices.pick("product", usual, possible)) == "reduction":
        convolve_directly(program, group, product, outputs)
    else:
        multiply(program, method, product, outputs)
