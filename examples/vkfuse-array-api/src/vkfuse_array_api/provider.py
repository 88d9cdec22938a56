"""The entry points. The patterns need none: the daemon offers them again as groups of the first three kinds."""

import functools
from typing import Any

from vkfuse_array_api import operations
from vkfuse_plan import plan
from vkfuse_providers.arrays import Array, ArrayProvider, Held, Operands
from vkfuse_providers.spec import Declined, Task


class StandardProvider(ArrayProvider):
    def __init__(self, xp: Any, memory_limit: int | None) -> None:
        super().__init__(xp, memory_limit)
        self._apply = functools.partial(operations.apply, xp)

    def check_array(self, slot: plan.Slot) -> None:
        super().check_array(slot)
        if slot.dtype.startswith("complex"):
            raise Declined(f"{self.name} leaves complex numbers to the CPU")

    def _check_totals(self, body: plan.Expression) -> None:
        operations.check(body)
        if "float32" in body.dtypes:
            self.check_array(plan.Slot("float64", 1))

    def fused_elementwise(self, group: plan.ElementwiseGroup) -> Task[Held]:
        operations.check(group.body)
        return self.task(group, lambda operands: operands.evaluate(group.body, group.shape, self._apply))

    def fused_reduction(self, group: plan.ReductionGroup) -> Task[Held]:
        xp = self.xp
        self._check_totals(group.body)
        operations.check(group.epilogue)
        if missing := {each.op for each in group.reduces}.difference(operations.REDUCERS):
            raise Declined(f"{self.name} has no {min(missing)}")

        def compute(operands: Operands) -> list[Array]:
            terms = operands.evaluate(group.body, group.shape, self._apply)
            results = [
                xp.astype(operations.REDUCERS[each.op](xp, x, group.axes, each.ddof), x.dtype, copy=False)
                for each, x in zip(group.reduces, terms, strict=True)
            ]
            return operands.evaluate(group.epilogue, group.kept, self._apply, results)

        return self.task(group, compute)

    def matmul_epilogue(self, group: plan.MatmulGroup) -> Task[Held]:
        operations.check(group.epilogue)

        def compute(operands: Operands) -> list[Array]:
            a = operands.load(group.a, (*group.batch, group.m, group.k))
            b = operands.load(group.b, (*group.batch, group.k, group.n))
            return operands.evaluate(group.epilogue, group.shape, self._apply, [a @ b])

        return self.task(group, compute)

    def scan(self, group: plan.ScanGroup) -> Task[Held]:
        xp = self.xp
        self._check_totals(group.body)
        if group.op not in ("sum", "prod"):
            raise Declined(f"the array API standard has no running {group.op}")

        def compute(operands: Operands) -> list[Array]:
            (x,) = operands.evaluate(group.body, group.shape, self._apply)
            running = getattr(xp, f"cumulative_{group.op}")(x, axis=group.axis, dtype=operations.widest(xp, x))
            return [xp.astype(running, x.dtype, copy=False)]

        return self.task(group, compute)

    def concat(self, group: plan.ConcatGroup) -> Task[Held]:
        def compute(operands: Operands) -> list[Array]:
            return [self.xp.concat([operands.load(part.load, part.shape) for part in group.parts], axis=group.axis)]

        return self.task(group, compute)
