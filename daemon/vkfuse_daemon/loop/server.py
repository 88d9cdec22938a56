"""The event loop."""

import contextlib
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from vkfuse_daemon.loop import handshake
from vkfuse_daemon.loop.conversation import Conversation
from vkfuse_daemon.loop.poller import Poller
from vkfuse_daemon.loop.requests import Requests
from vkfuse_daemon.loop.router import Router
from vkfuse_daemon.loop.scheduler import Scheduler
from vkfuse_daemon.loop.zeromq import ZeroMq
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.process import confinement, logs, upgrades
from vkfuse_daemon.process.control import CODE, DRAIN_S, LINK, LISTENER, LOG, PING, PONG, STOPPING, Handover
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.lane import Lane
from vkfuse_plan.errors import DaemonLost, Error, ProtocolError
from vkfuse_plan.limits import HANDSHAKE_S, MAX_CLIENTS
from vkfuse_plan.wire import greetings, messages
from vkfuse_plan.wire.greetings import Welcome
from vkfuse_plan.wire.messages import Failure

log = logging.getLogger("vkfuse")

# With cores to spare, the loop stays awake this long.
_SPIN_S = 0.002
# Looking for an upgrade takes a millisecond, which a pool of forking clients should not each pay.
_UPGRADE_CHECK_S = 1


class Server:
    def __init__(self, handover: Handover, providers: Providers) -> None:
        self._handover = handover
        self._providers = providers
        self._settings = handover.settings
        self._clients: dict[bytes, Client] = {}
        self._conversations: dict[Client, Conversation] = {}
        self._requests = Requests(providers, self._settings, self._clients)
        self._zeromq = ZeroMq(handover, self._clients)
        self._router = Router(self._zeromq, self._requests.counters, self._part)
        self._scheduler = Scheduler(providers.main, self._drop)
        self._started_at = time.monotonic()
        self._stop_by = math.inf
        self._is_outdated, self._looked_at = False, -math.inf
        # Links that have yet to greet, oldest first, and when each must have.
        self._strangers: dict[socket.socket, float] = {}

        self._poller = Poller()
        self._watch = self._poller.watch
        self._watch(self._zeromq.fd, self._router.receive)
        self._watch(handover.channel.fileno(), self._hear_supervisor)
        self._watch(self._scheduler.wakeup_fd, lambda: os.eventfd_read(self._scheduler.wakeup_fd))

        if self._settings.metrics_port is not None:
            from vkfuse_daemon.insight.metrics import Metrics

            metrics = Metrics(self._settings.metrics_port, self._status)
            self._watch(metrics.wakeup_fd, metrics.answer)
        self._listen(handover.listener)

    def _listen(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        listener.listen(MAX_CLIENTS)
        self._watch(listener.fileno(), self._accept)

    def _unwatch(self, link: socket.socket) -> None:
        self._poller.unwatch(link.fileno())

    def stop(self) -> None:
        """Finish the work that was accepted, for a bounded time, and end `run`. Safe in a signal handler."""
        if self._router.is_accepting:
            self._router.is_accepting, self._stop_by = False, time.monotonic() + DRAIN_S
            self._handover.say(STOPPING)
            os.eventfd_write(self._scheduler.wakeup_fd, 1)

    def run(self) -> bool:
        """Returns whether all work was finished."""
        scheduler, router, foresight = self._scheduler, self._router, self._requests.foresight
        while router.is_accepting or self._is_draining():
            sleep_s = scheduler.advance(self._poller.has_events)
            if foresight.has_steps and scheduler.has_time_to_spare:
                foresight.advance()
                self._poll(0)
            elif not scheduler.is_idle or (not router.is_accepting and router.owes_replies):
                self._poll(math.inf if sleep_s is None else sleep_s)
            elif not self._wait_for_work():
                log.info("no clients for %g s", self._settings.idle_timeout_s)
                self.stop()
        return scheduler.is_idle

    def _is_draining(self) -> bool:
        """A link takes only a few replies at a time, so some may be left when the work is done."""
        return (self._router.owes_replies or not self._scheduler.is_idle) and time.monotonic() <= self._stop_by

    def _wait_for_work(self) -> bool:
        """Returns False once the daemon has been without clients for its idle timeout."""
        scheduler, idle_since = self._scheduler, time.monotonic()
        while scheduler.is_idle and self._requests.spinning.suits_daemon and time.monotonic() - idle_since < _SPIN_S:
            os.sched_yield()
            self._poll(0)
        while scheduler.is_idle and self._router.is_accepting:
            due_s = self._requests.tend(now := time.monotonic())
            if self._clients or self._requests.keeps_anything:
                idle_since, exit_s = now, math.inf
            else:
                exit_s = (self._settings.idle_timeout_s or math.inf) - (now - idle_since)
            if exit_s <= 0:
                break
            self._poll(min(exit_s, due_s))
        self._requests.tuning.abandon(time.monotonic())
        return not (scheduler.is_idle and self._router.is_accepting)

    def _poll(self, timeout_s: float) -> None:
        """Take in what has arrived, or arrives within the timeout."""
        due_at = min(self._router.retry_at, self._stop_by)
        if due_at < math.inf or self._strangers:
            now = time.monotonic()
            timeout_s = max(0, min(timeout_s, self._expire_strangers(now) - now, due_at - now))
            if now >= self._router.retry_at:
                self._router.retry()
        if self._zeromq.may_have_more:
            self._router.receive()
            timeout_s = 0
        self._poller.poll(min(timeout_s, 3600))

    def _hear_supervisor(self) -> None:
        try:
            kind, fds, _, _ = socket.recv_fds(self._handover.channel, 1, 1)
        except ConnectionError:
            return
        if kind == PING:
            self._answer_ping()
        for fd in fds:
            os.set_inheritable(fd, False)
            if kind == LINK:
                self._await_greeting(socket.socket(fileno=fd))
            elif kind == LISTENER:
                self._replace_listener(socket.socket(fileno=fd))
            elif kind == CODE:
                upgrades.import_from(fd)
            elif kind == LOG:
                logs.move_to(fd)
                os.close(fd)

    def _replace_listener(self, listener: socket.socket) -> None:
        while self._accept():
            pass
        self._unwatch(self._listener)
        self._listener.close()
        self._listen(listener)

    def _answer_ping(self) -> None:
        """Only once the device has run what it has now, so that a device that hangs is silence too."""
        if self._scheduler.is_idle or (running := self._providers.main.finish()) is None:
            self._handover.say(PONG)
        else:
            running.add_done_callback(lambda _: self._handover.say(PONG))

    def _accept(self) -> bool:
        try:
            link, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        self._await_greeting(link)
        return True

    def _await_greeting(self, link: socket.socket) -> None:
        link.setblocking(False)
        if len(self._strangers) >= MAX_CLIENTS:
            self._expire_strangers(next(iter(self._strangers.values())))
        self._strangers[link] = time.monotonic() + HANDSHAKE_S
        self._watch(link.fileno(), lambda: self._greet(link))

    def _expire_strangers(self, now: float) -> float:
        """Returns when the next is due."""
        while self._strangers:
            link, due_at = next(iter(self._strangers.items()))
            if due_at > now:
                return due_at
            self._greet(link)  # its greeting may have come while this process was stopped
        return math.inf

    def _greet(self, link: socket.socket) -> None:
        del self._strangers[link]
        self._unwatch(link)
        try:
            with handshake.greeting_from(link, self._settings.group) as (greeting, fds):
                welcome = self._welcome(link, greeting, fds)
        except BlockingIOError:
            welcome = Welcome(failure=Failure.of(DaemonLost(f"a greeting must come within {HANDSHAKE_S} s")))
        except (Error, OSError) as error:
            welcome = Welcome(failure=Failure.of(error))
        if welcome is not None:
            with contextlib.suppress(OSError):
                socket.send_fds(
                    link, [messages.encode(welcome)], [self._handover.requests_file] if welcome.token else []
                )
        if welcome is None or not welcome.token:
            link.close()

    def _welcome(self, link: socket.socket, greeting: greetings.Greeting, fds: list[int]) -> Welcome | None:
        if isinstance(greeting, greetings.Hello):
            holds_nothing = not (self._clients or self._requests.keeps_anything)
            is_outdated = self._notice_upgrade()
            if is_outdated and holds_nothing and self._handover.is_autostarted and greeting.would_start:
                self.stop()
            if not self._router.is_accepting:
                self._handover.say(STOPPING, "", link)  # it will try again once this daemon has gone
                return None
            client = handshake.admit(link, greeting, fds, self._providers, self._settings, len(self._clients))
            self._clients[client.token] = client
            self._requests.spinning.count(len(self._clients))
            self._conversations[client] = Conversation(client, self._requests, self._scheduler, self._router)
            client.notice, client.segments.receive = self._conversations[client].notice, self._hearing(client)
            self._watch(link.fileno(), client.segments.receive)
            told = {"settings": self._handover.told_settings, "outdated": is_outdated}
            told |= {"provider": self._providers.main.name, "moving_limits": self._providers.moving_limits}
            return Welcome(client.token, self._requests.memory_limit, told)
        if isinstance(greeting, greetings.Stop):
            self._handover.say(STOPPING, "", link)
            self.stop()
        return Welcome(stats=self._status())

    def _notice_upgrade(self) -> bool:
        now = time.monotonic()
        if not self._is_outdated and (not self._clients or now - self._looked_at > _UPGRADE_CHECK_S):
            self._is_outdated, self._looked_at = self._handover.installation.has_changed(), now
            if self._is_outdated:
                log.info("vkfuse has been upgraded or changed since this daemon started")
        return self._is_outdated

    def _status(self) -> dict[str, Any]:
        return self._requests.stats() | {
            "paused_clients": self._router.paused_count,
            "supervisor_pid": os.getppid(),
            "restarts": self._handover.restarts,
            "uptime_s": round(time.monotonic() - self._started_at, 3),
            "protocol": greetings.PROTOCOL_VERSION,
            "autostarted": self._handover.is_autostarted,
            "outdated": self._notice_upgrade(),
            "state_dir": str(self._settings.state_dir).encode(errors="backslashreplace").decode(),
            "limits": confinement.limits(),
        }

    def _hearing(self, client: Client) -> Callable[[], bool]:
        def hear() -> bool:
            """Whether its link had a message."""
            try:
                if request := client.link.receive(client.segments):
                    self._router.take(client, request)
            except (ProtocolError, OSError):
                self._part(client)
                return False
            return request is not None

        return hear

    def _part(self, client: Client) -> None:
        if (conversation := self._conversations.pop(client, None)) is not None:
            del self._clients[client.token]
            self._requests.spinning.count(len(self._clients))
            self._router.forget(client)
            self._unwatch(client.link.socket)
            client.link.socket.close()
            client.notice = client.segments.receive = bool
            conversation.cancel()

    def _drop(self, lane: Lane) -> None:
        lane.end()
        if not lane.client.lanes:
            self._requests.drop(lane.client)

    def close(self) -> None:
        self._requests.close()
        self._zeromq.close()
        for link in (*self._strangers, *(client.link.socket for client in self._clients.values())):
            link.close()
