"""Turns a group's expressions into the parts of a shader, and its shapes into parameters.

A shader's text depends on the operations and dtypes alone. Ranks and access modes are specialization constants, and
sizes, strides and scalars are parameters, so a new size or scalar compiles nothing.
"""

import math
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.layout import Shape, Strides
from vkfuse_providers.gpu import operations
from vkfuse_providers.spec import Declined

OWN_WORDS = 8
_MAX_ACCESSES = 32
_MAX_AXES = 24
# Flat indices are 32-bit, and kernels count a little past the end.
MAX_INDEX = (1 << 32) - (1 << 25)


class Mode(IntEnum):
    """As in indexing.glsl."""

    GATHER = 0
    VECTOR = 1
    SPLAT = 2
    FLAT = 3


class Access(NamedTuple):
    offset: int
    strides: Strides


class Target(NamedTuple):
    """Where an output goes: a slot, and the elements within it."""

    slot: int
    access: Access


def check_dtype(dtype: DTypeName) -> None:
    if dtype not in operations.TYPES:
        cure = "use float32 to stay on the GPU" if dtype == "float64" else "use real numbers to stay on the GPU"
        raise Declined(f"this GPU provider has no {dtype}: {cure}")


def expression_cost(expression: plan.Expression) -> int:
    return sum(ops.COSTS[step.op] for step in expression.steps if isinstance(step, plan.Apply))


def traffic(expression: plan.Expression, shape: Shape) -> float:
    """The work of evaluating `expression` over `shape`, as bytes of memory traffic."""
    loads = sum(DTYPES[step.dtype].itemsize for step in expression.indexed)
    return math.prod(shape) * max(loads + 4, expression_cost(expression) / 8)


def _divider(length: int) -> tuple[int, int]:
    """The multiplier and shift with which indexing.glsl divides by `length`."""
    bits = max(1, (length - 1).bit_length())
    return ((1 << 32) * ((1 << bits) - length)) // length + 1, bits - 1


class Geometry:
    """A kernel's index spaces, each collapsed as far as all its accesses allow."""

    def __init__(self, spaces: Sequence[Shape], accesses: Sequence[Access]) -> None:
        self.accesses = accesses
        self.shapes: list[Shape] = []
        # By space, then by access.
        self.strides: list[list[Strides]] = []
        first = 0
        for space in spaces:
            shape, strides = layout.collapse(space, [each.strides[first : first + len(space)] for each in accesses])
            self.shapes.append(shape)
            self.strides.append(strides)
            first += len(space)
        if len(accesses) > _MAX_ACCESSES or sum(map(len, self.shapes)) > _MAX_AXES:
            raise Declined(f"a kernel takes at most {_MAX_ACCESSES} operands over {_MAX_AXES} axes")
        if max(map(math.prod, self.shapes)) > MAX_INDEX:
            raise Declined(f"a kernel counts at most {MAX_INDEX} elements along one set of axes")

    def mode(self, index: int, space: int) -> Mode:
        """The quickest way for an access to reach four neighbouring indices of `space`."""
        shape, strides = self.shapes[space], self.strides[space][index]
        if not any(strides):
            return Mode.SPLAT
        others = [step for number, each in enumerate(self.strides) if number != space for step in each[index]]
        is_aligned = all(step % 4 == 0 for step in (self.accesses[index].offset, *others))
        if is_aligned and strides == layout.dense(shape).strides:
            return Mode.FLAT
        if len(shape) > 1 and shape[-1] % 4:
            return Mode.GATHER
        if strides[-1] == 1 and is_aligned and all(step % 4 == 0 for step in strides[:-1]):
            return Mode.VECTOR
        return Mode.GATHER if strides[-1] else Mode.SPLAT

    def constants(self, modes: Sequence[Mode]) -> tuple[int, ...]:
        ranks = [*map(len, self.shapes), 0, 0][:3]
        packed = sum(mode << 2 * index for index, mode in enumerate(modes))
        return (*ranks, packed & 0xFFFFFFFF, packed >> 32)

    def words(self, own: Sequence[int]) -> bytes:
        words = [*own, *[0] * (OWN_WORDS - len(own))]
        words += [word for shape in self.shapes for length in shape for word in (length, *_divider(length))]
        for index, access in enumerate(self.accesses):
            words += [access.offset, *(step for space in self.strides for step in space[index])]
        return struct.pack(f"<{len(words)}I", *(word & 0xFFFFFFFF for word in words))


class Source:
    """One shader in the making, with the arrays, accesses and numbers that its text refers to by position."""

    def __init__(self, reads: Sequence[tuple[int, DTypeName]], writes: Sequence[tuple[int, DTypeName]]) -> None:
        """Each array is a slot and a dtype."""
        self._arrays = [*dict.fromkeys(reads), *writes]
        self.reads = tuple(slot for slot, _ in dict.fromkeys(reads))
        self.writes = tuple(slot for slot, _ in writes)
        self.accesses: list[Access] = []
        # A scalar's place in the call, or a constant's bytes.
        self.numbers: list[int | bytes] = []
        for _, dtype in self._arrays:
            check_dtype(dtype)

    def reader(self, slot: int) -> str:
        return f"read4_{self.reads.index(slot)}"

    def access(self, access: Access) -> int:
        self.accesses.append(access)
        return len(self.accesses) - 1

    def number(self, value: int | bytes) -> str:
        self.numbers.append(value)
        return f"number({len(self.numbers) - 1}u)"

    def expression(
        self,
        name: str,
        expression: plan.Expression,
        place: str,
        targets: Sequence[Target] = (),
        *,
        result_dtypes: Sequence[DTypeName] = (),
        lanes: int = 4,
        restride: Callable[[Strides], Strides] = tuple,
    ) -> str:
        """expression.glsl, filled in. `restride` maps the expression's strides to the kernel's spaces."""
        fetch: list[str] = []
        steps, store = [], []
        for index, step in enumerate(expression.steps):
            check_dtype(step.dtype)
            if isinstance(step, plan.Apply):
                value = operations.apply(step.op, step.dtype, [(f"v{a}", expression.steps[a].dtype) for a in step.args])
            elif isinstance(step, plan.Load | plan.Position):
                access = self.access(Access(step.offset, restride(step.strides)))
                addresses = f"addresses({access}u, place)"
                if isinstance(step, plan.Load):
                    quad = f"{self.reader(step.operand)}({addresses}, mode({access}u))"
                else:
                    quad = f"Quad({addresses}.x + LANES, uvec4(0u))"
                    quad = f"mode({access}u) == VECTOR ? {quad} : Quad({addresses}, uvec4(0u))"
                value = operations.from_bits(step.dtype, f"lane_of(loads.quads[{len(fetch)}], lane)")
                fetch.append(f"    loads.quads[{len(fetch)}] = {quad};")
            elif isinstance(step, plan.Result):
                held = result_dtypes[step.index]
                value = operations.from_bits(held, f"lane_of(results[{step.index}], lane)")
                if held != step.dtype:
                    steps.append(f"        {operations.TYPES[held]} wide{index} = {value};")
                    value = operations.apply(ops.CAST, step.dtype, [(f"wide{index}", held)])
            else:
                bits = self.number(step.index if isinstance(step, plan.Scalar) else step.value)
                value = operations.from_bits(step.dtype, bits)
            kind = operations.TYPES[step.dtype]
            steps.append(f"        {'precise ' * (kind == 'float')}{kind} v{index} = {value};")
        for number, (index, dtype) in enumerate(zip(expression.outputs, expression.dtypes, strict=True)):
            steps.append(f"        uvec2 out{number} = {operations.to_bits(dtype, f'v{index}')};")
            steps.append(f"        values.quads[{number}].low[lane] = out{number}.x;")
            steps.append(f"        values.quads[{number}].high[lane] = out{number}.y;")
        for number, target in enumerate(targets):
            access = self.access(Access(target.access.offset, restride(target.access.strides)))
            writer = f"write4_{len(self.reads) + self.writes.index(target.slot)}"
            store.append(f"    {writer}(addresses({access}u, place), mode({access}u), values.quads[{number}], count);")
        return vkfuse_shaders.source(
            "expression.glsl",
            name=name,
            place=place,
            lanes=lanes,
            loads=max(1, len(fetch)),
            outputs=len(expression.outputs),
            results=max(1, len(result_dtypes)),
            fetch="\n".join(fetch),
            steps="\n".join(steps),
            store="\n".join(store),
        )

    def text(self, *parts: str, extra_bindings: int = 0) -> str:
        """The whole shader: the libraries, the arrays and then `parts`."""
        bindings = len(self._arrays) + extra_bindings
        head = [vkfuse_shaders.source(name) for name in ("prelude.glsl", "integers.glsl", "casts.glsl", "maths.glsl")]
        head.append(
            vkfuse_shaders.source("indexing.glsl", bindings=bindings, numbers=len(self.numbers), own_words=OWN_WORDS)
        )
        for n, (_, dtype) in enumerate(self._arrays):
            head.append(vkfuse_shaders.source("array.glsl", n=n, width=DTYPES[dtype].itemsize))
        return "\n".join([*head, *parts])


def loads_of(*expressions: plan.Expression) -> list[tuple[int, DTypeName]]:
    return [(step.operand, step.dtype) for each in expressions for step in each.steps if isinstance(step, plan.Load)]


def dense_targets(slots: Sequence[int], shape: Shape) -> list[Target]:
    return [Target(slot, Access(0, layout.dense(shape).strides)) for slot in slots]
