"""A group as the GPU runs it: dispatches over numbered slots, some of them scratch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.compiling.compiler import Compiler, Kernel
from vkfuse_providers.gpu.device.cores import Cores
from vkfuse_providers.gpu.device.features import Feature, Limits
from vkfuse_providers.spec import Declined
from vkfuse_providers.tuning import Choices
from vkfuse_providers.tuning.speeds import Speeds

# Indices and addresses are 32-bit, and kernels count a little past the end.
MAX_INDEX = (1 << 32) - (1 << 25)

Slots: TypeAlias = Sequence[int]
# A slot, and one page of its array.
Binding: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Machine:
    """What programs are built for."""

    compiler: Compiler
    limits: Limits
    features: frozenset[Feature]
    has_fused_fma: bool
    cores: Cores
    # In a workgroup, unless a kernel's tile decides.
    threads: int
    # The most scratch that a kernel may take only to be faster.
    spare_nbytes: int = 0
    # The dtypes whose subnormal numbers the device's arithmetic takes for zero.
    flushed: frozenset[DTypeName] = frozenset()

    def check_dtype(self, dtype: DTypeName) -> None:
        if operations.PARTS.get(dtype, dtype) == "float64" and "float64" not in self.features:
            cure = "float32" if dtype == "float64" else "complex64"
            raise Declined(f"this GPU provider has no {dtype}: use {cure} to stay on the GPU")

    def check_array(self, slot: plan.Slot) -> None:
        self.check_dtype(slot.dtype)
        if slot.size > MAX_INDEX:
            raise Declined(f"an array has more than {MAX_INDEX} elements: split it to stay on the GPU")


class Dispatch(Struct, frozen=True):
    kernel: Kernel
    reads: tuple[Binding, ...]
    writes: tuple[Binding, ...]
    # A scalar's place in the call, or a constant's bytes.
    numbers: tuple[int | bytes, ...]
    words: bytes
    groups: int
    # As bytes of memory traffic that would take as long.
    work: float
    # Whether it is independent of the dispatch before, although they may write the same array.
    is_beside: bool = False
    # The room for each of its numbers.
    number_nbytes: int = 8


class Marked(NamedTuple):
    """The numbers of the dispatches and the slots that one `Program.preparation` has added."""

    dispatches: range
    slots: range


@dataclass
class Program:
    """Slots are the group's inputs, then its outputs, then `scratch`, which holds sizes in bytes."""

    machine: Machine
    input_count: int
    array_count: int
    # For each slot, the pages that the group reaches.
    pages: list[range]
    choices: Choices
    scratch: list[int] = field(default_factory=list)
    dispatches: list[Dispatch] = field(default_factory=list)
    marked: list[Marked] = field(default_factory=list)
    # The slots that take no memory, with the group whose result a kernel computes as it reads one.
    computed: dict[int, plan.ElementwiseGroup] = field(default_factory=dict)

    @classmethod
    def for_group(
        cls, machine: Machine, group: plan.Group, choices: Choices | None = None, *, records: int = 0
    ) -> "Program":
        """`records` are further outputs of a few bytes, for a verdict."""
        page = machine.limits.page_nbytes
        reached: list[list[int]] = [[] for _ in range(group.input_count)]
        for step, shape in group.leaves():
            if isinstance(step, plan.Load):
                ends = layout.extent(Layout(shape, step.strides, step.offset))
                reached[step.operand] += [end * ROWS[step.dtype].itemsize // page for end in ends]
        reached += [[0, (slot.nbytes - 1) // page] for slot in group.results()]
        reached += [[0]] * records
        pages = [range(min(each), max(each) + 1) for each in reached]
        return cls(machine, group.input_count, len(reached), pages, choices or Choices())

    @property
    def threads(self) -> int:
        return self.machine.threads

    @property
    def limits(self) -> Limits:
        return self.machine.limits

    @property
    def speeds(self) -> Speeds:
        return self.machine.cores.speeds

    @property
    def core_count(self) -> int:
        """The device's processors, or a guess if it does not tell."""
        return self.machine.cores.count or self.speeds.cores

    def new_slot(self, nbytes: int) -> int:
        if nbytes // 4 > MAX_INDEX:
            raise Declined("its scratch is too large for one array: split it to stay on the GPU")
        self.scratch.append(nbytes)
        self.pages.append(range(-(-nbytes // self.limits.page_nbytes)))
        return len(self.pages) - 1

    def computed_slot(self, producer: plan.ElementwiseGroup) -> int:
        """It has no pages, so only kernels that go through `Source.reader` can read it."""
        self.computed[slot := self.new_slot(0)] = producer
        return slot

    def add(self, dispatch: Dispatch) -> None:
        if dispatch.groups > MAX_INDEX:
            raise Declined(f"it needs more than {MAX_INDEX} workgroups")
        self.dispatches.append(dispatch)

    @contextlib.contextmanager
    def side_by_side(self) -> Iterator[None]:
        """None of the dispatches added inside touches an element that another of them writes."""
        second = len(self.dispatches) + 1
        yield
        # A preparation may be left out, or run alone.
        edges = {edge for each in self.marked for edge in (each.dispatches.start, each.dispatches.stop)}
        for number in set(range(second, len(self.dispatches))) - edges:
            self.dispatches[number] = replace(self.dispatches[number], is_beside=True)

    @contextlib.contextmanager
    def reusing(self, slots: list[int]) -> Iterator[None]:
        """The scratch made inside is not used afterwards. It takes over `slots`, and joins them if they are too few."""
        first_slot, first_dispatch, marked_count = len(self.pages), len(self.dispatches), len(self.marked)
        yield
        made = [slot for slot in range(first_slot, len(self.pages)) if slot not in self.computed]
        names = dict(zip(made, slots, strict=False))
        slots += made[len(slots) :]
        for new, old in names.items():
            own, taken = new - self.array_count, old - self.array_count
            self.scratch[taken], self.scratch[own] = max(self.scratch[taken], self.scratch[own]), 0
        for number, each in enumerate(self.dispatches[first_dispatch:], first_dispatch):
            reads, writes = (tuple((names.get(x, x), page) for x, page in row) for row in (each.reads, each.writes))
            self.dispatches[number] = replace(each, reads=reads, writes=writes)
        del self.marked[marked_count:]

    @contextlib.contextmanager
    def preparation(self) -> Iterator[None]:
        """The dispatches added inside write only the slots made inside, which later dispatches only read.

        Their results depend on nothing but what they read and their parameters, so they may be kept for later calls.
        One inside another is part of that.
        """
        count, dispatch, slot = len(self.marked), len(self.dispatches), len(self.pages)
        yield
        if len(self.dispatches) > dispatch:
            self.marked[count:] = [Marked(range(dispatch, len(self.dispatches)), range(slot, len(self.pages)))]


# Adds the dispatches that write each graph into the slot beside it.
Compute: TypeAlias = Callable[[Program, Sequence[tuple[Node, int]]], None]
