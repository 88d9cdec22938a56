"""A group's operands as arrays of any library. Only functions of the array API standard are used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.layout import Layout, Shape

# An array of the library. The standard has no type to name.
Array: TypeAlias = Any
# A group's results, in order and each in its own shape.
Compute: TypeAlias = Callable[["Operands"], Sequence[Array]]


def _positions(xp: Any, seen_as: Layout, dtype: DTypeName) -> Array:
    total = xp.full((1,) * len(seen_as.shape), seen_as.offset, dtype=getattr(xp, dtype))
    for axis, (n, stride) in enumerate(zip(seen_as.shape, seen_as.strides, strict=True)):
        if stride:
            along = [n if each == axis else 1 for each in range(len(seen_as.shape))]
            total = total + xp.reshape(xp.arange(n, dtype=total.dtype) * stride, tuple(along))
    return total


def _strided(xp: Any, flat: Array, seen_as: Layout) -> Array:
    """With length one along the axes that it is broadcast over. A view if slicing can make one, and else a copy."""
    shape, strides, _ = seen_as
    axes = sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -abs(strides[axis]))
    compact = tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))
    view, (first, last) = flat, layout.extent(seen_as)
    for axis in axes:
        # Fold the last axis into rows of one stride each. What is left to pick must lie within a row.
        n, stride = shape[axis], abs(strides[axis])
        start = min(first, view.shape[-1] - n * stride)
        first, last = first - start, last - start - (n - 1) * stride
        if start < 0 or last >= stride:
            return xp.reshape(xp.take(flat, xp.reshape(_positions(xp, seen_as, "int64"), (-1,)), axis=0), compact)
        view = xp.reshape(view[..., start : start + n * stride], (*view.shape[:-1], n, stride))
    view = xp.permute_dims(view[..., first : first + 1], (*map(axes.index, sorted(axes)), len(axes)))
    view = xp.reshape(view, compact)
    backwards = tuple(axis for axis in axes if strides[axis] < 0)
    return xp.flip(view, axis=backwards) if backwards else view


@dataclass(frozen=True)
class Operands:
    """What one run of a group reads. The arrays belong to the daemon, and must not be written to."""

    xp: Any
    _flat: Callable[[int, DTypeName], Array]
    _scalars: Sequence[bytes]
    _from_host: Callable[[NDArray[Any]], Array]

    def _compact(self, step: plan.Number | plan.Position, shape: Shape) -> Array:
        if isinstance(step, plan.Scalar | plan.Constant):
            raw = step.value if isinstance(step, plan.Constant) else self._scalars[step.index]
            return self._from_host(np.ndarray((), DTYPES[step.dtype], bytearray(raw)))
        seen_as = layout.strided(shape, step.strides, step.offset)
        if isinstance(step, plan.Position):
            return _positions(self.xp, seen_as, step.dtype)
        return _strided(self.xp, self._flat(step.operand, step.dtype), seen_as)

    def load(self, step: plan.Number, shape: Shape = ()) -> Array:
        """An operand such as `group.a`, over the shape that its group gives it."""
        return self.xp.broadcast_to(self._compact(step, shape), shape)

    def evaluate(
        self,
        expression: plan.Expression,
        shape: Shape,
        apply: Callable[[plan.Apply, list[Array]], Array],
        results: Sequence[Array] = (),
    ) -> list[Array]:
        """The outputs over `shape`. `results` are the product or the reductions that an epilogue starts from.

        `apply(step, args)` carries out one operation. A lookup gets its table after its argument.
        """
        steps, values = expression.steps, dict[int, Array]()
        last_use = {arg: index for index, step in enumerate(steps) if isinstance(step, plan.Apply) for arg in step.args}
        for index, step in enumerate(steps):
            if isinstance(step, plan.Apply):
                table = [self.load(step.table, (step.size,))] if isinstance(step, plan.Lookup) else []
                values[index] = apply(step, [values[arg] for arg in step.args] + table)
                for arg in set(step.args).difference(expression.outputs):
                    if last_use[arg] == index:
                        del values[arg]
            else:
                values[index] = results[step.index] if isinstance(step, plan.Result) else self._compact(step, shape)
        return [self._spread(steps[index], values[index], shape) for index in expression.outputs]

    def _spread(self, step: plan.Step, value: Array, shape: Shape) -> Array:
        if isinstance(step, plan.Result):  # as the plugin made it, so that a wrong shape is refused
            return value
        value = self.xp.broadcast_to(value, shape)
        # A view would keep the whole of its input alive, unseen by the daemon's accounts.
        return self.xp.asarray(value, copy=True) if isinstance(step, plan.Load) else value
