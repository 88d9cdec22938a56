"""The array that a routine works in, and the dispatches of the kernels that work there."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

from msgspec.structs import replace

import vkfuse_shaders
from vkfuse_plan import ops
from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Geometry, as_words
from vkfuse_providers.gpu.codegen.program import Dispatch, Program
from vkfuse_providers.gpu.codegen.shader import REALS, Source
from vkfuse_providers.gpu.device.features import THREADS
from vkfuse_providers.spec import Declined

# The columns of a panel, and the side of the triangles that are solved in one piece.
BLOCK = 32
_WIDER: dict[DTypeName, DTypeName] = {"float32": "float64", "complex64": "complex128"}
_ALIGNED_PITCH, _MIN_ALIGNED_ROWS = 16, 4 * BLOCK
# A multiply-add of real numbers takes about as long as this many bytes of memory traffic.
_WORK_PER_TERM = 0.5

# A slot, and the dtype of its elements.
Stored: TypeAlias = tuple[int, DTypeName]


class View(NamedTuple):
    """A matrix in each member's part of the workspace."""

    at: int
    down: int
    across: int
    rows: int
    columns: int

    def part(self, top: int = 0, left: int = 0, rows: int | None = None, columns: int | None = None) -> "View":
        """To the last row and column, unless they are counted."""
        height, width = self.rows - top if rows is None else rows, self.columns - left if columns is None else columns
        return View(self.at + top * self.down + left * self.across, self.down, self.across, height, width)

    @property
    def T(self) -> "View":
        return View(self.at, self.across, self.down, self.columns, self.rows)

    @property
    def upside_down(self) -> "View":
        return View(self.at + (self.rows - 1) * self.down, -self.down, self.across, self.rows, self.columns)

    @property
    def reversed(self) -> "View":
        """Along both axes, which makes an upper triangle a lower one."""
        return self.upside_down.T.upside_down.T

    @property
    def end(self) -> int:
        """Of a matrix as it was laid out."""
        return self.at + self.columns * self.across


class Kernel(NamedTuple):
    """A `.comp` file, the `.glsl` files that go before it, and its specialization constants from 7 on."""

    name: str
    libraries: tuple[str, ...] = ()
    constants: tuple[int, ...] = ()
    threads: int = THREADS
    shared_nbytes: int = 0


def working_dtype(program: Program, dtype: DTypeName) -> DTypeName:
    """Double precision, as in NumPy, where that costs little."""
    machine = program.machine
    return _WIDER.get(dtype, dtype) if machine.cores.has_fast_float64 and "float64" in machine.features else dtype


class Workspace:
    """Room for the same matrices, stored by columns, for each of `count` members of a stack.

    All are added before the first dispatch. A kernel that fails sets the first word of the slot `fault`.
    """

    def __init__(self, program: Program, dtype: DTypeName, count: int, fault: int | None) -> None:
        self.program, self.dtype, self.count = program, dtype, count
        self.itemsize, self.is_complex = ROWS[dtype].itemsize, ROWS[dtype].kind == "c"
        # Only with these is it sure which threads share a subgroup.
        self.shuffles = program.machine.cores.has_subgroups_of_32 and "subgroups" in program.machine.features
        self.stack_step = 0
        self._fault, self._slot = fault, -1
        # Making a shader's text takes far longer than giving it other parameters.
        self._first_dispatches: dict[Hashable, Dispatch] = {}

    def add(self, rows: int, columns: int = 1) -> View:
        """An odd pitch spreads the rows of a small matrix over the banks of shared memory."""
        assert self._slot < 0
        pitch = rows | 1
        if rows >= _MIN_ALIGNED_ROWS:
            pitch = (-(-rows // _ALIGNED_PITCH) | 1) * _ALIGNED_PITCH
            self.stack_step += -self.stack_step % _ALIGNED_PITCH
        view = View(self.stack_step, 1, pitch, rows, columns)
        self.stack_step = view.end
        return view

    def anew(self, dtype: DTypeName | None = None) -> Self:
        """An empty one for the same stack."""
        return type(self)(self.program, dtype or self.dtype, self.count, self._fault)

    @property
    def stored(self) -> Stored:
        if self._slot < 0:
            self._slot = self.program.new_slot(self.count * self.stack_step * self.itemsize)
            self._fault = self.program.new_slot(4) if self._fault is None else self._fault
        return self._slot, self.dtype

    def work_of(self, elements: int, terms: int) -> float:
        """Of moving so many elements of each member, and of so many multiply-adds."""
        return self.count * (elements * self.itemsize + terms * (4 if self.is_complex else 1) * _WORK_PER_TERM)

    def launch(self, kernel: Kernel, groups: int, work: float, /, **parameters: int | View) -> None:
        """The kernel's text knows the parameters by their names. They have the same order each time."""
        parameters |= {"stack_step": self.stack_step, "last_place": self.count * self.stack_step - 1}
        words = list[int]()
        for value in parameters.values():
            words += value[:3] if isinstance(value, View) else (value,)
        if (first := self._first_dispatches.get(kernel)) is not None:
            self.program.add(replace(first, words=as_words(*words), groups=groups, work=work))
            return
        self.dispatch(kernel, {"work": self.stored}, "work", None, groups, work, parameters)
        self._first_dispatches[kernel] = self.program.dispatches[-1]

    def dispatch(
        self,
        kernel: Kernel,
        arrays: Mapping[str, Stored],
        written: str,
        geometry: Geometry | None,
        groups: int,
        work: float,
        parameters: Mapping[str, int | View],
    ) -> None:
        """The kernel reads each of `arrays` by its name, and writes one of them."""
        program, limit = self.program, self.program.limits.shared_nbytes
        if kernel.shared_nbytes > limit:
            raise Declined(f"in {self.dtype} it needs {kernel.shared_nbytes} bytes of shared memory, and has {limit}")
        assert self._fault is not None
        source = Source(program, list(arrays.values()), [arrays[written], (self._fault, "uint32")])
        access = [f"void write_fault(uint value) {{ write_{source.name(self._fault)}(0u, uvec2(value, 0u)); }}"]
        access += [self._reader(source, name, stored) for name, stored in arrays.items()]
        access.append(self._writer(source, written, arrays[written]))
        if "team_sums" in kernel.libraries and self.shuffles:
            source.features.add("subgroups")
        declared, words = _declared(parameters)
        # lavapipe takes long to compile what is unrolled, and gains nothing.
        unrolling = "unroll" if program.machine.cores.is_hardware else "dont_unroll"
        common = REALS[operations.PARTS.get(self.dtype, self.dtype)].source(
            "workspace.glsl",
            block=BLOCK,
            is_complex=int(self.is_complex),
            is_in_place=int("work" in arrays),
            parameters=declared,
            access="\n".join(access),
        )
        libraries = [vkfuse_shaders.source(f"{name}.glsl") for name in kernel.libraries]
        text = [f"#define UNROLLING {unrolling}", common, *libraries, vkfuse_shaders.source(f"{kernel.name}.comp")]
        spaces = geometry.constants([]) if geometry else (0,) * 5
        source.dispatch(
            "\n".join(text),
            (*spaces, *kernel.constants),
            geometry.words(words) if geometry else as_words(*words),
            groups,
            work,
            threads=kernel.threads,
            holds_parameters=geometry is None,
            own_words=len(words),
        )

    def _reader(self, source: Source, name: str, stored: Stored) -> str:
        slot, dtype = stored
        value = operations.from_bits(dtype, f"read_{source.name(slot)}(at)")
        scalar = operations.apply(ops.CAST, self.dtype, [("value", dtype)])
        return f"Scalar read_{name}(uint at) {{ {operations.TYPES[dtype]} value = {value}; return {scalar}; }}"

    def _writer(self, source: Source, name: str, stored: Stored) -> str:
        slot, dtype = stored
        value = f"{operations.TYPES[dtype]} value = {operations.apply(ops.CAST, dtype, [('z', self.dtype)])};"
        write = f"write_{source.name(slot)}(at, {operations.to_bits(dtype, 'value')});"
        return f"void write_{name}(uint at, Scalar z) {{ {value} {write} }}"


def _declared(parameters: Mapping[str, int | View]) -> tuple[str, Sequence[int]]:
    """GLSL that declares them, and their words."""
    lines, words = [], list[int]()
    for name, value in parameters.items():
        own = value[:3] if isinstance(value, View) else (value,)
        kind, read = "View" if len(own) > 1 else "uint", (f"own({len(words) + n}u)" for n in range(len(own)))
        lines.append(f"{kind} {name} = {kind}({', '.join(read)});")
        words += own
    return "\n".join(lines), words
