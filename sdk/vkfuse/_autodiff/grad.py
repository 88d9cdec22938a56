"""Reverse-mode gradients. They are ordinary graph nodes, so backward passes fuse like any other work."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from vkfuse._array import Array, copy_of, wrap
from vkfuse._autodiff.rules.backward import Path
from vkfuse._conversion import asarray
from vkfuse._core.ageing import lighten
from vkfuse._core.history import MAX_NODES, clock
from vkfuse._core.small_results import summary
from vkfuse._core.tape import Tape, held, recording, without_identities
from vkfuse._core.trees import Dataclasses, flatten, leaves_of, reachable, unflatten
from vkfuse_plan import graph
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.graph import Node

T = TypeVar("T")


def _arrays_among(leaves: Iterable[Any]) -> list[Array]:
    return [leaf for leaf in leaves if isinstance(leaf, Array)]


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    if not all(-count <= each < count for each in argnums):
        raise TypeError(f"grad: argnums is {tuple(argnums)}, but the call has {count} positional arguments")
    positions = [each % count for each in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"grad: argnums {tuple(argnums)} names an argument twice")
    return positions


def is_numeric(leaf: object) -> bool:
    return isinstance(leaf, Array | int | float | complex) or hasattr(type(leaf), "__array__")


def _is_setting(attribute: object) -> bool:
    return not any(is_numeric(leaf) and not isinstance(leaf, int | np.integer) for leaf in reachable(attribute))


# A dataclass of parameters may also hold what has no gradient, such as a name or a number of heads.
PARAMETERS = Dataclasses(keeps=_is_setting)


def _differentiable(leaf: Any) -> Array:
    x = asarray(leaf) if is_numeric(leaf) else None
    if x is None or kind_of(x.dtype) not in "fc":
        found = f"a {type(leaf).__name__}" if x is None else str(x.dtype)
        raise TypeError(f"grad: differentiates by floats and their arrays in lists, tuples and dicts, not by {found}")
    return x


def _value_and_aux(result: Any, has_aux: bool) -> tuple[Array, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"grad: with has_aux the function must return (value, aux), not a {type(result).__name__}")
    value, aux = result if has_aux else (result, None)
    if not isinstance(value, Array | np.ndarray | np.generic | int | float | complex):
        kind = ValueError if isinstance(value, tuple | list | dict) else TypeError
        raise kind(f"grad: the function must return one number, not a {type(value).__name__}: has_aux passes on more")
    value = asarray(value)
    if value.shape:
        raise ValueError(f"grad: the function must return a scalar, not shape {value.shape}: sum it, or take its mean")
    if kind_of(value.dtype) != "f":
        raise TypeError(f"grad: the function must return a real float, not {value.dtype}")
    return value, aux


def _gradient_of(x: Array, node: Node | None, born: int) -> Array:
    if node is None:
        node = graph.full(x.shape, 0, x.dtype)
    elif kind_of(node.dtype) == "c":
        node = graph.apply("conj", node)
    return copy_of(x, Array(summary(node), born))


def _differentiate(
    function: Callable[..., Any], argnums: Sequence[int], has_aux: bool, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Array, Any, tuple[Any, ...]]:
    positions, tape = _positions(argnums, len(args)), Tape()
    leaves: list[Any] = []
    outline = flatten(tuple(args[each] for each in positions), leaves, PARAMETERS)
    given = [_differentiable(leaf) for leaf in leaves if leaf is not None]
    older = [each.node for each in (*given, *_arrays_among(leaves_of((args, kwargs))))]

    def in_trees(arrays: list[Array]) -> Any:
        remaining = iter(arrays)
        return unflatten(outline, (None if leaf is None else next(remaining) for leaf in leaves))

    sources = {tape.variable(x.node): x.node for x in given}
    variables = in_trees([copy_of(x, Array(node, x.born)) for x, node in zip(given, sources, strict=True)])
    for position, variable in zip(positions, variables, strict=True):
        args[position] = variable
    with recording(tape):
        value, aux = _value_and_aux(function(*args, **kwargs), has_aux)
        path = Path(tape, value.node)
    del tape  # with all that only it holds, which the backward pass would otherwise keep resident
    outputs = [value, *_arrays_among(reachable(aux))]
    replaced = without_identities([*path.nodes(), *(each.node for each in outputs)], older, sources)
    for each in outputs:
        each.node = replaced.get(each.node, each.node)
    found, born = path.gradients(replaced), value.born
    if clock.now - born > MAX_NODES // 2:  # once for all, or the first use of each would measure the graph again
        born = lighten(*filter(None, found))
    return value, aux, in_trees([_gradient_of(x, node, born) for x, node in zip(given, found, strict=True)])


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`. See `grad`."""
    if not callable(function):
        raise TypeError(f"grad: takes a function, not a {type(function).__name__}")
    is_single = not isinstance(argnums, Sequence)
    numbers = [operator.index(each) for each in (argnums if isinstance(argnums, Sequence) else [argnums])]

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, aux, gradients = _differentiate(function, numbers, has_aux, list(args), kwargs)
        return (value, aux) if has_aux else value, gradients[0] if is_single else gradients

    return differentiated


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of a scalar `function` by positional argument `argnums`, or a tuple of them.

    An argument is an array or a float, or lists, tuples, dicts and dataclasses of them, and its gradient has the same
    nesting, shapes and dtypes. With `has_aux`, `function` returns `(value, aux)` and the new one `(gradient, aux)`.
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def stop_gradient(tree: T) -> T:
    """The same values, which every gradient takes for constants. `tree` is an array or nests them."""
    leaves: list[Any] = []
    outline = flatten(tree, leaves, PARAMETERS)
    for leaf in leaves:
        # The arrays in another container would keep their gradients.
        if not (leaf is None or isinstance(leaf, str) or is_numeric(leaf)):
            raise TypeError(f"stop_gradient: takes arrays in lists, tuples and dicts, not a {type(leaf).__name__}")
    stopped: T = unflatten(outline, (copy_of(x, wrap(held(x.node), x)) if type(x) is Array else x for x in leaves))
    return stopped
