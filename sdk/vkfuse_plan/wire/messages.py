"""The requests of a client and the replies of the daemon. docs/protocol.md describes the conversation."""

from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeAlias, TypeVar

import msgspec
from msgspec import Meta
from numpy.linalg import LinAlgError

from vkfuse_plan import errors
from vkfuse_plan.limits import INLINE_NBYTES, MAX_PLAN_NBYTES, MAX_PLANS, MAX_SPAN_NBYTES, TRANSFER_ALIGNMENT
from vkfuse_plan.plan import Index, Plan, Record, Slot
from vkfuse_plan.templates import Gaps
from vkfuse_plan.wire.trees import MAX_TREE_ITEMS, Tree

MAX_NAME_NBYTES = 1024
# A name that begins so has a model's weights. It lapses when no client holds them, and `published` leaves it out.
MODEL_PREFIX = "vkfuse.onnx:"
# For one user.
MAX_NAMES = 1 << 16
# For one client.
MAX_TICKETS = 1 << 20
MAX_DEFINED_NBYTES = 32 << 20
TICKET_NBYTES = 16
# For one command.
MAX_COLLECTED = 256

# Array ids and plan ids are chosen by the client and mean nothing to any other.
ArrayId = Annotated[int, Meta(ge=0)]
PlanId = Annotated[int, Meta(ge=0, lt=MAX_PLANS)]
Start = Annotated[int, Meta(ge=0, multiple_of=TRANSFER_ALIGNMENT)]
Inline = Annotated[bytes, Meta(min_length=1, max_length=INLINE_NBYTES)]
# In the place of an id, for an input that comes with its run.
GIVEN = -1

_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        errors.OutOfMemory, errors.LimitExceeded, errors.ProtocolError, errors.ArrayLost, errors.DaemonLost,
        errors.ArrayDamaged, errors.NotPublished, errors.StorageError, errors.PluginError,
        errors.Error, ValueError, IndexError, OverflowError, TypeError, ZeroDivisionError, LinAlgError,
    )
}  # fmt: skip


class Failure(Record, frozen=True):
    """An exception, as data."""

    kind: str
    message: str
    errno: int | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind, errno = type(error).__name__, None
        if _ERRORS.get(kind) is not type(error):
            kind, message = "OutOfMemory" if isinstance(error, MemoryError) else "Error", f"{kind}: {error}"
        elif isinstance(error, OSError) and error.errno is not None:
            message, errno = str(error.strerror), error.errno
        else:
            message = error.args[0] if isinstance(error, KeyError) else str(error)
        # A path need not be UTF-8, and a reply that cannot be encoded would end the daemon.
        return cls(kind, message.encode(errors="backslashreplace").decode(), errno)

    def exception(self) -> Exception:
        kind = _ERRORS.get(self.kind, errors.Error)
        return kind(self.message) if self.errno is None else kind(self.errno, self.message)


# Requests, each a list of commands that run in order.


class Span(Record, frozen=True):
    """Bytes of shared memory: of the segment that came with the Hello, unless another is named."""

    offset: Index
    nbytes: Annotated[int, Meta(ge=1, le=MAX_SPAN_NBYTES)]
    segment: ArrayId | None = None


class Define(Record, frozen=True, tag="define"):
    """With `gaps`, `plan` lacks some integers, which each run brings as its `sizes`.

    `is_for_new_size` is only counted: the client had a plan for the same graph with other numbers.
    """

    plan_id: PlanId
    plan: Annotated[bytes, Meta(max_length=MAX_PLAN_NBYTES)]
    gaps: Gaps = ()
    is_for_new_size: bool = False


class Forget(Record, frozen=True, tag="forget"):
    plan_id: PlanId


class Upload(Record, frozen=True, tag="upload"):
    """The bytes of an array from `start` on. The part at 0 creates it, and each next part follows the last."""

    array: ArrayId
    slot: Slot
    start: Start
    data: Inline | Span


class Given(Record, frozen=True):
    """An array that is there for one run only."""

    slot: Slot
    data: Inline | Span

    @property
    def nbytes(self) -> int:
        return data.nbytes if isinstance(data := self.data, Span) else len(data)


class Run(Record, frozen=True, tag="run"):
    """`outputs` pairs each slot that is to be kept with its new id.

    The client has no further use for the inputs at the places in `donated`. The run may write over those.
    Among `inputs`, each GIVEN stands for the next of `given`.
    """

    plan_id: PlanId
    inputs: list[Annotated[int, Meta(ge=GIVEN)]]
    scalars: list[bytes]
    outputs: list[tuple[Index, ArrayId]]
    sizes: tuple[int, ...] = ()
    donated: list[Index] = []  # noqa: RUF012
    given: list[Given] = []  # noqa: RUF012


class Read(Record, frozen=True, tag="read"):
    """Bytes of an array from `start` on: into a span, or that many in the reply."""

    array: ArrayId
    start: Start
    into: Annotated[int, Meta(ge=1, le=INLINE_NBYTES)] | Span


class Collect(Record, frozen=True, tag="collect"):
    """The first bytes of several arrays, each into its span. If it fails, any of them may hold anything."""

    parts: Annotated[list[tuple[ArrayId, Span]], Meta(max_length=MAX_COLLECTED)]


class Release(Record, frozen=True, tag="release"):
    arrays: list[ArrayId]


class Bequeath(Record, frozen=True, tag="bequeath"):
    """Gives the new client with `token` its own hold on each of the sender's arrays."""

    token: bytes


class Sync(Record, frozen=True, tag="sync"):
    pass


class Stats(Record, frozen=True, tag="stats"):
    pass


class Explain(Record, frozen=True, tag="explain"):
    """Where the groups would run, given where `inputs` are now, in a run that donates and keeps these slots."""

    plan_id: PlanId
    inputs: list[ArrayId] = []  # noqa: RUF012
    sizes: tuple[int, ...] = ()
    donated: list[Index] = []  # noqa: RUF012
    kept: list[Index] = []  # noqa: RUF012


class Lend(Record, frozen=True, tag="lend"):
    """Answered with a ticket, which holds the array until it is redeemed or expires."""

    array: ArrayId
    # It also expires when the sender goes.
    is_brief: bool = False


class Redeem(Record, frozen=True, tag="redeem"):
    """For a ticket that is not known, `array` becomes a failure in the place of a `slot`. Answered with `is_lost`."""

    ticket: Annotated[bytes, Meta(max_length=TICKET_NBYTES)]
    array: ArrayId
    slot: Slot


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name is a str, not {type(name).__name__}")
    if (nbytes := len(name.encode())) > MAX_NAME_NBYTES:
        raise ValueError(f"a name has at most {MAX_NAME_NBYTES} bytes of UTF-8, not {nbytes}")
    return str.__str__(name)


class Publish(Record, frozen=True, tag="publish"):
    """`arrays` are the tree's leaves, with None for those without elements. Answered with a `Named` without the tree.

    Where `persist` or `is_public` is None, the name stays as it is. A new one is neither.
    """

    name: str
    tree: Tree
    arrays: Annotated[list[ArrayId | None], Meta(max_length=MAX_TREE_ITEMS)]
    persist: bool | None
    is_public: bool | None


class Lookup(Record, frozen=True, tag="lookup"):
    """Answered with a `Named`. Its leaves get the ids in `arrays`, unless those are too few: then none does.

    Here and below, `owner` is a user's id, or None for the sender's.
    """

    name: str
    owner: Index | None
    arrays: Annotated[list[ArrayId], Meta(max_length=MAX_TREE_ITEMS)]


class Reclaim(Record, frozen=True, tag="reclaim"):
    """Gives the id `array` to one leaf of a name, if that still has this `version` on disk."""

    name: str
    owner: Index | None
    version: Annotated[str, Meta(min_length=1)]
    leaf: Index
    array: ArrayId


class Unpublish(Record, frozen=True, tag="unpublish"):
    name: str


class Published(Record, frozen=True, tag="published"):
    """Answered with `names`."""

    owner: Index | None = None


class Named(Record, frozen=True):
    """An answer, as encoded bytes. `version` is that of the value on disk, and empty if none is."""

    owner: Index
    version: str
    tree: Tree | None = None


class Report(Record, frozen=True, tag="report"):
    """Answered with the figures, the times by stage, this user's clients and, if asked for, their latest spans."""

    wants_spans: bool


Command: TypeAlias = (
    Define | Forget | Upload | Run | Read | Collect | Release | Bequeath | Sync | Stats | Explain
    | Lend | Redeem | Publish | Lookup | Reclaim | Unpublish | Published | Report
)  # fmt: skip


T = TypeVar("T")


class Request(Record, Generic[T], frozen=True):
    """`commands` is a list of them. The daemon leaves it encoded until the request's turn.

    Those of one `lane` run in order. They may overtake another lane's, if they have no id in common.
    """

    serial: Index
    commands: T
    wants_reply: bool
    # An interrupted client cannot tell whether it left. It is dropped unless its serial is above the last one's.
    may_repeat: bool = False
    lane: Index = 0


class Placement(Record, frozen=True):
    """Where one group of a plan runs, and why."""

    kind: str
    provider: str
    reason: str
    summary: str
    # As `family=name` pairs.
    variants: str = ""


Answer: TypeAlias = bytes | dict[str, Any] | list[Placement] | None


class Reply(Record, frozen=True):
    """Says that all requests up to `serial` are done, but for those in `unfinished`.

    `answer` is that of the request's last command. A reply too long for the link comes as several that each have a
    `piece`, its number and their count. Their answers, joined, are its encoding.
    """

    serial: int
    answer: Answer = None
    failure: Failure | None = None
    warnings: tuple[str, ...] = ()
    has_spare_cores: bool = False
    unfinished: tuple[int, ...] = ()
    piece: tuple[int, int] | None = None


def decoder(kind: Any, what: str, *, skims: bool = True) -> Callable[[bytes | msgspec.Raw], Any]:
    """Decodes untrusted bytes into checked records. Without `skims`, they must hold no list or have been skimmed."""
    skim, decode_as_kind = msgspec.msgpack.Decoder(msgspec.Raw).decode, msgspec.msgpack.Decoder(kind).decode

    def decode(raw: bytes | msgspec.Raw) -> Any:
        try:
            if skims:  # which allocates nothing, and refuses a header that claims more items than follow it
                skim(raw)
            return decode_as_kind(raw)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise errors.ProtocolError(f"malformed {what}: {str(error)[:200]}") from None

    return decode


Decoder: TypeAlias = Callable[[bytes | msgspec.Raw], T]

encode = msgspec.msgpack.Encoder().encode
decode_request: Decoder[Request[msgspec.Raw]] = decoder(Request[msgspec.Raw], "request", skims=False)
decode_commands: Decoder[list[Command]] = decoder(list[Command], "request", skims=False)
decode_reply = msgspec.msgpack.Decoder(Reply).decode
decode_named: Decoder[Named] = decoder(Named, "answer")
decode_plan: Decoder[Plan] = decoder(Plan, "plan")
