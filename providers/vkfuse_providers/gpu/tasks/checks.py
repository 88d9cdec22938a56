"""Checks that do not wait for the device. What they find comes back with the submission that they are in."""

from collections.abc import Callable, Generator, Sequence
from typing import Self, TypeAlias

from numpy.linalg import LinAlgError

from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.gpu.runtime.memory import DeviceMemory
from vkfuse_providers.gpu.runtime.slabs import Pages
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.gpu.tasks.cookbook import Cookbook
from vkfuse_providers.gpu.tasks.recipe import Recipe
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.spec import Awaited, Verdict
from vkfuse_providers.tuning import Choices

# From the bytes of a task's records, what it raises. It raises nothing if their first byte is 0.
Judge: TypeAlias = Callable[..., Exception | None]


class Check(Routine):
    """Its recipe's last outputs are records of its own: downloads close a submission, when other arrays may be gone."""

    def __init__(
        self, recipe: Recipe, record_nbytes: Sequence[int], judge: Judge, stream: Stream, memory: DeviceMemory
    ) -> None:
        super().__init__(recipe, stream, memory)
        self.record_nbytes, self.judge = record_nbytes, judge
        self.scratch = [*record_nbytes, *self.scratch]

    @classmethod
    def of(cls, group: plan.CheckGroup, cookbook: Cookbook, stream: Stream, memory: DeviceMemory) -> Self:
        loads = tuple(load for load in (group.faulty, group.found) if load is not None)
        copies = plan.ElementwiseGroup((), plan.Expression(loads, (0, *range(len(loads)))))
        nbytes = [ROWS[load.dtype].itemsize for load in loads]
        return cls(cookbook.recipe(copies, Choices()), nbytes, group.error, stream, memory)

    @classmethod
    def of_routine(cls, recipe: Recipe, failure: str, stream: Stream, memory: DeviceMemory) -> Self:
        """For a factorisation or a solve, whose kernels set a word if it fails."""
        return cls(recipe, [4], lambda word: LinAlgError(failure) if any(word) else None, stream, memory)

    def __call__(
        self, inputs: Sequence[Pages], outputs: Sequence[Pages], scalars: Sequence[bytes], /
    ) -> Generator[Awaited | None, None, Verdict]:
        stream, verdict, records = self._stream, Verdict(), list[Pages]()
        values = [memoryview(bytearray(nbytes)) for nbytes in self.record_nbytes]

        def conclude(_: object = None) -> None:
            stream.deliver(verdict)
            for record in records:
                self._memory.free(record)
            verdict.error = self.judge(*map(bytes, values))
            verdict.open()

        try:
            for value in values:
                records.append(self._memory.allocate(len(value)))
            yield from super().__call__(inputs, [*outputs, *records], scalars)
            for (block,), value in zip(records, values, strict=True):
                while not stream.download(verdict, block, 0, value, None, 0):
                    yield None
        finally:
            if (done := stream.when_done()) is None:
                conclude()
            else:
                done.add_done_callback(conclude)
        return verdict
