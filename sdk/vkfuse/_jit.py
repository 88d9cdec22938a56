"""Functions that are traced once for each signature, and then replayed as one plan without building a graph."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from vkfuse import _aliases, _flush, _tape
from vkfuse._array import Array, mutable, settle, view_of, wrap
from vkfuse._client.session import Replay, fusion_switch, session, stored
from vkfuse._live_float import LiveFloat, LiveNumber
from vkfuse._signatures import ESCAPED, Attributes, live, refuse_overlap, signature, watching_draws
from vkfuse._tracing import Tracer, tracing
from vkfuse._trees import Outline, flatten, unflatten
from vkfuse.random import Generator
from vkfuse_plan import graph, history, ops
from vkfuse_plan.errors import ArrayLost, TracingError
from vkfuse_plan.graph import Node, Unknown
from vkfuse_plan.planner import Trace, trace

P = ParamSpec("P")
R = TypeVar("R")

_MAX_SIGNATURES = 128
# Graphs of at most this many nodes and without data, such as `zeros` and `arange`, cost less to compute than to read.
_FREE_NODES = 16


def _stand_in(tracer: Tracer, number: int, leaf: Any) -> Any:
    if type(leaf) is float:
        return LiveFloat(tracer, number)
    if type(leaf) is Generator:
        tracer.generators[generator := Generator(0)] = number
        return generator
    if type(leaf) is not Array:
        return leaf
    array = wrap(Node(ops.INPUT, (), leaf.shape, leaf.dtype, Unknown(tracer, number) if leaf.size else None))
    array._made_in = tracer
    return array if leaf._is_scalar else mutable(array)


def _evaluate_captured(roots: Sequence[Node]) -> None:
    """What does not depend on the arguments is computed now, and not again in every call."""
    nodes = graph.toposort(roots)
    varying, weights = _flush.unknown(nodes), dict[Node, int]()
    for node in nodes:
        if node not in varying:
            is_free = node.op in (ops.CONSTANT, ops.POSITION, ops.VIEW, ops.CAST) or node.op in ops.ARITIES
            weights[node] = min(sum(map(weights.__getitem__, node.args)), _FREE_NODES) + (1 if is_free else _FREE_NODES)
    edge = dict.fromkeys(graph.peel(x)[0] for node in nodes if node in varying for x in node.args if x not in varying)
    inputs = [node for node in nodes if node.op == ops.INPUT]
    session.evaluate([x for x in edge if weights[x] >= _FREE_NODES and history.may_store(x, inputs)])


class _CapturesVariable(Exception):
    """The function uses an array that another thread is differentiating."""


class _Traced:
    """One signature of a function."""

    def __init__(self, function: Callable[..., Any], outline: Outline, leaves: list[Any]) -> None:
        self.attributes = Attributes(leaves)
        self._tracer = tracer = Tracer(len(leaves))
        stand_ins = [_stand_in(tracer, number, leaf) for number, leaf in enumerate(leaves)]
        before = {number: each._node for number, each in enumerate(stand_ins) if type(each) is Array}
        args, kwargs = arguments = unflatten(outline, iter(stand_ins))
        token = tracing.set(tracer)
        try:
            with watching_draws(function, self.attributes):
                result = function(*args, **kwargs)
        finally:
            tracing.reset(token)
        after: list[Any] = []
        if flatten(arguments, after) != outline or any(a is not b for a, b in zip(after, stand_ins, strict=True)):
            raise TracingError("jit: the function changed a list or dict that it was given: return a new one instead")
        # Arguments that the function wrote to get their new values as further results.
        self._written = [number for number, node in before.items() if stand_ins[number]._node is not node]
        results: list[Any] = []
        self._outline = flatten(result, results)
        arguments_at = {id(_memory(each)): number for number, each in enumerate(stand_ins) if type(each) is Array}
        # Results that share memory do so in every call: only their base is computed, and they are views of it.
        sharing: dict[int, dict[int, Array]] = {}
        for each in results:
            if type(each) is Array and id(_memory(each)) not in arguments_at:
                sharing.setdefault(id(_memory(each)), {})[id(each)] = each
        bases = [stand_ins[number] for number in self._written]
        places = {}
        for memory, (first, *others) in zip(sharing, map(dict.values, sharing.values()), strict=True):
            places[memory] = len(bases)
            bases.append(mutable(wrap(_aliases.alias_of(first).family.memory)) if others else first)
        if _tape.tapes and any(_tape.is_followed(each._node) for each in bases):
            raise _CapturesVariable
        self._compile([each._node for each in bases])
        self._bases = list(map(self._base_recipe, bases))
        del self._places

        def recipe(result: Any) -> Callable[[list[Any], list[Array]], Any]:
            """How to get a leaf of the result from a call's values and its bases."""
            if type(result) is not Array:
                return self._other_recipe(result)
            memory = id(_memory(result))
            if (number := arguments_at.get(memory)) is not None:
                from_argument = _view_recipe(result, stand_ins[number])
                return lambda values, _: from_argument(values[number])
            from_base = _view_recipe(result, bases[place := places[memory]])
            return lambda _, made: from_base(made[place])

        self._results = list(map(recipe, results))

    def _own(self, unknown: Unknown) -> int:
        if unknown.tracer is not self._tracer:
            raise TracingError(ESCAPED)
        return unknown.number

    def _compile(self, results: list[Node]) -> None:
        _evaluate_captured(results)
        roots = [x for x in dict.fromkeys(map(stored, results)) if x.size and (x.op != ops.INPUT or _is_scalar(x))]
        self._places = {root: place for place, root in enumerate(roots)}
        traced = trace(roots, fused=session.is_fused())
        rows, numbers, fused = traced.key
        # For each of the plan's arrays and scalars: the number of a call's value, or what it always is.
        self._inputs: list[int | Node] = []
        self._scalars: list[tuple[Any, int | None]] = []
        fixed_rows = list(rows)
        for index, node in enumerate(traced.nodes):
            if node.op == ops.CONSTANT:
                self._scalars.append((node.attr, None))
            elif _is_scalar(node):
                fixed_rows[index] = (ops.CONSTANT, *rows[index][1:])
                self._scalars.append((node.dtype.type, self._own(node.attr)))
            elif node.op == ops.INPUT:
                self._inputs.append(self._own(node.attr) if type(node.attr) is Unknown else node)
        self._replay = Replay(Trace((tuple(fixed_rows), numbers, fused), [], [], []))

    def _other_recipe(self, result: Any) -> Callable[[list[Any], list[Array]], Any]:
        if isinstance(result, LiveNumber):
            number = self._own(result._node.attr)
        elif type(result) is Generator and result in self._tracer.generators:
            number = self._tracer.generators[result]
        elif isinstance(result, np.ndarray):  # the caller may write to it
            fixed = result.copy()
            return lambda *_: fixed.copy()
        else:
            return lambda *_: result
        return lambda values, _: values[number]

    def _base_recipe(self, result: Array) -> Callable[[list[Any], list[Node]], Array]:
        """How to get an array from a call's values and the plan's outputs."""
        node, shape, is_scalar = stored(result._node), result.shape, result._is_scalar
        place = self._places.get(node)
        argument = self._own(node.attr) if place is None and type(node.attr) is Unknown else None
        captured = node if place is None and argument is None else None
        if not node.size:
            captured = Node(ops.INPUT, (), shape, node.dtype)

        def make(values: list[Any], outputs: list[Node]) -> Array:
            source = (
                outputs[place] if place is not None else values[argument]._node if argument is not None else captured
            )
            assert source is not None
            settle(array := wrap(source if source.shape == shape else graph.reshape(source, shape)))
            return array if is_scalar else mutable(array)

        return make

    def __call__(self, given: list[Any], leaves: list[Any]) -> Any:
        if self._written:
            refuse_overlap(given, self._written)
        values = self._tracer.values(leaves)
        inputs = [values[each]._node if isinstance(each, int) else each for each in self._inputs]
        scalars = [each if number is None else each(values[number]) for each, number in self._scalars]
        outputs = session.replay(self._replay, inputs, scalars)
        made = [make(values, outputs) for make in self._bases]
        for number, array in zip(self._written, made, strict=False):
            leaves[number][...] = array
            if given[number] is not leaves[number]:
                given[number][...] = array
        return unflatten(self._outline, (make(values, made) for make in self._results))


def _memory(x: Array) -> object:
    return x if x._alias is None else x._alias.family


def _view_recipe(result: Array, base: Array) -> Callable[[Array], Array]:
    """How to get `result` from what a call has in the place of `base`, which is all of its memory."""
    if result is base:
        return lambda x: x
    _, chosen, is_writable, part = _aliases.alias_of(result)
    return lambda x: view_of(x if part is None else getattr(x, part), chosen, is_writable=is_writable)


def _is_scalar(node: Node) -> bool:
    return type(node.attr) is Unknown and node.attr.is_scalar


def _needs_graph(leaves: list[Any]) -> bool:
    """Whether a gradient may pass through a call, which a replay would cut. Captured arrays can carry one too."""
    return _tape.is_differentiating.get() or any(type(x) is Array and _tape.is_followed(x._node) for x in leaves)


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, traced once for each signature and from then on submitted with one message.

    Arrays, floats and random generators are live. Shapes, dtypes, ints, bools, strings, None and the nesting of lists,
    tuples and dicts are the signature. Whatever else the function uses is fixed when it is traced.
    """
    cache: OrderedDict[Hashable, _Traced] = OrderedDict()

    @functools.wraps(function)
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.get() is not None:
            return function(*args, **kwargs)
        given: list[Any] = []
        outline = flatten((args, kwargs), given)
        if _tape.tapes and _needs_graph(given):
            return function(*args, **kwargs)
        leaves = [leaf if type(leaf) is Array else live(leaf) for leaf in given]
        key = outline, tuple(map(signature, leaves)), fusion_switch.get()
        result: R
        if (traced := cache.pop(key, None)) is not None and traced.attributes.are_still_in(leaves):
            cache[key] = traced
            # It may hold arrays of a daemon that has gone, which tracing makes again.
            with contextlib.suppress(ArrayLost):
                result = traced(given, leaves)
                return result
        try:
            traced = cache[key] = _Traced(function, outline, leaves)
        except _CapturesVariable:
            return function(*args, **kwargs)
        if len(cache) > _MAX_SIGNATURES:
            cache.popitem(last=False)
        result = traced(given, leaves)
        return result

    return jitted
