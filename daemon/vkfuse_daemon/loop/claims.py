"""Which of a client's unfinished commands must wait for which: those that have an id in common. No I/O."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import GIVEN, Command, Failure, Span
from vkfuse_providers.spec import Latch

# The id of an array or a segment, `~plan_id`, or a published name.
Key: TypeAlias = int | str

# These speak of all that the client has sent before.
_AFTER_ALL = (messages.Sync, messages.Stats, messages.Report, messages.Bequeath)


def _segment(part: object) -> list[int]:
    return [part.segment] if isinstance(part, Span) and part.segment is not None else []


def _ids(inputs: list[int]) -> list[int]:
    return list(filter(GIVEN.__ne__, inputs)) if GIVEN in inputs else inputs


def ids_of(command: Command) -> tuple[Sequence[Key], Sequence[Key]]:
    """The ids that a command reads, and those that it makes, changes or drops.

    A name counts only where it is changed: a lookup gets the value that is there, as another process's would.
    """
    match command:
        case messages.Run():
            donated = [command.inputs[place] for place in command.donated if place < len(command.inputs)]
            written = [*_ids(donated), *[each for _, each in command.outputs]]
            segments = [key for each in command.given for key in _segment(each.data)]
            return [~command.plan_id, *_ids(command.inputs), *segments], written
        case messages.Read():
            return [command.array, *_segment(command.into)], ()
        case messages.Collect():
            return [key for array, span in command.parts for key in (array, *_segment(span))], ()
        case messages.Upload():
            return _segment(command.data), [command.array]
        case messages.Define() | messages.Forget():
            return (), [~command.plan_id]
        case messages.Explain():
            return [~command.plan_id, *command.inputs], ()
        case messages.Release() | messages.Lookup():
            return (), command.arrays
        case messages.Redeem() | messages.Reclaim():
            return (), [command.array]
        case messages.Lend():
            return [command.array], ()
        case messages.Publish():
            return [each for each in command.arrays if each is not None], [command.name]
        case messages.Unpublish():
            return (), [command.name]
    return (), ()


class Claim(Latch):
    """An unfinished command. It may begin once those in `after` have opened, and opens when it is done."""

    __slots__ = ("after", "command", "failure", "lane", "reads", "writes")

    def __init__(self, command: Command, lane: int) -> None:
        super().__init__()
        self.command, self.lane = command, lane
        self.reads, self.writes = ids_of(command)
        self.after: list[Claim] = []
        self.failure: Failure | None = None


class Claims:
    def __init__(self) -> None:
        self.all: set[Claim] = set()
        # For each id, the last command that changes it, and those that read it after that one.
        self._writers: dict[Key, Claim] = {}
        self._readers: dict[Key, set[Claim]] = {}
        # A fork gives away all arrays as they are then, so nothing overtakes it.
        self._fork: Claim | None = None

    def readers(self, key: int) -> Collection[Claim]:
        return self._readers.get(key, ())

    def is_going(self, key: int) -> bool:
        """Whether the last command that changes it drops it."""
        return key in self._writers and isinstance(self._writers[key].command, messages.Release | messages.Forget)

    def users(self, key: int) -> frozenset[Claim]:
        return frozenset(filter(None, [self._fork, self._writers.get(key), *self._readers.get(key, ())]))

    def add(self, command: Command, lane: int) -> Claim:
        """Commands are added in the order in which they were sent."""
        claim, writers, readers = Claim(command, lane), self._writers, self._readers
        after = set(self.all) if isinstance(command, _AFTER_ALL) else set(filter(None, [self._fork]))
        after.update(filter(None, map(writers.get, claim.reads)))
        for key in claim.writes:
            after.update(filter(None, [writers.get(key), *readers.pop(key, ())]))
        for key in claim.reads:
            readers.setdefault(key, set()).add(claim)
        writers.update(dict.fromkeys(claim.writes, claim))
        if isinstance(command, messages.Bequeath):
            self._fork = claim
        claim.after = list(after)
        self.all.add(claim)
        return claim

    def _stop_reading(self, claim: Claim, keys: Sequence[Key]) -> None:
        for key in keys:
            if (readers := self._readers.get(key)) is not None:
                readers.discard(claim)
                if not readers:
                    del self._readers[key]

    def begin(self, claim: Claim) -> None:
        """A run looks its plan up first of all, so the id is free for another plan however long that takes."""
        if isinstance(claim.command, messages.Run):
            self._stop_reading(claim, [~claim.command.plan_id])

    def finish(self, claim: Claim) -> None:
        self._stop_reading(claim, claim.reads)
        for key in claim.writes:
            if self._writers.get(key) is claim:
                del self._writers[key]
        if self._fork is claim:
            self._fork = None
        self.all.discard(claim)
        claim.open()
