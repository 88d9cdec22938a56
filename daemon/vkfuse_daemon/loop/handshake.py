"""The Unix socket: greetings, shared memory, and the end of a client."""

import contextlib
import ctypes
import os
import secrets
import socket
import struct
from collections.abc import Iterator

from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.link import Link
from vkfuse_daemon.state.segments import Segments, map_segment
from vkfuse_plan.errors import Error, LimitExceeded
from vkfuse_plan.limits import MAX_CLIENTS
from vkfuse_plan.wire import greetings
from vkfuse_settings import Settings
from vkfuse_settings.runtime import credentials

_SO_PEERGROUPS = 59
_MAX_GROUPS = 1 << 16


def _groups(link: socket.socket) -> list[int]:
    """The peer's own and supplementary groups, as of its connecting."""
    _, _, own = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    # Python's getsockopt has room for 256 groups only.
    further = (ctypes.c_uint * _MAX_GROUPS)()
    nbytes = ctypes.c_uint(ctypes.sizeof(further))
    if ctypes.CDLL(None).getsockopt(link.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, further, ctypes.byref(nbytes)):
        return [own]
    return [own, *further[: nbytes.value // ctypes.sizeof(ctypes.c_uint)]]


@contextlib.contextmanager
def greeting_from(link: socket.socket, group: int | None) -> Iterator[tuple[greetings.Greeting, list[int]]]:
    """The greeting of a peer who may make it, and the descriptors that came with it, which are closed afterwards."""
    raw, fds, _, _ = socket.recv_fds(link, greetings.MAX_PACKET_NBYTES, 1, socket.MSG_CMSG_CLOEXEC)
    try:
        uid, _ = credentials(link)
        is_owner = uid == os.geteuid() or (uid == 0 and group is not None)
        if not is_owner and group not in _groups(link):
            served = f"user {os.geteuid()}" if group is None else f"group {group}"
            raise Error(f"this daemon serves {served}, not user {uid}")
        greetings.check_version(raw)
        greeting = greetings.decode_greeting(raw)
        if isinstance(greeting, greetings.Stop) and not is_owner:
            raise Error(f"only root and user {os.geteuid()}, who runs it, may stop this daemon")
        yield greeting, fds
    finally:
        for fd in fds:
            os.close(fd)


def admit(
    link: socket.socket,
    hello: greetings.Hello,
    fds: list[int],
    providers: Providers,
    settings: Settings,
    client_count: int,
) -> Client:
    main, device = providers.main, hello.device.lower()
    if hello.provider not in ("auto", *providers.installed):
        raise Error(f"unknown provider {hello.provider[:80]!r}: choose from auto, {', '.join(providers.installed)}")
    if device not in ("auto", settings.device.lower()) and not main.is_device(device):
        raise Error(
            f"this client asks for device {hello.device[:80]!r}, but the running daemon uses {main.device}: "
            "`vkfuse doctor` lists the devices; for another, name another runtime_dir"
        )
    if hello.provider not in ("auto", main.name):
        raise Error(
            f"this client asks for provider {hello.provider[:80]!r}, but the running daemon uses {main.name!r}: "
            "end it with `vkfuse stop`, or name another runtime_dir"
        )
    if client_count >= MAX_CLIENTS:
        raise LimitExceeded(f"the daemon serves at most {MAX_CLIENTS} clients at once")
    # ZeroMQ keeps routing ids that begin with a zero byte for itself.
    token, (uid, pid) = b"c" + secrets.token_bytes(16), credentials(link)
    client = Client(token, Link(link, pid, carries_requests=hello.uses_link), Segments(map_segment(fds)), uid)
    client.last_serial = 0 if hello.uses_link else -1
    return client
