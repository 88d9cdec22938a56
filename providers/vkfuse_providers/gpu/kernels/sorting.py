"""Dispatches for sort groups."""

from collections.abc import Iterator
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode
from vkfuse_providers.gpu.codegen.operations import order_flags
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source

# For each entry, as bytes of memory traffic.
_NETWORK_WORK, _MERGE_WORK = 96, 32


class _Stage(NamedTuple):
    """As in sort.comp."""

    merges: bool
    count: int  # type: ignore[assignment]
    half_span: int
    spans: int
    kept: int
    count_after: int


def _stages(count: int, keep: int, tile: int) -> Iterator[_Stage]:
    merges, span = False, tile
    while True:
        if not merges:
            span = min(tile, 1 << max(1, (count - 1).bit_length()))
        spans, kept = -(-count // span), min(span, keep)
        count_after = (spans - 1) * kept + min(kept, count - (spans - 1) * span)
        yield _Stage(merges, count, span // 2, spans, kept, count_after)
        if spans == 1:
            return
        # While a tile holds many runs, the network shrinks a row more in one stage than merging would.
        merges, span, count = 4 * kept > tile, 2 * kept, count_after


def sort(program: Program, group: plan.SortGroup, outputs: Slots) -> None:
    x, rows, width = group.x, group.rows, ROWS[group.x.dtype].itemsize
    # Either tile fits the 16 KiB of shared memory that every device has.
    tile = 1024 if width == 8 else 2048
    stages = list(_stages(group.shape[-1], group.keep, tile))
    # An entry is a key of up to 4 bytes with its index, or a longer key with its index in a second array.
    parts: list[DTypeName] = ["uint64", "uint32"] if width == 8 else ["uint64"]
    counts = [*(rows * stage.count for stage in stages[1:3]), 1, 1][:2]
    later, earlier = ([(program.new_slot(n * ROWS[part].itemsize), part) for part in parts] for n in counts)
    order = order_flags(x.dtype, descends=group.order != "ascending", nan_first=group.order == "largest")
    for stage in stages:
        source = Source(program, [(x.operand, x.dtype), *earlier], [*later, (outputs[0], group.results()[0].dtype)])
        source.include("order.glsl")
        source.access(Access(x.offset, x.strides))
        slots = {"x": x.operand, "result": outputs[0], "earlier": earlier[0][0], "later": later[0][0]}
        slots |= {"earlier_indices": earlier[-1][0], "later_indices": later[-1][0]}
        names = {hole: source.name(slot) for hole, slot in slots.items()}
        text = vkfuse_shaders.source("sort.comp", width=width, tile=tile, **names)
        geometry = Geometry([group.shape[:-1], group.shape[-1:]], source.accesses)
        flags = (stage is stages[0], stage is stages[-1], stage.merges)
        spans = rows * stage.spans
        groups = spans * -(-stage.kept // tile) if stage.merges else -(-spans * 2 * stage.half_span // tile)
        words = geometry.words([rows, *stage[1:], order, group.gives_indices])
        work = groups * tile * (_MERGE_WORK if stage.merges else _NETWORK_WORK)
        source.dispatch(text, geometry.constants([Mode.GATHER]) + flags, words, groups, work)
        earlier, later = later, earlier
