"""The places that one run of a function has read and written."""

import functools
import io
import logging
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import BuiltinMethodType, CellType, CodeType, FrameType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np

from vkfuse._array import Array
from vkfuse._jit.reads import hazards, objects
from vkfuse._jit.reads.modules import FOLLOWED, Role, role_of, role_of_class
from vkfuse._jit.reads.objects import CONTAINERS, MAPPINGS, MISSING, NAMESPACES, is_a, is_plain
from vkfuse._jit.reads.places import (
    NO_SOURCES,
    Code,
    Found,
    Guard,
    Location,
    Place,
    Source,
    Sources,
    Unrepeatable,
    compile_guard,
    identity_test,
    needed,
)  # fmt: skip
from vkfuse.random import Generator

# The key of a store that may have changed any item of a container.
_ANYWHERE = object()

_NEVER_OPENED = FunctionType, Generator, logging.Logger, io.IOBase, CodeType, FrameType
# A longer list that the function changes is taken for a log, and is not noted beforehand.
_MAX_STACK_LENGTH = 1000
# What is read along with a callable of each type.
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__name__", "__self__"),
    MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


class Record:
    """An object is known once a place holds it. Any other was made by the function, and what it holds is not read."""

    def __init__(self, locate: Callable[[], Location]) -> None:
        self._locate = locate
        self._places: list[Place] = []
        self._known: dict[int, Place] = {}
        self._reads: dict[Hashable, Place] = {}
        self._opened: dict[tuple[int, bool], Source] = {}
        # By the id of a container, dict of attributes or cell: what the function has stored under each key.
        self._stored: dict[int, dict[Hashable, Sources]] = {}
        self._stored_in: dict[int, Source] = {}
        self._first_contents: dict[int, list[Place]] = {}
        self._opened_by: dict[Source, Any] = {}
        self._kept: list[object] = []  # so that nothing else gets their ids
        self._cells: dict[str, list[tuple[Place, int]]] = {}
        self._made: dict[int, CodeType] = {}
        # Objects that code which is not followed may have handed on, and how many have been asked for each attribute.
        self._loose: list[Any] = []
        self._asked: dict[tuple[str, bool], tuple[Source, int]] = {}
        self.is_loose_seen_inside = False
        self._generators: dict[int, tuple[object, bytes, Location]] = {}
        self._unrepeatables: list[Unrepeatable] = []
        # In their order: where the function has stored, or _ANYWHERE if that is not known, or None for a reading.
        self.effects: list[Hashable] = []
        # Integers that the function has been seen to hand to `range` and the like. This only saves tracing in vain.
        self.converted: set[int] = set()

    def place_of(self, value: object) -> Place | None:
        return self._known.get(id(value))

    def use(self, sources: Iterable[Source]) -> None:
        waiting = list(sources)
        while waiting:
            if not (source := waiting.pop()).is_used:
                source.is_used = True
                waiting += source.links

    def _link(self, source: Source, more: Iterable[Source]) -> None:
        source.links += (added := list(more))
        if source.is_used:
            self.use(added)

    def unrepeatable(self, refusal: str | None = None) -> Sources:
        self._unrepeatables.append(source := Unrepeatable(refusal, self._locate() if refusal else ()))
        self.effects.append(None)
        return frozenset({source})

    def change_unseen(self) -> None:
        """Code that is not followed may change something outside."""
        self.effects.append(_ANYWHERE)

    def may_be_cut_short(self) -> bool:
        """Whether nothing that the function does outside has to be undone by a later step, as a push is by a pop."""
        stores = list(filter(None, self.effects))
        return _ANYWHERE not in stores and len(set(stores)) == len(stores)

    def give_up(self) -> None:
        """No guard will do: the function has to be traced again for its next call."""
        self.use(self.unrepeatable())

    def read(self, value: Any, template: str, *operands: Any, is_asked_anew: bool = False) -> Place:
        """The place where the code in `template` found `value`. It does for all equal reads, unless asked anew."""
        key = template, *[repr(each) if is_plain(each) else id(each) for each in operands]
        if (place := self._reads.get(key)) is None or is_asked_anew:
            place = self._reads[key] = self._add(value, (template, *operands))
            place.is_asked_anew |= is_asked_anew
            self._learn(place)
        return place

    def argument(self, value: Any, template: str, *operands: Any) -> None:
        """Something that the function is given. It counts from the start, but its attributes only if they are read."""
        self.use(self._passed(self.read(value, template, *operands)))

    def original(self, value: Any, template: str) -> Place:
        """The place of a live argument, for which the function gets a stand-in."""
        return self._add(value, (template,))

    def _add(self, value: Any, read: Code, test: Code | None = None) -> Place:
        self._places.append(place := Place(value, read))
        place.test = test
        place.is_asked_anew = any(type(each) is Place and each.is_asked_anew for each in read)
        return place

    def _learn(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if is_plain(value):
            place.test = "{v} is {0} or same({v}, {0})", value
        elif issubclass(kind, NAMESPACES):
            place.test = "{v} is {0}", value
        elif (first := self._known.setdefault(id(value), place)) is not place:
            place.test = "{v} is {0}", first
            place.links.append(first)
        elif kind is FunctionType:
            place.test = "{v} is {0}()", weakref.ref(value)
            self._learn_function(place)
        elif kind is BuiltinMethodType and hazards.describe(value)[2] is None:
            place.test = "{v} is {0}", value
        else:
            place.test = "type({v}) is {0}", kind
            if parts := _PARTS.get(kind):
                self._learn_parts(place, parts)
            elif not issubclass(kind, (*CONTAINERS, Array, np.ndarray)):
                place.strict_test = identity_test(value)
                if issubclass(kind, hazards.hosts_generators()):
                    self._generators[id(value)] = value, hazards.state_of(value), self._locate()

    def _learn_parts(self, place: Place, names: Iterable[str]) -> None:
        """A receiver or an argument is tested, but is used only by what the callable does with it."""
        for name in names:
            part = self.read(getattr(place.value, name), f"{{0}}.{name}", place)
            place.links += self._passed(part)
            if name in ("args", "keywords", "__defaults__", "__kwdefaults__") and not is_plain(part.value):
                for each in self._contents(part):
                    place.links += self._passed(each)

    def _passed(self, place: Place) -> list[Source]:
        if place.strict_test is None and place.test is not None and type(place.test[-1]) is not Place:
            return [place]
        return [self._add(None, ("{0}", place))]

    def _learn_function(self, place: Place) -> None:
        function = place.value
        if role_of(function.__globals__) not in FOLLOWED:
            if hasattr(function, "__wrapped__"):  # by jit or grad
                wrapped = self.read(function.__wrapped__, "{0}.__wrapped__", place)
                place.links += [wrapped, *self.opened(wrapped.value)]
            return
        code = function.__code__
        place.links.append(self._add(code, ("{0}.__code__", place), ("{v} is {0}", code)))
        self._learn_parts(place, [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)])
        for index, name in enumerate(code.co_freevars):
            self._cells.setdefault(name, []).append((place, index))

    def makes_function(self, code: CodeType) -> None:
        self._made[id(code)] = code

    def is_made(self, code: CodeType) -> bool:
        """Whether the traced function has made a function of this code. Its closure is new, or that of its maker."""
        return id(code) in self._made

    def knows_closure(self, code: CodeType, variables: Mapping[str, Any]) -> bool:
        names = [name for name in code.co_freevars if name != "__class__" and name in variables]
        return all(any(x.value.__code__ is code for _, x, _ in self.cells(name, variables[name])) for name in names)

    def use_answer(self, answer: Any, ask: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Each call has to `ask` again."""
        self.use([self.read(answer, "{0}(*{1})", ask, args, is_asked_anew=True)])

    def root(self, value: Any) -> Place:
        """The place of a dict of globals or the like, which is itself always the same."""
        if (key := ("root", id(value))) not in self._reads:
            self._reads[key] = self._add(value, ("{0}", value))
            self._known.setdefault(id(value), self._reads[key])
        return self._reads[key]

    def weak_root(self, value: Any) -> Place:
        """The place of an object, even if the way to it was not seen."""
        return self.place_of(value) or self.read(value, "{0}()", weakref.ref(value))

    def store(self, holder: object, key: Hashable, sources: Sources) -> None:
        """What is read there from now on does not come from outside, but from `sources`."""
        self._kept.append(holder)
        self.effects.append((id(holder), key))
        stored = self._stored.setdefault(id(holder), {})
        stored[key] = sources if key is not _ANYWHERE else frozenset({Source([*sources, *stored.get(key, ())])})
        self._link(self._stored_in.setdefault(id(holder), Source()), sources)

    def stored(self, holder: object, key: Hashable) -> Sources | None:
        return self._stored.get(id(holder), {}).get(key)

    def has_stored(self, holder: object) -> bool:
        return id(holder) in self._stored

    def all_stored(self, holder: object) -> Source:
        """Whatever the function stores in `holder`, earlier or later."""
        return self._stored_in.setdefault(id(holder), Source())

    def length(self, container: Place) -> Sources:
        template = "len({0})" if type(container.value) in CONTAINERS else "length({0})"
        found = frozenset({self.read(objects.length(container.value), template, container)})
        is_ring = is_a(container.value, deque) and container.value.maxlen is not None
        return found | self.opened(container.value) if is_ring else found

    def item(self, container: Place, key: Hashable) -> tuple[Any, Sources]:
        """An item of a mapping or sequence, or MISSING."""
        holder = container.value
        value, moved = objects.item(holder, key), self.stored(holder, _ANYWHERE) or NO_SOURCES
        if (stored := self.stored(holder, normal_key(holder, key))) is not None:
            return value, stored | moved
        if moved and not is_a(holder, MAPPINGS) and id(holder) in self._first_contents:
            return value, moved | self.opened(holder)
        if type(holder) is dict:
            template = "{0}.get({1}, MISSING)"
        else:
            template = "{0}[{1}]" if type(holder) in (list, tuple) and value is not MISSING else "item({0}, {1})"
        return value, moved | {self.read(value, template, container, key)}

    def cells(self, name: str, value: Any, function: FunctionType | None = None) -> list[tuple[CellType, Place, int]]:
        """Those behind a free variable. Unless the frame's `function` is known, all with this name and value count."""
        if function is not None and (own := self.place_of(function)) is not None:
            index = function.__code__.co_freevars.index(name)
            return [(own.value.__closure__[index], own, index)]
        found = [(place.value.__closure__[index], place, index) for place, index in self._cells.get(name, ())]
        return [each for each in found if objects.in_cell(each[0]) is value]

    def free_variable(self, name: str, value: Any, running: FunctionType | None) -> Sources:
        found, seen = set[Source](), set[int]()
        for cell, function, index in self.cells(name, value, running):
            if (stored := self.stored(cell, None)) is not None:
                found |= stored
            elif id(cell) not in seen:
                found.add(self.read(value, f"{{0}}.__closure__[{index}].cell_contents", function))
            seen.add(id(cell))
        return frozenset(found)

    def _items(self, items: tuple[Any, ...], template: str, owner: Place) -> list[Place]:
        whole = self._add(items, (template, owner))
        if is_plain(items):
            whole.test = "same({v}, {0})", items
            return [whole]
        whole.test = "len({v}) == {0}", len(items)
        return [whole, *(self.read(each, f"{{0}}[{index}]", whole) for index, each in enumerate(items))]

    def _contents(self, container: Place) -> list[Place]:
        """As they were first seen, which is how the next call will find them if the function puts them back."""
        if (found := self._first_contents.get(id(held := container.value))) is None:
            found = self._first_contents[id(held)] = self._items(objects.keys(held), "keys({0})", container)
            if is_a(held, MAPPINGS):
                found += self._items(objects.values(held), "values({0})", container)
        return found

    def change(self, container: Place, sources: Sources) -> None:
        """Whatever is read from it after this depends on `sources`, and on how long it was before."""
        if not is_a(container.value, MAPPINGS) and objects.length(container.value) <= _MAX_STACK_LENGTH:
            self._contents(container)
        self.store(container.value, _ANYWHERE, sources | self.length(container))

    def opened(self, value: Any, *, deeply: bool = False) -> Sources:
        """What code that is not followed may read of `value`: all items, and if `deeply` all attributes too."""
        if not (deeply or self._is_outside(value)):
            return NO_SOURCES
        waiting, seen = [(top := Source(), value)], dict[int, object]()
        while waiting:  # not by recursion, since a linked list may be deeper than Python's stack
            parent, each = waiting.pop()
            if self._is_outside(each):
                if (source := self._opened.get((id(each), deeply))) is None:
                    source = self._opened[id(each), deeply] = Source()
                    self._opened_by[source] = each
                    waiting += [(source, part) for part in self._open(source, each, deeply)]
                parent.links.append(source)
            elif deeply and id(each) not in seen:
                seen[id(each)] = each
                if self.has_stored(each):
                    parent.links.append(self.all_stored(each))
                waiting += [(parent, part) for part in _inside_new(each)]
        return frozenset(top.links)

    def _is_outside(self, value: object) -> bool:
        return id(value) in self._known or is_a(value, NAMESPACES)

    def _open(self, source: Source, value: Any, deeply: bool) -> list[Any]:
        """Links `source` to the places in `value`. Returns what they hold."""
        kind, found = type(value), list[Place]()
        if kind not in CONTAINERS and not issubclass(kind, Array):
            self._loose.append(value)
        if (place := self._known.get(id(value))) is None:
            return []
        source.links += [place, self.all_stored(value)]
        if kind is BuiltinMethodType and (hazards.read_by(value, []) or hazards.is_external(value)):
            source.links += self.unrepeatable()
        if kind in _PARTS:
            return [getattr(value, name) for name in _PARTS[kind]]
        if issubclass(kind, (Array, Record, *_NEVER_OPENED, *hazards.hosts_generators())) or objects.is_compiled(value):
            return []
        if hazards.is_iterator(value):
            source.links += self.unrepeatable()
            return []
        if issubclass(kind, CONTAINERS):
            found += self._contents(place)
        elif issubclass(kind, np.ndarray) and value.dtype.hasobject:
            found += self._items((value.shape, *value.flat), "({0}.shape, *{0}.flat)", place)
        elif issubclass(kind, np.ndarray):
            test = "is_unchanged({v}, *{0})", objects.snapshot(value)
            source.links.append(self._add(value, ("{0}", place), test))
        is_value = objects.is_compared_by_value(value)
        if kind not in (*CONTAINERS, np.ndarray) and (deeply or is_value or not is_followed(kind)):
            found += self._items(objects.state(value), "state({0})", place)
            if deeply and not is_value and objects.is_sealed(value):
                source.links += self.unrepeatable()
            found += [self.class_attribute(kind, name) for name in _class_data(kind)]
            if is_value and objects.is_written_in_python(kind):
                place.strict_test = None
        source.links += found
        held = [each.value for each in found if each.read[1] is not place]
        return [*held, *_inside_new(value)] if issubclass(kind, CONTAINERS) else held  # with those put in since

    def class_attribute(self, kind: type, name: str) -> Place:
        return self.read(objects.of_class(kind, name), "of_class({0}, {1})", kind, name)

    def of_loose_objects(self, name: str, read: Callable[[Any], Sources], *, even_if_absent: bool) -> Sources:
        """For an attribute of a value that is not known here, and may be any object that has been opened."""
        source, count = self._asked.get((name, even_if_absent)) or (Source(), 0)
        self._asked[name, even_if_absent] = source, len(self._loose)
        for each in self._loose[count:]:
            if even_if_absent or (objects.of_class if is_a(each, type) else objects.peek)(each, name) is not MISSING:
                self._link(source, read(each))
        return frozenset({source})

    def origins(self, sources: Sources) -> list[Any]:
        """The containers and objects that an unknown value with these sources may have been taken from."""
        return [self._opened_by[each] for each in sources if each in self._opened_by]

    def look_inside_loose(self) -> None:
        """Code that is not followed may read any attribute of any object that it is handed, before now or later."""
        self.is_loose_seen_inside = True
        for each in self._loose[:]:
            self.use(self.opened(each, deeply=True))

    def hold_back(self, owner: object, name: str, readings: Sources) -> None:
        """Clock readings in an object that the function made, such as a timer, count only if they are read from it."""
        self.store(owner, name, readings)
        self._loose.append(owner)

    def handed_on(self, value: Any) -> Sources:
        """`opened`, for the very operand of an instruction or a call."""
        if (watched := self._generators.get(id(value))) is not None and hazards.state_of(value) == watched[1]:
            self._generators[id(value)] = value, watched[1], self._locate()
        if id(value) in self._known and hazards.is_iterator(value):
            return self.unrepeatable(hazards.ITERATOR.format(type(value).__name__))
        return self.opened(value)

    def reseeded(self, generator: object) -> None:
        """Its draws are no longer its next ones, but each call has to seed it again."""
        if self._generators.pop(id(generator), None) is not None:
            self.give_up()

    def refusal(self) -> tuple[str, Location] | None:
        for generator, state, location in self._generators.values():
            if hazards.state_of(generator) != state:
                return hazards.DRAW.format(hazards.name_of(generator)), location
        return next(((x.refusal, x.location) for x in self._unrepeatables if x.is_used and x.refusal), None)

    def is_repeatable(self) -> bool:
        return not any(each.is_used for each in self._unrepeatables)

    def on_host(self) -> list[Any]:
        return [each.value for each in self._known.values() if is_a(each.value, np.ndarray)]

    def guard(self, arrays: list[Place], returned: list[Place]) -> Guard:
        places = needed(self._places, [*arrays, *returned])
        on_host = [each for each in places if is_a(each.value, np.ndarray) and self.place_of(each.value) is each]
        return compile_guard(places, Found(arrays, on_host, returned))

    def close(self) -> None:
        """Lets go of the user's objects at once, which cycles among the places would keep until the next collection."""
        for place in self._places:
            place.value = None
        for each in self._unrepeatables:
            each.location = ()
        vars(self).clear()


def normal_key(container: Any, key: Any) -> Hashable:
    return key + objects.length(container) if not is_a(container, MAPPINGS) and key < 0 else key  # type: ignore[no-any-return]


def is_followed(kind: type) -> bool:
    """Whether the methods of `kind` are, so that whatever they read of an instance is seen."""
    return objects.is_written_in_python(kind) and all(role_of_class(each) in FOLLOWED for each in kind.__mro__)


def _class_data(kind: type) -> list[str]:
    found = (each for base in kind.__mro__ if role_of_class(base) is Role.USER for each in vars(base).items())
    return [name for name, value in found if not name.startswith("_") and not hasattr(type(value), "__get__")]


def _inside_new(value: Any) -> Sequence[Any]:
    """What may be from outside in an object that the function made."""
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        items = objects.keys(value) + (objects.values(value) if issubclass(kind, MAPPINGS) else ())
        return () if is_plain(items) else items
    if kind in _PARTS:
        return [getattr(value, name) for name in _PARTS[kind]]
    return objects.state(value) if is_followed(kind) else ()
