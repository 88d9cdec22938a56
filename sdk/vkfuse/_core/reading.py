"""An array's values on the host: at once, within a timeout, or awaited."""

# Or those of inner functions would be worked out at each call.
from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from collections.abc import Coroutine
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkfuse._client import lanes, read_ahead, transfers
from vkfuse._client.connection import CROWD, Connection
from vkfuse._client.lease import Handle, handle_of
from vkfuse._client.replies import Expected
from vkfuse._client.session import session
from vkfuse._client.waiting import Waits, finish, wait_for
from vkfuse._core import slow_loops
from vkfuse._core.array_base import ArrayBase
from vkfuse._core.runs import Queued, id_of, settle, stored, using
from vkfuse._core.single_elements import SingleElements
from vkfuse._core.tape import tapes
from vkfuse._core.tracing import tracing
from vkfuse_plan.graph import Node
from vkfuse_plan.limits import INLINE_NBYTES
from vkfuse_plan.wire.messages import Read

# For one event loop: the reads that wait for their values, and the large ones that are being copied.
_MAX_AWAITED, _MAX_COPIES = CROWD, 4


class _Abandoned:
    """The reply that a read was waiting for, and the runs before it, which hold their results weakly."""

    def __init__(self, expected: Expected, undos: list[Queued]) -> None:
        self.expected = expected
        self._undos = [each._replace(evaluated=weakref.WeakValueDictionary(each.evaluated)) for each in undos]
        expected.wakers.append(self._settle)
        if expected.is_settled:
            self._settle()

    def _settle(self) -> None:
        """The runs keep their inputs resident, and nobody may ever read again."""
        self._stop_watching()
        if (reply := self.expected.reply) is None or reply.failure is None or reply.failure.kind != "OutOfMemory":
            self._undos = []

    def _stop_watching(self) -> None:
        with contextlib.suppress(ValueError):
            self.expected.wakers.remove(self._settle)

    def take_undos(self) -> list[Queued]:
        self._stop_watching()
        undos, self._undos = self._undos, []
        return undos


def _reading(node: Node, out: NDArray[Any]) -> Waits[None]:
    def begin(connection: Connection) -> Expected | Waits[None]:
        array_id = id_of(node)
        if out.nbytes <= INLINE_NBYTES:
            return connection.request(Read(array_id, 0, out.nbytes))
        return transfers.download(connection, handle_of(node), out)

    if (answer := (yield from using([node], begin))) is not None:
        transfers.fill(out, answer)


def _awaiting(node: Node, out: NDArray[Any]) -> Waits[bool]:
    """Until the values exist. Returns whether they are few, and have come along.

    It may be given up at any time. The next try then waits for the same reply, and can still undo what lacked memory.
    """
    undos, is_small = list[Queued](), out.nbytes <= INLINE_NBYTES
    asked: list[tuple[Handle, Expected]] = []

    def begin(connection: Connection) -> Expected:
        array_id, handle = id_of(node), handle_of(node)
        earlier, handle.abandoned = handle.abandoned, None
        if earlier is not None and earlier.expected.replies is connection.replies:
            expected: Expected = earlier.expected
            undos[:0] = earlier.take_undos()
            lanes.leave()  # that reply says nothing of the caller's work since, which the copy must not queue behind
        else:
            expected = connection.request(Read(array_id, 0, out.nbytes if is_small else 1))
        asked.append((handle, expected))
        return expected

    try:
        answer = yield from using([node], begin, undos=undos)
    except GeneratorExit:
        for handle, expected in asked:
            beside = [] if (other := handle.abandoned) is None else other.take_undos()
            handle.abandoned = _Abandoned(expected, [*beside, *undos])
        raise
    if is_small:
        transfers.fill(out, answer)
    return is_small


class _OnHost(NamedTuple):
    values: NDArray[Any]
    expected: None = None

    def fill(self, out: NDArray[Any]) -> None:
        out[...] = self.values.reshape(out.shape)


def _at_hand(node: Node) -> _OnHost | read_ahead.Call | None:
    """The values that need no request, since they are in this process or their jitted call has asked for them."""
    if type(handle := node.attr) is not Handle:
        return None
    return read_ahead.claim(handle) if handle.values is None else _OnHost(handle.values)


def _patiently(node: Node, out: NDArray[Any]) -> Waits[bool]:
    """`_awaiting`, for an array that may be empty or at hand."""
    if (source := _at_hand(node)) is None:
        return not out.size or (yield from _awaiting(node, out))
    yield from source.expected or ()
    source.fill(out)
    return True


def _fill(node: Node, out: NDArray[Any], timeout_s: float) -> None:
    if (source := _at_hand(node := stored(node))) is not None:
        if source.expected is not None:
            session.release_many()
            wait_for(source.expected, timeout_s)
        source.fill(out)
    elif out.size:
        is_patient = timeout_s < math.inf or (type(node.attr) is Handle and node.attr.abandoned is not None)
        if not (is_patient and finish(_awaiting(node, out), timeout_s)):
            finish(_reading(node, out))


def _downloaded(node: Node) -> NDArray[Any]:
    _fill(node, out := np.empty(node.shape, node.dtype), math.inf)
    return out


_single_elements, _lazy_reads = SingleElements(_downloaded), itertools.count(1)


def read(array: ArrayBase, out: NDArray[Any] | None = None, timeout_s: float = math.inf) -> NDArray[Any]:
    """The values, in a C-contiguous array of their size and dtype. It does not ask whether a gradient is lost."""
    node = array.node
    out = np.empty(node.shape, node.dtype) if out is None else out
    if node.args and next(_lazy_reads) % slow_loops.READS_A_SAMPLE == 0:
        slow_loops.note(slow_loops.reads, slow_loops.READS_A_SAMPLE, [node])
    may_stay_here = timeout_s == math.inf and not tapes and tracing.get() is None
    if may_stay_here and (value := _single_elements.value(node)) is not None:
        out[()] = value
    else:
        _fill(node, out, timeout_s)
        settle(array)
    return out


def read_async(array: ArrayBase, out: NDArray[Any] | None = None) -> Coroutine[Any, Any, NDArray[Any]]:
    """`read`, of the values that `array` has now."""
    from vkfuse._client.event_loops import finish_async  # asyncio is slow to import

    node = array.node
    values = np.empty(node.shape, node.dtype) if out is None else out

    async def numpy_async() -> NDArray[Any]:
        if not await finish_async(_patiently(stored(node), values), _MAX_AWAITED):
            await finish_async(_reading(stored(node), values), _MAX_COPIES)
        settle(array)
        return values

    return numpy_async()
