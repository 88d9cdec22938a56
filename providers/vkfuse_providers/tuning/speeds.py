"""What the estimates know of each GPU's speed, by vendor and class of device. docs/tuning.md says how to add a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

Vendor: TypeAlias = Literal["amd", "intel", "mesa", "nvidia", "other"]
DeviceClass: TypeAlias = Literal["data_centre", "discrete", "integrated", "software"]


class Tile(NamedTuple):
    """A workgroup's part of the output, the depth of a slice, and its speed beside that of the best float32 tile."""

    m: int
    n: int
    k: int
    threads: int
    speed: float

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def teams(self) -> int:
        """A thread sums at least 4 by 4 elements. Those that the tile then has to spare share out its terms."""
        return max(1, 16 * self.threads // (self.m * self.n))

    @property
    def can_mirror(self) -> bool:
        """Whether it can store its transpose too."""
        return self.m == self.n and self.teams == 1

    def part(self, count: int) -> tuple[int, int]:
        """One of `count` equal parts, as square as can be."""
        m, n = self.m, self.n
        for _ in range(count.bit_length() - 1):
            m, n = (m // 2, n) if m > n else (m, n // 2)
        return m, n


@dataclass(frozen=True, eq=False)
class Speeds:
    # By the variant of the family "product". Every row has the same tiles.
    tiles: Mapping[str, Sequence[Tile]]
    # Those for float64, with their speeds beside the best of them, which is so many times slower than float32's.
    double_tiles: Sequence[Tile]
    double_slowness: float
    # Whether the tiles' speeds choose the variant too. If not, tensor cores are used without packing.
    ranks_products: bool
    # The processors of a device that does not tell.
    cores: int
    # A processor needs tiles of this many elements in all to hide its latencies.
    area_to_fill: int
    # What takes as long as so many terms: a workgroup's start and end, for each element; a byte's way to or from
    # memory; a short dispatch; and the one that sums a product's chunks.
    ends_terms: int
    byte_terms: int
    dispatch_terms: int
    summing_terms: int
    # The start and end of a workgroup of packed.comp, which others overlap.
    packed_ends_terms: int
    # With more shared memory than this, too few workgroups of tensor.comp run at once.
    max_doubled_nbytes: int
    # About the threads that the device runs at once, twice over.
    threads_to_fill: int

    def slowness(self, dtype: str) -> float:
        return self.double_slowness if dtype == "float64" else 1


_H100_AND_H200 = Speeds(
    tiles={
        "tiles": [
            Tile(128, 128, 16, 256, 1.0),
            Tile(128, 128, 8, 256, 0.88),
            Tile(128, 64, 16, 128, 0.76),
            Tile(64, 128, 16, 128, 0.76),
            Tile(64, 64, 16, 256, 0.77),
            Tile(128, 32, 16, 128, 0.55),
            Tile(32, 128, 16, 128, 0.55),
            Tile(32, 32, 16, 64, 0.45),
            Tile(32, 32, 8, 64, 0.35),
            Tile(32, 32, 64, 256, 0.5),
            Tile(16, 32, 128, 256, 0.4),
        ],
        "tensor": [
            Tile(128, 128, 32, 128, 6.4),
            Tile(128, 256, 32, 256, 6.1),
            Tile(128, 128, 16, 256, 4.0),
            Tile(128, 64, 32, 256, 3.5),
            Tile(64, 128, 32, 256, 3.5),
            Tile(64, 64, 32, 256, 2.5),
        ],
        "tensor2": [
            Tile(128, 256, 64, 256, 5.0),
            Tile(128, 256, 32, 256, 4.9),
            Tile(256, 128, 64, 256, 4.8),
            Tile(256, 128, 32, 256, 4.7),
            Tile(128, 128, 64, 256, 4.1),
            Tile(128, 128, 32, 128, 4.0),
            Tile(64, 64, 32, 128, 2.0),
        ],
        "packed": [
            Tile(128, 64, 64, 128, 8.6),
            Tile(64, 128, 32, 128, 8.2),
            Tile(64, 64, 64, 128, 6.9),
            Tile(128, 128, 32, 128, 6.5),
            Tile(64, 128, 64, 128, 6.3),
            Tile(128, 256, 32, 256, 6.0),
            Tile(64, 64, 48, 128, 5.6),
        ],
        "packed_weights": [
            Tile(64, 64, 64, 128, 6.5),
            Tile(64, 128, 32, 128, 5.9),
            Tile(32, 64, 64, 64, 5.6),
        ],
        "halves": [
            Tile(64, 64, 32, 128, 2.8),
            Tile(32, 64, 32, 64, 2.45),
            Tile(64, 64, 48, 128, 2.0),
            Tile(128, 128, 32, 256, 1.7),
            Tile(64, 128, 48, 128, 1.7),
            Tile(128, 128, 48, 256, 1.7),
        ],
    },
    double_tiles=[
        Tile(64, 64, 8, 64, 1.0),
        Tile(64, 64, 16, 128, 0.93),
        Tile(32, 32, 16, 64, 0.63),
        Tile(32, 32, 32, 128, 0.56),
        Tile(32, 32, 64, 256, 0.47),
    ],
    double_slowness=2.0,
    ranks_products=True,
    cores=128,
    area_to_fill=8192,
    ends_terms=100,
    byte_terms=8,
    dispatch_terms=600_000,
    summing_terms=1_000_000,
    packed_ends_terms=30,
    max_doubled_nbytes=32 << 10,
    threads_to_fill=1 << 19,
)

MEASURED: dict[tuple[Vendor, DeviceClass], Speeds] = {("nvidia", "data_centre"): _H100_AND_H200}
# For every other device. It borrows those figures, but packing pays only where tensor cores outrun shared memory.
UNMEASURED = replace(_H100_AND_H200, ranks_products=False, double_slowness=7.0)
