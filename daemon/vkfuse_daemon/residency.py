"""Who holds each array and where its copies are. No I/O: what must be freed comes back as values."""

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
        freed, self.copies = list(map(Free._make, self.copies.items())), {}
        return freed


class Residency:
    def __init__(self) -> None:
        self._held: dict[ClientId, dict[ArrayId, Resident]] = {}
        self.arrays = 0
        self.resident_nbytes = 0

    def _count(self, array: Resident, sign: int) -> None:
        if array.failure is None:
            self.arrays += sign
            self.resident_nbytes += sign * array.nbytes

    def _hold(self, array: Resident) -> None:
        array.holds += 1
        if array.holds == 1:
            self._count(array, 1)

    def _let_go(self, array: Resident) -> list[Free]:
        array.holds -= 1
        if array.holds:
            return []
        self._count(array, -1)
        return array.vacate()

    def check_unused(self, client: ClientId, array_id: ArrayId) -> None:
        if array_id in self._held.get(client, ()):
            raise ProtocolError(f"array id {array_id} is in use")

    def add(self, client: ClientId, array_id: ArrayId, array: Resident) -> None:
        self.check_unused(client, array_id)
        self._held.setdefault(client, {})[array_id] = array
        self._hold(array)

    def get(self, client: ClientId, array_id: ArrayId) -> Resident:
        try:
            return self._held[client][array_id]
        except KeyError:
            raise ProtocolError(f"no array has id {array_id}") from None

    def fail(self, array: Resident, failure: Failure) -> list[Free]:
        self._count(array, -1)
        array.failure = failure
        return array.vacate()

    def release(self, client: ClientId, array_id: ArrayId) -> list[Free]:
        """An unknown id is no error: the client may have been interrupted before it sent the array."""
        array = self._held.get(client, {}).pop(array_id, None)
        return [] if array is None else self._let_go(array)

    def bequeath(self, parent: ClientId, child: ClientId) -> None:
        if self._held.get(child):
            raise ProtocolError("only a new client can inherit arrays")
        self._held[child] = {key: each for key, each in self._held.get(parent, {}).items() if not each.missing_nbytes}
        for array in self._held[child].values():
            self._hold(array)

    def drop_client(self, client: ClientId) -> list[Free]:
        return [free for array in self._held.pop(client, {}).values() for free in self._let_go(array)]
