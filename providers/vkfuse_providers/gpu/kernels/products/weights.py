"""An operand that is computed from one large array, taken apart by how often each of its steps changes."""

import math
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import NamedTuple

from msgspec.structs import replace

import vkfuse_shaders
from vkfuse_plan import ops, plan
from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_plan.fusion.operands import BYTES, along_k, before_widening, holds, narrowest
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Expression

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*"}


class _Varies(Flag):
    BY_ELEMENT = auto()
    BY_BLOCK = auto()
    BY_PHASE = auto()


class Weights(NamedTuple):
    """`whole`, in which step `element` is the large array's. Each of its elements gives `phases` terms in a row."""

    whole: Expression
    element: int
    load: plan.Load
    phases: int
    # The terms over which the values of `by_block` stay the same.
    block: int
    by_block: frozenset[int]
    by_phase: frozenset[int]

    @property
    def is_plain(self) -> bool:
        return self.phases == 1 and len(self.whole.steps) == 1

    @property
    def fit_halves(self) -> bool:
        """Whether float16 holds their values, and they come from elements that are no wider."""
        return holds("float16", self.whole.dtypes[0]) and holds("float16", self.load.dtype)


def bias_of(dtype: DTypeName) -> str:
    """GLSL for what makes a byte of this dtype unsigned."""
    return "0x80u" if dtype == "int8" else "0u"


def weights_of(expression: Expression, terms: Shape) -> Weights | None:
    """None if more than one of its arrays changes from term to term."""
    whole = narrowest(expression)
    loads = {index: step for index, step in enumerate(whole.steps) if isinstance(step, plan.Load)}
    if not loads or any(isinstance(step, plan.Lookup) for step in whole.steps):
        return None
    element = max(loads, key=lambda index: sum(stride != 0 for stride in loads[index].strides))
    large = loads[element]
    is_packed = len(terms) > 1 and large.strides[-1] == 0 and terms[-1] in (2, 4)
    phases, rank = int(terms[-1]) if is_packed else 1, len(terms) - is_packed
    load = along_k(replace(large, strides=large.strides[: len(large.strides) - is_packed]), terms[:rank])
    varies: list[_Varies] = []
    # The axes of k along which no value of a block changes.
    steady = len(terms)
    for index, step in enumerate(whole.steps):
        found = _Varies.BY_ELEMENT if index == element else _Varies(0)
        if isinstance(step, plan.Apply):
            for arg in step.args:
                found |= varies[arg]
        elif isinstance(step, plan.Load | plan.Position) and index != element and any(step.strides):
            found = _Varies.BY_PHASE if is_packed and not any(step.strides[:-1]) else _Varies.BY_BLOCK
            if found is _Varies.BY_BLOCK:
                steady = min(steady, next(back for back, stride in enumerate(reversed(step.strides)) if stride))
        varies.append(found)
    if load is None or steady <= is_packed:
        return None
    by_block = frozenset(index for index, each in enumerate(varies) if each is _Varies.BY_BLOCK)
    by_phase = frozenset(index for index, each in enumerate(varies) if each in _Varies.BY_PHASE)
    return Weights(whole, element, load, phases, math.prod(terms[-steady:]), by_block, by_phase)


class Decoder:
    """The parts of weights.glsl. Its `results` are the field of an element, and the values that are computed apart."""

    def __init__(self, weights: Weights, dtype: DTypeName, *, may_use_halves: bool) -> None:
        self._weights, self._steps = weights, weights.whole.steps
        # The steps that `blocks` and `phases` give.
        self._of_blocks: list[int] = []
        self._of_phases: list[int] = []
        self._holes = {"shifts": "uvec4(0u)", "masks": "uvec4(0xffu)", "in_halves": "", "results": ""}
        self.defines = {} if weights.is_plain else {"DECODES": "", "BIAS": bias_of(weights.load.dtype)}
        field, output = self._field(), weights.whole.outputs[0]
        widened = [x for x in range(len(self._steps)) if before_widening(weights.whole, x) == field]
        as_floats = [x for x in widened if weights.load.dtype in BYTES and ROWS[self._steps[x].dtype].kind == "f"]
        self._fine = None
        is_bare = weights.is_plain or (output == field and weights.load.dtype in BYTES)
        if may_use_halves and (is_bare or self._is_in_halves(output, as_floats)):
            self.defines["IN_HALVES"] = ""
            self._holes["in_halves"] = self._in_halves(output, [field, *as_floats])
        elif not weights.is_plain:
            self._fine = self._in_steps(field, as_floats[:1], dtype)

    def _is_apart(self, index: int) -> bool:
        return index in self._weights.by_block or index in self._weights.by_phase

    def _quad(self, index: int, phase: str = "phase") -> str:
        """GLSL for a value that is computed apart."""
        is_of_block = index in self._weights.by_block
        listed = self._of_blocks if is_of_block else self._of_phases
        listed += [index] * (index not in listed)
        place = listed.index(index)
        if is_of_block:
            return f"of_blocks[quad].quads[{place}]"
        return f"of_phase({place}u, {phase})" if phase else f"of_phases.quads[{place}]"

    def _field(self) -> int:
        """The step that a shift and a mask make of an unsigned byte, if nothing else reads what comes before it."""
        field = self._weights.element
        for op, hole in (("bitwise_right_shift", "shifts"), ("bitwise_and", "masks")):
            users = [(at, x) for at, x in enumerate(self._steps) if isinstance(x, plan.Apply) and field in x.args]
            if len(users) == 1 and self._weights.load.dtype == "uint8":
                ((index, step),) = users
                if step.op == op and step.args[0] == field and step.args[1] in self._weights.by_phase:
                    field, self._holes[hole] = index, f"{self._quad(step.args[1], '')}.low"
        return field

    def _is_in_halves(self, index: int, fields: list[int]) -> bool:
        step = self._steps[index]
        if step.dtype != "float16" or index in fields or self._is_apart(index):
            return step.dtype == "float16"
        is_simple = isinstance(step, plan.Apply) and step.op in _SIGNS and len(set(step.args)) == 2
        return is_simple and isinstance(step, plan.Apply) and all(self._is_in_halves(x, fields) for x in step.args)

    def _in_halves(self, index: int, fields: list[int]) -> str:
        step = self._steps[index]
        if index in fields or self._is_apart(index) or not isinstance(step, plan.Apply):
            return "field" if index in fields else f"TWICE({self._quad(index)})"
        return "({1} {0} {2})".format(_SIGNS[step.op], *(self._in_halves(arg, fields) for arg in step.args))

    def _in_steps(self, field: int, as_float: list[int], dtype: DTypeName) -> tuple[Expression, list[DTypeName]]:
        whole, steps = self._weights.whole, self._steps
        ended = Expression((*steps, plan.Apply(dtype, ops.CAST, whole.outputs)), (len(steps),))
        read = {
            arg
            for at, x in enumerate(ended.steps)
            if isinstance(x, plan.Apply) and not self._is_apart(at)
            for arg in x.args
        }
        apart = sorted(filter(self._is_apart, read))
        given: dict[int, plan.Step] = {index: plan.Result(steps[index].dtype, at) for at, index in enumerate(apart, 1)}
        self._holes["results"] = ", ".join(["field", *map(self._quad, apart)])
        dtypes = [steps[index].dtype for index in apart]
        for index in as_float:
            found = ended.only(ended.outputs, given | {index: plan.Result(steps[index].dtype, 0)})
            if not found.indexed:
                self.defines["FIELDS_AS_FLOATS"] = ""
                return found, ["float32", *dtypes]
        if self._weights.load.dtype in BYTES:
            self.defines["FIELDS"] = ""
        found = ended.only(ended.outputs, given | {field: plan.Result(steps[field].dtype, 0)})
        return found, [steps[field].dtype, *dtypes]

    def _apart(self, listed: list[int]) -> Expression:
        if not listed:
            return Expression((plan.Constant("bool", b"\0"),), (0,))
        # A float16 that is only passed on need not be decoded.
        read = {
            arg
            for at, x in enumerate(self._steps)
            if isinstance(x, plan.Apply) and self._is_apart(at)
            for arg in x.args
        }
        passed = {at: x for at in listed if isinstance(x := self._steps[at], plan.Load) and at not in read}
        bits = {at: replace(x, dtype="uint16") for at, x in passed.items() if x.dtype == "float16"}
        return self._weights.whole.only(listed, bits)

    def write(self, expression: Callable[[str, Expression, str, Sequence[DTypeName]], str]) -> str:
        if self._weights.is_plain:
            return vkfuse_shaders.source("weights.glsl", blocks="", phases="", weights="", **self._holes)
        blocks = expression("blocks", self._apart(self._of_blocks), "Place", ())
        phases = expression("phases", self._apart(self._of_phases), "Terms", ())
        fine = "" if self._fine is None else expression("weights", self._fine[0], "Place", self._fine[1])
        return vkfuse_shaders.source("weights.glsl", blocks=blocks, phases=phases, weights=fine, **self._holes)
