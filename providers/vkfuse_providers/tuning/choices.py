"""The families of variants, and what is chosen from them for one task."""

from collections.abc import Iterable, Mapping

from vkfuse_providers.spec import Unavailable
from vkfuse_providers.tuning.speeds import UNMEASURED


def tile_family(product: str, dtype: str = "float32") -> str:
    return "double_tile" if dtype == "float64" else "tile" if product == "tiles" else f"{product}_tile"


# docs/tuning.md says what each means.
FAMILIES: dict[str, tuple[str, ...]] = {
    "cpu_block": ("4k", "8k", "16k", "32k", "64k", "128k", "256k"),
    "cpu_threads": ("one", "half", "all"),
    "fusion": ("fused", "staged"),
    "product": (
        "tiles",
        "reduction",
        "direct",
        "direct_tensor",
        "tensor",
        "tensor2",
        "packed",
        "packed_weights",
        "halves",
    ),
    **{tile_family(product): tuple(tile.name for tile in tiles) for product, tiles in UNMEASURED.tiles.items()},
    "double_tile": tuple(tile.name for tile in UNMEASURED.double_tiles),
    "attention": ("tiles", "few", "tensor", "tensor2"),
    "sort": ("merge", "radix"),
    "fft": ("general", "fixed"),
    "split_k": ("1", "2", "3", "4", "6", "8", "16", "32", "64", "128", "512"),
    "buffers": ("single", "double"),
    "run": ("1", "2", "4", "8", "16", "32", "64", "128"),
    "loads": ("1", "2", "4"),
    "join": ("subgroup", "shared"),
    "transpose": ("tiled", "linear"),
    "rare_operands": ("after", "inline"),
}


def check_variants(wanted: Mapping[str, str]) -> None:
    for family, name in wanted.items():
        if family not in FAMILIES:
            raise Unavailable(f"variants has no family {family!r}: choose from {', '.join(FAMILIES)}")
        if name not in FAMILIES[family]:
            raise Unavailable(f"variants: {family} has no {name!r}: choose from {', '.join(FAMILIES[family])}")


class Choices:
    """Whatever builds a task calls `pick` wherever there is more than one way."""

    def __init__(self, wanted: Mapping[str, str] = {}) -> None:
        self.wanted = wanted
        # By family, as ordered sets. A task of several passes may pick from one family several times.
        self.made: dict[str, dict[str, None]] = {}
        self.offered: dict[str, dict[str, None]] = {}

    def pick(self, family: str, usual: str, possible: Iterable[str] | None = None) -> str:
        """The wanted variant if it is among the `possible` ones, by default the whole family. Otherwise `usual`."""
        names = dict.fromkeys(FAMILIES[family] if possible is None else possible)
        name = self.wanted[family] if self.wanted.get(family) in names else usual
        self.offer(family, names)
        self.made.setdefault(family, {})[name] = None
        return name

    def offer(self, family: str, names: Iterable[str]) -> None:
        """These too would have been taken, had they been wanted."""
        self.offered.setdefault(family, {}).update(dict.fromkeys(names))

    def __str__(self) -> str:
        return ",".join(f"{family}={'/'.join(names)}" for family, names in self.made.items())
