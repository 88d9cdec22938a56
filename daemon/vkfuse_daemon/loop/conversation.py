"""The order in which one client's requests are carried out and answered.

While all that are open have one lane, they simply run one after another. Once there is a second, each command is dealt
to a line for its lane, and `claims.py` says what it has to wait for. That ends when all is done.
"""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from msgspec import Raw, Struct
from msgspec.structs import replace

from vkfuse_daemon.execution.runs import failure_of
from vkfuse_daemon.loop.claims import Claim, Claims
from vkfuse_daemon.loop.requests import Requests
from vkfuse_daemon.loop.router import Router
from vkfuse_daemon.loop.scheduler import IDLE, LaneSteps, Scheduler
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Work
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Command, Failure, Reply, Request
from vkfuse_providers.spec import Latch, Steps

# Decoded commands take many times the room of their bytes. Past this, further requests wait as they came.
_MAX_DEALT_NBYTES = 16 << 20
_READS = messages.Read, messages.Collect


class _Open(Struct, eq=False):
    """A request that has begun."""

    request: Request[Raw]
    rest: Iterator[Command]
    command: Command | None = None
    failure: Failure | None = None
    # Those of its commands that were dealt, and that its reply waits for. Some run beside its lane.
    claims: Sequence[Claim] = ()


# Commands with their requests. None stands for the request's end.
_Line: TypeAlias = deque[tuple[_Open, Claim | None]]


class Conversation:
    def __init__(self, client: Client, requests: Requests, scheduler: Scheduler, router: Router) -> None:
        self._client, self._requests, self._scheduler, self._router = client, requests, scheduler, router
        self._is_over = False
        self._current: _Open | None = None
        self._claims = Claims()
        self._is_dealing = False
        self._lines: dict[object, _Line] = {}
        # The requests that have been dealt and are not done, oldest first, and what opens when the next one is.
        self._dealt: dict[_Open, None] = {}
        self._dealt_nbytes = 0
        self._progress: Latch | None = None
        # What the last front was in the middle of, until that is done.
        self._handed_over: dict[Lane, tuple[Claim, _Line]] = {}
        self._new_front()

    def _new_front(self) -> None:
        self._front = lane = Lane(self._client)
        self._scheduler.add(lane, self._serve(lane))

    def notice(self) -> None:
        """The client has new requests."""
        if self._client.has_several_lanes and not self._is_dealing:
            self._is_dealing = True
            if self._current is not None:
                self._hand_over(self._current)
        self._scheduler.notice(self._front)

    def _hand_over(self, current: _Open) -> None:
        """The lane that has been taking the requests stays with this one, and a new one takes the rest."""
        assert current.command is not None
        lane, self._current = current.request.lane, None
        self._claims.begin(claim := self._claims.add(current.command, lane))
        self._lines[lane] = line = _Line()
        self._handed_over[self._front] = claim, line
        self._new_front()
        self._deal(current)

    def cancel(self) -> None:
        """The client has gone."""
        self._client.requests.clear()
        lanes = [each for each in self._client.lanes if isinstance(each, Lane)]
        for lane in lanes:
            self._scheduler.cancel(lane)
        # Those that wait for another lane wake up, only to end.
        self._is_over = True
        for latch in filter(None, [*self._claims.all, self._progress]):
            latch.open()

    def _serve(self, lane: Lane) -> LaneSteps:
        """Works through the client's queue. Every request that fails is answered."""
        client, handlers, requests = self._client, self._requests.handlers, self._client.requests
        while True:
            while requests:
                request = requests.popleft()
                try:
                    current = _Open(request, iter(commands := messages.decode_commands(request.commands)))
                except ProtocolError as error:
                    self._router.close_request(client, request)
                    self._router.refuse(client, error)
                    continue
                if self._is_dealing:
                    self._deal(current)
                    while self._dealt_nbytes > _MAX_DEALT_NBYTES:
                        self._progress = Latch()
                        yield self._progress
                else:
                    self._current = current
                    for command in current.rest:
                        current.command = command
                        try:
                            if steps := handlers[type(command)](lane, command):
                                lane.is_answering = command is commands[-1] and type(command) in _READS
                                yield from steps
                        except Exception as error:  # noqa: BLE001 - the request boundary
                            current.failure = current.failure or failure_of(error)
                    lane.is_answering = False
                    if lane is not self._front:
                        claim, line = self._handed_over.pop(lane)
                        self._claims.finish(claim)
                        yield from self._work_through(lane, request.lane, line)
                        return
                    self._current = None
                    yield from self._conclude(lane, current, ())
                if requests:
                    yield None
            if self._is_dealing:
                self._stop_dealing_if_done()
            yield IDLE

    def _conclude(self, lane: Lane, current: _Open, unfinished: tuple[int, ...]) -> Steps:
        client, request, answer, lane.answer = self._client, current.request, lane.answer, None
        self._router.close_request(client, request)
        if request.wants_reply or current.failure is not None:
            has_spare_cores, warnings, client.warnings = self._requests.spinning.suits_clients, client.warnings, ()
            reply = Reply(request.serial, answer, current.failure, warnings, has_spare_cores, unfinished)
            if (uploading := client.uploading) is None or uploading.done():
                self._router.send(client, reply)
            elif isinstance(uploading, Latch):  # the lane goes on, so that a run can follow its uploads at once
                uploading.add_done_callback(functools.partial(self._send_unless_over, reply))
            else:
                return self._send_later(reply)
        return ()

    def _send_unless_over(self, reply: Reply, _opened: object) -> None:
        if not self._is_over:
            self._router.send(self._client, reply)

    def _send_later(self, reply: Reply) -> Work[None]:
        yield self._client.uploading
        self._router.send(self._client, reply)

    def _stop_dealing_if_done(self) -> None:
        if self._is_dealing and not (self._lines or self._client.requests or self._client.open_count):
            self._is_dealing = self._client.has_several_lanes = False

    def _deal(self, current: _Open) -> None:
        lane = current.request.lane
        self._dealt[current] = None
        current.claims = claims = list[Claim]()
        self._dealt_nbytes += len(current.request.commands)
        for command in current.rest:
            if isinstance(command, messages.Release):
                self._release(command, lane)
            elif isinstance(command, messages.Forget):
                if not self._claims.is_going(~command.plan_id):
                    self._when_free(self._claims.add(command, lane))
            else:
                claims.append(claim := self._claims.add(self._without_contest(command, lane), lane))
                # A plan is defined in a line of its own, so that other lanes need not wait for this one to use it.
                self._append(claim if isinstance(command, messages.Define) else lane, current, claim)
        self._append(lane, current, None)

    def _without_contest(self, command: Command, lane: int) -> Command:
        """A run copies an input that another lane has yet to read, rather than wait to write over it."""
        if not isinstance(command, messages.Run) or not command.donated:
            return command
        donated = [place for place in command.donated if place < len(command.inputs)]
        free = [x for x in donated if all(each.lane == lane for each in self._claims.readers(command.inputs[x]))]
        return replace(command, donated=free)

    def _release(self, command: messages.Release, lane: int) -> None:
        """Each array goes as soon as the commands that use it are done, and holds up nothing meanwhile."""
        by_users = defaultdict[frozenset[Claim], list[int]](list)
        for each in command.arrays:
            if not self._claims.is_going(each):
                by_users[self._claims.users(each)].append(each)
        for arrays in by_users.values():
            self._when_free(self._claims.add(messages.Release(arrays), lane))

    def _when_free(self, claim: Claim, _opened: object = None) -> None:
        """For a command that takes no steps."""
        while claim.after:
            if not (earlier := claim.after.pop()).done():
                earlier.add_done_callback(functools.partial(self._when_free, claim))
                return
        if not self._is_over:
            self._requests.handlers[type(claim.command)](self._front, claim.command)
            self._claims.finish(claim)

    def _append(self, name: object, current: _Open, claim: Claim | None) -> None:
        if (line := self._lines.get(name)) is None:
            self._lines[name] = line = _Line()
            self._scheduler.add(lane := Lane(self._client), self._work_through(lane, name, line))
            self._scheduler.notice(lane)
        line.append((current, claim))

    def _work_through(self, lane: Lane, name: object, line: _Line) -> LaneSteps:
        while line and not self._is_over:
            current, claim = line.popleft()
            for earlier in current.claims if claim is None else claim.after:
                if not earlier.done():
                    yield earlier
            if claim is None:
                current.failure = current.failure or next((x.failure for x in current.claims if x.failure), None)
                yield from self._conclude(lane, current, self._end(current))
                if line:
                    yield None
                continue
            claim.after = []
            self._claims.begin(claim)
            try:
                yield from self._requests.handlers[type(claim.command)](lane, claim.command)
            except Exception as error:  # noqa: BLE001 - the request boundary
                claim.failure = failure_of(error)
            self._claims.finish(claim)
        del self._lines[name]
        self._stop_dealing_if_done()

    def _end(self, current: _Open) -> tuple[int, ...]:
        """Returns the serials of the earlier requests that are not done."""
        earlier = itertools.takewhile(lambda each: each is not current, self._dealt)
        unfinished = tuple([each.request.serial for each in earlier])
        del self._dealt[current]
        self._dealt_nbytes -= len(current.request.commands)
        if self._progress is not None:
            self._progress.open()
        return unfinished
