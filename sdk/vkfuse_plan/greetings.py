"""The messages on the Unix socket: one greeting and one answer, and after a Hello any number of Shares and Adopts."""

from typing import Any, TypeAlias

from vkfuse_plan.messages import ArrayId, Decoder, Failure
from vkfuse_plan.plan import Record

PROTOCOL_VERSION = 2
MAX_GREETING_NBYTES = 1 << 16


class Hello(Record, frozen=True, tag="hello"):
    """Sent with the descriptor of the client's shared-memory segment."""

    version: int
    provider: str
    device: str = "auto"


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
    """`token` is the client's ZeroMQ routing id. It is random, so no other daemon will ever know it."""

    token: bytes = b""
    memory_limit: int | None = None
    stats: dict[str, Any] | None = None
    failure: Failure | None = None


decode_greeting = Decoder[Greeting](Greeting, "greeting")
decode_share = Decoder[Share | Adopt](Share | Adopt, "share")
decode_welcome = Decoder[Welcome](Welcome, "welcome")
