"""What a call reads. Code that is followed shows that itself; any other is taken to read all that it is given."""

import abc
import functools
import importlib
import inspect
import itertools
import logging
import math
import operator
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from vkfuse._array import Array
from vkfuse._core.sizes import Size
from vkfuse._jit.reads import attributes, hazards, objects
from vkfuse._jit.reads.attributes import UNKNOWN
from vkfuse._jit.reads.modules import FOLLOWED, Role, role_of, role_of_class
from vkfuse._jit.reads.objects import CONTAINERS, MAPPINGS, MISSING, NAMESPACES, is_a, is_plain, of_class
from vkfuse._jit.reads.places import NO_SOURCES, Source, Sources
from vkfuse._jit.reads.record import Record, normal_key
from vkfuse._jit.reads.stand_ins import StandIns


class Value(NamedTuple):
    """An entry of the shadow stack."""

    value: Any = UNKNOWN
    sources: Sources = NO_SOURCES


@dataclass
class Step:
    """An instruction that has begun."""

    result: Value = field(default_factory=Value)
    # The function that it calls, and the sources of each parameter.
    function: Any = None
    parameters: dict[str, Sources] = field(default_factory=dict)
    gives_result: bool = True
    is_quiet: bool = False
    # The arguments of an unknown callee, until it turns out to be written in Python.
    unless_python: Sequence[Value] = ()
    # The attribute that it reads of an unknown object.
    asks_unknown_for: str | None = None
    # Gives the result once the instruction is over, unless it raised.
    finish: Callable[[], Value] | None = None

    def calls(self, frame: FrameType) -> bool:
        return self.function is not None and self.function.__code__ is frame.f_code


# These change nothing that they are given, and look into no object but a container, unless by a callable that they get.
_PURE = frozenset(map(id, (
    bool, float, complex, round, abs, divmod, tuple, list, dict, set, frozenset, id, hash, sum,
    zip, enumerate, reversed, range, iter, next, any, all, callable, issubclass, slice, min, max, sorted, map, filter,
    functools.partial, functools.reduce, itertools.chain, itertools.pairwise, itertools.product, itertools.zip_longest,
)))  # fmt: skip
# The usual ones of those that would pin a symbol.
_CONVERTING = frozenset(map(id, (range, int, float, str, repr, format, print, hash, math.sqrt, math.log)))
# More are bundled into one, or a long loop would take quadratic time.
_MAX_SOURCES = 32
_GETTERS = operator.attrgetter, operator.methodcaller
_GROWING = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "clear"})
_READING = frozenset({"items", "keys", "values", "copy", "count", "index", "get"})
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LOG_LEVELS = "isEnabledFor", "getEffectiveLevel"
_FIELD_ATTRIBUTE = re.compile(r"\{[^{}:]*\.")
_CACHED = type(functools.cache(len))


def sources_of(operands: Iterable[Value]) -> Sources:
    return NO_SOURCES.union(*[each.sources for each in operands])


def is_key(container: Any, key: Any) -> bool:
    if is_a(container, MAPPINGS):
        return type(key) is not slice and _is_constant(key)
    return type(key) is int and is_a(container, (list, tuple, deque))


class Calls:
    def __init__(self, record: Record, stand_ins: StandIns) -> None:
        self.record = record
        self.stand_ins = stand_ins

    def passed(self, operand: Value) -> Sources:
        """Its sources without its own place, which would tie the trace to this very object."""
        place = self.record.place_of(operand.value)
        return operand.sources if place is None else operand.sources - {place}

    def consumed(self, operands: Iterable[Value], *, deeply: bool = False) -> Sources:
        found = NO_SOURCES
        for value, sources in operands:
            found |= sources | self.record.handed_on(value)
            if deeply and value is not UNKNOWN:
                found |= self.record.opened(value, deeply=True)
        return found if len(found) <= _MAX_SOURCES else frozenset({Source(found)})

    def derived(self, operands: Sequence[Value], *, deeply: bool = False) -> Step:
        """A SimpleNamespace is compared and shown by code that is not followed."""
        deeply = deeply or any(is_a(each.value, SimpleNamespace) for each in operands)
        return Step(Value(UNKNOWN, self.consumed(operands, deeply=deeply)))

    def worked_out(self, function: Callable[..., Any], operands: Sequence[Value], *, deeply: bool = False) -> Step:
        """`derived`, with its value if this is arithmetic on names and indices."""
        step, values = self.derived(operands, deeply=deeply), tuple(each.value for each in operands)
        if _is_text_or_index(values):
            step.finish = lambda: Value(function(*values), step.result.sources)
        return step

    def used(self, operands: Iterable[Value], *, deeply: bool = False) -> Step:
        self.record.use(self.consumed(operands, deeply=deeply))
        return Step()

    def _by_method(self, owner: Value, name: str, *others: Value) -> Step | None:
        """The call of a special method, if it is written in Python."""
        if owner.value is UNKNOWN or type(of_class(type(owner.value), name)) is not FunctionType:
            return None
        method, sources, _ = attributes.inherited(self.record, type(owner.value), name, None)
        return self.call(Value(method, sources), [owner, *others])

    def attribute(self, owner: Value, name: str) -> Step:
        value, sources, getter = attributes.read(self.record, owner.value, name)
        sources |= self.passed(owner)
        if getter is None:
            return Step(Value(value, sources), asks_unknown_for=name if owner.value is UNKNOWN else None)
        step = self.call(Value(getter), [])
        step.result = Value(UNKNOWN, step.result.sources | sources)
        return step

    def module(self, name: Value) -> Value:
        value, sources = self.record.item(self.record.root(sys.modules), name.value)
        return Value(UNKNOWN if value is MISSING else value, sources | name.sources)

    def presence(self, name: str) -> Sources:
        """Whether an unknown object has this attribute."""
        return attributes.of_any(self.record, name, even_if_absent=True)

    def set_attribute(self, owner: Value, name: Value, new: Value, *, is_raw: bool = False) -> Step:
        if not is_raw and (step := self._by_method(owner, "__setattr__", name, new)):
            return step
        if owner.value is UNKNOWN or type(name.value) is not str:
            self.record.change_unseen()
            self.record.use(self.consumed([owner], deeply=True))
            return self.used([name, new])
        if (setter := attributes.setter(owner.value, name.value)) is not None:
            return self.call(Value(setter, self.passed(owner) | name.sources), [new])
        attributes.write(self.record, owner.value, name.value, self.passed(owner) | self.consumed([name, new]))
        return Step()

    def item(self, owner: Value, key: Value) -> Step:
        container, place = owner.value, self.record.place_of(owner.value)
        if (step := self._by_method(owner, "__getitem__", key)) is not None:
            return step
        has_numbers = type(container) is np.ndarray and not container.dtype.hasobject
        if has_numbers and place is not None and is_plain(key.value):

            def part() -> Value:
                found = self.record.read(container[key.value], "{0}[{1}]", place, key.value)
                return Value(UNKNOWN, sources_of([owner, key]) | {found} | self.record.opened(found.value))

            return Step(Value(UNKNOWN, sources_of([owner, key])), finish=part)
        if not is_key(container, key.value):
            return self.derived([owner, key])
        if objects.item(container, key.value) is MISSING and hasattr(type(container), "__missing__"):
            if (step := self._by_method(owner, "__missing__", key)) is None:
                return Step(finish=lambda: self._filled(self._entry(owner, key)))
            step.result = Value(UNKNOWN, self._entry(owner, key).sources)
            return step
        return Step(self._entry(owner, key))

    def _entry(self, owner: Value, key: Value, default: Value | None = None) -> Value:
        if (place := self.record.place_of(owner.value)) is None:
            value, sources = objects.item(owner.value, key.value), NO_SOURCES
        else:
            value, sources = self.record.item(place, key.value)
        found = (default or Value()) if value is MISSING else Value(value)
        return Value(found.value, sources | sources_of([owner, key, found]))

    def _filled(self, entry: Value) -> Value:
        """An entry that the function has just made. Only the next trace finds the arrays in it outside."""
        is_fixed = is_plain(entry.value) or is_a(entry.value, np.ndarray)
        return entry if is_fixed else Value(entry.value, entry.sources | self.record.unrepeatable())

    def set_item(self, owner: Value, key: Value, new: Value) -> Step:
        if (step := self._by_method(owner, "__setitem__", key, new)) is not None:
            return step
        if self.record.place_of(owner.value) is None or not is_key(owner.value, key.value):
            return self.change(owner, [key, new])
        self.record.store(owner.value, normal_key(owner.value, key.value), owner.sources | self.consumed([key, new]))
        return Step()

    def change(self, owner: Value, operands: Sequence[Value]) -> Step:
        place = self.record.place_of(owner.value)
        if place is None or not is_a(owner.value, CONTAINERS):
            return self.used([owner, *operands])
        self.record.change(place, owner.sources | self.consumed(operands))
        return Step()

    def length(self, operand: Value) -> Step:
        """Also for the truth of a value."""
        place, kind = self.record.place_of(operand.value), type(operand.value)
        if place is None or not issubclass(kind, CONTAINERS) or type(of_class(kind, "__len__")) is FunctionType:
            return Step(Value(UNKNOWN, self.consumed([operand])))
        return Step(Value(UNKNOWN, operand.sources | self.record.length(place) | {self.record.all_stored(place.value)}))

    def call(
        self, callee: Value, args: list[Value], keywords: dict[str, Value] | None = None, frame: FrameType | None = None
    ) -> Step:
        function, kind, keywords = callee.value, type(callee.value), keywords or {}
        operands = [*args, *keywords.values()]
        if function is UNKNOWN:
            self.used([callee, *operands])
            return Step(unless_python=operands)
        if not operands and _is_question(function):
            return Step(finish=lambda: self._answer(callee, []), is_quiet=True)
        if kind is MethodType and is_a(function.__self__, logging.Logger) and function.__name__ in _LOG_LEVELS:
            return Step(finish=lambda: self._answer(callee, operands), is_quiet=True)
        if kind is MethodType and not (objects.is_compiled(function.__func__) or hazards.only_writes(function, [])):
            return self.call(Value(function.__func__, callee.sources), [Value(function.__self__), *args], keywords)
        if kind is functools.partial:
            bound = {name: Value(each) for name, each in function.keywords.items()}
            return self.call(
                Value(function.func, callee.sources), [*map(Value, function.args), *args], bound | keywords
            )
        if kind is FunctionType:
            return self._call_function(callee, args, keywords)
        if type(of_class(kind, "__call__")) is FunctionType:
            method, sources, _ = attributes.inherited(self.record, kind, "__call__", None)
            return self.call(Value(method, sources | self.passed(callee)), [callee, *args], keywords)
        if issubclass(kind, type) and type(of_class(function, "__init__")) is FunctionType:
            method, sources, _ = attributes.inherited(self.record, function, "__init__", None)
            step = self.call(Value(method, sources | self.consumed([callee])), [Value(), *args], keywords)
            if of_class(function, "__new__") is not of_class(object, "__new__"):
                self.record.use(self.consumed(operands, deeply=not objects.is_written_in_python(function)))
            step.gives_result = False
            return step
        step = self._call_builtin(callee, args, operands, frame)
        if not step.is_quiet:
            self.record.use(callee.sources if _receiver(function) is None else ())
        return step

    def _call_function(self, callee: Value, args: list[Value], keywords: dict[str, Value]) -> Step:
        function, code, operands = callee.value, callee.value.__code__, [*args, *keywords.values()]
        role = role_of(function.__globals__)
        if function is importlib.import_module and args and type(args[0].value) is str:
            return Step(finish=lambda: self.module(args[0]), is_quiet=True)
        if role is Role.QUIET:
            return Step(Value(UNKNOWN, callee.sources | self.consumed(operands)), is_quiet=True)
        self.record.use(callee.sources)
        if function is np.isscalar and args:
            return Step(Value(UNKNOWN, args[0].sources | self.stand_ins.asked_type(args[0].value, _is_scalar_type)))
        if role is Role.EXTERNAL:
            self.record.change_unseen()
        if role not in FOLLOWED:
            return self.used(operands, deeply=role is not Role.VKFUSE)
        if self.record.place_of(function) is None and not self.record.is_made(code):
            self.record.use([self.record.weak_root(function)])
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = dict(zip(names[: code.co_argcount], args, strict=False))
        named = {name: each for name, each in keywords.items() if name in names[code.co_posonlyargcount :]}
        self.used([*args[len(given) :], *(each for name, each in keywords.items() if name not in named)])
        parameters = {name: self.passed(each) for name, each in (given | named).items()}
        if code.co_flags & _RUNS_LATER:
            self.record.use(NO_SOURCES.union(*parameters.values()))
            return Step()
        return Step(function=function, parameters=parameters)

    def _call_builtin(self, callee: Value, args: list[Value], operands: list[Value], frame: FrameType | None) -> Step:
        function, record, values = callee.value, self.record, [each.value for each in operands]
        if id(function) in _CONVERTING:
            record.converted.update(_integers_in(tuple(values)))
        elif function is len and values and type(values[0]) is Array:
            record.converted.update(_integers_in(values[0].shape[:1]))
        if hazards.only_writes(function, values):
            buffers = [each for each in (_receiver(function), *values) if hazards.is_in_memory(each)]
            return Step(is_quiet=True) if all(map(record.place_of, buffers)) else self.used(operands, deeply=True)
        if hazards.discards_entropy(function, values):
            self.used(operands)
            return Step(is_quiet=True)
        if (generator := hazards.default_generator_of(function)) is not None:
            record.handed_on(record.read(generator, "{0}", generator).value)
        if (refusal := hazards.drawn_by(function, values)) is not None:
            record.use(record.unrepeatable(refusal))
            return Step()
        if (refusal := hazards.read_by(function, values)) is not None:
            is_blamed = frame is None or role_of(frame.f_globals) is Role.USER
            return Step(Value(UNKNOWN, record.unrepeatable(refusal if is_blamed else None)))
        if hazards.is_external(function):
            step = self.derived([Value(_receiver(function), callee.sources), *operands])
            step.result = Value(UNKNOWN, step.result.sources | record.unrepeatable())
            return step
        is_positional = len(args) == len(operands)
        if is_positional and (answer := self._introspection(function, args, frame)) is not None:
            return answer
        if any(map(_gets_attributes, (function, *values))) and not all(map(self._is_in_sight, values)):
            record.look_inside_loose()
        if any(function is each for each in (str, repr, format, int)):
            return self.worked_out(function, operands) if is_positional else self.derived(operands)
        if id(function) in _PURE:
            return Step(Value(UNKNOWN, self.consumed(operands, deeply=any(map(_looks_inside, values)))))
        if any(function is each for each in _GETTERS) and is_positional and all(map(is_plain, values)):
            return Step(finish=lambda: Value(function(*values), sources_of(operands)))
        place = record.place_of(function)
        if type(function) is _CACHED and place and is_positional and all(map(_is_constant, values)):
            self.used(operands)
            misses = function.cache_info().misses

            def cached() -> Value:
                entry = self._asked_again(callee, operands)
                return entry if function.cache_info().misses == misses else self._filled(entry)

            return Step(finish=cached)
        if type(receiver := _receiver(function)) is str and is_positional and _is_text_or_index(tuple(values)):
            return self.worked_out(getattr(str, function.__name__), [Value(receiver, callee.sources), *operands])
        if receiver is not None:
            return self._call_method(Value(receiver, callee.sources), function.__name__, operands)
        is_numpys = role_of_class(function if is_a(function, type) else type(function)) is Role.NUMPY
        if not is_numpys:  # a serialiser, say
            if any(is_a(each, (list, dict, set, deque)) and record.place_of(each) for each in values):
                record.change_unseen()
            unknown = sources_of(each for each in operands if each.value is UNKNOWN)
            self.used(map(Value, record.origins(unknown)), deeply=True)
        self.used([] if is_numpys and hasattr(function, "__qualname__") else [callee], deeply=True)
        return self.used(operands, deeply=True)

    def _is_in_sight(self, value: Any) -> bool:
        """Whether the objects that `value` is or gives can be found from here, unlike those of a generator."""
        return is_plain(value) or is_a(value, CONTAINERS) or callable(value) or self.record.place_of(value) is not None

    def _asked_again(self, callee: Value, args: list[Value]) -> Value:
        """For a function that has no effects: each call puts the same question to it."""
        function, *values = [each.value for each in (callee, *args)]
        operands = [self.record.place_of(each) or each for each in (function, *values)]
        fields = ", ".join(f"{{{number + 1}}}" for number in range(len(args)))
        found = self.record.read(function(*values), f"{{0}}({fields})", *operands)
        return Value(found.value, sources_of(args) | callee.sources | {found})

    def _answer(self, callee: Value, args: list[Value]) -> Value:
        """`_asked_again`, where the function itself may have got another, equal object."""
        if any(each.value is UNKNOWN for each in args):
            return Value(UNKNOWN, self.record.unrepeatable())
        value, sources = self._asked_again(callee, args)
        return Value(value, sources | self.record.opened(value))

    def _call_method(self, receiver: Value, name: str, operands: list[Value]) -> Step:
        owner = receiver.value
        if name in ("__getattribute__", "__setattr__") and len(operands) == 1 + (name == "__setattr__"):
            return self._raw_access(receiver, operands)
        if is_plain(owner):
            return self.derived([receiver, *operands], deeply=name.startswith("format"))
        if is_a(owner, ContextVar) and (place := self.record.place_of(owner)) is not None:
            value = objects.in_context(owner)
            sources = self.record.stored(owner, None) or {self.record.read(value, "in_context({0})", place)}
            sources = self.consumed(operands).union(receiver.sources, sources)
            if name == "get":
                return Step(Value(UNKNOWN if value is MISSING else value, sources))
            self.record.store(owner, None, sources)
            return Step()
        is_seen = is_a(owner, CONTAINERS) and name in _GROWING | _READING
        if not (is_seen or is_a(owner, (np.ndarray, np.ufunc))) and self.record.place_of(owner) is not None:
            self.record.change_unseen()
        if not is_a(owner, CONTAINERS):
            if name in ("seed", "manual_seed") and operands and operands[0].value is not None:
                self.record.reseeded(owner)
            return self.used([receiver, *operands], deeply=True)
        if name in _GROWING:
            return self.change(receiver, operands)
        if is_a(owner, MAPPINGS) and 0 < len(operands) < 3 and is_key(owner, operands[0].value):
            key, default = [*operands, Value(None)][:2]
            if name == "get":
                return Step(self._entry(receiver, key, default))
            if name == "setdefault":
                key = key._replace(sources=self.consumed(operands))
                if objects.item(owner, key.value) is MISSING and self.record.place_of(owner) is not None:
                    return Step(finish=lambda: self._filled(self._entry(receiver, key)), is_quiet=True)
                return Step(finish=lambda: self._entry(receiver, key), is_quiet=True)
        if name in _READING:
            return self.derived([receiver, *operands])
        return self.used([receiver, *operands], deeply=any(_looks_inside(each.value) for each in operands))

    def _raw_access(self, owner: Value, operands: list[Value]) -> Step:
        """`object.__setattr__` or `object.__getattribute__`, as a class's own method calls them."""
        if len(operands) == 2:
            return self.set_attribute(owner, *operands, is_raw=True)
        return self._named_attribute(owner, operands[0])

    def _named_attribute(self, owner: Value, name: Value, *defaults: Value) -> Step:
        if type(name.value) is not str:
            found = self.attribute(owner, "__dict__").result
            self.record.use(attributes.all_shared(self.record, owner.value))
            if owner.value is UNKNOWN:
                self.record.look_inside_loose()
            return self.used([owner, name, found, *defaults], deeply=True)
        step = self.attribute(owner, name.value)
        presence = self.presence(name.value) if owner.value is UNKNOWN else NO_SOURCES
        step.result = Value(step.result.value, step.result.sources | presence | self.consumed([name, *defaults]))
        return step

    def _introspection(self, function: Any, args: list[Value], frame: FrameType | None) -> Step | None:
        count = len(args)
        if function is len and count == 1:
            step, sized = self.length(*args), args[0].value
            if type(sized) in (list, tuple, dict) and self.record.place_of(sized) is not None:
                step.result = step.result._replace(value=len(sized))
            return step
        if function is dir and count == 1 and (self.record.place_of(args[0].value) or is_a(args[0].value, NAMESPACES)):
            return Step(finish=lambda: self._answer(Value(dir), args))
        if function is getattr and count > 1:
            return self._named_attribute(*args)
        if function is hasattr and count == 2:
            found, name = self._named_attribute(*args).result, args[1].value
            asked = self.stand_ins.asked_type(args[0].value, lambda kind: type(name) is str and hasattr(kind, name))
            return Step(Value(UNKNOWN, found.sources | asked))
        if function is setattr and count == 3:
            return self.set_attribute(*args)
        if (function is object.__setattr__ and count == 3) or (function is object.__getattribute__ and count == 2):
            return self._raw_access(args[0], args[1:])
        if function is vars and count == 1:
            return self.attribute(args[0], "__dict__")
        if function is type and count == 1:
            value = args[0].value
            sources = self.type_of(args[0]) | self.stand_ins.asked_type(value, id)
            return Step(Value(UNKNOWN if value is UNKNOWN else type(value), sources))
        if (function is operator.is_ or function is operator.is_not) and count == 2:
            return self.identity_test(*args)
        if function is isinstance and count == 2:
            sources, kinds = self.instance_test(*args), args[1].value
            if self.record.place_of(args[0].value) and is_a(kinds, abc.ABCMeta):  # a protocol asks for attributes
                sources |= self._asked_again(Value(isinstance), [Value(args[0].value), args[1]]).sources
            return Step(Value(UNKNOWN, sources), is_quiet=True)
        if function is super and count == 2 and all(each.value is not UNKNOWN for each in args):
            return Step(Value(super(args[0].value, args[1].value), args[0].sources | self.passed(args[1])))
        if function is globals and frame is not None:
            return Step(Value(frame.f_globals, frozenset({self.record.root(frame.f_globals)})))
        return None

    def type_of(self, operand: Value) -> Sources:
        if (place := self.record.place_of(operand.value)) is None:
            return operand.sources
        return self.passed(operand) | {self.record.read(type(operand.value), "type({0})", place)}

    def identity_test(self, a: Value, b: Value) -> Step:
        if a.value is None or b.value is None:
            return Step(Value(UNKNOWN, self.type_of(a) | self.type_of(b)))
        return Step(Value(UNKNOWN, a.sources | b.sources | self.stand_ins.asked_identity(a.value, b.value)))

    def instance_test(self, operand: Value, kinds: Value) -> Sources:
        def answer(kind: type) -> object:
            try:
                return issubclass(kind, kinds.value)
            except TypeError:  # as for UNKNOWN: each type may have an answer of its own
                return kind

        asked = NO_SOURCES if is_a(operand.value, Size) else self.stand_ins.asked_type(operand.value, answer)
        return self.type_of(operand) | self.consumed([kinds]) | asked


def _receiver(function: Any) -> Any:
    return hazards.describe(function)[2]


def _is_constant(value: Any) -> bool:
    return is_plain(value) or is_a(value, type)


def _is_text_or_index(value: Any) -> bool:
    return all(map(_is_text_or_index, value)) if type(value) is tuple else type(value) in (str, int)


def _integers_in(value: Any) -> list[int]:
    if type(value) is tuple:
        return [number for each in value for number in _integers_in(each)]
    return [int(value)] if type(value) is int or is_a(value, np.integer) else []


def _is_question(function: Any) -> bool:
    """Whether this is not followed and tells of global state, as `threading.get_ident` and `np.geterr` do."""
    if type(function) is FunctionType:
        return role_of(function.__globals__) is Role.NUMPY and function.__name__.startswith("get")
    if type(function) is not BuiltinFunctionType:
        return False
    module, name, receiver = hazards.describe(function)
    is_global = receiver is None and module not in ("sys", "gc")  # which would tell of the tracing itself
    return name == "__subclasses__" or (is_global and name.startswith(("get", "is_", "cpu_count")))


def _gets_attributes(function: Any) -> bool:
    if type(function) is BuiltinFunctionType and type(template := function.__self__) is str:
        return function.__name__.startswith("format") and _FIELD_ATTRIBUTE.search(template) is not None
    return is_a(function, _GETTERS) or function is getattr or function is vars


def _looks_inside(function: Any) -> bool:
    """Whether this is a callable that may read attributes unseen."""
    return is_a(function, (*_GETTERS, BuiltinFunctionType, functools.partial))


def _is_scalar_type(kind: type) -> bool:
    return issubclass(kind, float | bool | np.generic)
