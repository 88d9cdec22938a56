"""Arrays that other processes use: under a name, or passed through `multiprocessing`."""

import contextlib
import functools
import operator
import pwd
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex, TypeVar

from vkfuse._array import Array, pickled, scalar, wrap
from vkfuse._client import origins
from vkfuse._client.lease import Handle, Lease, Origin, handle_of
from vkfuse._client.session import session
from vkfuse._conversion import asarray
from vkfuse._core import views
from vkfuse._core.runs import id_of, settle, stored, use
from vkfuse._core.to_host.host_reads import refuse_read
from vkfuse._core.tracing import answer_listener, tracing
from vkfuse._functions.creation import empty
from vkfuse._sharing import nesting
from vkfuse_plan import ops
from vkfuse_plan.dtypes import DTYPES, NAMES, DType, DTypeName
from vkfuse_plan.errors import NotPublished, TracingError
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Answer
from vkfuse_plan.wire.trees import Tree, leaves_of

T = TypeVar("T")


def _resident(node: Node) -> Array:
    settle(array := wrap(node))
    return array


def _refuse_under_jit(what: str) -> None:
    if tracing.get() is not None:
        raise TracingError(f"jit: only the first call would {what}: return the array, and {what} outside")


def _asked_at_each_call(ask: Callable[..., T], *args: str | int | None) -> T:
    """Under `jit`, the arrays that this finds are live inputs, and any other answer must stay the same."""
    if (listener := answer_listener.get()) is None:
        return ask(*args)
    token = tracing.set(None)
    try:
        answer = ask(*args)
    finally:
        tracing.reset(token)
    listener(answer, ask, args)
    return answer


def _uid(owner: str | SupportsIndex | None) -> int | None:
    """As for `chown`, digits are a number unless a user has them for a name."""
    if owner is None:
        return None
    if isinstance(owner, str):
        with contextlib.suppress(KeyError):
            return pwd.getpwnam(owner).pw_uid
        if not owner.isdecimal():
            raise NotPublished(f"owner: this machine has no user named {owner!r}")
    elif isinstance(owner, bool) or not isinstance(owner, SupportsIndex):
        raise TypeError(f"owner must be a user's name or number, not a {type(owner).__name__}")
    if not 0 <= (uid := int(owner) if isinstance(owner, str) else operator.index(owner)) < 1 << 32:
        raise ValueError(f"owner: {uid} is not the number of a user")
    return uid


def _named(answer: Answer) -> messages.Named:
    assert isinstance(answer, bytes)
    return messages.decode_named(answer)


def _send(name: str, tree: Tree, leaves: Sequence[Node], *, persist: bool | None, is_public: bool | None) -> bool:
    """Returns whether the name is on disk."""
    for node in leaves:
        refuse_read(node, "publishing")

    handles: list[Handle | None] = []

    def command() -> messages.Publish:
        ids = [id_of(stored(node)) if node.size else None for node in leaves]
        handles.extend([handle_of(stored(node)) if node.size else None for node in leaves])
        return messages.Publish(name, tree, ids, persist, is_public)

    named = _named(use(leaves, command))
    for number, handle in enumerate(handles):
        if named.version and handle is not None:
            origins.note(handle, Origin(named.owner, name, named.version, number))
    return bool(named.version)


def _fetch(name: str, owner: int | None) -> tuple[Tree, list[Node]]:
    """The handles are made first, so that Ctrl-C leaves no array without one. A tree takes a second request."""
    count = 1
    while True:
        with session.lock:
            connection = session.ready()
            handles = [Handle(session.lease) for _ in range(count)]
            expected = connection.request(messages.Lookup(name, owner, [each.id for each in handles]))
        named = _named(expected.answer())
        assert named.tree is not None
        if (count := len(leaves := leaves_of(named.tree))) <= len(handles):
            break
    nodes = []
    for number, (leaf, handle) in enumerate(zip(leaves, handles, strict=False)):
        if named.version:
            handle.origins = (Origin(named.owner, name, named.version, number),)
        nodes.append(Node(ops.INPUT, (), leaf.shape, DTYPES[leaf.dtype], None if 0 in leaf.shape else handle))
    return named.tree, nodes


def _look_up(name: str, uid: int | None) -> Any:
    tree, nodes = _fetch(name, uid)
    return nesting.put_together(tree, list(map(_resident, nodes)))


def _find(name: str, uid: int | None) -> Any:
    with contextlib.suppress(NotPublished):
        return _look_up(name, uid)
    return None


def _names(uid: int | None) -> tuple[str, ...]:
    answer = session.ask(messages.Published(uid))
    assert isinstance(answer, dict)
    return tuple(answer["names"])


def _secure_views(persisted: Sequence[Array]) -> None:
    """Views that were made before their base went to disk survive a restart too."""
    for view, node in views.views_of(persisted):
        if type(handle := stored(view.node).attr) is not Handle:
            view.node = node
        elif found := origins.of_view(node):
            origins.note(handle, found[-1])


def publish(name: str, x: Any, *, persist: bool | None = None, public: bool | None = None) -> None:
    """Keep `x`, an array or lists, tuples and dicts of them, in the daemon under `name`, in place of what was there.

    With `persist`, this returns once it is safely on disk. With `public`, the daemon's other users can look it up too.
    Either stays as the name has it unless it is given. A new name has neither.
    """
    _refuse_under_jit("publish")
    name = messages.checked_name(name)
    persist, public = (None if each is None else bool(each) for each in (persist, public))
    tree, arrays = nesting.take_apart(x)
    if _send(name, tree, [each.node for each in arrays], persist=persist, is_public=public):
        _secure_views(arrays)
    for each in arrays:
        settle(each)


def lookup(name: str, *, owner: str | int | None = None) -> Any:
    """The array or the tree of arrays that has `name` now, without a copy. Raises KeyError if there is none.

    The name is one's own, or a public one of `owner`, which is a user's name or number.
    """
    name, uid = messages.checked_name(name), _uid(owner)
    found = None if tracing.get() is None else _asked_at_each_call(_find, name, uid)
    return _look_up(name, uid) if found is None else found


def unpublish(name: str) -> None:
    """Remove one's own `name` and its stored copy, or raise KeyError. Arrays that were looked up stay."""
    _refuse_under_jit("unpublish")
    session.ask(messages.Unpublish(messages.checked_name(name)))


def published(*, owner: str | int | None = None) -> list[str]:
    """The names that `lookup` would find with this `owner`, sorted."""
    return list(_asked_at_each_call(_names, _uid(owner)))


def _lend(node: Node, is_brief: bool) -> bytes:
    refuse_read(node, "passing to another process")
    ticket = use([node], lambda: messages.Lend(id_of(stored(node)), is_brief))
    assert isinstance(ticket, bytes)
    return ticket


def _take_over(ticket: bytes, shape: Shape, dtype: DType, known_origins: tuple[Origin, ...]) -> Node:
    """Never raises, which would hang a pool whose thread is unpickling: an array that is gone raises when used."""
    node = Node(ops.INPUT, (), shape, dtype)
    try:
        with session.lock:
            connection = session.ready()
            node.attr = handle = Handle(session.lease)
            command = messages.Redeem(ticket, handle.id, Slot(NAMES[dtype], node.size))
            expected = connection.post(command, wants_reply=bool(known_origins))
        connection.keep_pace()
        if known_origins and expected and expected.answer() == {"is_lost": True}:  # as after a restart on its way
            node.attr = Handle(Lease("is not in this daemon, and its name no longer has that value"))
    except Exception as error:  # noqa: BLE001
        node.attr = Handle(Lease(f"could not be taken over from another process: {error!r}"))
    handle_of(node).origins = known_origins
    return node


def _redeem(ticket: bytes, dtype: DTypeName, shape: Shape, known_origins: tuple[Origin, ...]) -> Array:
    return _resident(_take_over(ticket, shape, DTYPES[dtype], known_origins))


def _withdraw(ticket: bytes, shape: Shape, dtype: DType, lease: Lease) -> None:
    """Takes the array back and drops it, unless the ticket has been used or its daemon has gone."""
    if lease is session.lease:
        _take_over(ticket, shape, dtype, ())


def by_reference(
    x: Array, is_brief: bool = False, on_lent: Callable[[Callable[[], None]], object] | None = None
) -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """A brief ticket ends with this process. `on_lent` gets a function that withdraws the ticket."""
    node = x.node
    if node.op == ops.CONSTANT:
        return pickled(x, scalar if x.is_scalar else asarray, node.attr)
    if node.size == 0:
        return pickled(x, empty, node.shape, node.dtype)
    ticket = _lend(node, is_brief)
    settle(x)
    if on_lent is not None:
        on_lent(functools.partial(_withdraw, ticket, node.shape, node.dtype, session.lease))
    return pickled(x, _redeem, ticket, NAMES[node.dtype], node.shape, handle_of(stored(node)).origins)


ForkingPickler.register(Array, by_reference)
