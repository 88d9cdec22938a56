"""The dispatches of a product on tensor cores whose operands are packed first."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.fusion import lowering
from vkfuse_providers.gpu.codegen.geometry import least
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.kernels.products import packing
from vkfuse_providers.gpu.kernels.products.choice import Tiling, per_pass, stand_in
from vkfuse_providers.gpu.kernels.products.dispatches import dispatch
from vkfuse_providers.gpu.kernels.products.packing import Images, Lines
from vkfuse_providers.gpu.kernels.products.product import Packed, Product, pair
from vkfuse_providers.gpu.kernels.products.scales import scales_over

# Beside weights with more lines than this, packing the other operand takes too small a share to be worth keeping.
_FEW_LINES = 512


def _operands(program: Program, product: Product, tiling: Tiling, compute: Compute) -> list[Lines]:
    """`product` has a first axis for its chunks, if it has several."""
    (stack, *outer), k, chunk = product.spaces, product.k, least(tiling.chunk, product.k)
    skipped, side = int(tiling.chunks > 1), product.weights_side
    loads = [plan.Load(x.dtype, x.operand, x.offset, x.strides[skipped:]) for x in (product.a, product.b)]
    weights, other = (
        Lines(loads[each], stack[skipped:], math.prod(outer[each]), k, chunk, centred=product.centred)
        for each in (side, 1 - side)
    )
    if (group := product.convolution) is not None:
        images, x, slot = Images(group), group.x.load, None
        if images.has_taps and x.dtype != "float16":  # a sum has terms from several pixels, so these share a scale
            scales = scales_over(lowering.as_node(x, group.x.shape), (2, 3, 4))
            compute(program, [(scales, slot := program.new_slot(scales.nbytes))])
        taps, steps = math.prod(images.taps), (*other.load.strides[:-2], x.strides[0], x.strides[2])
        load, weights = plan.Load(x.dtype, x.operand, x.offset, steps), weights._replace(taps=taps)
        other = Lines(load, other.stack, images.pixel_count, k // taps, chunk // taps, 1, images, slot)
    weights = weights._replace(is_in_matrices=True)
    return [other, weights] if side else [weights, other]


def _lines_text(operands: Sequence[Lines], are_shared: Sequence[bool], source: Source) -> str:
    holes = {"line_counts": [each.pitch for each in operands], "are_shared": list(map(int, are_shared))}
    side = 0 if operands[0].images else 1
    images = operands[side].images
    has_taps = images is not None and images.has_taps
    names = dict.fromkeys(("outputs", "padded", "hops", "tap_counts", "tap_steps"), "")
    holes |= images.for_multiplying() if images and has_taps else {}
    text = vkfuse_shaders.source("lines.glsl", **names | {name: pair(source, *each) for name, each in holes.items()})
    return f"#define IMAGES {side}u\n" * has_taps + text


def packed_product(program: Program, product: Product, tiling: Tiling, outputs: Slots, compute: Compute) -> None:
    """Packs as much of the operands as the scratch holds, multiplies that, and so on."""
    total, operands = math.prod(product.spaces[0]), _operands(program, product, tiling, compute)
    step = per_pass(program, product, tiling, total)
    is_whole = step == total
    # The scales of images are stored for each group, even where the groups repeat one image.
    are_shared = [is_whole and each.image_scales is None and not any(each.load.strides[:-2]) for each in operands]
    as_stored = packing.as_stored(program, product) if tiling.method == "packed_weights" else None
    sides = [product.weights_side] if as_stored else [0, 1]
    slots: dict[int, list[int]] = {}
    for number in range(-(-total // step)):
        first, count, loads = number * step, least(step, total - number * step), [product.a, product.b]
        for side in sides:
            lines, matrices = operands[side], count
            if are_shared[side]:
                load = plan.Load(lines.load.dtype, lines.load.operand, lines.load.offset, lines.load.strides[-2:])
                lines, matrices = lines._replace(load=load, stack=()), tiling.chunks
            is_worth_keeping = side == product.weights_side or (
                product.convolution is None and operands[1 - side].line_count <= _FEW_LINES
            )
            # Packed, quantised weights would take the memory that they are meant to save.
            is_worth_keeping &= lines.load.operand not in program.computed
            with program.preparation() if is_whole and is_worth_keeping else contextlib.nullcontext():
                slots[side] = slots.get(side) or packing.new_slots(program, lines, matrices)
                packing.pack(program, lines, slots[side], first, matrices)
            loads[side] = plan.Load(lines.load.dtype, slots[side][0], 0, (0,) * len(loads[side].strides))
        if as_stored:
            loads[1 - product.weights_side] = as_stored
        scales = tuple(slot for side in sides for slot in slots[side][1:])
        found = replace(product, packed=Packed(scales, functools.partial(_lines_text, operands, are_shared)))
        repacked = replace(found, a=loads[0], b=loads[1], include_windows=None)
        # In this order the product's workgroups spread evenly over the device.
        with program.side_by_side():
            dispatch(program, repacked, tiling, outputs, first, count)
            if scales:
                dispatch(program, found, stand_in(program, product, tiling), outputs, first, count)
