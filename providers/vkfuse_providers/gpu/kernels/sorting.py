"""Dispatches for sort groups.

When few of a row are kept, it is first dealt out into hands. The `keep` elements that come first all lie in the `keep`
hands whose leaders come first, so only the leaders and those hands are sorted.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_plan.symbols import largest, opaque
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode, as_words
from vkfuse_providers.gpu.codegen.operations import order_flags
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.kernels import radix_sort

# For each entry, as bytes of memory traffic.
_NETWORK_WORK, _MERGE_WORK = 96, 32
_IN_FLIGHT = 8
# One thread goes through a hand, so larger ones would leave the device too few threads: in all, and as a share of
# those that fill it.
_MAX_HAND_SIZE, _LEAST_FILL = 256, 1 / 16
# A radix sort takes many dispatches and whole tiles, and spares nothing where only a share of each row is kept.
_MIN_RADIX_LENGTH, _MIN_RADIX_SIZE_A_BYTE, _MAX_ELEMENTS_A_KEPT = 2049, 1 << 16, 16

# The slots that hold one stage's entries.
_Entries: TypeAlias = list[tuple[int, DTypeName]]


class _Origin(IntEnum):
    """As in sort.comp."""

    ARRAY = 0
    EARLIER = 1
    HANDS = 2


class _Stage(NamedTuple):
    """As in sort.comp."""

    origin: _Origin
    merges: bool
    count: int  # type: ignore[assignment]
    half_span: int
    spans: int
    kept: int
    count_after: int


def _stages(origin: _Origin, count: int, keep: int, tile: int) -> Iterator[_Stage]:
    merges, span = False, tile
    while True:
        if not merges:
            span = min(tile, 1 << max(1, (count - 1).bit_length()))
        spans, kept = -(-count // span), min(span, keep)
        count_after = (spans - 1) * kept + min(kept, count - (spans - 1) * span)
        yield _Stage(origin, merges, count, span // 2, spans, kept, count_after)
        if spans == 1:
            return
        # While a tile holds many runs, the network shrinks a row more in one stage than merging would.
        origin, merges, span, count = _Origin.EARLIER, 4 * kept > tile, 2 * kept, count_after


@opaque
def _hand_size(rows: int, length: int, keep: int, threads_to_fill: int) -> int:
    """The elements in each hand, or 1 if dealing them out would not pay.

    The leaders and the kept hands both have to be sorted, and are fewest together when they are equally many.
    """
    if length < _IN_FLIGHT**2 * keep or rows * length < 2 * threads_to_fill:
        return 1
    size = min(math.isqrt(length // keep), _MAX_HAND_SIZE, int(rows * length / (_LEAST_FILL * threads_to_fill)))
    return size // _IN_FLIGHT * _IN_FLIGHT


def _source(program: Program, group: plan.SortGroup, output: int, earlier: _Entries, later: _Entries) -> Source:
    x = group.x
    source = Source(program, [(x.operand, x.dtype), *earlier], [*later, (output, group.results()[0].dtype)])
    slots = {"x": x.operand, "result": output, "earlier": earlier[0][0], "later": later[0][0]}
    slots |= {"earlier_indices": earlier[-1][0], "later_indices": later[-1][0]}
    names = {hole: source.name(slot) for hole, slot in slots.items()}
    source.include("order.glsl")
    source.include_text(vkfuse_shaders.source("entries.glsl", width=ROWS[x.dtype].itemsize, **names))
    return source


def _merge_sort(program: Program, group: plan.SortGroup, outputs: Slots) -> None:
    x, rows, length, width = group.x, group.rows, group.shape[-1], ROWS[group.x.dtype].itemsize
    # Either tile fits the 16 KiB of shared memory that every device has.
    tile = 1024 if width == 8 else 2048
    hand_size = _hand_size(rows, length, group.keep, program.speeds.threads_to_fill)
    hands, is_dealt = -(-length // hand_size), hand_size > 1
    stages = list(_stages(_Origin.EARLIER if is_dealt else _Origin.ARRAY, hands, group.keep, tile))
    if is_dealt:
        stages += _stages(_Origin.HANDS, group.keep * hand_size, group.keep, tile)
    # An entry is a key of up to 4 bytes with its index, or a longer key with its index in a second array.
    parts: list[DTypeName] = ["uint64", "uint32"] if width == 8 else ["uint64"]
    written = [hands] * is_dealt + [stage.count_after for stage in stages[:-1]]
    counts = [rows * largest(written[turn::2]) or 1 for turn in (0, 1)]
    later, earlier = ([(program.new_slot(n * ROWS[part].itemsize), part) for part in parts] for n in counts)
    order = order_flags(x.dtype, descends=group.order != "ascending", nan_first=group.order == "largest")
    geometry = Geometry([group.shape[:-1], group.shape[-1:]], [Access(x.offset, x.strides)])
    constants = geometry.constants([Mode.GATHER])
    if is_dealt:
        across = 0 < abs(geometry.strides[0][0][-1]) < abs(x.strides[-1])
        _source(program, group, outputs[0], earlier, later).dispatch(
            vkfuse_shaders.source("leaders.comp", in_flight=_IN_FLIGHT),
            (*constants, order, across),
            geometry.words([rows, length, hands, hand_size]),
            -(-rows * hands // program.threads),
            rows * length * max(width, 4),
        )
        earlier, later = later, earlier
    for stage in stages:
        source = _source(program, group, outputs[0], earlier, later)
        numbers = {"length": source.number(as_words(length, 0)), "hands": source.number(as_words(hands, hand_size))}
        text = vkfuse_shaders.source("sort.comp", tile=tile, **numbers)
        flags = (stage.origin, stage is stages[-1], stage.merges)
        spans = rows * stage.spans
        groups = spans * -(-stage.kept // tile) if stage.merges else -(-spans * 2 * stage.half_span // tile)
        words = geometry.words([rows, *stage[2:], order, group.gives_indices])
        work = groups * tile * (_MERGE_WORK if stage.merges else _NETWORK_WORK)
        source.dispatch(text, constants + flags, words, groups, work)
        earlier, later = later, earlier


def sort(program: Program, group: plan.SortGroup, outputs: Slots) -> None:
    length, width = group.shape[-1], ROWS[group.x.dtype].itemsize
    if radix_sort.fits(program) and length >= _MIN_RADIX_LENGTH:
        pays = group.rows * length >= _MIN_RADIX_SIZE_A_BYTE * width and _MAX_ELEMENTS_A_KEPT * group.keep >= length
        if program.choices.pick("sort", "radix" if pays else "merge") == "radix":
            radix_sort.radix_sort(program, group, outputs)
            return
    _merge_sort(program, group, outputs)
