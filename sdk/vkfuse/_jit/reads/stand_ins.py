"""Questions about type and identity, which the stand-ins for live arguments would answer wrongly."""

from collections.abc import Callable
from typing import Any

from vkfuse._core.sizes import Size
from vkfuse._jit.reads.attributes import UNKNOWN
from vkfuse._jit.reads.places import NO_SOURCES, Place, Source, Sources
from vkfuse._jit.reads.record import Record
from vkfuse._traced_numbers import LiveNumber


class StandIns:
    """If `misled` is used, the function has taken a path that it would not take without `jit`."""

    def __init__(self, record: Record, *, has_symbols: bool) -> None:
        self._record, self._has_symbols = record, has_symbols
        self._originals: dict[int, Place] = {}
        self.misled = Source()

    def add(self, stand_in: object, original: Place) -> None:
        self._originals[id(stand_in)] = original

    def asked_type(self, value: Any, question: Callable[[type], object]) -> Sources:
        if (original := self._originals.get(id(value))) is not None:
            kind = type(original.value)
            found: Sources = frozenset({self._record.read(kind, "type({0})", original)})
        elif issubclass(type(value), LiveNumber):
            kind, found = type(value.sample), NO_SOURCES
        elif issubclass(type(value), Size):
            kind, found = value.__class__, NO_SOURCES
        else:  # what is not known may be a symbol
            return frozenset({self.misled}) if self._has_symbols and value is UNKNOWN and question is id else NO_SOURCES
        return found if question(kind) == question(type(value)) else found | {self.misled}

    def asked_identity(self, a: Any, b: Any) -> Sources:
        if self._has_symbols and _may_be_same_int(a, b):
            return frozenset({self.misled})  # small ints are identical if they are equal
        first, second = (self._originals.get(id(each)) or self._record.place_of(each) for each in (a, b))
        if first is None or second is None:
            return NO_SOURCES
        found = frozenset({self._record.read(is_same := first.value is second.value, "{0} is {1}", first, second)})
        return found if is_same == (a is b) else found | {self.misled}


def _may_be_same_int(*values: Any) -> bool:
    """Whether one may be a symbol, and the other the int that it stands for."""
    others = [each for each in values if each is not UNKNOWN and not issubclass(type(each), Size)]
    return len(others) < len(values) and all(type(each) is int for each in others)
