"""Where values were found, and the function that looks there again."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import astuple

from vkfuse._jit.reads import objects

# Python source with `{0}`, `{1}` and so on for the operands, each a `Place` or a constant.
Code: TypeAlias = tuple[str, *tuple[Any, ...]]
# The user's frames, innermost first, each with its instruction and line.
Location: TypeAlias = Sequence[tuple[FrameType, int, int]]


class Source:
    """What a value was made from. It is used along with its links."""

    __slots__ = ("is_used", "links")

    def __init__(self, links: Iterable["Source"] = ()) -> None:
        self.links = list(links)
        self.is_used = False


Sources: TypeAlias = frozenset[Source]
NO_SOURCES: Sources = frozenset()


class Unrepeatable(Source):
    """Something that no test can stand in for, such as a clock. `refusal` is why a function must not use it."""

    __slots__ = ("location", "refusal")

    def __init__(self, refusal: str | None = None, location: Location = ()) -> None:
        super().__init__()
        self.refusal = refusal
        self.location = location


def unrepeatables(sources: Sources) -> Sources:
    return frozenset(each for each in sources if type(each) is Unrepeatable)


class Place(Source):
    """`read` gave `value`. In the tests, `{v}` is what it gives now.

    `test` must hold if the place is used or leads to one that is, and `strict_test` too if it is itself used.
    """

    __slots__ = ("is_asked_anew", "read", "strict_test", "test", "value")

    def __init__(self, value: Any, read: Code) -> None:
        super().__init__()
        self.value = value
        self.read = read
        # Whether each read gives an object of its own, as a lookup does, and a read of what that gave.
        self.is_asked_anew = False
        self.test: Code | None = None
        self.strict_test: Code | None = None


def identity_test(value: object) -> Code:
    """Holds `value` only if it cannot hold the user's arrays. An address will do if attributes are tested too."""
    if objects.is_written_in_python(type(value)):
        return "id({v}) == {0}", id(value)
    if objects.is_compared_by_value(value):
        return "same({v}, {0})", value
    try:
        return "{v} is {0}()", weakref.ref(value)
    except TypeError:
        return "{v} is {0}", value


class Found(Struct):
    """What is now in the places of captured arrays, of NumPy's arrays, and of objects that the function returns."""

    arrays: list[Any]
    on_host: list[Any]
    returned: list[Any]


# Takes the roots of a call. None if anything has changed.
Guard: TypeAlias = Callable[[Sequence[Any]], Found | None]


def needed(places: Sequence[Place], wanted: Iterable[Place]) -> list[Place]:
    """Those of `places` that are used or wanted, or lead to such. Each comes after its operands."""
    kept = set(wanted)
    for place in reversed(places):
        if place.is_used or place in kept:
            kept.add(place)
            kept.update(each for each in (*place.read, *(place.test or ())) if type(each) is Place)
    return [place for place in places if place in kept]


def compile_guard(places: Sequence[Place], found: Found) -> Guard:
    """Straight-line code, which tests a place in a fifth of the time that a loop over `places` takes."""
    names = {place: f"v{number}" for number, place in enumerate(places)}
    namespace = {**vars(objects), "Found": Found}

    def name_of(operand: Any) -> str:
        if type(operand) is Place:
            return names[operand]
        namespace[name := f"c{id(operand)}"] = operand
        return name

    lines = []
    for place in places:
        read, *tests = [
            code[0].format(*map(name_of, code[1:]), v=names[place])
            for code in (place.read, place.test, place.strict_test if place.is_used else None)
            if code is not None
        ]
        lines += [f"{names[place]} = {read}", *(f"if not ({test}): return None" for test in tests)]
    lines.append(f"return Found({', '.join('[' + ', '.join(map(name_of, each)) + ']' for each in astuple(found))})")
    # What raises now, as a deleted attribute does, did not when the function was traced.
    source = "def guard(roots):\n try:\n  " + "\n  ".join(lines) + "\n except Exception:\n  return None"
    exec(compile(source, "<vkfuse guard>", "exec"), namespace)
    guard: Guard = namespace.pop("guard")
    return guard
