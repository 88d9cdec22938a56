"""FFTs, by NumPy. A stack is taken in parts, since NumPy copies all that it is given."""

import math
from typing import TypeGuard

import numpy as np

from vkfuse_plan import layout, plan
from vkfuse_plan.composites import transforms
from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Block, Threads, block_count, block_shape, blocks
from vkfuse_providers.cpu.expression import Bound

_MAX_TRIED_FACTOR = 1024


def _has_large_factor(n: int) -> bool:
    """Then an FFT is made of several of more than twice the length."""
    rest = n
    for factor in range(2, min(math.isqrt(n), _MAX_TRIED_FACTOR) + 1):
        while rest % factor == 0:
            rest //= factor
    return rest * rest > n


def _as_lines(group: plan.FftGroup | plan.HostGroup) -> tuple[plan.Operand, str, int]:
    if isinstance(group, plan.HostGroup):
        return group.operands[0], group.routine, len(group.operands[0].shape) - 1
    (load,) = group.body.steps
    assert isinstance(load, plan.Load)
    return plan.Operand(group.shape, load), group.name, group.axis


def is_transform(group: plan.Group) -> TypeGuard[plan.FftGroup | plan.HostGroup]:
    """Whether it is an FFT and nothing more."""
    if isinstance(group, plan.FftGroup):
        steps = [*map(type, group.body.steps), *map(type, group.epilogue.steps)]
        return steps == [plan.Load, plan.Result] and len(group.epilogue.outputs) == 1
    return isinstance(group, plan.HostGroup) and group.routine in transforms.TRANSFORMS


class Lines:
    """A group as `size` lines. `effort` is about the multiplications that one takes."""

    def __init__(self, group: plan.FftGroup | plan.HostGroup) -> None:
        self._group, (result,), n = group, group.results(), group.n
        x, name, axis = self._lines = _as_lines(group)
        self._shape = layout.kept(x.shape, (axis,))
        self.size = math.prod(self._shape)
        taken, given = x.shape[axis], result.size // self.size
        self._lengths = block_shape(self._shape, size=2 * BLOCK_SIZE // max(taken, given))
        self.part_count = block_count(self._shape, self._lengths)
        is_padded = _has_large_factor(n)
        self.effort = (160 if is_padded else 24) * n * n.bit_length()
        # In doubles: NumPy may compute in those, whatever it is given.
        inside = (18 if is_padded else 1 if "rfft" in name else 4) * n
        copied = sum(k * (1 + (ROWS[each.dtype].kind == "c")) for k, each in ((taken, x.load), (given, result)))
        self.scratch_nbytes = 8 * (inside + math.prod(self._lengths) * copied)

    def run(self, threads: Threads, bound: Bound) -> None:
        group, (result,), (operand, name, axis) = self._group, self._group.results(), self._lines
        x = np.moveaxis(bound.array(operand.load, operand.shape), axis, -1)
        shape = layout.with_length(operand.shape, axis, result.size // self.size)
        out = np.moveaxis(bound.output(0, result.dtype, shape), axis, -1)

        def run_part(part: Block) -> None:
            out[part] = transforms.by_numpy(name, x[part], group.n, group.norm)

        threads.each(run_part, blocks(self._shape, self._lengths))
