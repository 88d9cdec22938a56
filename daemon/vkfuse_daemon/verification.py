"""`--verify`: running each group again on the CPU provider, and failing it if the two differ by more than rounding."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkfuse_daemon.plugins import Providers
from vkfuse_plan.errors import OutOfMemory
from vkfuse_plan.plan import Group, Slot
from vkfuse_providers import oracle
from vkfuse_providers.oracle import Values
from vkfuse_providers.spec import HostBytes, PluginError, Provider, Steps, Task

log = logging.getLogger("vkfuse")

# One at a time: the oracle takes many times a group's memory.
_JUDGE = ThreadPoolExecutor(1, "vkfuse-verify")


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
            arrays = [np.frombuffer(host.host_bytes(x), slot.dtype) for x, slot in zip(copies, slots, strict=True)]
            yield _JUDGE.submit(self._compare, arrays[:count], arrays[count:], scalars)
        finally:
            for buffer in copies:
                host.free(buffer)

    def _fetch(self, buffers: Sequence[Any], copies: Sequence[Any]) -> Steps:
        for buffer, copy in zip(buffers, copies, strict=True):
            yield from self.provider.download(buffer, 0, HostBytes(self.providers.host.host_bytes(copy)))

    def _compare(self, inputs: list[Values], results: list[Values], scalars: Sequence[bytes]) -> None:
        pairs = list(zip(results[: len(results) // 2], results[len(results) // 2 :], strict=True))
        if all(oracle.are_equal(*pair).all() for pair in pairs):
            return
        # Two right answers can be far apart, after a cancellation or a rounding at a jump. The oracle knows how far.
        operations = {name: operation for name, (_, operation) in self.providers.extensions.operations.items()}
        estimates = oracle.expected(self.group, inputs, scalars, operations)
        for number, (pair, estimate) in enumerate(zip(pairs, estimates, strict=True)):
            found, wanted = (each.reshape(estimate.value.shape) for each in pair)
            wrong = ~(oracle.are_equal(found, wanted) | estimate.admits(found))
            if wrong.any():
                at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                message = (
                    f"verify: {self.title} differs from cpu in {wrong.sum()} of {wrong.size} elements of result "
                    f"{number}: at {at} it gives {found[at]!s}, and cpu {wanted[at]!s}; "
                    f"rounding allows {estimate.errors[at]:.3g}"
                )
                log.error("%s", message)
                raise PluginError(message)
