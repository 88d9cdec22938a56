"""The event loop."""

import contextlib
import logging
import math
import os
import select
import socket
import time
from collections.abc import Callable
from typing import Any, cast

import zmq

from vkfuse_daemon import lobby
from vkfuse_daemon.client import Client
from vkfuse_daemon.commands import UNKNOWN_SERIAL, Commands
from vkfuse_daemon.plugins import Providers
from vkfuse_daemon.scheduler import Scheduler
from vkfuse_plan import messages
from vkfuse_plan.errors import Error, LimitExceeded, ProtocolError
from vkfuse_plan.limits import MAX_CLIENTS, MAX_MESSAGE_NBYTES, MAX_QUEUED_NBYTES, MAX_REQUESTS_IN_FLIGHT
from vkfuse_plan.messages import Failure, Reply, Welcome
from vkfuse_settings import RuntimeDir, Settings

log = logging.getLogger("vkfuse")

_TRIM_AFTER_S = 5.0
_DRAIN_S = 10.0
# Waking on a core that has gone cold costs more than a small job, so with cores to spare the loop stays awake a while.
_SPIN_S = 0.002
_REQUESTS_PER_PASS = 256
# Plain integers: arithmetic on pyzmq's enums costs more than the calls that take them.
_DONTWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_POLLIN, _EVENTS, _RCVMORE = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.RCVMORE)


class Server:
    def __init__(self, runtime: RuntimeDir, providers: Providers, settings: Settings) -> None:
        self._runtime = runtime
        self._providers = providers
        self._settings = settings
        self._clients: dict[bytes, Client] = {}
        self._commands = Commands(providers, settings, self._clients, self._send)
        self._scheduler = Scheduler(providers.main, self._commands.serve, self._commands.drop)
        self._stop_by: float | None = None
        # Links that have yet to greet, oldest first, and those of `vkfuse stop`, which close when the daemon has gone.
        self._strangers: dict[socket.socket, None] = {}
        self._mourners: list[socket.socket] = []

        self._router: zmq.Socket[bytes] = zmq.Context().socket(zmq.ROUTER)
        self._router.router_mandatory = 1
        self._router.maxmsgsize = MAX_MESSAGE_NBYTES
        self._router.sndhwm = 2 * MAX_REQUESTS_IN_FLIGHT
        self._router.backlog = MAX_CLIENTS
        self._router.bind(f"ipc://{runtime.requests_path}")
        self._listener = lobby.listen(runtime.link_path)

        # All but ZeroMQ's socket hide behind one epoll descriptor, so a pass costs the same with any number of clients.
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._watch(self._listener.fileno(), self._accept)
        self._watch(self._scheduler.wakeup_fd, lambda: os.eventfd_read(self._scheduler.wakeup_fd))
        self._polled: list[tuple[Any, int]] = [(self._router, _POLLIN), (self._epoll.fileno(), _POLLIN)]

    def _watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._handlers[fd] = handler
        self._epoll.register(fd, select.EPOLLIN)

    def _unwatch(self, link: socket.socket) -> None:
        del self._handlers[link.fileno()]
        self._epoll.unregister(link)

    def stop(self) -> None:
        """Finish the work that was accepted, for a bounded time, and end `run`. Safe in a signal handler."""
        self._stop_by = self._stop_by or time.monotonic() + _DRAIN_S
        os.eventfd_write(self._scheduler.wakeup_fd, 1)

    def run(self) -> None:
        scheduler = self._scheduler
        while self._stop_by is None or not (scheduler.is_idle or time.monotonic() > self._stop_by):
            sleep_s = scheduler.advance(self._has_request)
            if not scheduler.is_idle:
                self._poll(_DRAIN_S if sleep_s is None else sleep_s)
            elif not self._wait_for_work():
                log.info("no clients for %g s", self._settings.idle_timeout_s)
                return

    def _wait_for_work(self) -> bool:
        """Returns False once the daemon has been without clients for its idle timeout."""
        scheduler, idle_since = self._scheduler, time.monotonic()
        while scheduler.is_idle and self._commands.has_spare_cores and time.monotonic() - idle_since < _SPIN_S:
            os.sched_yield()
            self._poll(0)
        is_trimmed = False
        while scheduler.is_idle and self._stop_by is None:
            idle_s = time.monotonic() - idle_since
            if not is_trimmed and idle_s >= _TRIM_AFTER_S:
                is_trimmed = True
                for provider in self._providers.all:
                    provider.trim()
            exit_s = math.inf if self._clients else self._settings.idle_timeout_s or math.inf
            if idle_s >= exit_s:
                return False
            self._poll(min(exit_s, math.inf if is_trimmed else _TRIM_AFTER_S) - idle_s)
        return True

    def _has_request(self) -> int:
        return cast(int, self._router.get(_EVENTS)) & _POLLIN

    def _poll(self, timeout_s: float) -> None:
        """Take in what has arrived, or arrives within the timeout."""
        events = zmq.zmq_poll(self._polled, int(1000 * min(timeout_s, 3600)) if timeout_s else 0)
        for source, _ in events:
            if source is self._router:
                self._receive()
            else:
                for fd, _ in self._epoll.poll(0):
                    if fd in self._handlers:
                        self._handlers[fd]()
        if 0 < timeout_s < 0.001 and not events:  # ZeroMQ counts whole milliseconds
            time.sleep(timeout_s)

    def _receive(self) -> None:
        router = self._router
        for _ in range(_REQUESTS_PER_PASS):
            token, raw = router.recv(), router.recv()
            client = self._clients.get(token)
            if router.get(_RCVMORE):
                router.recv_multipart()
                self._refuse(token, ProtocolError("a request is one frame"))
            elif client is None:
                self._refuse(token, ProtocolError("unknown client: say hello on the Unix socket first"))
            elif len(client.requests) >= MAX_REQUESTS_IN_FLIGHT or client.queued_nbytes > MAX_QUEUED_NBYTES:
                limits = f"{MAX_REQUESTS_IN_FLIGHT} requests and {MAX_QUEUED_NBYTES} bytes"
                self._refuse(token, LimitExceeded(f"a client may have at most {limits} in flight"))
            elif self._stop_by is None:
                client.requests.append(raw)
                client.queued_nbytes += len(raw)
                self._scheduler.notice(client)
            if not self._has_request():
                return

    def _refuse(self, token: bytes, error: Error) -> None:
        self._send(token, Reply(UNKNOWN_SERIAL, failure=Failure.of(error)))

    def _send(self, token: bytes, reply: Reply) -> None:
        try:
            self._router.send(token, _MORE)
            self._router.send(messages.encode(reply), _DONTWAIT)
        except zmq.ZMQError:
            # It has gone, or it has left more replies unread than it may have requests in flight.
            if token in self._clients:
                self._part(self._clients[token])

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            link, _ = self._listener.accept()
            link.setblocking(False)
            if len(self._strangers) >= MAX_CLIENTS:
                self._forget_stranger(oldest := next(iter(self._strangers)))
                oldest.close()
            self._strangers[link] = None
            self._watch(link.fileno(), lambda: self._greet(link))

    def _forget_stranger(self, link: socket.socket) -> None:
        del self._strangers[link]
        self._unwatch(link)

    def _greet(self, link: socket.socket) -> None:
        self._forget_stranger(link)
        try:
            with lobby.greeting_from(link) as (greeting, fds):
                welcome = self._welcome(link, greeting, fds)
        except (Error, OSError) as error:
            welcome = Welcome(failure=Failure.of(error))
        with contextlib.suppress(OSError):
            link.send(messages.encode(welcome))
        if not welcome.token and link not in self._mourners:
            link.close()

    def _welcome(self, link: socket.socket, greeting: messages.Greeting, fds: list[int]) -> Welcome:
        if isinstance(greeting, messages.Hello):
            client = lobby.admit(link, greeting, fds, self._providers, self._settings, len(self._clients))
            self._clients[client.token] = client
            self._watch(link.fileno(), lambda: self._hear(client))
            return Welcome(client.token, self._settings.memory_limit)
        if isinstance(greeting, messages.Stop):
            self._mourners.append(link)
            self.stop()
        return Welcome(stats=self._commands.stats())

    def _hear(self, client: Client) -> None:
        try:
            client.segments.receive()
        except (ProtocolError, OSError):
            self._part(client)

    def _part(self, client: Client) -> None:
        del self._clients[client.token]
        self._unwatch(client.link)
        client.link.close()
        self._scheduler.cancel(client)

    def close(self) -> None:
        self._listener.close()
        self._router.context.destroy(linger=1000)
        for path in (self._runtime.link_path, self._runtime.requests_path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        for link in (*self._strangers, *(client.link for client in self._clients.values())):
            link.close()
        for link in self._mourners:
            link.detach()  # left for the kernel to close as the process ends
