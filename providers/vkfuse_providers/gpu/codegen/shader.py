"""Turns a group's expressions into the parts of a shader.

A shader's text depends on the operations and dtypes alone. Ranks and access modes are specialization constants, and
sizes, strides and scalars are parameters, so a new size or scalar compiles nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import DTYPES, ROWS, DTypeName, working_name
from vkfuse_plan.layout import Shape, Strides
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import OWN_WORDS, Access, Geometry, Mode, as_words, divider, times
from vkfuse_providers.gpu.codegen.nan_signs import plain_steps
from vkfuse_providers.gpu.codegen.program import Binding, Dispatch, Machine, Program
from vkfuse_providers.gpu.device.features import Feature
from vkfuse_providers.spec import Declined

# The feature that a shader with each dtype uses, if the device has it.
_FEATURES: dict[DTypeName, Feature] = {"float64": "float64", "int64": "int64", "uint64": "int64"}
_FEATURES |= {"float16": "float16", "bfloat16": "float16", "complex128": "float64"}
# A lookup's traffic for each unit of its cost: every read may fetch a sector of its own.
_LOOKUP_NBYTES = 4
_ROLLED_COST = 12 * ops.HEAVY


class Target(NamedTuple):
    """Where an output goes: a slot, the elements within it, and GLSL for how many of a thread's lanes are stored."""

    slot: int
    access: Access
    lanes: str = "count"


def expression_cost(expression: plan.Expression) -> int:
    steps = expression.steps
    return sum(ops.cost(step.op, DTYPES[steps[step.args[0]].dtype]) for step in steps if isinstance(step, plan.Apply))


def traffic(expression: plan.Expression, shape: Shape) -> float:
    """The work of evaluating `expression` over `shape`, as bytes of memory traffic."""
    loads = sum(ROWS[step.dtype].itemsize for step in expression.indexed)
    loads += _LOOKUP_NBYTES * sum(ops.COSTS[step.op] for step in expression.steps if isinstance(step, plan.Lookup))
    return times(math.prod(shape), max(loads + 4, expression_cost(expression) / 8))


def quad_name(number: int, dtype: DTypeName) -> str:
    """The member of an expression's loads or values that holds four elements."""
    return f"wide{number}" if operations.is_wide(dtype) else f"quads[{number}]"


def result_places(dtypes: Sequence[DTypeName]) -> list[tuple[int, ...]]:
    """The quads of `results` that hold each result. The second halves of wide ones follow all the others."""
    further = itertools.count(len(dtypes))
    return [(place, next(further)) if operations.is_wide(dtype) else (place,) for place, dtype in enumerate(dtypes)]


def _wide_members(dtypes: Sequence[DTypeName]) -> str:
    return "".join(f" Wide wide{number};" for number, dtype in enumerate(dtypes) if operations.is_wide(dtype))


def _is_rolled(expression: plan.Expression) -> bool:
    """Whether its lanes go through a loop. Four copies of long complex arithmetic take seconds to compile."""
    is_complex = any(step.dtype in operations.PARTS for step in expression.steps)
    return is_complex and expression_cost(expression) >= _ROLLED_COST


def prelude(features: Sequence[Feature] = ()) -> str:
    # glslang first parses every built-in function of the version. With 450's sized types, that takes twice as long.
    version = "450" if {"int64", "float16", "cooperative_matrix"}.intersection(features) else "440"
    defines = "".join(f"#define HAS_{each.upper()}\n" for each in features)
    return vkfuse_shaders.source("prelude.glsl", version=version, features=defines)


class Source:
    """One shader in the making, with the arrays, accesses and numbers that its text refers to by position."""

    def __init__(
        self, program: Program, reads: Sequence[tuple[int, DTypeName]], writes: Sequence[tuple[int, DTypeName]]
    ) -> None:
        """Each array is a slot and a dtype."""
        self._program = program
        self.features: set[Feature] = set()
        # Whether the driver may simplify x - x or x * 0 as if x were finite, unless the operands are hidden from it.
        self.folds_floats = "float_controls" not in program.machine.features
        self.accesses: list[Access] = []
        # A scalar's place in the call, or a constant's bytes.
        self._numbers: list[int | bytes] = []
        self._number_nbytes = 8
        # What each slot's GLSL functions are called after, and their text.
        self._names: dict[int, str] = {}
        self._arrays: list[str] = []
        # The further libraries that it needs, as an ordered set of their texts.
        self._included: dict[str, None] = {}
        self.binding_count = 0
        computed = {slot: program.computed[slot] for slot, _ in reads if slot in program.computed}
        stored = [
            *(array for array in reads if array[0] not in computed),
            *loads_of(*(x.body for x in computed.values())),
        ]
        only_read = [array for array in dict.fromkeys(stored) if array not in writes]
        self._reads = tuple(binding for array in only_read for binding in self._bind(*array, 0))
        self._writes = tuple(binding for array in writes for binding in self._bind(*array, 1))
        for slot, producer in computed.items():
            self._compute(slot, producer)

    def _use(self, dtype: DTypeName) -> None:
        machine = self._program.machine
        machine.check_dtype(dtype)
        if _FEATURES.get(dtype) in machine.features:
            self.features.add(_FEATURES[dtype])
        if dtype in operations.LIBRARIES:
            self.include(operations.LIBRARIES[dtype])
        if dtype in operations.PARTS:
            self.include("complex.glsl", operations.PARTS[dtype])

    def _bind(self, slot: int, dtype: DTypeName, is_written: int) -> list[Binding]:
        self._use(dtype)
        pages, first, width = self._program.pages[slot], self.binding_count, ROWS[dtype].itemsize
        self.binding_count += len(pages)
        if self.binding_count >= (limit := self._program.limits.bindings):
            reason = "its arrays, with one binding for each page of the large ones,"
            raise Declined(f"{reason} need more than the device's {limit} bindings: split them to stay on the GPU")
        source = functools.partial(vkfuse_shaders.source, is_written=is_written, **operations.carriers(dtype))
        self._arrays += [source("array.glsl", n=n, width=width) for n in range(first, self.binding_count)]
        self._names[slot] = name = str(first) if pages == range(1) else f"pages_{first}"
        if pages != range(1):
            cases = " ".join(f"case {page}u: ON_PAGE({n}); break;" for n, page in enumerate(pages, first))
            size = self._program.limits.page_nbytes // width
            self._arrays.append(source("pages.glsl", name=name, size=size, width=width, cases=cases))
        return [(slot, page) for page in pages]

    def _compute(self, slot: int, producer: plan.ElementwiseGroup) -> None:
        name = self._names[slot] = f"computed{len(self._names)}"
        accesses = [Access(step.offset, step.strides) for step in producer.body.indexed]
        geometry = Geometry([producer.shape], accesses)
        (shape,), (strides,) = geometry.shapes, geometry.strides

        def word(number: int) -> str:
            return f"{self.number(as_words(number, 0))}.x"

        def reached(access: Access, steps: Strides, mode: Mode) -> tuple[str, str]:
            moves = [f" + place.along[{axis}] * {word(step)}" for axis, step in enumerate(steps) if step]
            how = f"(place.is_run ? {mode.name} : GATHER)" if moves else "SPLAT"
            return f"(uvec4({word(access.offset)}){''.join(moves)})", how

        ways = map(reached, accesses, strides, geometry.modes(0))
        body = self.expression(name, producer.body, f"{name}_place", reach=lambda _: next(ways))
        splits = [
            f"    SPLIT_OFF({axis}, {word(shape[axis])}, {self.number(as_words(*divider(shape[axis])))})"
            for axis in range(len(shape) - 1, 0, -1)
        ]
        holes = {"rank": len(shape), "last": word(math.prod(shape) - 1), "splits": "\n".join(splits)}
        holes |= {"name": name, "body": body, "result": quad_name(0, producer.body.dtypes[0])}
        self.include_text(vkfuse_shaders.source("computed.glsl", **holes))

    def include(self, library: str, real: DTypeName | None = None) -> None:
        """`real` is the dtype that the library is made for, if it is written for any."""
        self.include_text(vkfuse_shaders.source(library) if real is None else REALS[real].source(library))

    def include_text(self, text: str) -> None:
        self._included[text] = None

    def want_subgroups(self) -> None:
        program = self._program
        if "subgroups" in program.machine.features and program.choices.pick("join", "subgroup") == "subgroup":
            self.features.add("subgroups")

    def name(self, slot: int) -> str:
        return self._names[slot]

    def reader(self, slot: int) -> str:
        return f"read4_{self._names[slot]}"

    def access(self, access: Access) -> int:
        self.accesses.append(access)
        return len(self.accesses) - 1

    def _reach(self, access: Access) -> tuple[str, str]:
        number = self.access(access)
        return f"addresses({number}u, place)", f"mode({number}u)"

    def number(self, value: int | bytes) -> str:
        self._numbers.append(value)
        return f"number({len(self._numbers) - 1}u)"

    def number_bits(self, step: plan.Scalar | plan.Constant) -> str:
        """For `operations.from_bits`."""
        self._use(step.dtype)
        bits = self.number(step.index if isinstance(step, plan.Scalar) else step.value)
        if not operations.is_wide(step.dtype):
            return bits
        self._number_nbytes = ROWS[step.dtype].itemsize
        return f"wide_{bits}"

    def _lookup(self, step: plan.Lookup, taken: DTypeName, is_plain: bool) -> str:
        name, arg = self._names[step.table.operand], f"v{step.args[0]}"
        size = f"{self.number(as_words(step.size, step.size // (1 << 32)))}.x"
        if step.op == ops.TAKE:
            address = arg if taken == "int32" else operations.apply(ops.CAST, "int64", [(arg, taken)])
            return operations.from_bits(step.dtype, f"read_{name}(clamped({address}, {size}))", is_plain=is_plain)
        if taken in operations.PARTS:
            raise Declined("it searches only among real numbers")
        self.include("order.glsl")
        holes = {"name": name, "width": ROWS[taken].itemsize, "order": operations.order_flags(taken)}
        self.include_text(vkfuse_shaders.source("search.glsl", **holes))
        or_equal = str(step.op == ops.SEARCH_RIGHT).lower()
        return f"uvec2(search_{name}({operations.to_bits(taken, arg)}, {size}, {or_equal}), 0u)"

    def _apply(self, step: plan.Apply, steps: Sequence[plan.Step], is_plain: bool) -> str:
        if isinstance(step, plan.Lookup):
            return self._lookup(step, steps[step.args[0]].dtype, is_plain)
        if step.op in operations.COMPLEX_FUNCTIONS and (part := operations.PARTS.get(steps[step.args[0]].dtype)):
            for library in ("reals.glsl", "special.glsl", "complex_functions.glsl"):
                self.include(library, part)
        elif step.op in operations.SPECIAL:
            for library in ("reals.glsl", "special.glsl"):
                self.include(library, "float64" if step.dtype == "float64" else "float32")
        args = [(f"v{arg}", steps[arg].dtype) for arg in step.args]
        if self.folds_floats:
            args = [(operations.hidden(dtype, name, place), dtype) for place, (name, dtype) in enumerate(args)]
        return operations.apply(step.op, step.dtype, args, is_plain=is_plain)

    def _hurries(self, expression: plan.Expression) -> bool:
        gains = any(
            isinstance(step, plan.Apply) and step.op in operations.HASTY and working_name(step.dtype) == "float32"
            for step in expression.steps
        )
        return gains and self._program.choices.pick("rare_operands", "after") == "after"

    def expression(
        self,
        name: str,
        expression: plan.Expression,
        place: str,
        targets: Sequence[Target] = (),
        *,
        result_dtypes: Sequence[DTypeName] = (),
        lanes: int = 4,
        terms: int = 0,
        restride: Callable[[Strides], Strides] = tuple,
        reach: Callable[[Access], tuple[str, str]] | None = None,
    ) -> str:
        """expression.glsl, filled in. `targets` are for the last outputs, and the first `terms` are only reduced.

        `restride` maps the expression's strides to the kernel's spaces. `reach` gives GLSL for the addresses and the
        mode of each access in turn, if they do not lie in those.
        """
        fetch: list[str] = []
        fetched_dtypes: list[DTypeName] = []
        places = result_places(result_dtypes)
        steps, store, inverses = [], [], []
        is_rolled = _is_rolled(expression)
        hurries = lanes > 1 and not is_rolled and self._hurries(expression)
        inverts = hurries and not self.folds_floats and "float32" not in self._program.machine.flushed
        reach = reach or self._reach
        # The addresses and the mode of each position, and the bits of each number.
        positions: dict[int, str] = {}
        numbers: dict[int, str] = {}

        # A plain float16 is stored from its value before rounding, which spares a conversion there and back.
        plain, unrounded = plain_steps(expression, terms), set[int]()

        def fetched(index: int, quad: str) -> str:
            fetched_dtypes.append(dtype := expression.steps[index].dtype)
            member = quad_name(len(fetch), dtype)
            fetch.append(f"    loads.{member} = {quad};")
            return operations.from_bits(dtype, f"lane_of(loads.{member}, lane)", is_plain=index in plain)

        for index, step in enumerate(expression.steps):
            self._use(step.dtype)
            is_plain, is_computed = index in plain, False
            if isinstance(step, plan.Apply):
                if step.op in operations.RANDOM:
                    self.include("random.glsl")
                if step.op == "philox" and step.args[0] in positions and numbers.keys() >= set(step.args[1:]):
                    access, key, draw = positions[step.args[0]], numbers[step.args[1]], numbers[step.args[2]]
                    quad = f"philox_quad({access}, {key}, {draw})"
                    value = fetched(index, quad)
                elif inverts and (step.op, step.dtype) == ("divide", "float32") and step.args[1] in numbers:
                    divisor = operations.from_bits(step.dtype, numbers[step.args[1]])
                    inverses.append(f"float {name}_inverse{index} = 1.0 / {divisor};")
                    value = f"divide_by_f32(v{step.args[0]}, v{step.args[1]}, {name}_inverse{index})"
                else:
                    value = self._apply(step, expression.steps, is_plain)
                    is_computed = operations.is_left_unrounded(step.op)
            elif isinstance(step, plan.Load | plan.Position):
                addresses, mode = reach(Access(step.offset, restride(step.strides)))
                if isinstance(step, plan.Load):
                    quad = f"{self.reader(step.operand)}({addresses}, {mode})"
                else:
                    positions[index] = f"{addresses}, {mode}"
                    quad = f"Quad({addresses}.x + LANES, uvec4(0u))"
                    quad = f"{mode} == VECTOR ? {quad} : Quad({addresses}, uvec4(0u))"
                value = fetched(index, quad)
            elif isinstance(step, plan.Result):
                held = result_dtypes[step.index]
                bits = ", ".join(f"lane_of(results[{each}], lane)" for each in places[step.index])
                value = operations.from_bits(
                    held, f"uvec4({bits})" if operations.is_wide(held) else bits, is_plain=is_plain
                )
                if is_computed := held != step.dtype:
                    steps.append(f"    {operations.TYPES[held]} wide{index} = {value};")
                    value = operations.apply(ops.CAST, step.dtype, [(f"wide{index}", held)], is_plain=is_plain)
            else:
                numbers[index] = self.number_bits(step)
                value = operations.from_bits(step.dtype, numbers[index], is_plain=is_plain)
            if is_plain and is_computed:
                steps.append(f"    precise float unrounded{index} = {value};")
                unrounded.add(index)
                value = f"plainly_round_f16(unrounded{index})"
            kind = operations.TYPES[step.dtype]
            steps.append(f"    {'precise ' * (ROWS[step.dtype].kind in 'fc')}{kind} v{index} = {value};")
        for number, (index, dtype) in enumerate(zip(expression.outputs, expression.dtypes, strict=True)):
            value = f"unrounded{index}" if index in unrounded else f"v{index}"
            bits = operations.to_bits(dtype, value, is_plain=index in plain)
            steps.append(f"    set_lane(values.{quad_name(number, dtype)}, lane, {bits});")
        for number, target in enumerate(targets, len(expression.outputs) - len(targets)):
            where = ", ".join(reach(Access(target.access.offset, restride(target.access.strides))))
            held_in = quad_name(number, expression.dtypes[number])
            store.append(f"    write4_{self._names[target.slot]}({where}, values.{held_in}, {target.lanes});")
        return vkfuse_shaders.source(
            "expression.glsl",
            hurries=int(hurries),
            unrolling="dont_unroll" if is_rolled else "unroll",
            inverses="\n".join(inverses),
            name=name,
            place=place,
            lanes=lanes,
            loads=max(1, len(fetch)),
            outputs=len(expression.outputs),
            wide_loads=_wide_members(fetched_dtypes),
            wide_outputs=_wide_members(expression.dtypes),
            results=max(1, sum(map(len, places))),
            fetch="\n".join(fetch),
            steps="\n".join(steps),
            store="\n".join(store),
        )

    def dispatch(
        self,
        text: str,
        constants: Sequence[int],
        words: bytes,
        groups: int,
        work: float,
        *,
        threads: int | None = None,
        scratch: Sequence[int | None] = (),
        holds_parameters: bool = False,
        own_words: int = OWN_WORDS,
    ) -> None:
        """Adds a dispatch of the kernel whose own part is `text`, after the libraries and the arrays.

        `scratch` are slots that `text` binds itself, after the arrays. The first output stands in for any that is None.
        If it `holds_parameters`, it reads them once as it starts and keeps them in registers.
        """
        machine, bindings = self._program.machine, self.binding_count + len(scratch)
        if bindings >= machine.limits.bindings:
            raise Declined(f"it needs {bindings + 1} bindings, and the device has {machine.limits.bindings}")
        libraries = [vkfuse_shaders.source("integers.glsl"), vkfuse_shaders.source("casts.glsl")]
        libraries += ["#define HAS_CLOSE_EXP2"] * machine.cores.has_close_exp2
        libraries += _maths("float32", "maths.glsl", machine)
        libraries += _maths("float64", "maths64.glsl", machine) if "float64" in self.features else []
        indexing = vkfuse_shaders.source(
            "indexing.glsl",
            bindings=bindings,
            numbers=len(self._numbers),
            number_words=self._number_nbytes // 4,
            own_words=own_words,
            holds=int(holds_parameters),
            held_accesses=len(self.accesses),
        )
        parts = [prelude(sorted(self.features)), *libraries, indexing, *self._arrays]
        parts += [*self._included, text]
        values = (threads or machine.threads, machine.has_fused_fma, *constants)
        is_cooperative = "cooperative_matrix" in self.features
        kernel = machine.compiler.kernel("\n".join(parts), bindings + 1, tuple(map(int, values)), is_cooperative)
        writes = (*self._writes, *((self._writes[0][0] if slot is None else slot, 0) for slot in scratch))
        numbers, nbytes = tuple(self._numbers), self._number_nbytes
        self._program.add(Dispatch(kernel, self._reads, writes, numbers, words, groups, work, number_nbytes=nbytes))


class Real(NamedTuple):
    """GLSL's words for a floating dtype that kernels compute in, and the suffix of its functions."""

    real: str
    real4: str
    f: str
    # The complex dtype with such parts, and the suffix of its functions.
    real2: str
    c: str
    # That of a literal.
    suffix: str

    def source(self, name: str, **holes: object) -> str:
        return vkfuse_shaders.source(name, is_double=int(self.real == "double"), **self._asdict(), **holes)


REALS: dict[DTypeName, Real] = {
    "float32": Real("float", "vec4", "f32", "vec2", "c64", ""),
    "float64": Real("double", "dvec4", "f64", "dvec2", "c128", "lf"),
}


def _maths(dtype: DTypeName, library: str, machine: Machine) -> list[str]:
    source = functools.partial(REALS[dtype].source, flushes=int(dtype in machine.flushed))
    return [source("arithmetic.glsl"), vkfuse_shaders.source(library), source("subnormals.glsl")]


def loads_of(*expressions: plan.Expression) -> list[tuple[int, DTypeName]]:
    steps = (step.table if isinstance(step, plan.Lookup) else step for each in expressions for step in each.steps)
    return [(step.operand, step.dtype) for step in steps if isinstance(step, plan.Load)]


def dense_targets(slots: Sequence[int], shape: Shape) -> list[Target]:
    return [Target(slot, Access(0, layout.dense(shape).strides)) for slot in slots]
