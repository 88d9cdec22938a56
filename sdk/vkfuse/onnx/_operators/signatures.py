"""Reads from an operator's signature where it takes its inputs, and which nodes it can run."""

import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from vkfuse.onnx._operators.host import Host
from vkfuse.onnx._operators.values import AS_IT_IS, ON_HOST


class Place(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()
    EITHER = enum.auto()
    # For an input that is annotated `Host`: as `HOST`, but lengths that were cast keep their symbols and new dtype.
    SYMBOLIC = enum.auto()


class Signature(NamedTuple):
    places: tuple[Place, ...]
    # That of any further inputs.
    rest: Place | None
    least_count: int
    attributes: Mapping[str, inspect.Parameter]

    def places_of(self, count: int) -> tuple[Place, ...]:
        return (*self.places, *[self.rest or Place.DEVICE] * count)[:count]

    def objections(self, input_count: int, attributes: Mapping[str, Any]) -> Iterator[str]:
        if input_count < self.least_count or (self.rest is None and input_count > len(self.places)):
            yield f"with {input_count} inputs"
        for name, value in attributes.items():
            if name not in self.attributes:
                yield f"with the attribute {name}"
            elif not _allows(self.attributes[name].annotation, value):
                yield f"with {name}={value!r}"
        for name, parameter in self.attributes.items():
            if parameter.default is parameter.empty and name not in attributes:
                yield f"without the attribute {name}"


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _place(hint: Any) -> Place:
    if hint is Host:
        return Place.SYMBOLIC
    marks = [mark for x in _alternatives(hint) if typing.get_origin(x) is Annotated for mark in x.__metadata__]
    return Place.HOST if ON_HOST in marks else Place.EITHER if AS_IT_IS in marks else Place.DEVICE


def _allows(hint: Any, value: Any) -> bool:
    def fits(one: Any) -> bool:
        origin, parts = typing.get_origin(one), typing.get_args(one)
        if origin is tuple and parts[1:] == (...,):
            return isinstance(value, tuple) and all(_allows(parts[0], each) for each in value)
        if origin is Literal:
            return isinstance(value, int | float | str) and value in parts
        if one in (int, float, str):
            return isinstance(value, int | float if one is float else one)
        return one is not type(None)

    return any(map(fits, _alternatives(hint)))


@functools.cache
def signature_of(function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    inputs = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return Signature(
        tuple(_place(each.annotation) for each in inputs),
        next((_place(each.annotation) for each in parameters if each.kind is each.VAR_POSITIONAL), None),
        sum(each.default is each.empty for each in inputs),
        {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY},
    )
