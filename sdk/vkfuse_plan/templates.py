"""An encoded plan with gaps for the offsets and sizes that each run brings."""

import os
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import msgspec

from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.limits import MAX_PLAN_NBYTES
from vkfuse_plan.plan import Index, Plan
from vkfuse_plan.symbols import Symbol

# What a gap may take once it is filled.
GAP_NBYTES = 9
# For each gap in order, where it lies in the bytes and which of a run's sizes fills it.
Gaps: TypeAlias = Annotated[tuple[tuple[Index, Index], ...], msgspec.Meta(max_length=MAX_PLAN_NBYTES // GAP_NBYTES)]


class Template:
    """Filled in, it is the very bytes of the plan with those numbers. A plan without gaps is a template too."""

    __slots__ = ("_pieces", "_sizes", "encoded", "gaps", "nbytes", "size_count")

    def __init__(self, encoded: bytes, gaps: Gaps = ()) -> None:
        self.encoded, self.gaps, self.nbytes = encoded, gaps, len(encoded) + GAP_NBYTES * len(gaps)
        ends, self._sizes = [0, *(at for at, _ in gaps), len(encoded)], [size for _, size in gaps]
        self.size_count = 1 + max(self._sizes, default=-1)
        if ends != sorted(ends) or self.size_count > len(gaps):
            raise ProtocolError("the gaps of a plan are out of order, lie outside it or skip sizes")
        self._pieces = list(map(encoded.__getitem__, map(slice, ends, ends[1:])))

    @classmethod
    def of(cls, plan: Plan) -> tuple["Template", list[Any]]:
        """The template of a plan that may have symbols for numbers, and the symbols that are its sizes."""
        sizes: dict[Symbol, int] = {}
        met, mark = list[int](), os.urandom(16)

        def gap(symbol: Symbol) -> msgspec.Raw:
            met.append(sizes.setdefault(symbol, len(sizes)))
            return msgspec.Raw(mark)

        pieces, at, gaps = msgspec.msgpack.encode(plan, enc_hook=gap).split(mark), 0, []
        for piece, size in zip(pieces, met, strict=False):
            gaps.append((at := at + len(piece), size))
        return cls(b"".join(pieces), tuple(gaps)), list(sizes)

    def filled(self, sizes: Sequence[object]) -> bytes:
        if len(sizes) != self.size_count:
            raise ProtocolError(f"the plan takes {self.size_count} sizes, not {len(sizes)}")
        parts = [b""] * (2 * len(self._pieces) - 1)
        parts[::2] = self._pieces
        parts[1::2] = map(list(map(msgspec.msgpack.encode, sizes)).__getitem__, self._sizes)
        return b"".join(parts)
