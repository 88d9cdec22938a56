"""What a provider is. The daemon calls it from its one event loop, so nothing here may take long.

Work takes effect in the order in which it is handed over. A provider may hold it back to batch it: the daemon calls
`submit` when `has_work` says so and either `is_full` is true or nothing more is ready, and `collect` on every pass.
"""

import difflib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, cast, get_args

from vkfuse_plan import plan
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.dtypes import EXTRA, ROWS
from vkfuse_plan.errors import OutOfMemory
from vkfuse_providers.spec.joining import Joiner
from vkfuse_providers.spec.promises import Change, Promiser
from vkfuse_providers.spec.steps import Awaited, Steps
from vkfuse_providers.spec.trials import Trials

# The provider that is always loaded, and takes what the main one declines.
HOST = "cpu"
_RENAMED = {"elementwise": "fused_elementwise", "reduction": "fused_reduction"}
_KINDS = [each.kind for each in get_args(plan.Group) if each not in (plan.CheckGroup, plan.CompositeGroup)]
# For each kind of group, the method that prepares it.
ENTRY_POINTS: dict[str, str] = {kind: _RENAMED.get(kind, kind) for kind in (*_KINDS, *COMPOSITES)}

# Pairs of an output and the input whose buffer it has, each by its place in the call.
InPlace: TypeAlias = tuple[tuple[int, int], ...]

Buffer = TypeVar("Buffer")
Buffer_contra = TypeVar("Buffer_contra", contravariant=True)


class Declined(Exception):
    """The provider does not take this group or array. The message is the reason that users see."""


class Unavailable(Exception):
    """The provider cannot start. The message says why, and what would cure it."""


class DeviceLost(BaseException):
    """The device cannot be used any more. This is no Exception: it ends the daemon, not just a request."""


@dataclass(frozen=True, eq=False)
class SharedMemory:
    """A client's segment as the daemon has mapped it. The client can write to it at any time."""

    bytes: memoryview


class HostBytes(NamedTuple):
    """The host's side of a transfer. If it lies in a client's segment, `offset` is where."""

    bytes: memoryview
    segment: SharedMemory | None = None
    offset: int = 0


class Timing(NamedTuple):
    """`stage` is upload, compute, download, compile or tuning. Times are those of `time.monotonic`."""

    stage: str
    began: float
    ended: float


class Task(Protocol[Buffer_contra]):
    """A prepared group. It may be run many times, and by several clients at once.

    Its attribute `scratch`, if it has one, lists the bytes of each buffer that it needs while it runs. Without that,
    the writes that come before it in a plan copy their arrays.
    """

    def __call__(
        self, inputs: Sequence[Buffer_contra], outputs: Sequence[Buffer_contra], scalars: Sequence[bytes], /
    ) -> Steps: ...


class Ledger(Protocol):
    """The machine's memory, for a device that takes its own from there."""

    def device_room_nbytes(self) -> int:
        """The most that the device may have in all, beside what the host has now."""

    def note_device(self, nbytes: int) -> None:
        """The device now has this much."""


# Makes a provider's task for a group.
Preparer: TypeAlias = Callable[[Any, plan.Group], Task[Any]]


class Provider(ABC, Generic[Buffer]):
    """A place to keep arrays and run groups. An entry point that is left as it is here declines."""

    # The daemon sets this to the name in the plugin's `ProviderInfo`.
    name: str
    # For people, such as the card's model.
    device: str = "an unnamed device"
    # The optional abilities of the device that are in use, by name.
    features: Sequence[str] = ()
    # Which of the dtypes that NumPy lacks it knows, such as "bfloat16". It is offered nothing that has another.
    extra_dtypes: Collection[str] = ()
    # How long work that is held back may wait for more to join it.
    gather_s = 0.0
    # Whether work that does not fill a submission is held back while the last one runs, so that more can join it.
    gathers_while_busy = False
    # With one, a plan that has run before is handed over in one call.
    joiner: Joiner | None = None
    # With these, it gets the daemon's idle time to look for quicker tasks.
    trials: Trials | None = None
    # The most that its buffers could ever take together.
    capacity_nbytes = sys.maxsize
    # Only `cpu` has one.
    ledger: Ledger | None = None

    def __init_subclass__(cls) -> None:
        """A misspelt entry point would never be called, and its groups would quietly run on the CPU."""
        super().__init_subclass__()
        missing = set(ENTRY_POINTS.values()).difference(vars(cls))
        for name in vars(cls):
            if not (name.startswith("_") or any(hasattr(base, name) for base in cls.__bases__)):
                close = [_RENAMED[name]] if name in _RENAMED else difflib.get_close_matches(name, missing, 1, 0.85)
                if missing.intersection(close):
                    raise TypeError(f"{cls.__name__}.{name} is no entry point: did you mean {close[0]}?")

    @classmethod
    def entry_points(cls) -> list[str]:
        """The entry points that the class implements."""

        def is_own(name: str) -> bool:
            return getattr(cls, name, None) is not getattr(Provider, name, None)

        return [name for name in ENTRY_POINTS.values() if is_own(name) or (name in COMPOSITES and is_own("composite"))]

    @property
    def has_work(self) -> bool:
        """Whether there is work that `submit` could start now."""
        return False

    @property
    def is_full(self) -> bool:
        """Whether no more should be handed over before the next `submit`."""
        return False

    @property
    def is_backed_up(self) -> bool:
        """Whether work that is handed over now has to wait for running work before it can be submitted."""
        return False

    def note_contention(self, is_contended: bool) -> None:
        """Whether small calls have lately had to wait for a heavy client, so that shorter submissions would pay."""

    def is_device(self, wanted: str) -> bool:
        """Whether a value of the setting `device`, in lower case, could mean this provider's device."""
        return not wanted.isdecimal() and wanted in self.device.lower()

    def advice(self, group: plan.Group | None = None) -> Sequence[str]:
        """What keeps the device from its full speed, with the cure: for `report`, or for this group in `explain`."""
        return ()

    def share_memory(self, ledger: Ledger) -> None:
        """Called once, before any client is served. A device with memory of its own does nothing."""

    def check_array(self, slot: plan.Slot) -> None:
        """Raise Declined if such an array cannot live here."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Raises OutOfMemory if there is no room. The daemon then spills idle arrays and tries again."""

    @abstractmethod
    def free(self, buffer: Buffer) -> None:
        """Work that was handed over earlier may still be using the buffer."""

    @abstractmethod
    def upload(self, buffer: Buffer, start: int, data: HostBytes) -> Steps:
        """Write `data` from byte `start` on, a multiple of 16. Past the steps, see `keeps_reading`.

        The daemon writes each byte of a buffer once, so uploads to one buffer may run in any order.
        """

    @abstractmethod
    def download(self, buffer: Buffer, start: int, out: HostBytes) -> Steps:
        """Read from byte `start` on, a multiple of 16. When the steps end, `out` is filled."""

    def host_bytes(self, buffer: Buffer) -> memoryview:
        """The buffer itself. Only the provider named `cpu`, which holds what is spilled, has to have this."""
        raise NotImplementedError

    def wait_for_room(self, nbytes: int) -> Generator[Awaited | None, None, bool]:
        """Only `cpu` has this. The steps end once running groups are no longer what keeps that much from fitting.

        They return whether they have queued for the room and got it.
        """
        yield from ()
        return False

    def in_worker(self, group: plan.Group, prepare: Preparer) -> Task[Buffer]:
        """A task that runs in another process, where `prepare` is sent by pickle. Only `cpu` has to have this."""
        raise NotImplementedError

    def keeps_reading(self, segment: SharedMemory) -> Awaited | None:
        """For a provider that uploads without a copy: resolves once earlier uploads no longer need the segment."""
        return None

    def forget(self, segment: SharedMemory) -> None:
        """No further transfer will name the segment."""

    def fused_elementwise(self, group: plan.ElementwiseGroup) -> Task[Buffer]:
        """An expression at every index of a shape, with one array for each of its outputs."""
        raise self._lacks(group)

    def fused_reduction(self, group: plan.ReductionGroup) -> Task[Buffer]:
        """An expression, reductions of its outputs over some axes, and an expression of their results."""
        raise self._lacks(group)

    def matmul_epilogue(self, group: plan.MatmulGroup) -> Task[Buffer]:
        """A stack of matrix products, and an expression of them. It takes them as `epilogue.product_dtype` says."""
        raise self._lacks(group)

    def fused_matmul(self, group: plan.FusedMatmulGroup) -> Task[Buffer]:
        """A pattern: a product whose operands are expressions. If it is declined, they are stored first."""
        raise self._lacks(group)

    def convolution(self, group: plan.ConvolutionGroup) -> Task[Buffer]:
        """A grouped convolution over two axes, and an expression of it."""
        raise self._lacks(group)

    def channels_last_convolution(self, group: plan.ChannelsLastGroup) -> Task[Buffer]:
        """A pattern: a convolution whose results have their channels last. If it is declined, they are copied so."""
        raise self._lacks(group)

    def rowwise(self, group: plan.RowwiseGroup) -> Task[Buffer]:
        """A pattern: reductions of short rows, together with what uses their results, as in a softmax."""
        raise self._lacks(group)

    def composite(self, group: plan.Pattern) -> Task[Buffer]:
        """Any composite without a method of its name. If it is declined, its definition is offered instead."""
        raise self._lacks(group)

    def covariance(self, group: plan.CovarianceGroup) -> Task[Buffer]:
        """A composite: the covariance of a matrix's columns."""
        return self.composite(group)

    def image_normalize(self, group: plan.ImageNormalizeGroup) -> Task[Buffer]:
        """A composite: centring and scaling over some axes."""
        return self.composite(group)

    def power_step(self, group: plan.PowerStepGroup) -> Task[Buffer]:
        """A composite: a product whose columns are scaled to length one."""
        return self.composite(group)

    def explained_variance(self, group: plan.ExplainedVarianceGroup) -> Task[Buffer]:
        """A composite: the diagonal of `q.T @ g @ q`."""
        return self.composite(group)

    def assign(self, group: plan.AssignGroup) -> Task[Buffer]:
        """A copy of an array, with a strided region replaced."""
        raise self._lacks(group)

    def scan(self, group: plan.ScanGroup) -> Task[Buffer]:
        """Running sums, products or extremes of an expression, along one axis."""
        raise self._lacks(group)

    def fused_fft(self, group: plan.FftGroup) -> Task[Buffer]:
        """A pattern: an FFT of an expression, and an expression of that. If it is declined, `host` gets the FFT."""
        raise self._lacks(group)

    def scatter(self, group: plan.ScatterGroup) -> Task[Buffer]:
        """A copy of an array, with values set or added at flat addresses."""
        raise self._lacks(group)

    def concat(self, group: plan.ConcatGroup) -> Task[Buffer]:
        """Arrays joined along one axis."""
        raise self._lacks(group)

    def sort(self, group: plan.SortGroup) -> Task[Buffer]:
        """The first values or indices of each row, after a stable sort."""
        raise self._lacks(group)

    def host(self, group: plan.HostGroup) -> Task[Buffer]:
        """A decomposition or an FFT, with NumPy's conventions."""
        raise Declined(f"{self.name} leaves decompositions and FFTs to NumPy")

    def custom(self, group: plan.CustomGroup) -> Task[Buffer]:
        """An operation that a plugin has added. The group has passed that plugin's shape rule."""
        raise Declined(f"{self.name} has no code for the operation {group.name}, so its plugin's NumPy code runs")

    def in_place(self, group: plan.Group, pairs: InPlace) -> Task[Buffer]:
        """A task for a group that this provider has taken, with fewer buffers.

        Each of those inputs is the base of an assignment or a scatter. Or else only an elementwise body or an epilogue
        reads it, at the index that is being computed. The task may raise OutOfMemory only before it has written.
        """
        raise Declined(f"{self.name} does not write in place")

    def promiser(self, changes: Sequence[Change]) -> Promiser:
        """Sets memory aside, each time that it is called, for a run that will allocate and free in this order."""
        raise OutOfMemory(f"{self.name} cannot set memory aside")

    def _lacks(self, group: plan.Group) -> Declined:
        return Declined(f"{self.name} does not implement {group.kind}")

    def prepare(self, group: plan.Group) -> Task[Buffer]:
        """The task from the entry point for this kind of group."""
        if isinstance(group, plan.CheckGroup):
            return _Check(self, group)
        entry_point: Callable[[Any], Task[Buffer]] = getattr(self, ENTRY_POINTS[group.kind], self.composite)
        return entry_point(group)

    def compile(self, tasks: Sequence[Task[Buffer]]) -> Steps:
        """Called with all of a plan's tasks before any of them first runs."""
        return ()

    def submit(self) -> None:
        """Start the work that was held back."""

    def collect(self) -> float | None:
        """Take note of work that has finished. Returns the seconds until the next call, or None if none is running."""
        return None

    def finish(self) -> Awaited | None:
        """Resolves when all work handed over so far has run. None if it has already."""
        return None

    def trim(self) -> None:
        """The daemon is idle, or about to give up on finding room: give back pooled memory, and cut caches down."""

    def counters(self) -> dict[str, int]:
        """Figures for `stats`. Those of the same name from several providers are added up.

        `report` reads the device's time from `device_upload_us`, `device_compute_us` and `device_download_us`.
        """
        return {}

    def timings(self) -> Iterable[Timing]:
        """The latest work that ran apart from the daemon's threads, for a timeline."""
        return ()

    def close(self) -> None:
        """The daemon is stopping."""


@dataclass(frozen=True)
class _Check(Generic[Buffer]):
    """A check needs only transfers, so every provider has it."""

    provider: Provider[Buffer]
    group: plan.CheckGroup
    scratch = ()

    def _read(self, inputs: Sequence[Buffer], load: plan.Load) -> Generator[Awaited | None, None, bytes]:
        width = ROWS[load.dtype].itemsize
        start, within = divmod(load.offset * width, 16)
        raw = memoryview(bytearray(within + width))
        yield from self.provider.download(inputs[load.operand], 16 * start, HostBytes(raw))
        return bytes(raw[within:])

    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], _scalars: Sequence[bytes], /) -> Steps:
        group = self.group
        faulty = yield from self._read(inputs, group.faulty)
        found = (yield from self._read(inputs, group.found)) if any(faulty) and group.found is not None else b""
        if (error := group.error(faulty, found)) is not None:
            raise error
        yield from self.provider.upload(outputs[0], 0, HostBytes(memoryview(b"\0")))


def check_extra_dtypes(used: Iterable[str], known: Collection[str], owner: str) -> None:
    for dtype in used:
        if dtype in EXTRA and dtype not in known:
            raise Declined(f"{owner} has no {dtype}")


def check_slot(provider: Provider[Any], slot: plan.Slot) -> object:
    """The provider's `check_array`, which is not asked about a dtype that it does not know."""
    check_extra_dtypes([slot.dtype], provider.extra_dtypes, provider.name)
    return cast(Callable[[plan.Slot], object], provider.check_array)(slot)
