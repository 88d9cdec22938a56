"""Copying matrices into the workspace and out of it."""

import math
from enum import IntEnum
from typing import NamedTuple

from vkfuse_plan import layout
from vkfuse_plan.layout import Shape, Strides
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, least, power_of_two
from vkfuse_providers.gpu.codegen.program import MAX_INDEX
from vkfuse_providers.gpu.device.features import THREADS
from vkfuse_providers.gpu.kernels.linalg.workspace import Kernel, Stored, View, Workspace
from vkfuse_providers.spec import Declined

# A thread moves this many elements of a row, and up to so many threads stand side by side in one.
_RUN, _MAX_LANES = 4, 8


class Fill(IntEnum):
    """As in move_matrices.comp."""

    KEEP = 0
    ZEROS = 1
    ONES = 2
    REAL_PARTS = 3


class Fills(NamedTuple):
    below: Fill = Fill.KEEP
    diagonal: Fill = Fill.KEEP
    above: Fill = Fill.KEEP


WHOLE, LOWER, UPPER = Fills(), Fills(above=Fill.ZEROS), Fills(below=Fill.ZEROS)
HERMITIAN, IDENTITY = Fills(Fill.KEEP, Fill.REAL_PARTS, Fill.ZEROS), Fills(Fill.ZEROS, Fill.ONES, Fill.ZEROS)


class Matrices(NamedTuple):
    """A stack of matrices in an array. Their columns may run over several axes."""

    stored: Stored
    offset: int
    stack: Shape
    rows: int
    columns: Shape
    # For the stack's axes, the rows, and the columns' axes.
    strides: Strides

    @property
    def column_count(self) -> int:
        return math.prod(self.columns)

    def with_columns_over(self, axes: list[int]) -> "Matrices":
        """With those axes of the stack as further columns."""
        rank = len(self.stack)
        kept = [axis for axis in range(rank) if axis not in axes]
        strides = tuple(self.strides[axis] for axis in (*kept, rank, *axes, *range(rank + 1, len(self.strides))))
        stack, columns = (tuple(self.stack[axis] for axis in each) for each in (kept, axes))
        return self._replace(stack=stack, columns=(*columns, *self.columns), strides=strides)


def _like(space: Workspace, view: View, other: Matrices) -> Matrices:
    stack = [space.stack_step * step for step in layout.dense(other.stack).strides]
    columns = [view.across * step for step in layout.dense(other.columns).strides]
    return other._replace(stored=space.stored, offset=view.at, strides=(*stack, view.down, *columns))


def _inside(space: Workspace, view: View) -> Matrices:
    strides = space.stack_step, view.down, view.across
    return Matrices(space.stored, view.at, (space.count,), view.rows, (view.columns,), strides)


def _move(
    space: Workspace, source: Matrices, target: Matrices, fills: Fills, *, clears_fault: bool = False, **sums: int
) -> None:
    rows, columns = target.rows, target.column_count
    lanes = least(power_of_two(-(-columns // _RUN)), _MAX_LANES)
    strips = -(-columns // (_RUN * lanes))
    if (count := space.count * strips * rows * lanes) > MAX_INDEX:
        raise Declined("its matrices have too many elements: split the stack to stay on the GPU")
    accesses = [Access(each.offset, each.strides) for each in (source, target)]
    geometry = Geometry([target.stack, (rows,), target.columns], accesses)
    parameters = {"count": count, "rows": rows, "columns": columns, "strips": strips}
    parameters |= {"lane_bits": lanes.bit_length() - 1, "clears_fault": int(clears_fault)}
    parameters |= {"fills": fills.below + 4 * fills.diagonal + 16 * fills.above, "terms": 1, "term_step": 0, **sums}
    arrays, work = {"source": source.stored, "target": target.stored}, space.work_of(3 * rows * columns, 0)
    space.dispatch(Kernel("move_matrices"), arrays, "target", geometry, -(-count // THREADS), work, parameters)


def load(space: Workspace, view: View, source: Matrices, fills: Fills = WHOLE) -> None:
    """It also clears the fault. With IDENTITY nothing is read."""
    _move(space, source, _like(space, view, source), fills, clears_fault=True)


def store(space: Workspace, view: View, target: Matrices, fills: Fills = WHOLE) -> None:
    _move(space, _like(space, view, target), target, fills)


def add_up(space: Workspace, first: View, terms: int, term_step: int) -> None:
    """Adds to `first` the matrices that follow it, `term_step` apart."""
    _move(space, _inside(space, first), _inside(space, first), WHOLE, terms=terms, term_step=term_step)
