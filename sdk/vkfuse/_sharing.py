"""Arrays that other processes use: under a name, or passed through `multiprocessing`."""

import contextlib
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import vkfuse as vf
from vkfuse._array import Array, Like, scalar, settle, wrap
from vkfuse._client.session import session, stored
from vkfuse._tracing import current_record, tracing
from vkfuse_plan import messages, ops
from vkfuse_plan.dtypes import DTYPES, NAMES, DTypeName
from vkfuse_plan.errors import NotPublished, TracingError
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape

T = TypeVar("T")


def _resident(node: Node) -> Array:
    settle(array := wrap(node))
    return array


def _refuse_under_jit(what: str) -> None:
    if tracing.get() is not None:
        raise TracingError(f"jit: only the first call would {what}: return the array, and {what} outside")


def _asked_at_each_call(ask: Callable[..., T], *args: str) -> T:
    """Under `jit`, an array that this finds is a live input, and any other answer must stay the same."""
    if (record := current_record.get()) is None:
        return ask(*args)
    token = tracing.set(None)
    try:
        answer = ask(*args)
    finally:
        tracing.reset(token)
    record.use([record.read(answer, "{0}(*{1})", ask, args, is_asked_anew=True)])
    return answer


def _find(name: str) -> Array | None:
    with contextlib.suppress(NotPublished):
        return _resident(session.lookup(name))
    return None


def _names() -> tuple[str, ...]:
    answer = session.ask(messages.Published())
    assert isinstance(answer, dict)
    return tuple(answer["names"])


def publish(name: str, x: Like, *, persist: bool = False, public: bool = False) -> None:
    """Keep `x` in the daemon under `name`, in place of whatever had that name.

    With `persist`, this returns once it is safely on disk. With `public`, the daemon's other users can look it up too.
    """
    _refuse_under_jit("publish")
    name, x = messages.checked_name(name), vf.asarray(x)
    session.publish(name, x._node, persist=bool(persist), is_public=bool(public))
    settle(x)


def lookup(name: str) -> Array:
    """The array that has `name` now, without a copy. Raises KeyError if there is none."""
    name = messages.checked_name(name)
    found = None if tracing.get() is None else _asked_at_each_call(_find, name)
    return _resident(session.lookup(name)) if found is None else found


def unpublish(name: str) -> None:
    """Remove `name` and its stored copy. Arrays that were looked up stay. Raises KeyError if there is no such name."""
    _refuse_under_jit("unpublish")
    session.ask(messages.Unpublish(messages.checked_name(name)))


def published() -> list[str]:
    """The names that `lookup` would find, sorted."""
    return list(_asked_at_each_call(_names))


def _redeem(ticket: bytes, dtype: DTypeName, shape: Shape, stored_as: tuple[str, str] | None) -> Array:
    node = session.redeem(ticket, shape, DTYPES[dtype])
    node.attr.stored_as = stored_as
    return _resident(node)


def by_reference(x: Array) -> tuple[Callable[..., Array], tuple[Any, ...]]:
    node = x._node
    if node.op == ops.CONSTANT:
        return (scalar if x._is_scalar else vf.asarray), (node.attr,)
    if node.size == 0:
        return vf.empty, (node.shape, node.dtype)
    ticket = session.lend(node)
    settle(x)
    return _redeem, (ticket, NAMES[node.dtype], node.shape, stored(node).attr.stored_as)


ForkingPickler.register(Array, by_reference)
