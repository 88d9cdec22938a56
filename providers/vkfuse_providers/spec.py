"""What a provider is. A plugin names, in the entry-point group `vkfuse`, a module that implements `vkfuse_provider`.

The daemon calls a provider from its one event loop, so nothing here may take long. Whatever might returns `Steps`,
usually as a generator: it yields None to let other clients have a turn, or a future to be resumed once that is done.

Work takes effect in the order in which it is handed over. A provider may hold it back to batch it: the daemon calls
`submit` when `has_work` says so and either `is_full` is true or nothing more is ready, and `collect` on every pass.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import pluggy

from vkfuse_plan import plan
from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.ops import FAULTS
from vkfuse_settings import Settings

hookspec = pluggy.HookspecMarker("vkfuse")
hookimpl = pluggy.HookimplMarker("vkfuse")


class Latch:
    """A light future without a value, for work that ends on the daemon's own thread."""

    __slots__ = ("_callbacks",)

    def __init__(self) -> None:
        self._callbacks: list[Callable[[Latch], object]] | None = []

    def done(self) -> bool:
        return self._callbacks is None

    def add_done_callback(self, callback: Callable[["Latch"], object]) -> None:
        if self._callbacks is None:
            callback(self)
        else:
            self._callbacks.append(callback)

    def open(self) -> None:
        callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            callback(self)


Awaited: TypeAlias = Future[Any] | Latch
Steps: TypeAlias = Iterable[Awaited | None]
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
    """`stage` is upload, compute, download or compile. Times are those of `time.monotonic`."""

    stage: str
    began: float
    ended: float


class Task(Protocol[Buffer_contra]):
    """A prepared group. It may be run many times, and by several clients at once."""

    def __call__(
        self, inputs: Sequence[Buffer_contra], outputs: Sequence[Buffer_contra], scalars: Sequence[bytes], /
    ) -> Steps: ...


class Provider(ABC, Generic[Buffer]):
    """A place to keep arrays and run groups. An entry point that is left as it is here declines."""

    name: str
    device: str
    # How long work that is held back may wait for more to join it.
    gather_s = 0.0
    # The most that its buffers could ever take together.
    capacity_nbytes = sys.maxsize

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

    def is_device(self, wanted: str) -> bool:
        """Whether a value of the setting `device`, in lower case, could mean this provider's device."""
        return not wanted.isdecimal() and wanted in self.device.lower()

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
        """Write `data` from byte `start` on, a multiple of 16. Past the steps, see `keeps_reading`."""

    @abstractmethod
    def download(self, buffer: Buffer, start: int, out: HostBytes) -> Steps:
        """Read from byte `start` on, a multiple of 16. When the steps end, `out` is filled."""

    def host_bytes(self, buffer: Buffer) -> memoryview:
        """The buffer itself. Only the provider named `cpu`, which holds what is spilled, has to have this."""
        raise NotImplementedError

    def keeps_reading(self, segment: SharedMemory) -> Awaited | None:
        """For a provider that uploads without a copy: resolves once earlier uploads no longer need the segment."""
        return None

    def forget(self, segment: SharedMemory) -> None:
        """No further transfer will name the segment."""

    def fused_elementwise(self, group: plan.ElementwiseGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def fused_reduction(self, group: plan.ReductionGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def matmul_epilogue(self, group: plan.MatmulGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def covariance(self, group: plan.CovarianceGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def image_normalize(self, group: plan.ImageNormalizeGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def power_step(self, group: plan.PowerStepGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def explained_variance(self, group: plan.ExplainedVarianceGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def assign(self, group: plan.AssignGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def scan(self, group: plan.ScanGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def scatter(self, group: plan.ScatterGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def concat(self, group: plan.ConcatGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def sort(self, group: plan.SortGroup) -> Task[Buffer]:
        raise self._lacks(group)

    def host(self, group: plan.HostGroup) -> Task[Buffer]:
        raise Declined(f"{self.name} leaves decompositions and FFTs to NumPy")

    def _lacks(self, group: plan.Group) -> Declined:
        return Declined(f"{self.name} does not implement {group.kind}")

    def prepare(self, group: plan.Group) -> Task[Buffer]:
        """The task from the entry point for this kind of group."""
        if isinstance(group, plan.CheckGroup):
            return _Check(self, group)
        entry_point: Callable[[Any], Task[Buffer]] = getattr(self, _ENTRY_POINTS.get(group.kind, group.kind))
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


_ENTRY_POINTS = {"elementwise": "fused_elementwise", "reduction": "fused_reduction"}


@dataclass(frozen=True)
class _Check(Generic[Buffer]):
    """A check needs only transfers, so every provider has it."""

    provider: Provider[Buffer]
    group: plan.CheckGroup

    def _read(self, inputs: Sequence[Buffer], load: plan.Load) -> Generator[Awaited | None, None, int]:
        dtype = DTYPES[load.dtype]
        start, within = divmod(load.offset * dtype.itemsize, 16)
        raw = memoryview(bytearray(within + dtype.itemsize))
        yield from self.provider.download(inputs[load.operand], 16 * start, HostBytes(raw))
        return int.from_bytes(raw[within:], "little", signed=dtype.kind == "i")

    def __call__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], _scalars: Sequence[bytes], /) -> Steps:
        group = self.group
        if (yield from self._read(inputs, group.faulty)):
            found = None if group.found is None else (yield from self._read(inputs, group.found))
            kind, message = FAULTS[group.fault]
            raise kind(message.format(found=found, size=group.size))
        yield from self.provider.upload(outputs[0], 0, HostBytes(memoryview(b"\0")))


@dataclass(frozen=True)
class ProviderInfo:
    """`open(settings, named)` starts the provider or raises Unavailable. `named` is false when `auto` is trying it.

    `auto` tries providers from the highest `priority` down.
    """

    name: str
    priority: int
    open: Callable[[Settings, bool], Provider[Any]]


@hookspec
def vkfuse_provider() -> ProviderInfo:
    """Describe the plugin's provider. Leave heavy imports to `open`."""
    raise NotImplementedError
