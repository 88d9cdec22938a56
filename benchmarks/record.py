"""What a run measured, and its form in JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.cases import Unit
from benchmarks.hardware import Amounts, Floor, floor


@dataclass(frozen=True)
class Result:
    """`ours` and `theirs` are costs. `target` is for their ratio, and `limit` for `ours` itself."""

    row: str
    case: str
    provider: str
    unit: Unit
    work: tuple[float, str] | None
    ours: float
    limit: float | None
    demands: Amounts = field(default_factory=dict)
    peer: str | None = None
    theirs: float | None = None
    target: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None or not self.ours else self.theirs / self.ours

    @property
    def share(self) -> float | None:
        if self.limit is not None:
            return self.limit / self.ours if self.ours else 1
        return None if self.ratio is None or self.target is None else self.ratio / self.target


@dataclass(frozen=True)
class Record:
    devices: dict[str, str]
    peers: list[str]
    sizes: str
    scale: float
    rounds: int
    round_s: float
    results: list[Result]
    failures: list[str]
    # The data sheet's rates.
    hardware: Amounts = field(default_factory=dict)

    def floor(self, result: Result) -> Floor | None:
        return floor(result.demands, self.hardware)

    def _derived(self, result: Result) -> dict[str, Any]:
        limit = None
        if (least := self.floor(result)) is not None:
            limit = least._asdict() | {"share": least.seconds / result.ours}
        return {"ratio": result.ratio, "share": result.share, "hardware_limit": limit}

    def save(self, path: Path) -> None:
        results = [asdict(result) | self._derived(result) for result in self.results]
        path.write_text(json.dumps(asdict(self) | {"results": results}, indent=2) + "\n")

    @staticmethod
    def load(path: Path) -> "Record":
        """Raises ValueError for a file that `save` did not write."""
        return msgspec.convert(json.loads(path.read_bytes()), Record)
