"""Arrays on their way from one process to another. Whoever has the random ticket may take the array, once.

A ticket holds its array for ten minutes, and a brief one no longer than its lender stays. After that it is good for as
long as someone else does: a pool's tasks can wait in its pipe for hours.
"""

import math
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from vkfuse_daemon.residency import Account, ArrayId, Free, Residency, Resident
from vkfuse_plan.errors import LimitExceeded
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire.messages import MAX_TICKETS, TICKET_NBYTES, Failure

LIFETIME_S = 600.0
_LOST = Failure(
    "ArrayLost",
    "an array that multiprocessing passed by reference is not in this daemon: it was loaded before, comes from another "
    "daemon, or waited over ten minutes and its sender has dropped it (pickle.dumps passes one by value)",
)


class _Ticket(NamedTuple):
    # It stays on the lender's account, whether or not the lender is still there.
    lender: Account
    array: Resident
    expires_at: float
    is_brief: bool


class Tickets:
    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self._tickets: OrderedDict[bytes, _Ticket] = OrderedDict()
        self._lapsed = weakref.WeakValueDictionary[bytes, Resident]()

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def next_expiry(self) -> float:
        return next((ticket.expires_at for ticket in self._tickets.values()), math.inf)

    def lend(self, lender: Account, array: Resident, now: float, is_brief: bool = False) -> bytes:
        if lender.tickets >= MAX_TICKETS:
            raise LimitExceeded(f"at most {MAX_TICKETS} arrays can be on their way from one process to others")
        self._residency.hold(lender, array)
        lender.tickets += 1
        self._tickets[key := secrets.token_bytes(TICKET_NBYTES)] = _Ticket(lender, array, now + LIFETIME_S, is_brief)
        return key

    def _end(self, key: bytes) -> Collection[Free]:
        lender, array, *_ = self._tickets.pop(key)
        lender.tickets -= 1
        return self._residency.let_go(lender, array)

    def redeem(self, account: Account, key: bytes, array_id: ArrayId, slot: Slot) -> bool:
        """Whether the array was there. The taker may pass its limit: nothing is added, and a refusal would lose it."""
        ticket = self._tickets.get(key)
        array = self._lapsed.pop(key, None) if ticket is None else ticket.array
        found = array if array is not None and array.holds and not array.is_claimed else None
        self._residency.add(account, array_id, found or Resident(slot, _LOST))
        if ticket is not None:
            self._end(key)
        return found is not None

    def _lapse(self, key: bytes) -> Collection[Free]:
        if len(self._lapsed) < MAX_TICKETS:
            self._lapsed[key] = self._tickets[key].array
        return self._end(key)

    def expire(self, now: float) -> list[Free]:
        freed: list[Free] = []
        while self.next_expiry <= now:
            freed += self._lapse(next(iter(self._tickets)))
        return freed

    def drop_lender(self, lender: Account) -> list[Free]:
        tickets = self._tickets.items() if lender.tickets else ()
        brief = [key for key, ticket in tickets if ticket.is_brief and ticket.lender is lender]
        return [each for key in brief for each in self._lapse(key)]
