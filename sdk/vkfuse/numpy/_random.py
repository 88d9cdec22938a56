"""NumPy's own generators, so that a seed gives its very streams. They draw on the host, and arrays are uploaded."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from vkfuse._array import Array, following_numpy
from vkfuse._conversion import holds_arrays
from vkfuse._numpy.host import on_host, through_host
from vkfuse.numpy._calls import as_numpys, is_for_numpy, named_like, uploaded, with_copies

Function = Callable[..., Any]

_ABOUT_STATE = frozenset({"get_state", "set_state", "seed", "spawn", "get_bit_generator", "set_bit_generator"})


def _draw(method: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, given = method.__name__, (*args, *kwargs.values())
    if name == "shuffle" and not any(isinstance(each, Array) for each in given):  # a list may hold our arrays
        return on_host(method, args, kwargs)
    if name in _ABOUT_STATE:
        return with_copies(method, args, kwargs)
    if not holds_arrays(given):
        result = on_host(method, args, kwargs)
        return result if is_for_numpy(sys._getframe(2)) else uploaded(result, given)
    if name == "shuffle" or "out" in kwargs or len(args) > 2:
        args = tuple(as_numpys(each) if isinstance(each, Array) and each.is_scalar else each for each in args)
        return following_numpy(through_host(method, args, kwargs, lacking=None))
    return uploaded(with_copies(method, args, kwargs), given)


def _method(base: type, name: str) -> Function:
    original = getattr(base, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _draw(original.__get__(self), args, kwargs)

    return named_like(original, method, "vkfuse.numpy.random", f"{base.__name__}.{name}")


def _drawing_our_arrays(kind: Any) -> Any:
    for name in dir(base := kind.__base__):
        if name[0] != "_" and callable(getattr(base, name)):
            setattr(kind, name, _method(base, name))
    kind.__module__ = "vkfuse.numpy.random"
    return kind


class _AlsoNumPys(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls.__mro__[1] if cls in (Generator, RandomState) else cls)


@_drawing_our_arrays
class Generator(np.random.Generator, metaclass=_AlsoNumPys):
    """`numpy.random.Generator`, whose arrays are vkfuse's."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.bit_generator,)


@_drawing_our_arrays
class RandomState(np.random.RandomState, metaclass=_AlsoNumPys):
    """`numpy.random.RandomState`, whose arrays are vkfuse's."""

    def __init__(self, seed: Any = None) -> None:
        super().__init__(as_numpys(seed))

    def __reduce__(self) -> tuple[Any, ...]:
        _, (bit_generator,), state = super().__reduce__()
        return type(self), (bit_generator,), state


def _default_rng(seed: Any = None) -> Any:
    if issubclass(type(seed), Generator):
        return seed
    return Generator(np.random.default_rng(as_numpys(seed)).bit_generator)


def twin(value: Any, module: str, name: str) -> Any:
    """None for what does not draw."""
    if value is np.random.default_rng:
        return named_like(value, _default_rng, module, name)
    if isinstance(value, type) or not callable(value) or not hasattr(value, "__name__"):
        return Generator if value is np.random.Generator else RandomState if value is np.random.RandomState else None
    return named_like(value, lambda *args, **kwargs: _draw(value, args, kwargs), module, name)
