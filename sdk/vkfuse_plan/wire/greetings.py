"""The messages on the Unix socket: one greeting and one answer, and after a Hello any number of Shares and Adopts.

Status, Stop, Welcome and the first field of Hello are the same in every version, so that any two can tell each other
apart, and either can stop the other.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec

from vkfuse_plan.errors import Error
from vkfuse_plan.plan import Record
from vkfuse_plan.wire.messages import ArrayId, Decoder, Failure, decoder

PROTOCOL_VERSION = 5
# For any one message on the link.
MAX_PACKET_NBYTES = 1 << 16


class Hello(Record, frozen=True, tag="hello"):
    """Sent with the descriptor of the client's shared-memory segment."""

    version: int
    provider: str
    device: str = "auto"
    # The client would start a daemon if this one left.
    would_start: bool = False
    # The client may send requests over the link too, numbers them from 1 without a gap, and gets all replies there.
    uses_link: bool = False


class _AnyGreeting(msgspec.Struct, array_like=True):
    tag: str
    version: Any = None


class Status(Record, frozen=True, tag="status"):
    pass


class Stop(Record, frozen=True, tag="stop"):
    pass


Greeting: TypeAlias = Hello | Status | Stop


class Share(Record, frozen=True, tag="share"):
    """Sent with the descriptor of a further segment, before any request names it. It is released like an array."""

    segment: ArrayId


class Adopt(Record, frozen=True, tag="adopt"):
    """Sent after a fork, with an end of a new socket pair, from which the kernel tells the client's process id."""


class Welcome(Record, frozen=True):
    """`token` is the client's ZeroMQ routing id. It is random, so no other daemon will ever know it.

    For a Hello, `stats` has the daemon's `settings` and whether it is `outdated`, and the descriptor of the ZeroMQ
    socket's file comes along.
    """

    token: bytes = b""
    memory_limit: int | None = None
    stats: dict[str, Any] | None = None
    failure: Failure | None = None


def protocol_of(stats: Mapping[str, Any]) -> int:
    """From the answer to a Status. The first version did not say."""
    return int(stats.get("protocol", 1))


def other_version(daemon: int, client: int) -> str:
    cure = (
        "end the daemon with `vkfuse stop`, or restart its service. Arrays that are only in its memory go with it"
        if daemon < client
        else "upgrade vkfuse where this program runs, and start the program again"
    )
    older = "an older" if daemon < client else "a newer"
    return f"the daemon is {older} version of vkfuse: it speaks protocol {daemon} and this client {client}: {cure}"


def check_version(raw: bytes) -> None:
    """Before a greeting is decoded, since another version's Hello may have other fields."""
    start = _decode_start(raw)
    if start.tag == "hello" and isinstance(start.version, int) and start.version != PROTOCOL_VERSION:
        raise Error(other_version(PROTOCOL_VERSION, start.version))


_decode_start: Decoder[_AnyGreeting] = decoder(_AnyGreeting, "greeting")
decode_greeting: Decoder[Greeting] = decoder(Greeting, "greeting")
decode_share: Decoder[Share | Adopt] = decoder(Share | Adopt, "share")
decode_welcome: Decoder[Welcome] = decoder(Welcome, "welcome")
