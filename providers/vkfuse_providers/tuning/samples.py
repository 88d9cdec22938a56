"""Made-up arrays to time a group on, so that no client's are read or written."""

import contextlib
import functools
import math
import random
from collections.abc import Generator, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.dtypes import DTYPES, ROWS, DTypeName
from vkfuse_providers.spec import Awaited, HostBytes, Provider, Steps, Task, Use

Buffer = TypeVar("Buffer")
# The values at both ends of each output.
Ends = list[NDArray[np.float64]]

# A multiple of 16 that few rows' lengths divide, so that rows differ.
_PERIOD = 16 * 4099
_END_NBYTES = 1 << 16


@functools.cache
def _values(dtype: DTypeName) -> NDArray[np.uint8]:
    """Ordinary numbers. Old memory may hold NaN, on which kernels take slower paths. Indices need not be valid."""
    # Importing NumPy's generators would hold up the event loop.
    signed, kind = np.frombuffer(random.Random(0).randbytes(4 * _PERIOD), np.int32) / 2**31, ROWS[dtype].kind
    values = signed > 0 if kind == "b" else 127 * abs(signed) if kind in "iu" else signed
    return values.astype(DTYPES[dtype]).view(np.uint8)


def agree(use: Use, ours: Ends, theirs: Ends) -> bool:
    """To half the digits of the group's narrowest float. That tells a broken kernel from a sound one, and no more."""
    dtypes = {step.dtype for step, _ in use.group.leaves()} | {slot.dtype for slot in use.group.results()}
    spacings = [float(np.spacing(np.ones((), DTYPES[each]))) for each in dtypes if ROWS[each].kind == "f"]
    tolerance = math.sqrt(max(spacings, default=0)) / 4

    def is_close(a: NDArray[np.float64], b: NDArray[np.float64]) -> bool:
        return np.allclose(a, b, rtol=0, atol=tolerance * abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)

    return all(map(is_close, ours, theirs))


class Sample(Generic[Buffer]):
    """Its buffers last as long as `stack`. It spills nothing to get them, and raises OutOfMemory instead."""

    def __init__(self, provider: Provider[Buffer], use: Use, stack: contextlib.ExitStack) -> None:
        self._provider, self._use, self._results = provider, use, use.group.results()
        buffers = []
        for slot in (*use.inputs, *self._results):
            buffers.append(buffer := provider.allocate(slot.nbytes))
            stack.callback(provider.free, buffer)
        self._inputs, self._outputs = buffers[: len(use.inputs)], buffers[len(use.inputs) :]
        self._scalars = [np.ones((), DTYPES[dtype]).tobytes() for dtype in use.scalars]
        self.lasting = [self._inputs[place] for place in use.lasting]

    def fill(self) -> Steps:
        for slot, buffer in zip(self._use.inputs, self._inputs, strict=True):
            data = np.tile(_values(slot.dtype), 8).data
            for start in range(0, slot.nbytes, len(data)):
                yield from self._provider.upload(buffer, start, HostBytes(data[: slot.nbytes - start]))
                yield None

    def run(self, task: Task[Buffer]) -> Steps:
        return task(self._inputs, self._outputs, self._scalars)

    def _ends(self) -> Iterator[tuple[Buffer, int, NDArray[Any]]]:
        """Each as an output, where the end starts in it, and zeros of its size."""
        for slot, buffer in zip(self._results, self._outputs, strict=True):
            for start in {0, max(0, slot.nbytes - _END_NBYTES + 15) // 16 * 16}:
                yield buffer, start, np.zeros(min(_END_NBYTES, slot.nbytes - start), np.uint8).view(DTYPES[slot.dtype])

    def ends(self, task: Task[Buffer]) -> Generator[Awaited | None, None, Ends]:
        """What it writes there. The last task's results are wiped first."""
        ends = list(self._ends())
        for buffer, start, values in ends:
            yield from self._provider.upload(buffer, start, HostBytes(values.view(np.uint8).data))
            yield self._provider.finish()
        yield from self.run(task)
        for buffer, start, values in ends:
            yield from self._provider.download(buffer, start, HostBytes(values.view(np.uint8).data))
        return [values.astype(np.float64) for _, _, values in ends]
