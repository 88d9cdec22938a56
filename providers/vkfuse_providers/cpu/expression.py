"""Evaluating an expression on one block at a time."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import DTYPES, DType, DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_providers.cpu.blocks import Block, registers, shape_of
from vkfuse_providers.cpu.functions import FUNCTIONS
from vkfuse_providers.cpu.memory import Bytes
from vkfuse_providers.spec import InPlace

Values: TypeAlias = NDArray[Any]
# A result, from its number and its terms.
Reducer: TypeAlias = Callable[[int, Values], Values]

_FIRST = slice(1)


class Bound(NamedTuple):
    """What one run of a group works on."""

    inputs: Sequence[Bytes]
    outputs: Sequence[Bytes]
    scalars: Sequence[bytes]

    def array(self, step: plan.Number, shape: Shape = ()) -> Values:
        """The operand over `shape`, without a copy."""
        dtype = DTYPES[step.dtype]
        if isinstance(step, plan.Load):
            strides = [stride * dtype.itemsize for stride in step.strides]
            return np.ndarray(shape, dtype, self.inputs[step.operand], step.offset * dtype.itemsize, strides)
        return np.ndarray((), dtype, step.value if isinstance(step, plan.Constant) else self.scalars[step.index])

    def output(self, index: int, dtype: DTypeName, shape: Shape) -> Values:
        return np.ndarray(shape, DTYPES[dtype], self.outputs[index])


def _positions(step: plan.Position, block: Block) -> Values:
    total: Values = np.array(step.offset, step.dtype)
    for axis, (part, stride) in enumerate(zip(block, step.strides, strict=True)):
        if stride:
            along = np.arange(part.start, part.stop, dtype=step.dtype) * stride
            total = total + along.reshape((-1,) + (1,) * (len(block) - axis - 1))
    return total


class Program:
    """An expression over `shape`. A value that is the same along an axis is computed once along it.

    With `terms`, result `i` is not given but made on the way, by reducing step `terms[i]` over `axes`.
    """

    def __init__(
        self, expression: plan.Expression, shape: Shape, terms: Sequence[int] = (), axes: Sequence[int] = ()
    ) -> None:
        self.expression = expression
        self.shape = shape
        steps = expression.steps
        last_use = {arg: index for index, step in enumerate(steps) if isinstance(step, plan.Apply) for arg in step.args}
        last_use |= dict.fromkeys([*expression.outputs, *terms], len(steps))
        # For each step, the axes along which it varies.
        self.varies: list[tuple[bool, ...]] = []
        self.applies: list[tuple[int, Any, tuple[int, ...], DType, int]] = []
        register_of: dict[int, int] = {}
        free: list[int] = []
        for index, step in enumerate(steps):
            if isinstance(step, plan.Apply):
                self.varies.append(tuple(map(any, zip(*(self.varies[arg] for arg in step.args), strict=True))))
                spent = [arg for arg in dict.fromkeys(step.args) if last_use[arg] == index and arg in register_of]
                # A ufunc may write over an operand that lies just as its result does, which halves the cache it needs.
                alike = [arg for arg in spent if (steps[arg].dtype, self.varies[arg]) == (step.dtype, self.varies[-1])]
                if alike and isinstance(FUNCTIONS[step.op], np.ufunc):
                    spent.remove(alike[0])
                    free.append(register_of.pop(alike[0]))
                register_of[index] = free.pop() if free else len(register_of)
                # Until a lookup has run, its own place among the values holds its table.
                args = (*step.args, index) if isinstance(step, plan.Lookup) else step.args
                self.applies.append((index, FUNCTIONS[step.op], args, DTYPES[step.dtype], register_of[index]))
                free += map(register_of.pop, spent)
            elif isinstance(step, plan.Load | plan.Position):
                self.varies.append(tuple(stride != 0 for stride in step.strides))
            elif isinstance(step, plan.Result) and terms:
                term = terms[step.index]
                self.varies.append(tuple(along and axis not in axes for axis, along in enumerate(self.varies[term])))
                self.applies.append((index, None, (term,), DTYPES[step.dtype], step.index))
            else:
                self.varies.append((isinstance(step, plan.Result),) * len(shape))
        # The leaves, sorted here since a small group takes less time to run than to look through.
        self.numbers = [(i, step) for i, step in enumerate(steps) if isinstance(step, plan.Scalar | plan.Constant)]
        self.lookups = [(i, step) for i, step in enumerate(steps) if isinstance(step, plan.Lookup)]
        self.loads = [(i, step) for i, step in enumerate(steps) if isinstance(step, plan.Load)]
        self.positions = [(i, step) for i, step in enumerate(steps) if isinstance(step, plan.Position)]
        self.given = [(i, step.index) for i, step in enumerate(steps) if isinstance(step, plan.Result) and not terms]
        self.dtypes = expression.dtypes
        # The outputs that are computed straight into their arrays. One that is the same along an axis is smaller than
        # its array, and so may be the steps that use it.
        self.in_place = {
            step: number
            for number, step in enumerate(expression.outputs)
            if all(along or n == 1 for along, n in zip(self.varies[step], shape, strict=True))
        }

    def spare(self, pairs: InPlace) -> None:
        """An output that has an input's memory is computed there only by the last ufunc to read that input."""
        steps = self.expression.steps
        for output, operand in pairs:
            loads = {index for index, load in self.loads if load.operand == operand}
            last = max((index for index, _, args, _, _ in self.applies if not loads.isdisjoint(args)), default=0)
            step = steps[index := self.expression.outputs[output]]
            if index < last or not (isinstance(step, plan.Apply) and isinstance(FUNCTIONS[step.op], np.ufunc)):
                self.in_place.pop(index, None)

    def bind(self, bound: Bound) -> "Evaluator":
        return Evaluator(self, bound)


class Evaluator:
    def __init__(self, program: Program, bound: Bound) -> None:
        self._program = program
        self._bound = bound
        self._numbers: list[Any] = [None] * len(program.expression.steps)
        self._loads = [(index, bound.array(step, program.shape)) for index, step in program.loads]
        self._outputs: list[Values] = []
        # By thread and by a block's lengths: each step's register. Making them costs as much as a light step.
        self._registers: dict[tuple[int, Shape], dict[int, Values]] = {}
        for index, number in program.numbers:
            self._numbers[index] = bound.array(number)
        for index, lookup in program.lookups:
            self._numbers[index] = bound.array(lookup.table, (lookup.size,))

    def __call__(
        self,
        block: Block,
        results: Sequence[Values] = (),
        into: dict[int, Values] = {},  # noqa: B006
        reduce: Reducer | None = None,
    ) -> list[Values]:
        """The outputs on `block`, which broadcast to its shape and last until this thread evaluates again."""
        varies, lengths = self._program.varies, shape_of(block)
        values = list(self._numbers)
        outs = self._registers.setdefault((threading.get_ident(), lengths), {})
        for index, whole in self._loads:
            parts = [part if along else _FIRST for part, along in zip(block, varies[index], strict=True)]
            values[index] = whole[(*parts, ...)]
        for index, step in self._program.positions:
            values[index] = _positions(step, block)
        for index, number in self._program.given:
            values[index] = results[number]
        for index, function, args, dtype, register in self._program.applies:
            if function is None and reduce is not None:
                values[index] = reduce(register, values[args[0]])
                continue
            if (out := into.get(index)) is None and (out := outs.get(index)) is None:
                shape = tuple([n if along else 1 for n, along in zip(lengths, varies[index], strict=True)])
                out = outs[index] = registers.get(register, shape, dtype)
            function(*[values[arg] for arg in args], out=out)
            values[index] = out
        return [values[index] for index in self._program.expression.outputs]

    def store(self, block: Block, results: Sequence[Values] = ()) -> None:
        """Write the outputs on `block` to the group's output arrays."""
        dtypes, shape = self._program.dtypes, self._program.shape
        if not self._outputs:
            self._outputs = [self._bound.output(i, dtype, shape) for i, dtype in enumerate(dtypes)]
        key: Any = (*block, ...)
        targets = [output[key] for output in self._outputs]
        for target, value in zip(targets, self.aimed(block, targets, results), strict=True):
            if value is not target:
                target[...] = value

    def aimed(
        self, block: Block, targets: Sequence[Values], results: Sequence[Values] = (), reduce: Reducer | None = None
    ) -> list[Values]:
        """The outputs on `block`. One that fills it may be computed in its target."""
        return self(block, results, {step: targets[number] for step, number in self._program.in_place.items()}, reduce)


def collapsed(expression: plan.Expression, shape: Shape) -> Program:
    """The same expression over the fewest axes."""
    sizes, strides = layout.collapse(shape, [step.strides for step in expression.indexed])
    return Program(expression.restrided(strides), sizes)
