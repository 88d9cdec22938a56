"""Traces a function and plans it, on the same symbols, so that one set of conditions covers both.

Unlike `jit`, it need not watch what the function reads: vkfuse's own code, and a graph and weights that stay.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

import vkfuse as vf
from vkfuse._array import wrap
from vkfuse._core import runs
from vkfuse._core.runs import stored
from vkfuse._core.sizes import Abandoned
from vkfuse._core.tracing import Tracer
from vkfuse._core.trees import flatten, unflatten
from vkfuse._jit import hoisting
from vkfuse._jit.captures import Captures
from vkfuse._jit.programs import Description, described_scalars, plan_roots, split
from vkfuse.onnx._programs.arguments import ARRAYS, Argument, Integers, case_of, numbers_of
from vkfuse.onnx._programs.formulas import FormulaWriter
from vkfuse.onnx._programs.program import ArrayResult, IntegersResult, Plan, Program, Result, SequenceResult, Source
from vkfuse.onnx._resident import Tensor
from vkfuse_plan import ops
from vkfuse_plan.fusion.planner import collector_paused, make_plan
from vkfuse_plan.fusion.traces import Trace
from vkfuse_plan.graph import Node, Unknown
from vkfuse_plan.size_classes import Case, Variety
from vkfuse_plan.symbols import Symbol, example

# Or each program would keep a copy of the weights that operators unpack, such as quantised ones.
_MAX_DERIVED_NBYTES = 16 << 10
_MAX_RECORDED_NBYTES = 1 << 20


class Compiled(NamedTuple):
    program: Program
    constants: list[vf.Array]


class _Trace:
    """With a variety, on symbols."""

    def __init__(self, arguments: Sequence[Argument], weights: Sequence[vf.Array], variety: Variety | None) -> None:
        self._arguments, self._weights, self._variety = arguments, weights, variety
        self._case = case_of(arguments)
        self._numbers: Sequence[Any] = self._case
        self._tracer = Tracer([None] * len(arguments))
        self._captures = Captures(self._tracer)
        self._constants: dict[Node, int] = {}
        self._writer = FormulaWriter(len(self._case))
        if variety is not None:
            self._variables = tuple(self._case[spot] for spot in variety.places)
            self._numbers = variety.with_values(self._tracer.use_symbols(self._variables, lambda _: ()).variables)

    def close(self) -> None:
        self._captures.close()
        self._tracer.close()

    @property
    def pinned(self) -> set[int]:
        """The variables that have to be plain integers."""
        return set() if self._tracer.sizes is None else self._tracer.sizes.pinned

    def _stand_ins(self) -> Iterator[Argument]:
        source = iter(self._numbers)
        for number, argument in enumerate(self._arguments):
            numbers = tuple(itertools.islice(source, len(numbers_of(argument))))
            if isinstance(argument, ARRAYS):
                unknown = Unknown(self._tracer, number) if argument.size else None
                yield wrap(Node(ops.INPUT, (), numbers, argument.dtype, unknown))
            else:
                yield argument._replace(numbers=numbers) if type(argument) is Integers and numbers else argument

    def record(self, function: Callable[..., list[Any]]) -> object:
        """Returns what two traces have in common if they do the same for this case."""
        tracer, leaves = self._tracer, list[Any]()
        with self._captures.redirecting():
            outline = flatten(function(*self._stand_ins()), leaves)
            leaves = list(map(self._captures.stand_in_if_older, leaves))
        if self.pinned or any(make is not int for _, make in tracer.formulas.values()):
            raise Abandoned
        self._results: list[Any] = unflatten(outline, iter(leaves))
        self._nodes = [each.node for each in leaves if type(each) is vf.Array]
        key, inputs, scalars = split(tracer, self._nodes)
        sources = tuple([each if type(each) is int else None for each in inputs])
        others = tuple([each for each in leaves if type(each) is not vf.Array])
        description = Description((key, sources, outline, others), described_scalars(tracer, scalars))
        if tracer.sizes is not None:
            (description,) = tracer.sizes.compile([description])(*self._variables) or ()
        return description.comparable()

    def _hoist(self) -> None:
        """Computes what needs no argument, and makes the weights the inputs that they are."""
        sized = set() if self._variety is None else hoisting.sized(self._nodes)
        hoisting.evaluate_fixed(self._nodes, sized)
        derived = [x for x in hoisting.of_captured_alone(self._nodes, sized) if x.nbytes <= _MAX_DERIVED_NBYTES]
        runs.evaluate([each.node for each in self._captures.arrays])
        for array, stand_in in zip(self._captures.arrays, self._captures.stand_ins.values(), strict=True):
            if type(stand_in.node.attr) is Unknown:
                stand_in.node.become(ops.INPUT, (), stored(array.node).attr)
        runs.evaluate(derived)
        self._weight_numbers = {id(each.node.attr): number for number, each in enumerate(self._weights)}

    def _source(self, given: int | Node) -> Source:
        if isinstance(given, int):
            return "argument", given
        if type(given.attr) is Unknown:
            return "argument", given.attr.number
        if (number := self._weight_numbers.get(id(given.attr))) is not None:
            return "weight", number
        return "constant", self._constants.setdefault(given, len(self._constants))

    def _write_formulas(self) -> None:
        writer, first = self._writer, dict[str, int]()
        for spot, number in enumerate(self._numbers):
            equal = first.setdefault(number.name, spot) if isinstance(number, Symbol) else writer.register(number)
            writer.require_equal(spot, equal)
        if (sizes := self._tracer.sizes) is not None:
            spots = [first[each.name] for each in sizes.variables]
            writer.take_over(dict(zip(sizes.parameters, spots, strict=True)), sizes.lines)

    def compile(self) -> Compiled:
        self._hoist()
        tracer, register, roots = self._tracer, self._writer.register, plan_roots(self._nodes)
        key, inputs, scalars = split(tracer, roots)
        live = {place: tracer.formulas[at][0] for place, (_, at) in enumerate(scalars) if at is not None}
        values = [x(example(live[place])) if place in live else x for place, (x, _) in enumerate(scalars)]
        make = runs.planner.plan if self._variety is None else functools.partial(make_plan, finds_largest=False)
        planned = make(Trace(key, [], [], values)) if roots else None
        slot_of = dict(planned.stored if planned else ())
        outputs: dict[Node, Source] = {x: ("output", slot_of[row]) for x, row in zip(roots, key[1], strict=True)}
        sources = {x: outputs.get(stored(x)) or self._source(stored(x)) for x in self._nodes if x.size}
        if self.pinned:
            raise Abandoned
        self._write_formulas()

        def array_result(x: vf.Array) -> ArrayResult:
            return ArrayResult(sources.get(x.node), x.dtype, tuple(map(register, x.shape)))

        def result(x: Any) -> Result:
            if type(x) is Integers:
                return IntegersResult(x.code, x.shape, tuple(map(register, x.numbers)))
            if type(x) is list:
                return SequenceResult(list(map(array_result, x)))
            return None if x is None else array_result(x)

        plan = planned and Plan(
            planned.template.encoded,
            msgspec.msgpack.encode(planned.template.gaps),
            tuple(map(register, planned.sizes)),
            planned.overwritable,
            tuple(
                (place, register(value) if isinstance(value, Symbol) else float(value), is_equal)
                for place, value, is_equal in planned.conditions
                if place in live or isinstance(value, Symbol)
            ),
            list(map(self._source, inputs)),
            [(x.dtype, register(live[place]) if place in live else x.tobytes()) for place, x in enumerate(values)],
        )
        results, constants = list(map(result, self._results)), list(map(wrap, self._constants))
        is_small = sum(each.nbytes for each in constants) <= _MAX_RECORDED_NBYTES
        recorded = [Tensor.of(each.numpy()) for each in constants] if is_small else None
        return Compiled(Program(self._case, self._writer.formulas(), plan, results, recorded), constants)


@collector_paused()
def compile_program(
    function: Callable[..., list[Any]], arguments: Sequence[Argument], weights: Sequence[vf.Array],
    others: Sequence[Case], pinned: set[int],
) -> tuple[Compiled, bool]:  # fmt: skip
    """A program, and whether it has symbols: for the numbers in which other cases differ, unless they are `pinned`.

    A trace on symbols counts only if it gives the same graph as an ordinary one. `pinned` gains the spots to blame.
    """
    with contextlib.closing(_Trace(arguments, weights, None)) as plain:
        witness = plain.record(function)
        while (variety := Variety.among([case_of(arguments), *others], pinned)).places:
            with contextlib.closing(_Trace(arguments, weights, variety)) as symbolic:
                try:
                    if symbolic.record(function) == witness:
                        return symbolic.compile(), True
                except (vf.DaemonLost, vf.ArrayLost, vf.OutOfMemory, MemoryError):
                    raise
                except (Abandoned, Exception):  # noqa: BLE001 - the ordinary trace has shown that symbols are to blame
                    pass
                blamed = symbolic.pinned or range(len(variety.places))
                pinned.update(spot for spot, variable in enumerate(variety.numbers) if variable in blamed)
        return plain.compile(), False
