"""Dispatches that sort long rows by one byte after another.

A pass counts the digits of each tile, scans the counts and deals the elements out. So no workgroup waits for another.
"""

import vkfuse_shaders
from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode
from vkfuse_providers.gpu.codegen.operations import order_flags
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.kernels.scans import scan

# As in digits.glsl.
_DIGITS, _SHARE = 256, 16
_MAX_SPAN_BITS = 4
# Elements are only moved, so dtypes of one width share their kernels. Devices store a float16 without atomics.
_MOVED_AS: dict[int, DTypeName] = {1: "uint8", 2: "float16", 4: "uint32", 8: "uint64"}

_Arrays = dict[str, tuple[int, DTypeName]]


def fits(program: Program) -> bool:
    return program.limits.shared_nbytes >= 4 * _DIGITS * (_SHARE + 2)


@opaque
def _span(tiles: int, groups_to_fill: int) -> tuple[int, int]:
    """The tiles that one workgroup counts, and their log2."""
    bits = min(max((tiles // groups_to_fill).bit_length() - 1, 0), _MAX_SPAN_BITS)
    return 1 << bits, bits


def _source(
    program: Program, width: int, access: Access, reads: _Arrays, writes: _Arrays
) -> tuple[Source, dict[str, str]]:
    source = Source(program, list(reads.values()), list(writes.values()))
    source.access(access)
    names = {hole: source.name(slot) for hole, (slot, _) in (reads | writes).items()}
    source.include("order.glsl")
    source.include_text(vkfuse_shaders.source("digits.glsl", width=width, earlier=names["earlier"]))
    return source, names


def _stages(program: Program, group: plan.SortGroup, output: int) -> list[_Arrays]:
    """What each pass writes."""
    width, size = ROWS[group.x.dtype].itemsize, group.rows * group.shape[-1]
    moved, held = _MOVED_AS[width], _MOVED_AS[max(width, 4)]
    last: _Arrays = {"later_indices": (output, "int64")} if group.gives_indices else {"later": (output, moved)}

    def scratch() -> _Arrays:
        elements: _Arrays = {"later": (program.new_slot(size * max(width, 4)), held)}
        return elements | ({"later_indices": (program.new_slot(4 * size), "uint32")} if group.gives_indices else {})

    turns = [scratch()] if width > 1 else []
    if width > 2:
        turns.append(scratch() if group.gives_indices or group.keep < group.shape[-1] else last)
    return [*(turns[number % 2] for number in range(width - 1)), last]


def radix_sort(program: Program, group: plan.SortGroup, outputs: Slots) -> None:
    x, rows, length, width = group.x, group.rows, group.shape[-1], ROWS[group.x.dtype].itemsize
    tiles = -(-length // (_DIGITS * _SHARE))
    span, span_bits = _span(rows * tiles, program.speeds.threads_to_fill // _DIGITS)
    spans = -(-tiles // span)
    totals, ends, rests = (program.new_slot(4 * rows * _DIGITS * count) for count in (spans, spans, tiles))
    counts = plan.Expression((plan.Load("uint32", totals, 0, (_DIGITS * spans, 1)),), (0,))
    order = order_flags(x.dtype, descends=group.order != "ascending", nan_first=group.order == "largest")

    earlier: _Arrays = {"earlier": (x.operand, _MOVED_AS[width])}
    access, work = Access(x.offset, x.strides), rows * length * max(width, 4)
    for number, later in enumerate(_stages(program, group, outputs[0])):
        geometry = Geometry([group.shape[:-1], group.shape[-1:]], [access])
        constants = (*geometry.constants([Mode.GATHER]), order, _SHARE)
        keep = group.keep if number == width - 1 else length
        words = geometry.words([length, tiles, span_bits, spans, 8 * (8 - width + number), keep])

        counted: _Arrays = {"totals": (totals, "uint32"), "rests": (rests, "uint32")}
        source, names = _source(program, width, access, {"earlier": earlier["earlier"]}, counted)
        text = vkfuse_shaders.source("count_digits.comp", **names)
        source.dispatch(text, constants, words, rows * spans, work, threads=_DIGITS, holds_parameters=True)

        scan(program, plan.ScanGroup((rows, _DIGITS * spans), counts, "sum", 1), [ends])

        source, names = _source(
            program, width, access, earlier | {"ends": (ends, "uint32"), "rests": counted["rests"]}, later
        )
        text = vkfuse_shaders.source(
            "deal_digits.comp",
            width=width,
            reads_indices=int("earlier_indices" in names),
            writes_indices=int("later_indices" in names),
            writes_elements=int("later" in names),
            **dict.fromkeys(("earlier_indices", "later", "later_indices"), names["earlier"]) | names,
        )
        dealing = work * (4 + 2 * group.gives_indices)
        source.dispatch(text, constants, words, rows * tiles, dealing, threads=_DIGITS, holds_parameters=True)
        earlier = {hole.replace("later", "earlier"): array for hole, array in later.items()}
        access = Access(0, layout.dense(group.shape).strides)
