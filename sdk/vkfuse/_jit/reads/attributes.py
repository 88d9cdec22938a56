"""Reading and writing attributes by Python's rules, without running the user's code."""

import keyword
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from vkfuse._array import Array
from vkfuse._jit.reads import objects
from vkfuse._jit.reads.modules import FOLLOWED, role_of, role_of_class
from vkfuse._jit.reads.objects import CONTAINERS, MISSING, NAMESPACES, is_a, of_class, own_dict, peek
from vkfuse._jit.reads.places import NO_SOURCES, Sources, unrepeatables
from vkfuse._jit.reads.record import Record, is_followed

# A value that only Python's own stack holds.
UNKNOWN: Any = object()

_LAYOUT = frozenset({"shape", "dtype", "ndim", "size"})


class Attribute(NamedTuple):
    """`getter` is the method, if any, that Python calls for the value."""

    value: Any
    sources: Sources
    getter: Any = None


def _is_computed(descriptor: Any) -> bool:
    return isinstance(descriptor, property) or type(of_class(type(descriptor), "__get__")) is FunctionType


def _bound(found: Any, instance: Any, kind: type) -> Attribute:
    """What a class's attribute becomes for `instance`, or for the class itself if that is None."""
    if isinstance(found, property) and instance is not None:
        return Attribute(UNKNOWN, NO_SOURCES, found.fget and MethodType(found.fget, instance))
    if found is MISSING or _is_computed(found):
        return Attribute(UNKNOWN, NO_SOURCES)
    try:
        return Attribute(found.__get__(instance, kind) if hasattr(type(found), "__get__") else found, NO_SOURCES)
    except (AttributeError, ValueError):
        return Attribute(UNKNOWN, NO_SOURCES)


def inherited(record: Record, kind: type, name: str, instance: Any, start: int = 0) -> Attribute:
    """The attribute of `kind`, or of the bases from `start` on."""
    holder, found = objects.in_classes(kind.__mro__[start:], name)
    if (sources := record.stored(holder, name)) is None:
        sources = NO_SOURCES
        if not objects.is_immutable(kind) and role_of_class(kind) in FOLLOWED:
            place = record.read(found, "in_classes({0}.__mro__[{1}:], {2})[1]", kind, start, name)
            sources = frozenset({place})
    return _bound(found, instance, kind)._replace(sources=sources)


def _of_class(record: Record, kind: type, name: str) -> Attribute:
    if name == "__dict__":
        return Attribute(
            found := vars(kind), frozenset({record.read(found, "vars({0})", kind), record.all_stored(kind)})
        )
    own = inherited(record, kind, name, None)
    if of_class(kind, name) is not MISSING:
        return own
    meta = inherited(record, type(kind), name, kind)
    return meta._replace(sources=own.sources | meta.sources)


def _holder(owner: Any, name: str) -> Any:
    """Where a store to this attribute goes."""
    if is_a(owner, type) or type(of_class(type(owner), name)) is MemberDescriptorType:
        return owner
    return owner if (attributes := own_dict(owner)) is None else attributes


def read(record: Record, owner: Any, name: str) -> Attribute:
    kind = type(owner)
    if owner is UNKNOWN:
        return Attribute(UNKNOWN, of_any(record, name))
    if issubclass(kind, ModuleType) and of_class(kind, name) is MISSING:
        value, sources = record.item(record.root(vars(owner)), name)
        return Attribute(UNKNOWN if value is MISSING else value, sources)
    if issubclass(kind, type):
        return _of_class(record, owner, name)
    if kind is super:
        whole, instance = owner.__self_class__, None if owner.__self__ is owner.__self_class__ else owner.__self__
        return inherited(record, whole, name, instance, whole.__mro__.index(owner.__thisclass__) + 1)
    place = record.place_of(owner)
    if issubclass(kind, Array | np.ndarray) and name in _LAYOUT:
        value = getattr(owner, name)
        if place is None or issubclass(kind, Array):  # ours are tested by the trace that captures them
            return Attribute(value, NO_SOURCES)
        return Attribute(value, frozenset({record.read(value, f"{{0}}.{name}", place)}))
    if place is None or kind in CONTAINERS or issubclass(kind, Array) or kind is np.ndarray:
        attributes = own_dict(owner) or {}
        found = Attribute(attributes[name], NO_SOURCES) if name in attributes else inherited(record, kind, name, owner)
        if place is None:
            is_whole = name == "__dict__" and record.has_stored(owner)
            held = frozenset({record.all_stored(owner)}) if is_whole else record.stored(owner, name) or NO_SOURCES
            return found._replace(sources=found.sources | held)
        return found._replace(sources=found.sources | (record.opened(owner) if kind is np.ndarray else {place}))
    return _of_known(record, owner, name)


def _of_known(record: Record, owner: Any, name: str) -> Attribute:
    kind, place, found = type(owner), record.place_of(owner), peek(owner, name)
    is_own = name in (own_dict(owner) or ()) or type(of_class(kind, name)) is MemberDescriptorType
    stored = record.stored(_holder(owner, name) if is_own else objects.in_classes(kind.__mro__, name)[0], name)
    hook = of_class(kind, "__getattribute__")
    if type(hook) is not FunctionType:
        hook = of_class(kind, "__getattr__") if found is MISSING else MISSING
    if hook is not MISSING or (found is of_class(kind, name) and _is_computed(found)):
        sources = frozenset({record.read(found, "peek({0}, {1})", place, name)}) if stored is None else stored
        if hook is MISSING:
            return _bound(found, owner, kind)._replace(sources=sources)
        if place is not None and (hook is dict.__getitem__ or hook is dict.get):
            value, entry = record.item(place, name)
            return Attribute(UNKNOWN if value is MISSING else value, sources | entry)
        is_seen = type(hook) is FunctionType and role_of(hook.__globals__) in FOLLOWED
        unseen = NO_SOURCES if is_seen else record.opened(owner, deeply=True)
        return Attribute(UNKNOWN, sources | unseen | record.opened(found))
    value = getattr(owner, name, MISSING)
    if type(found) is GetSetDescriptorType and not (objects.is_plain(value) or value is getattr(owner, name, MISSING)):
        return Attribute(UNKNOWN, record.opened(owner, deeply=True))  # made for each read, as a tensor's `T` is
    if stored is None:
        is_spelt = value is not MISSING and name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
        code = (f"{{0}}.{name}", place) if is_spelt else ("getattr({0}, {1}, MISSING)", place, name)
        stored = frozenset({first := record.read(value, *code)})
        value = first.value if type(value) is MethodType else value
    return Attribute(UNKNOWN if value is MISSING else value, stored)


def _handed_on(record: Record, owner: Any, name: str) -> Sources:
    value, sources, _ = read(record, owner, name)
    return sources | record.opened(value)


def of_any(record: Record, name: str, *, even_if_absent: bool = False) -> Sources:
    """For an attribute of an unknown object."""
    return record.of_loose_objects(name, lambda each: _handed_on(record, each, name), even_if_absent=even_if_absent)


def all_shared(record: Record, owner: Any) -> Sources:
    """For an attribute of unknown name: all that a module or a class has, or an instance has from its class."""
    if is_a(owner, ModuleType):
        holders = [owner] if role_of(vars(owner)) in FOLLOWED else []
    else:
        owner = owner if is_a(owner, type) else type(owner)
        holders = [each for each in owner.__mro__ if not objects.is_immutable(each) and role_of_class(each) in FOLLOWED]
    names = [name for each in holders for name in vars(each) if not name.startswith(("__", "_abc_"))]
    counts = frozenset(record.read(len(vars(each)), "len(vars({0}))", each) for each in holders)
    return counts.union(*[_handed_on(record, owner, name) for name in names])


def setter(owner: Any, name: str) -> Any:
    """The method, if any, that Python calls for a store."""
    found = of_class(type(owner), name)
    return MethodType(found.fset, owner) if isinstance(found, property) and found.fset is not None else None


def _is_private(new: object) -> bool:
    """Whether only followed code reads it. One that is compared by value may be returned, and kept for later calls."""
    return is_followed(type(new)) and not objects.is_compared_by_value(new)


def write(record: Record, owner: Any, name: str, sources: Sources) -> None:
    is_outside = record.place_of(owner) is not None or is_a(owner, NAMESPACES)
    if is_outside and not hasattr(type(found := of_class(type(owner), name)), "__set__"):
        record.store(_holder(owner, name), name, sources)
    elif is_outside and type(found) is MemberDescriptorType:
        record.store(owner, name, sources)
    elif not is_outside and (readings := unrepeatables(sources)) and _is_private(owner):
        record.use(sources - readings)
        record.hold_back(owner, name, readings)
    else:
        record.use(sources | record.opened(owner) if is_a(owner, np.ndarray) else sources)
