"""A group as the GPU runs it: dispatches over numbered slots, some of them scratch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from vkfuse_plan import plan
from vkfuse_plan.plan import Call
from vkfuse_providers.gpu.codegen import MAX_INDEX
from vkfuse_providers.gpu.compiler import Compiler, Kernel
from vkfuse_providers.gpu.device import Limits
from vkfuse_providers.spec import Declined


@dataclass(frozen=True, slots=True)
class Dispatch:
    kernel: Kernel
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    # A scalar's place in the call, or a constant's bytes.
    numbers: tuple[int | bytes, ...]
    words: bytes
    groups: int
    # As bytes of memory traffic that would take as long.
    work: float


@dataclass
class Program:
    """Slots are the group's inputs, then its outputs, then `scratch`, which holds sizes in bytes."""

    compiler: Compiler
    limits: Limits
    has_fused_fma: bool
    array_count: int
    scratch: list[int] = field(default_factory=list)
    dispatches: list[Dispatch] = field(default_factory=list)

    @property
    def slot_count(self) -> int:
        return self.array_count + len(self.scratch)

    def new_slot(self, nbytes: int) -> int:
        if nbytes > self.limits.binding_nbytes:
            raise Declined(f"it needs {nbytes} bytes of scratch, and a binding holds {self.limits.binding_nbytes}")
        self.scratch.append(nbytes)
        return self.slot_count - 1

    def kernel(self, source: str, threads: int, *constants: int) -> Kernel:
        return self.compiler.kernel(source, (threads, int(self.has_fused_fma), *map(int, constants)))

    def add(self, dispatch: Dispatch) -> None:
        if (bindings := 1 + len(dispatch.reads) + len(dispatch.writes)) > self.limits.bindings:
            raise Declined(f"it needs {bindings} buffers in one shader, and the device allows {self.limits.bindings}")
        if dispatch.groups > MAX_INDEX:
            raise Declined(f"it needs more than {MAX_INDEX} workgroups")
        self.dispatches.append(dispatch)


def _rebound_step(step: plan.Step, call: Call) -> plan.Step:
    if isinstance(step, plan.Load):
        return replace(step, operand=call.inputs[step.operand])
    return replace(step, index=call.scalars[step.index]) if isinstance(step, plan.Scalar) else step


def rebound(call: Call) -> plan.Group:
    """The call's group, with its operands and scalars under the numbers that the call gives them."""
    changes: dict[str, object] = {}
    for name in call.group.__struct_fields__:
        value = getattr(call.group, name)
        if isinstance(value, plan.Expression):
            changes[name] = plan.Expression(tuple(_rebound_step(step, call) for step in value.steps), value.outputs)
        elif isinstance(value, plan.Load | plan.Scalar):
            changes[name] = _rebound_step(value, call)
    return replace(call.group, **changes)


Slots = Sequence[int]
