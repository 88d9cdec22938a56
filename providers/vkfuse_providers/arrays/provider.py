"""Memory and transfers for a device that is reached through an array library."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import plan
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.arrays.operands import Array, Compute, Operands
from vkfuse_providers.arrays.results import checked_results
from vkfuse_providers.spec import Declined, HostBytes, Provider, Steps, Task


@dataclass(eq=False)
class Held:
    """Uploads are bare bytes, and the standard cannot reinterpret those. They wait until a group names their dtype."""

    nbytes: int
    staged: NDArray[np.uint8] | None = None
    flat: Array | None = None


class ArrayProvider(Provider[Held]):
    """A subclass adds entry points, each of which ends in `return self.task(group, compute)`.

    `xp` is a namespace of the array API standard. It is used from one thread, which is not the event loop's.
    """

    def __init__(self, xp: Any, memory_limit: int | None = None) -> None:
        self.xp = xp
        self.device = xp.__name__
        self.capacity_nbytes = memory_limit or self.capacity_nbytes
        self._dtypes = set(xp.__array_namespace_info__().dtypes())
        self._held_nbytes = 0
        self._thread = ThreadPoolExecutor(1, "vkfuse-arrays")

    def from_host(self, values: NDArray[Any]) -> Array:
        """The result may share memory with `values`."""
        return self.xp.asarray(values)

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.from_dlpack(array)

    def wait(self) -> None:
        """For a library that queues its work: return once that has run, so that faults and times go to their group."""

    def check_array(self, slot: plan.Slot) -> None:
        if slot.dtype not in self._dtypes:
            raise Declined(f"{self.name} has no {slot.dtype}")

    def allocate(self, nbytes: int) -> Held:
        if self._held_nbytes + nbytes > self.capacity_nbytes:
            raise OutOfMemory(f"{nbytes} bytes do not fit: {self._held_nbytes} of {self.capacity_nbytes} are in use")
        self._held_nbytes += nbytes
        return Held(nbytes)

    def free(self, buffer: Held) -> None:
        self._held_nbytes -= buffer.nbytes

    def _bytes(self, buffer: Held, start: int, end: int) -> NDArray[np.uint8]:
        if buffer.flat is None:
            if buffer.staged is None:
                buffer.staged = np.empty(buffer.nbytes, np.uint8)
            return buffer.staged[start:end]
        width = buffer.nbytes // buffer.flat.shape[0]
        part = self.to_host(buffer.flat[start // width : math.ceil(end / width)])
        return np.ascontiguousarray(part).view(np.uint8)[: end - start]

    def upload(self, buffer: Held, start: int, data: HostBytes) -> Steps:
        def write() -> None:
            if buffer.flat is not None:
                buffer.staged, buffer.flat = self._bytes(buffer, 0, buffer.nbytes).copy(), None
            self._bytes(buffer, start, start + len(data.bytes)).data[:] = data.bytes

        yield self._thread.submit(write)

    def download(self, buffer: Held, start: int, out: HostBytes) -> Steps:
        def read() -> None:
            out.bytes[:] = self._bytes(buffer, start, start + len(out.bytes)).data

        yield self._thread.submit(read)

    def task(self, group: plan.Group, compute: Compute) -> Task[Held]:
        """A result of the wrong shape or dtype fails its request. So does whatever `compute` raises."""
        xp = self.xp
        for step, _ in group.leaves():
            self.check_array(plan.Slot(step.dtype, 1))

        def run(inputs: Sequence[Held], outputs: Sequence[Held], scalars: Sequence[bytes]) -> None:
            def flat(operand: int, dtype: DTypeName) -> Array:
                if (held := inputs[operand]).flat is None:
                    held.flat, held.staged = self.from_host(self._bytes(held, 0, held.nbytes).view(DTYPES[dtype])), None
                return held.flat

            try:
                results = checked_results(self.name, group, compute, Operands(xp, flat, scalars, self.from_host))
                for held, result in zip(outputs, results, strict=True):
                    held.flat, held.staged = xp.reshape(result, (-1,)), None
                self.wait()
            except MemoryError as error:
                raise OutOfMemory(f"{self.name}: {error}") from None

        def task(inputs: Sequence[Held], outputs: Sequence[Held], scalars: Sequence[bytes], /) -> Steps:
            yield self._thread.submit(run, inputs, outputs, scalars)

        return task

    def counters(self) -> dict[str, int]:
        return {"device_bytes": self._held_nbytes}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
