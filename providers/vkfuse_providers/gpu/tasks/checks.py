"""Checks that do not wait for the device. What they find comes back with the submission that they are in."""

from collections.abc import Generator, Sequence

from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.gpu.runtime.memory import DeviceMemory
from vkfuse_providers.gpu.runtime.slabs import Pages
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.gpu.tasks.cookbook import Cookbook
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.spec import Awaited, Verdict
from vkfuse_providers.tuning import Choices


class Check(Routine):
    """Downloads close a submission, when the operands may be gone. So it first copies them to records of its own."""

    def __init__(self, group: plan.CheckGroup, cookbook: Cookbook, stream: Stream, memory: DeviceMemory) -> None:
        self.group = group
        loads = tuple(load for load in (group.faulty, group.found) if load is not None)
        copies = plan.ElementwiseGroup((), plan.Expression(loads, (0, *range(len(loads)))))
        super().__init__(cookbook.recipe(copies, Choices()), stream, memory)
        self.record_nbytes = [ROWS[load.dtype].itemsize for load in loads]
        self.scratch = [*self.record_nbytes, *self.scratch]

    def __call__(
        self, inputs: Sequence[Pages], outputs: Sequence[Pages], scalars: Sequence[bytes], /
    ) -> Generator[Awaited | None, None, Verdict]:
        stream, verdict, records = self._stream, Verdict(), list[Pages]()
        values = [memoryview(bytearray(nbytes)) for nbytes in self.record_nbytes]

        def conclude(_: object = None) -> None:
            stream.deliver(verdict)
            for record in records:
                self._memory.free(record)
            verdict.error = self.group.error(*map(bytes, values))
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
