"""Who holds each array and where its copies are. No I/O: what must be freed comes back as values."""

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.messages import Failure
from vkfuse_plan.plan import Slot

ClientId: TypeAlias = bytes
ArrayId: TypeAlias = int


class Free(NamedTuple):
    provider: str
    buffer: object


class Resident:
    """An immutable array, or the failure that took its place."""

    __slots__ = ("copies", "failure", "holds", "missing_nbytes", "nbytes", "slot")

    def __init__(
        self,
        slot: Slot,
        copies: dict[str, object] | None = None,
        failure: Failure | None = None,
        missing_nbytes: int = 0,
    ) -> None:
        self.slot = slot
        self.nbytes = slot.nbytes
        # Valid copies, by provider name.
        self.copies = copies or {}
        self.failure = failure
        # Bytes that an upload in parts has yet to bring. Until it ends, the rest holds someone else's old data.
        self.missing_nbytes = missing_nbytes
        self.holds = 0

    def vacate(self) -> list[Free]:
        freed, self.copies = [Free(*copy) for copy in self.copies.items()], {}
        return freed


class Residency:
    def __init__(self) -> None:
        self._held: defaultdict[ClientId, dict[ArrayId, Resident]] = defaultdict(dict)
        self.arrays = 0
        self.resident_nbytes = 0

    def _let_go(self, array: Resident) -> list[Free]:
        array.holds -= 1
        return [] if array.holds else self._end(array)

    def _end(self, array: Resident) -> list[Free]:
        if array.failure is None:
            self.arrays -= 1
            self.resident_nbytes -= array.nbytes
        return array.vacate()

    def check_unused(self, client: ClientId, array_id: ArrayId) -> None:
        if array_id in self._held[client]:
            raise ProtocolError(f"array id {array_id} is in use")

    def add(self, client: ClientId, array_id: ArrayId, array: Resident) -> None:
        """`array` is new: nobody holds it yet."""
        if self._held[client].setdefault(array_id, array) is not array:
            raise ProtocolError(f"array id {array_id} is in use")
        array.holds = 1
        if array.failure is None:
            self.arrays += 1
            self.resident_nbytes += array.nbytes

    def get(self, client: ClientId, array_id: ArrayId) -> Resident:
        try:
            return self._held[client][array_id]
        except KeyError:
            raise ProtocolError(f"no array has id {array_id}") from None

    def fail(self, array: Resident, failure: Failure) -> list[Free]:
        freed, array.failure = self._end(array), failure
        return freed

    def release(self, client: ClientId, array_id: ArrayId) -> list[Free]:
        """An unknown id is no error: the client may have been interrupted before it sent the array."""
        array = self._held[client].pop(array_id, None)
        return [] if array is None else self._let_go(array)

    def bequeath(self, parent: ClientId, child: ClientId) -> None:
        if self._held.get(child):
            raise ProtocolError("only a new client can inherit arrays")
        self._held[child] = {key: each for key, each in self._held.get(parent, {}).items() if not each.missing_nbytes}
        for array in self._held[child].values():
            array.holds += 1

    def drop_client(self, client: ClientId) -> list[Free]:
        return [free for array in self._held.pop(client, {}).values() for free in self._let_go(array)]
