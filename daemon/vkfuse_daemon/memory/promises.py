"""The room that a run needs once it has written over an input, when running out of memory would lose that array."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from vkfuse_daemon.memory.eviction import Eviction
from vkfuse_daemon.plans.stages import Stage
from vkfuse_daemon.residency import Resident
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Work
from vkfuse_plan.errors import OutOfMemory
from vkfuse_plan.plan import Slot
from vkfuse_providers.spec import Change, Promise, Promiser, Provider

# A run that has less does not wait for the clients that larger ones have kept out.
_SMALL_NBYTES = 4 << 20


class Share(NamedTuple):
    """What some stages need of one provider."""

    provider: Provider[Any]
    # The arrays that they read there and do not make.
    slots: list[int]
    # None if they allocate nothing.
    promiser: Promiser | None
    # The most that they have allocated at once.
    nbytes: int


def shares_of(stages: Sequence[Stage], slots: Sequence[Slot], kept: Collection[int]) -> list[Share]:
    """It follows what running them allocates and frees. Raises OutOfMemory if a task does not say what it needs."""
    changes, found = defaultdict[Provider[Any], list[Change]](list), defaultdict[Provider[Any], set[int]](set)
    # For each array that they have made, its buffers. One that was taken over from an older array is None.
    made, numbers = dict[int, dict[Provider[Any], Change | None]](), itertools.count()

    def allocate(provider: Provider[Any], nbytes: int) -> Change:
        changes[provider].append(change := Change(next(numbers), nbytes))
        return change

    def free(provider: Provider[Any], change: Change | None) -> None:
        if change is not None:
            changes[provider].append(Change(change.number, -change.nbytes))

    for stage in stages:
        call, provider, taken = stage.call, stage.provider, dict(stage.in_place)
        if (scratch := getattr(stage.own_task, "scratch", None)) is None:
            raise OutOfMemory(f"the working memory of group {stage.number + 1} is not known")
        for slot in call.inputs:
            if slot not in made:
                found[provider].add(slot)
            elif provider not in made[slot]:
                made[slot][provider] = allocate(provider, slots[slot].nbytes)
        for place, slot in enumerate(call.outputs):
            if place in taken:
                made[slot] = {provider: made.get(call.inputs[taken[place]], {}).pop(provider, None)}
            else:
                made[slot] = {provider: allocate(provider, slots[slot].nbytes)}
        # A check has its records, which come first in its scratch, until the verdict is in.
        records = len(getattr(stage.own_task, "record_nbytes", scratch)) if stage.is_check else 0
        for change in [allocate(provider, nbytes) for nbytes in scratch if nbytes][records:]:
            free(provider, change)
        for slot in stage.expires:
            for each in made.pop(slot, {}).items() if slot not in kept else ():
                free(*each)
    shares = []
    for provider in dict.fromkeys(stage.provider for stage in stages):
        nbytes = max(itertools.accumulate([change.nbytes for change in changes[provider]], initial=0))
        promiser = provider.promiser(changes[provider]) if nbytes else None
        shares.append(Share(provider, list(found[provider]), promiser, nbytes))
    return shares


class Room:
    """The promises for one run. `values` are its arrays by slot, as they come and go."""

    def __init__(self, eviction: Eviction, host: Provider[Any], lane: Lane, values: dict[int, Resident]) -> None:
        self._eviction, self._host, self._lane, self._values = eviction, host, lane, values
        self._promises: list[Promise] = []
        self._is_large = False

    def _arrays(self, share: Share) -> list[Resident]:
        return [array for array in map(self._values.__getitem__, share.slots) if array.failure is None]

    def _attempt(self, shares: Sequence[Share]) -> Work[None]:
        self._eviction.begin_promise(self._lane, self._values.values(), is_large=self._is_large)
        try:
            for share in shares:
                for array in self._arrays(share):
                    if share.provider.name not in array.copies:
                        yield from self._eviction.bring(self._lane, array, share.provider)
            for share in shares:
                if share.promiser is not None:
                    self._promises.append(share.promiser())
        except BaseException:
            self.end()
            raise

    def take(self, shares: Sequence[Share]) -> Work[None]:
        """Brings the arrays to where they are read, and has the rest set aside. Raises OutOfMemory, with no promise."""
        eviction, lane = self._eviction, self._lane
        host = next((share for share in shares if share.provider is self._host), None)
        device = next((share for share in shares if share.provider is not self._host), None)
        held_nbytes = sum([array.nbytes for array in self._values.values()])
        self._is_large = held_nbytes + sum([share.nbytes for share in shares]) > _SMALL_NBYTES
        if self._is_large and eviction.is_contested:
            yield from eviction.let_others_in()
        while True:
            # It does not go ahead of groups that wait, or runs in a row would keep them out.
            has_queued = host is not None and (yield from self._host.wait_for_room(self._missing_nbytes(host)))
            with contextlib.suppress(OutOfMemory):
                return (yield from self._attempt(shares))
            if device is not None or not has_queued:  # or else the next in the queue was quicker
                break
        if any(self._nbytes(share) > share.provider.capacity_nbytes for share in shares):
            raise OutOfMemory("the rest of the plan does not fit on the device all at once")
        if host is not None:
            yield from eviction.make_host_room(self._missing_nbytes(host))
        if device is None:
            return (yield from self._attempt(shares))
        if host is not None and (nbytes := self._missing_nbytes(host)):
            # If this raises, spilling would only leave the host with less.
            self._host.promiser([Change(0, nbytes)])().end()
        yield from eviction.make_for(
            lane, lambda: self._attempt(shares), self._missing_nbytes(device), self._values.values()
        )

    def _nbytes(self, share: Share) -> int:
        return share.nbytes + sum(array.nbytes for array in self._arrays(share))

    def _missing_nbytes(self, share: Share) -> int:
        return share.nbytes + sum(x.nbytes for x in self._arrays(share) if share.provider.name not in x.copies)

    def use(self, work: Work[None]) -> Work[None]:
        """After `take`. The promises end with `work`."""
        try:
            yield from _drawing_on(self._promises, work) if self._promises else work
        finally:
            self.end()

    def end(self) -> None:
        while self._promises:
            self._promises.pop().end()
        self._eviction.end_promise(self._lane)


def _drawing_on(promises: Sequence[Promise], work: Work[None]) -> Work[None]:
    """`work`, whose steps alone may have the promised memory."""
    error: Exception | None = None
    try:
        while True:
            for promise in promises:
                promise.draw(True)
            try:
                awaited = next(work) if error is None else work.throw(error)
            except StopIteration:
                return
            finally:
                error = None
                for promise in promises:
                    promise.draw(False)
            try:
                yield awaited
            except Exception as failure:  # noqa: BLE001 - it belongs to the work that waited
                error = failure
    finally:
        work.close()
