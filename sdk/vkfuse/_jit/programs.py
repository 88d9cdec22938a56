"""The results of a traced function as one plan, and the recipes that make each later call's results from it."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from vkfuse._array import Array, mutable, view_of, wrap
from vkfuse._client.read_ahead import Habit
from vkfuse._core import replays, runs, views
from vkfuse._core.array_base import Source
from vkfuse._core.replays import Replay
from vkfuse._core.runs import settle, stored
from vkfuse._core.sizes import Size, as_index
from vkfuse._core.tracing import Tracer
from vkfuse._core.trees import flatten, leaves_of, unflatten
from vkfuse._jit import hoisting
from vkfuse._jit.captures import as_memory
from vkfuse._jit.reads.objects import is_compared_by_value, is_plain
from vkfuse._jit.reads.places import Found, Place
from vkfuse._jit.reads.record import Record
from vkfuse._jit.signatures import ESCAPED
from vkfuse._traced_numbers import LiveNumber
from vkfuse.random import Generator
from vkfuse_plan import graph, ops
from vkfuse_plan.errors import TracingError
from vkfuse_plan.fusion import skeletons
from vkfuse_plan.fusion.traces import Key, Rows, trace
from vkfuse_plan.graph import Node, Unknown


class Match(Struct):
    """What a trace needs to replay a call."""

    values: list[Any]
    found: Found


# Makes a leaf of the result from a call's match and the arrays that its plan made.
Recipe: TypeAlias = Callable[[Match, list[Array]], Any]


class _Plan(NamedTuple):
    replay: Callable[[Sequence[Any]], Replay]
    # For each of the plan's arrays: the number of a call's value, or what it always is.
    inputs: list[int | Node]
    # Its scalars, with gaps for the live ones. Each of those has its place, its type and the number of a call's value.
    fixed_scalars: list[Any]
    live_scalars: list[tuple[int, Callable[[Any], np.generic], int]]

    def run(self, values: Sequence[Any], take: Callable[[list[Node]], None] | None = None) -> list[Node]:
        if not (replay := self.replay(values)).types:
            return []
        inputs: list[Any] = [values[each].node if type(each) is int else each for each in self.inputs]
        scalars = self.fixed_scalars.copy()
        for place, kind, number in self.live_scalars:
            scalars[place] = kind(values[number])
        return replays.replay(replay, inputs, scalars, take)


class Program(NamedTuple):
    plan: _Plan
    # Each makes an array from a call's values and the plan's outputs.
    bases: list[Callable[[list[Any], list[Node]], Array]]
    results: list[Recipe]

    def run(self, values: list[Any], write: Callable[[list[Array]], None] | None = None) -> list[Array]:
        """The new values of the arguments that are written to, and then the memory of the results.

        `write` gets them first, and the plan may overwrite the old values that it replaces.
        """
        if write is None:
            outputs = self.plan.run(values)
            return [make(values, outputs) for make in self.bases]
        made: list[Array] = []

        def take(outputs: list[Node]) -> None:
            made.extend([make(values, outputs) for make in self.bases])
            write(made)

        if not self.plan.run(values, take):
            take([])
        return made


class Description(NamedTuple):
    """What two traces of one function have in common if they do the same. It may have symbols in it."""

    structure: tuple[Any, ...]
    # Each scalar's type and, unless it is live, a number and the function that makes its value of that.
    scalars: tuple[tuple[type, Any, Any], ...]

    def comparable(self) -> object:
        with np.errstate(all="ignore"):
            return self.structure, [make and kind(make(number)).tobytes() for kind, number, make in self.scalars]


def _own(tracer: Tracer, unknown: Unknown) -> int:
    if unknown.tracer is not tracer:
        raise TracingError(ESCAPED)
    return unknown.number


def plan_roots(results: Sequence[Node]) -> list[Node]:
    """What a plan has to compute for them."""
    return [x for x in dict.fromkeys(map(stored, results)) if x.size and (x.op != ops.INPUT or _is_scalar(x))]


def split(tracer: Tracer, roots: list[Node]) -> tuple[Key, list[int | Node], list[tuple[Any, int | None]]]:
    """A graph's key, inputs and scalars. A live input is its number, and a live scalar its type and number."""
    traced = trace(roots, fused=runs.is_fused())
    rows, numbers, fused = traced.key
    inputs, scalars, fixed_rows = list[int | Node](), list[tuple[Any, int | None]](), list(rows)
    for index, node in enumerate(traced.nodes):
        if node.op == ops.CONSTANT:
            scalars.append((node.attr, None))
        elif type(node.attr) is Unknown and _is_scalar(node):
            fixed_rows[index] = (ops.CONSTANT, *fixed_rows[index][1:])
            scalars.append((node.dtype.type, _own(tracer, node.attr)))
        elif node.op == ops.INPUT:
            inputs.append(_own(tracer, node.attr) if type(node.attr) is Unknown else node)
    return (Rows.of(fixed_rows), numbers, fused), inputs, scalars


def described_scalars(tracer: Tracer, scalars: Sequence[tuple[Any, int | None]]) -> tuple[tuple[type, Any, Any], ...]:
    formulas = tracer.formulas
    return tuple([(type(x), x, type(x)) if at is None else (x, *formulas.get(at, (None, None))) for x, at in scalars])


class Compiler:
    """`live` has the stand-ins of arguments and captured arrays, by their number. The program holds none of them."""

    def __init__(self, tracer: Tracer, record: Record, live: dict[int, Array], results: list[Any]) -> None:
        self._tracer, self._record, self._live, self._results = tracer, record, live, results
        self._live_at = {id(_memory(each)): number for number, each in live.items()}
        self._families: dict[int, set[int]] = {}
        for each in (*live.values(), *(x for x in results if type(x) is Array)):
            self._families.setdefault(id(views.memory_of(each)), set()).add(id(_memory(each)))
        self._bases: list[Array] = []
        self._base_at: dict[int, int] = {}
        # The places of the results that the function found outside.
        self.returned: list[Place] = []

    def program(self, written: list[Array]) -> Program:
        self._bases += written
        self._add_bases()
        nodes = [each.node for each in self._bases]
        sized = set() if self._tracer.sizes is None else hoisting.sized(nodes)
        hoisting.evaluate_fixed(nodes, sized)
        with hoisting.as_inputs(self._tracer, self._derive(hoisting.of_captured_alone(nodes, sized))):
            roots = plan_roots(nodes)
            places = {root: place for place, root in enumerate(roots)}
            bases = [self._base_recipe(each, places.get(stored(each.node))) for each in self._bases]
            plan = self._plan(roots)
        return Program(plan, bases, list(map(self._recipe, self._results)))

    def _derive(self, nodes: list[Node]) -> dict[Node, int]:
        """Makes values of each call from nodes that need only captured arrays, and gives their numbers."""
        if not nodes:
            return {}
        plan = self._plan(nodes)
        sources = [each for each in plan.inputs if isinstance(each, int)]
        places = itertools.count()
        plan = plan._replace(inputs=[next(places) if isinstance(each, int) else each for each in plan.inputs])
        derived = self._tracer.step(hoisting.Derived(plan.run), *sources)
        return {node: self._tracer.step(operator.itemgetter(place), derived) for place, node in enumerate(nodes)}

    def _source_of(self, x: Array) -> Source | None:
        """A view such as `x[y.argmax()]` is picked in each call, if the caller can get hold of more of that memory."""
        is_shared = x.alias is not None and len(self._families.get(id(views.memory_of(x)), ())) > 1
        return views.alias_of(x).family.source if is_shared else None

    def _add_bases(self) -> None:
        """Results that share memory do so in every call: only their base is computed, and they are views of it."""
        sharing: dict[int, dict[int, Array]] = {}
        arrays = [each for each in self._results if type(each) is Array]
        for each in arrays:
            if (source := self._source_of(each)) is not None:
                arrays += [part for part in leaves_of((source.parent, source.key)) if type(part) is Array]
            elif id(_memory(each)) not in self._live_at:
                sharing.setdefault(id(_memory(each)), {})[id(each)] = each
        for memory, (first, *others) in zip(sharing, map(dict.values, sharing.values()), strict=True):
            self._base_at[memory] = len(self._bases)
            self._bases.append(mutable(wrap(views.memory_node(views.alias_of(first).family))) if others else first)

    def _plan(self, roots: list[Node]) -> _Plan:
        key, inputs, scalars = split(self._tracer, roots)
        fixed = [each if number is None else None for each, number in scalars]
        live = [(place, each, number) for place, (each, number) in enumerate(scalars) if number is not None]
        traced = skeletons.split(key), tuple([(root.shape, root.dtype) for root in roots])
        return _Plan(self._tracer.for_each_call(traced, functools.partial(_replay_of, Habit())), inputs, fixed, live)

    def description(self, written: list[Array], besides: object) -> Description:
        """Before `program`, which evaluates some of the graph."""
        arrays = [*written, *(each for each in self._results if type(each) is Array)]
        key, inputs, scalars = split(self._tracer, [each.node for each in arrays])
        memories = {id(_memory(each)): number for number, each in (*enumerate(arrays), *self._live.items())}
        placed = [(memories[id(_memory(x))], x.alias and x.alias[1:], x.is_scalar, x.element_strides) for x in arrays]
        others = [
            (x.__class__, as_index(x) if isinstance(x, int | np.integer) else repr(x) if is_plain(x) else None)
            for x in self._results
            if not issubclass(type(x), Array)
        ]
        sources = tuple([each if type(each) is int else None for each in inputs])
        structure = key, sources, tuple(placed), tuple(others), besides
        return Description(structure, described_scalars(self._tracer, scalars))

    def _recipe(self, result: Any) -> Recipe:
        if type(result) is not Array:
            return self._other_recipe(result)
        if (source := self._source_of(result)) is not None:
            outline = flatten((source.parent, source.key), leaves := list[Any]())
            parts = [self._recipe(x) if type(x) is Array else self._always(x) for x in leaves]
            from_picked = self._view_recipe(result, None)

            def pick(match: Match, made: list[Array]) -> Array:
                parent, key = unflatten(outline, (part(match, made) for part in parts))
                return from_picked(match, parent[key])

            return pick
        if (number := self._live_at.get(memory := id(_memory(result)))) is not None:
            from_live = self._view_recipe(result, self._live[number])
            return lambda match, _: from_live(match, match.values[number])
        if result is (base := self._bases[place := self._base_at[memory]]):
            return lambda _, made: made[place]
        from_base = self._view_recipe(result, base)
        return lambda match, made: from_base(match, made[place])

    def _other_recipe(self, result: Any) -> Recipe:
        if isinstance(result, LiveNumber):
            number = _own(self._tracer, Unknown(result.tracer, result.number))
        elif type(result) is Generator and result in self._tracer.generators:
            number = self._tracer.generators[result]
        elif (place := self._record.place_of(result)) is not None:
            self.returned.append(place)
            index = len(self.returned) - 1
            return lambda match, _: match.found.returned[index]
        elif isinstance(result, np.ndarray):  # the caller may write to it
            fixed = self._always(result.copy())
            return lambda match, made: fixed(match, made).copy()
        else:
            if not (isinstance(result, Size) or is_plain(result) or is_compared_by_value(result) or callable(result)):
                self._record.give_up()  # each caller gets an object of its own
            return self._always(result)
        return lambda match, _: match.values[number]

    def _always(self, value: Any) -> Recipe:
        if isinstance(value, Size):
            number = self._tracer.fixed(value)
            return lambda match, _: match.values[number]
        is_of_numbers = isinstance(value, np.ndarray) and not value.dtype.hasobject
        if self._tracer.sizes and not (is_plain(value) or is_of_numbers or isinstance(value, type)):  # it may hide some
            self._tracer.sizes.pin_all()
        return lambda *_: value

    def _view_recipe(self, result: Array, base: Array | None) -> Callable[[Match, Array], Array]:
        """How to get `result` from what a call has in the place of `base`, which is all of its memory."""
        if result is base:
            return lambda _, x: x
        alias = views.alias_of(result)
        chosen, is_writable, part = self._tracer.for_each_call(alias.layout), alias.is_writable, alias.part
        order = alias.family.order if base is None or _memory(base) is alias.family else None

        def view(match: Match, x: Array) -> Array:
            memory = as_memory(x if part is None else getattr(x, part), order)
            return view_of(memory, chosen(match.values), is_writable=is_writable)

        return view

    def _base_recipe(self, result: Array, place: int | None) -> Callable[[list[Any], list[Node]], Array]:
        """`place` is that of its node among the plan's outputs."""
        node, is_scalar, dtype, follows_numpy = (
            stored(result.node),
            result.is_scalar,
            result.dtype,
            result.follows_numpy,
        )
        placed = self._tracer.for_each_call((result.shape, result.element_strides))
        number = _own(self._tracer, node.attr) if place is None and type(node.attr) is Unknown else None
        fixed = node if place is None and number is None and node.size else None

        def make(values: list[Any], outputs: list[Node]) -> Array:
            shape, strides = placed(values)
            source = outputs[place] if place is not None else values[number].node if number is not None else fixed
            source = source or Node(ops.INPUT, (), shape, dtype)
            settle(array := wrap(source if source.shape == shape else graph.reshape(source, shape)))
            array.is_scalar, array.element_strides, array.follows_numpy = is_scalar, strides, follows_numpy
            return array

        return make


def _replay_of(habit: Habit, traced: tuple[skeletons.Split, Any]) -> Replay:
    return Replay(*traced, habit)


def _memory(x: Array) -> object:
    return x if x.alias is None else x.alias.family


def _is_scalar(node: Node) -> bool:
    return type(node.attr) is Unknown and node.attr.is_scalar
