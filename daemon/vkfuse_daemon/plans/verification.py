"""`--verify`: running each group again on the CPU provider, and failing it if the two differ by more than rounding."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkfuse_daemon.plugins.opening import Providers
from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.errors import OutOfMemory
from vkfuse_plan.plan import ElementwiseGroup, Group, Slot
from vkfuse_providers import oracle
from vkfuse_providers.arrays.results import result_shapes
from vkfuse_providers.oracle import Values
from vkfuse_providers.spec import HostBytes, PluginError, Provider, Steps, Task

log = logging.getLogger("vkfuse")

# One at a time: the oracle takes many times a group's memory.
_JUDGE = ThreadPoolExecutor(1, "vkfuse-verify")
_BATCH = 1 << 15


@dataclass(frozen=True)
class Verified:
    """A task that raises PluginError if `task` is wrong. `title` tells the user which group that was."""

    task: Task[Any]
    title: str
    group: Group
    input_slots: Sequence[Slot]
    provider: Provider[Any]
    providers: Providers

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[Any], scalars: Sequence[bytes], /) -> Steps:
        host, count, result_slots = self.providers.host, len(inputs), self.group.results()
        reference = self.providers.extensions.prepare_own(host, self.group).task
        slots, copies = [*self.input_slots, *result_slots, *result_slots], []
        try:
            for slot in slots:
                try:
                    copies.append(host.allocate(slot.nbytes))
                except OutOfMemory as error:  # the daemon would make room on the device, which is no help
                    raise PluginError(f"verify: no room on the host to check {self.title}: {error}") from None
            found, wanted = copies[count : count + len(outputs)], copies[count + len(outputs) :]
            yield from self._fetch(inputs, copies[:count])
            yield from self.task(inputs, outputs, scalars)
            yield from self._fetch(outputs, found)
            yield from host.compile([reference])
            yield from reference(copies[:count], wanted, scalars)
            arrays = [
                np.frombuffer(host.host_bytes(x), DTYPES[slot.dtype]) for x, slot in zip(copies, slots, strict=True)
            ]
            yield _JUDGE.submit(self._compare, arrays[:count], arrays[count:], scalars)
        finally:
            for buffer in copies:
                host.free(buffer)

    def _fetch(self, buffers: Sequence[Any], copies: Sequence[Any]) -> Steps:
        for buffer, copy in zip(buffers, copies, strict=True):
            yield from self.provider.download(buffer, 0, HostBytes(self.providers.host.host_bytes(copy)))

    def _estimates(
        self, inputs: list[Values], scalars: Sequence[bytes], number: int, differing: Values
    ) -> Iterator[oracle.Estimate]:
        """For the elements of one result that are at these flat indices, some at a time."""
        if isinstance(self.group, ElementwiseGroup):
            for start in range(0, len(differing), _BATCH):
                yield oracle.expected_at(self.group, inputs, scalars, differing[start : start + _BATCH])[number]
        else:
            operations = {name: operation for name, (_, operation) in self.providers.extensions.operations.items()}
            yield oracle.expected(self.group, inputs, scalars, operations)[number].map(lambda x: x.flat[differing])

    def _compare(self, inputs: list[Values], results: list[Values], scalars: Sequence[bytes]) -> None:
        if oracle.satisfies_equations(self.group, inputs, results[0]):
            return
        shapes = result_shapes(self.group)
        for number, (shape, found, wanted) in enumerate(zip(shapes, results, results[len(shapes) :], strict=False)):
            rest = np.flatnonzero(~oracle.are_equal(found, wanted))
            # Two right answers can be far apart, after a cancellation or at a jump. The oracle knows how far.
            for estimate in self._estimates(inputs, scalars, number, rest) if len(rest) else ():
                indices, rest = np.split(rest, [len(estimate.value)])
                if not (is_right := estimate.admits(found[indices])).all():
                    index, allowed = indices[is_right.argmin()], estimate.errors[is_right.argmin()]
                    message = (
                        f"verify: {self.title} differs from cpu: result {number} has {found[index]!s} at "
                        f"{tuple(map(int, np.unravel_index(index, shape)))}, and cpu {wanted[index]!s}; "
                        f"rounding allows {allowed:.3g}"
                    )
                    log.error("%s", message)
                    raise PluginError(message)
