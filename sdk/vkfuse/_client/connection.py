"""One connection to the daemon: requests out, and a bound on those in flight. Sending takes the session's lock.

Each change of state is one run of plain stores: see `reentry.py`.
"""

import contextlib
import math
import select
import socket
import time
import weakref

from vkfuse._client import lanes
from vkfuse._client.greeting import greet
from vkfuse._client.lanes import Lane
from vkfuse._client.lease import Handle, Lease
from vkfuse._client.loans import Loans
from vkfuse._client.plans import Plans
from vkfuse._client.replies import GONE, Expected, Replies
from vkfuse._client.ring import Departure, Place, Ring
from vkfuse._client.segment import Segment
from vkfuse._client.waiting import pauses
from vkfuse._client.zeromq import ZeroMq
from vkfuse_plan.errors import DaemonLost, LimitExceeded
from vkfuse_plan.limits import MAX_QUEUED_NBYTES, MAX_REQUESTS_IN_FLIGHT, MAX_SEGMENTS
from vkfuse_plan.recent import Recent
from vkfuse_plan.wire import greetings, messages
from vkfuse_plan.wire.greetings import MAX_PACKET_NBYTES
from vkfuse_plan.wire.messages import Answer, Command, Define, Request
from vkfuse_settings import Settings, SettingsError

# A lane asks for a receipt after so many requests without a reply. With more than three to come it waits, once it has
# let go of the lock. With twice as many it waits even with the lock.
_RECEIPT_EVERY, _MAX_RECEIPTS = MAX_REQUESTS_IN_FLIGHT // 16, 3
# The same two bounds for the requests of all lanes.
CROWD, _MAX_OPEN = MAX_REQUESTS_IN_FLIGHT * 3 // 4, MAX_REQUESTS_IN_FLIGHT - 32
_MAX_LONG_NBYTES = MAX_QUEUED_NBYTES - MAX_REQUESTS_IN_FLIGHT * MAX_PACKET_NBYTES
_QUIETLY = int(socket.MSG_NOSIGNAL)
_NAME_COMMANDS = (messages.Publish, messages.Lookup, messages.Unpublish, messages.Published)


def _unshare(shared: "weakref.ref[Segment]") -> None:
    if (segment := shared()) is not None:
        segment.handle = None


class Connection:
    """Owns `link`. The daemon keeps this client's arrays for as long as the link is open."""

    def __init__(self, link: socket.socket, settings: Settings, greet_by: float = math.inf) -> None:
        self._link, self._zeromq, self.replies = link, ZeroMq(), Replies(link)
        self.loans = Loans()
        try:
            self.ring = Ring(self.replies)
            hello = greetings.Hello(
                greetings.PROTOCOL_VERSION, settings.provider, settings.device, settings.autostart, uses_link=True
            )
            welcome = greet(link, hello, [self.ring.segment.fd], greet_by, self._zeromq.file)
            if not self._zeromq.file:
                raise LimitExceeded("this process has run out of file descriptors: raise the limit (ulimit -n)")
            link.setblocking(False)
        except BaseException:
            self.close()
            raise
        self.token, self.memory_limit, self.daemon = welcome.token, welcome.memory_limit, welcome.stats or {}
        # Why this client may not use published names, if it may not.
        self.names_refusal: str | None = None
        # Commands wait here to travel with the next request, which is this lane's.
        self.outbox: list[Command] = []
        self.lane = Lane(0)
        self.departure = Departure()
        self.plan_id = Plans(self.outbox).id_of
        # Half the daemon's limit, since a release may arrive after the next share, or wait for a transfer.
        self._shared = Recent[int, weakref.ref[Segment]](MAX_SEGMENTS // 2, discard=_unshare)
        # The requests that name such segments.
        self.sharing: list[Expected] = []
        # That of the last request.
        self.serial = 0
        # The serials and sizes of those that were too long for the link, as long as they may be open.
        self._long: tuple[tuple[int, int], ...] = ()
        self._probe: Expected | None = None
        self.last_sync: Expected | None = None
        self._is_ahead = False
        # Ctrl-C may strike anywhere. This request may not have left, and whether it is for the link.
        self._unsent: tuple[bytes, bool] | None = None

    @property
    def is_alive(self) -> bool:
        """Asking takes in the replies that have come, so that they do not pile up in the daemon."""
        if self.replies.loss is not None:
            return False
        events = select.poll()  # a new one, since a signal handler may run inside it
        events.register(self._link, select.POLLIN)
        if not (found := events.poll(0)):
            return True
        self.replies.take_in_all()
        return found[0][1] == select.POLLIN and self.replies.loss is None

    def enter(self, lane: Lane) -> None:
        """What follows belongs to that lane. What another has left in the outbox is sent first."""
        if lane is not self.lane:
            if self.outbox:
                self.post()
            self.lane = lane

    def _send(self, raw: bytes, is_for_link: bool) -> None:
        if self.replies.loss is not None:
            raise GONE.exception()
        try:
            try:
                if is_for_link:
                    self._link.send(raw, _QUIETLY)
                    return
            except BlockingIOError:  # ZeroMQ always has room
                pass
            self._zeromq.send(self.token, raw)
        except (OSError, DaemonLost):
            self.replies.lose()
            raise GONE.exception() from None

    def post(
        self, *own: Command, wants_reply: bool = False, place: Place | None = None, is_aside: bool = False
    ) -> Expected | None:
        """Sends the outbox and `own` as one request. `place` is the part of the ring that they name.

        One that `is_aside` leaves the outbox alone, has a lane to itself, and does not wait for room.
        """
        if is_aside:
            lane, outbox = Lane(0), []
        else:
            settled, unfinished = self.replies.progress
            if self.serial - settled + len(unfinished) > _MAX_OPEN:
                self._make_room()
            if len(self.lane.receipts) > _MAX_RECEIPTS:
                self.lane.slow_down(2 * _MAX_RECEIPTS)
                self._is_ahead = True
            lane, outbox = self.lane, self.outbox
        if (unsent := self._unsent) is not None:
            self._send(*unsent)
        is_receipt = not wants_reply and lane.unanswered >= _RECEIPT_EVERY
        while True:
            serial, waiting = self.serial + 1, outbox[:]
            commands = [*waiting, *own]
            raw = messages.encode(Request(serial, commands, wants_reply or is_receipt, True, lane.number))
            expected = Expected(self.replies, serial) if wants_reply or is_receipt else None
            if (nbytes := len(raw)) > MAX_PACKET_NBYTES:
                self._make_room(nbytes)
            unsent, following = (raw, nbytes <= MAX_PACKET_NBYTES and Define not in map(type, commands)), Departure()
            if serial > self.serial and outbox == waiting:
                break
        if expected is not None:
            self.replies.expected[serial] = expected
        if place is not None:
            place.departure = self.departure
        if not is_aside:
            self.departure.serial, self.departure = serial, following
        outbox[:], self.serial, self._unsent = (), serial, unsent
        lane.last_call, lane.unanswered = None, 0 if expected else lane.unanswered + 1
        if is_receipt and expected is not None:
            lane.receipts += (expected,)
        if nbytes > MAX_PACKET_NBYTES:
            self._long += ((serial, nbytes),)
        self._send(*unsent)
        self._unsent = None
        return expected

    def request(self, *own: Command, place: Place | None = None) -> Expected:
        """`post`, with a reply."""
        if self.names_refusal is not None and any(isinstance(command, _NAME_COMMANDS) for command in own):
            raise SettingsError(self.names_refusal)
        expected = self.post(*own, wants_reply=True, place=place)
        assert expected is not None
        return expected

    def ask(self, *own: Command) -> Answer:
        """`request`, for a short wait or a connection that no other thread has."""
        return self.request(*own).answer()

    def keep_pace(self) -> None:
        """After sending, without the lock: a lane that is far ahead of the daemon waits."""
        if self._is_ahead:
            self._is_ahead = False
            lanes.current().slow_down(_MAX_RECEIPTS)

    def probe(self) -> None:
        """Has the daemon say soon how far it has come, whatever the lanes are waiting for."""
        if self._probe is None or self._probe.is_settled:
            self._probe = self.post(wants_reply=True, is_aside=True)
        elif (unsent := self._unsent) is not None:
            self._send(*unsent)

    def is_crowded(self, max_open: int = CROWD, nbytes: int = 0) -> bool:
        """Whether a further request, of that size if it is long, had better wait. Asking again later may tell more."""
        settled, unfinished = self.replies.progress
        if nbytes:
            long = self._long
            still_open = tuple([each for each in long if not self.replies.is_done(each[0])])
            if self._long is long:
                self._long = still_open
            nbytes = nbytes + sum(size for _, size in still_open) if still_open else 0
        if self.serial - settled + len(unfinished) <= max_open and nbytes <= _MAX_LONG_NBYTES:
            return False
        self.probe()
        return True

    def _make_room(self, nbytes: int = 0) -> None:
        for pause_s in pauses():
            if not (self.is_alive and self.is_crowded(_MAX_OPEN, nbytes)):
                return
            time.sleep(pause_s)

    def release(self, ids: list[int]) -> None:
        """A run that has not left yet, and that nothing follows, may write over those of them that it reads."""
        for last in self.outbox[-1:]:
            if type(last) is messages.Run:
                gone = set(ids)
                last.donated.extend([place for place, each in enumerate(last.inputs) if each in gone])
        self.outbox.append(messages.Release(ids))

    @property
    def may_share(self) -> bool:
        self.sharing[:] = [each for each in self.sharing if not each.is_settled]
        return len(self.sharing) < MAX_SEGMENTS // 4

    def share(self, segment: Segment, lease: Lease) -> int:
        """The daemon's name for a segment, which it is given if it has none yet."""
        if (handle := segment.handle) is not None and handle.lease is lease and self._shared.get(handle.id):
            return handle.id
        self._shared.make_room()
        segment.handle = handle = Handle(lease)
        for pause_s in pauses():
            try:
                socket.send_fds(self._link, [messages.encode(greetings.Share(handle.id))], [segment.fd])
                break
            except BlockingIOError:
                time.sleep(pause_s)
            except OSError as error:
                raise DaemonLost(f"the daemon did not take a segment: {error}") from None
        self._shared.put(handle.id, weakref.ref(segment))
        return handle.id

    def close(self, *, is_shared: bool = False) -> None:
        """`is_shared` says that another process has the link too, and goes on with it."""
        if is_shared:
            self.replies.loss = GONE
        else:
            self.replies.lose()
        self._zeromq.close()
        self.loans.close()
        self._link.close()

    def adopt(self) -> None:
        """In a child: have the daemon know this process as the client, and not its parent, who connected."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            proof, _ = map(stack.enter_context, socket.socketpair())
            socket.send_fds(self._link, [messages.encode(greetings.Adopt())], [proof.fileno()])

    def disown(self) -> None:
        """In a child: close the descriptors of the parent's connection."""
        self._zeromq.disown()
        self.close(is_shared=True)
