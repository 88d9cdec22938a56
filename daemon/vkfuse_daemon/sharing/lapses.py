"""When the name of a model's weights goes: once no client has held them for a while."""

import math
from collections.abc import Sequence

from vkfuse_daemon.residency import Account, Resident
from vkfuse_daemon.sharing.store import Key

# Long enough for a pool of workers to be restarted.
LINGER_S = 60.0
_LOOKS_IN_LINGER = 4


def holders(arrays: Sequence[Resident]) -> set[Account]:
    return {account for array in arrays for account in array.holds if not account.is_user}


class Lapses:
    """Nothing tells it when a client lets go, so it looks a few times in each `linger_s`."""

    def __init__(self, linger_s: float) -> None:
        self._linger_s = linger_s
        self.arrays: dict[Key, Sequence[Resident]] = {}
        self._unused_since: dict[Key, float] = {}
        self._looked_at = -math.inf

    @property
    def next_look(self) -> float:
        return self._looked_at + self._linger_s / _LOOKS_IN_LINGER if self.arrays else math.inf

    def note_use(self, key: Key) -> None:
        self._unused_since.pop(key, None)

    def forget(self, key: Key) -> None:
        self.arrays.pop(key, None)
        self.note_use(key)

    def lapsed(self, now: float) -> list[Key]:
        if now < self.next_look:
            return []
        self._looked_at = now
        unused = [key for key, arrays in self.arrays.items() if not holders(arrays)]
        self._unused_since = {key: self._unused_since.get(key, now) for key in unused}
        return [key for key, since in self._unused_since.items() if now - since >= self._linger_s]
