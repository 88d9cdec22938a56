"""What direct.comp and direct_tensor.comp share: products that read each operand in its own dtype."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import ops, plan
from vkfuse_plan.dtypes import ROWS, DTypeName, working_name
from vkfuse_plan.fusion.operands import BYTES, as_load, holds, narrowest, stored
from vkfuse_plan.layout import Shape, Strides
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import FAR, Access, Geometry, Mode, as_words
from vkfuse_providers.gpu.codegen.program import MAX_INDEX, Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS, Source, dense_targets, loads_of
from vkfuse_providers.gpu.kernels.products.product import THIN
from vkfuse_providers.gpu.kernels.products.weights import Decoder, Weights, bias_of, weights_of

# The second operand is the kernels' `x` if it is the thinner. That scatters the stores, which only a deep product
# repays for more than a few columns.
_MAX_SWAPPED, _DEEP = 16, 256
# As in sides.glsl.
_ALIGNED, _ADJACENT, _STRIDED = range(3)


class Sides(NamedTuple):
    """A product of `x`, whose outer axis is the kernel's rows, and `w`, summed in `dtype`.

    The loads of both are over the group's batch, their outer axis and k.
    """

    group: plan.FusedMatmulGroup
    x: plan.Load
    w: Weights
    dtype: DTypeName
    # The axes of the group's result that are the kernel's stack, rows and columns.
    axes: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
    # What has to be stored first, in the program's next slot, if `x` is computed.
    producer: plan.ElementwiseGroup | None

    @property
    def spaces(self) -> list[Shape]:
        return [tuple(self.group.shape[axis] for axis in axes) for axes in self.axes]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The stack, the rows, the columns and k."""
        stack, m, n = map(math.prod, self.spaces)
        return stack, m, n, self.group.k

    @property
    def is_across(self) -> bool:
        """Whether the weights of neighbouring columns are nearer to each other than those of neighbouring terms."""
        *_, outer, inner = self.w.load.strides
        return (abs(outer) or FAR) < (abs(inner) or FAR)

    @property
    def is_aligned(self) -> bool:
        """Whether both operands can be read four elements at a time."""
        return _way(self.x, 4, is_across=False) == _way(self.w.load, 4, is_across=self.is_across) == _ALIGNED

    @property
    def are_bytes(self) -> bool:
        return self.x.dtype in BYTES and self.w.whole.dtypes[0] in BYTES

    @property
    def gap(self) -> int:
        """Between two terms that lie half a word apart in the weights, or that are half a word each."""
        return 2 * self.w.phases if ROWS[self.w.load.dtype].itemsize == 1 else self.w.phases


def sides_of(program: Program, group: plan.FusedMatmulGroup) -> Sides | None:
    """None if the kernels cannot read it."""
    dtype, rank = working_name(group.a.dtypes[0]), len(group.batch)
    if ROWS[dtype].kind in "iu" and ROWS[dtype].itemsize <= 4:
        dtype = "int32"
    elif dtype not in REALS:
        return None
    if any(step.dtype in operations.PARTS for each in (group.a, group.b) for step in each.steps):
        return None
    swaps = bool(group.n <= (_MAX_SWAPPED if group.k >= _DEEP else THIN) and group.n < group.m)
    (few, shape), (many, _) = group.operands[:: -1 if swaps else 1]
    few, w, producer = narrowest(few), weights_of(many, group.terms), None
    if w is None:
        return None
    if (x := as_load(few, group.terms)) is None:
        producer, strides = stored(few, shape, group.terms)
        x = plan.Load(few.dtypes[0], len(program.pages), 0, strides)
    # Matrices of the stack that share their weights are further rows.
    shared = [axis for axis in range(rank) if not any(step.strides[axis] for step in many.indexed)]
    stack = tuple(axis for axis in range(rank) if axis not in shared)
    rows = (*[axis for axis in shared if group.batch[axis] > 1], rank + swaps)
    found = Sides(group, x, w, dtype, (stack, rows, (rank + (not swaps),)), producer)
    return found if found.sizes[1] * group.k <= MAX_INDEX else None


def _way(load: plan.Load, length: int, *, is_across: bool) -> int:
    """How runs of `length` elements lie."""
    others = [load.offset, *load.strides]
    if others.pop(-2 if is_across else -1) != 1:
        return _STRIDED
    grain = min(length, 16 // ROWS[load.dtype].itemsize)
    return _ALIGNED if all(step % grain == 0 for step in others) else _ADJACENT


class Step(NamedTuple):
    """What a thread reads at once."""

    rows: int
    columns: int
    terms: int


def _types(name: str, dtype: DTypeName) -> dict[str, str]:
    one, four = REALS[dtype][:2] if dtype in REALS else ("int", "ivec4")
    return {f"{name}_t": one, f"{name}4_t": four}


class SidesSource(Source):
    """With several `chunks` of k, the one output has a further axis for them, before the group's."""

    def __init__(self, program: Program, sides: Sides, epilogue: plan.Expression, outputs: Slots, chunks: int) -> None:
        group, x, w, *_ = self._sides = sides
        reads = [(x.operand, x.dtype), *loads_of(w.whole, epilogue)]
        super().__init__(program, reads, list(zip(outputs, epilogue.dtypes, strict=True)))
        self._epilogue, self._outputs, self._chunks = epilogue, outputs, chunks
        # The axes of k join those of the rows, if more than the operands' own elements changes along them.
        self._terms = group.terms if len(group.terms) > 1 and not w.is_plain else ()
        # The accesses whose lanes are terms, and not columns.
        self._along_k: list[int] = []
        self.access(Access(x.offset, (*self._of_result((*x.strides[:-1], x.strides[-2]))[:-1], 0)))
        self.access(Access(w.load.offset, self._of_weights((*w.load.strides[:-1], *[0] * len(self._terms)))))

    def _of_result(self, strides: Strides) -> Strides:
        stack, rows, (column,) = self._sides.axes
        chunk, *own = strides if len(strides) > len(self._sides.group.shape) else (0, *strides)
        return (chunk, *[own[axis] for axis in (*stack, *rows)], *[0] * len(self._terms), own[column])

    def _of_weights(self, strides: Strides) -> Strides:
        (stack, rows, _), rank = self._sides.axes, len(self._sides.group.batch)
        inner = strides[rank + 1 :] if self._terms else ()
        return (0, *[strides[axis] for axis in stack], *[0] * len(rows), *inner, strides[rank])

    def _part_of_weights(self, name: str, part: plan.Expression, place: str, results: Sequence[DTypeName]) -> str:
        first = len(self.accesses)
        text = self.expression(name, part, place, result_dtypes=results, restride=self._of_weights)
        self._along_k += range(first, len(self.accesses)) if place == "Terms" else ()
        return text

    def _runs(self, name: str, load: plan.Load, dtype: DTypeName) -> str:
        if load.dtype == "float16" and "float16" in self.features:
            value = f"sum_t(unpackFloat2x16({name}_word(run, index))[index % 2u])"
        elif load.dtype in BYTES and dtype == "float32":
            value = f"float_from_byte(bits.x, 0u, {bias_of(load.dtype)})"
        else:
            value = operations.apply(ops.CAST, dtype, [(operations.from_bits(load.dtype, "bits"), load.dtype)])
        holes = {"n": self.name(load.operand), "width": ROWS[load.dtype].itemsize, "bias": bias_of(load.dtype)}
        return vkfuse_shaders.source("runs.glsl", name=name, value=value, **holes)

    def text(self, *, on_tensor_cores: bool) -> str:
        """sides.glsl, filled in."""
        (group, x, w, dtype, *_), machine = self._sides, self._program.machine
        self.features.update(("cooperative_matrix", "float16") if on_tensor_cores else ())
        if "int64" in machine.features and min(ROWS[each.dtype].itemsize for each in (x, w.load)) < 4:
            self.features.add("int64")
        multiplied_in: DTypeName = "float32" if on_tensor_cores else dtype
        # Products of other dtypes are never subnormal.
        may_be_tiny = not all(holds("float16", each) for each in (x.dtype, *w.whole.dtypes))
        flushes = dtype in machine.flushed and may_be_tiny
        pays = on_tensor_cores or (dtype == "float32" and "float16" in self.features and not (w.is_plain or flushes))
        decoder = Decoder(w, multiplied_in, may_use_halves=pays and w.fit_halves)
        weights, targets = (
            decoder.write(self._part_of_weights),
            dense_targets(self._outputs, (self._chunks, *group.shape)),
        )
        epilogue = self.expression(
            "epilogue", self._epilogue, "Place", targets, result_dtypes=[dtype], restride=self._of_result
        )
        steps = self.number(as_words(x.strides[-1], w.load.strides[-1]))
        defines = decoder.defines | _types("sum", multiplied_in) | _types("total", dtype)
        defines |= {"X_STEP": f"{steps}.x", "W_STEP": f"{steps}.y"} | ({"FLUSHES": ""} if flushes else {})
        defines |= {"VALUES(quad)": "ivec4((quad).low)", "QUAD(sums)": "Quad(uvec4(sums), uvec4(0u))"}
        if real := REALS.get(multiplied_in):
            self.include("reals.glsl", multiplied_in)
            defines |= {"VALUES(quad)": f"values_{real.f}(quad)", "OF_REAL(name)": f"name##_{real.f}"}
            defines |= {"QUAD(sums)": f"quad_{real.f}(sums)"} if dtype in REALS else {}
        return vkfuse_shaders.source(
            "sides.glsl",
            defines="\n".join(f"#define {name} {meaning}" for name, meaning in defines.items()),
            epilogue=epilogue,
            runs=self._runs("X", x, multiplied_in) + self._runs("W", w.load, multiplied_in),
            weights=weights,
        )

    def parameters(self, step: Step, own: Sequence[int]) -> tuple[tuple[int, ...], bytes]:
        """Once the text is written: the constants up to `HAS_TAIL`, and the words, of which `own` follow `PITCH`."""
        (_, x, w, *_), (stack, rows, columns), (_, m, n, k) = self._sides, self._sides.spaces, self._sides.sizes
        geometry = Geometry([(self._chunks, *stack), (*rows, *self._terms), columns], self.accesses)
        modes, is_across = geometry.modes(2), self._sides.is_across
        # A vector store past the end of a row would reach the next one.
        stores = range(-len(self._outputs), 0) if n % 4 else ()
        # The modes of x and w say nothing, and so should make no further kernels.
        for access in (0, 1, *self._along_k, *stores):
            modes[access] = Mode.GATHER
        w_run = step.columns if is_across else step.terms // w.phases
        ways = _way(x, step.terms, is_across=False), _way(w.load, w_run, is_across=is_across)
        constants = (*geometry.constants(modes), *ways, is_across, *step, w.phases, self._sides.gap, w.block != k)
        return constants, geometry.words([m, n, k, math.prod(self._terms), *own])
