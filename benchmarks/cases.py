"""What a row is made of: cases, each with vkfuse's measurement, its peers' and the targets."""

import contextlib
import functools
import importlib.util
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, TypeVar

import vkfuse as vf
from benchmarks.hardware import Amounts
from benchmarks.peers import Cupy, Peer
from benchmarks.science.npbench_checkout import Program
from benchmarks.timing import Timer

# By provider. One that is not named has no target.
Targets: TypeAlias = Mapping[str, float]
# Seconds, bytes, a ratio, a percentage and a count.
Unit: TypeAlias = Literal["s", "B", "x", "%", ""]
Measured = TypeVar("Measured")

# A peer is not held to vkfuse's tolerances: its check only shows that it did the same work.
PEER_SLACK = 100
_KOMPUTE_SHARE = 0.9


def gpu_targets(vulkan: float, kompute: float | None = None) -> Targets:
    return {"vulkan": vulkan, "kompute": _KOMPUTE_SHARE * vulkan if kompute is None else kompute}


def gpu_limits(vulkan: float) -> Targets:
    """For a time, of which kompute may take as much more as its speed may be less."""
    return gpu_targets(vulkan, kompute=vulkan / _KOMPUTE_SHARE)


@dataclass(frozen=True)
class Bench:
    """How the rows are run."""

    provider: str
    peers: Sequence[Peer]
    timer: Timer
    has_gpu_sizes: bool
    scale: float
    # For the row `npbench`: what it runs, and the time that each call may take.
    programs: Sequence[Program] = ()
    limit_s: float = math.inf

    def length(self, full: int, *, axes: int = 1) -> int:
        """One of the `axes` lengths that shrink together, so that their array has `scale` times its elements."""
        return max(4, round(float(full * self.scale ** (1 / axes))))

    def with_cupy(self) -> "Bench":
        """With CuPy among the peers, if it is installed and they run on CUDA."""
        is_wanted = any(peer.device.startswith("cuda") for peer in self.peers) and importlib.util.find_spec("cupy")
        return replace(self, peers=[*self.peers, Cupy()]) if is_wanted else self


@dataclass(frozen=True)
class Rival:
    """A peer's way to do a case. `targets` are for its figure divided by vkfuse's."""

    name: str
    measure: Callable[[], float]
    targets: Targets = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """`measure` checks the answer and gives a cost in `unit`. `limits` are targets for that cost itself."""

    name: str
    measure: Callable[[], float]
    rivals: Sequence[Rival]
    limits: Targets = field(default_factory=dict)
    unit: Unit = "s"
    # How much is done in the measured time, and the unit of that amount per second.
    work: tuple[float, str] | None = None
    # What the device cannot do it without, for the hardware limit.
    demands: Amounts = field(default_factory=dict)


class NotMeasured(Exception):
    """The figure would not be that of the work or the provider that it is labelled with."""


class Skipped(Exception):
    """A row needs a package that is not installed."""


def once(measure: Callable[[], Measured]) -> Callable[[], Measured]:
    """For a measurement that several cases read. If it fails, they all do, and it is not tried again."""

    @functools.cache
    def outcome() -> Measured | Exception:
        try:
            return measure()
        except Exception as error:  # noqa: BLE001 - each case raises it
            return error

    def recall() -> Measured:
        if isinstance(found := outcome(), Exception):
            raise found
        return found

    return recall


@contextlib.contextmanager
def on_provider() -> Iterator[None]:
    """Everything inside must run on the daemon's main provider."""
    before = vf.stats()
    yield
    after = vf.stats()
    if reasons := Counter(after["fallbacks"]) - Counter(before["fallbacks"]):
        raise NotMeasured(f"work fell from {after['provider']} to the CPU: {'; '.join(reasons)}")
