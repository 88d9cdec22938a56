"""Results as lines, as a Markdown table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.cases import Unit

_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n"))
_COLUMNS = ("row", "case", "provider", "ours", "peer", "peer's figure", "ratio", "target", "share of target")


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
    peer: str | None = None
    theirs: float | None = None
    target: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None else self.theirs / self.ours

    @property
    def share(self) -> float | None:
        if self.limit is not None:
            return self.limit / self.ours
        return None if self.ratio is None or self.target is None else self.ratio / self.target

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio, "share": self.share}


def _with_prefix(value: float, unit: str) -> str:
    value = float(f"{value:.3g}")
    factor, prefix = next((each for each in _PREFIXES if value >= each[0]), _PREFIXES[-1])
    return f"{value / factor:.3g} {prefix}{unit}"


def _figure(result: Result, cost: float) -> str:
    if result.unit == "B":
        return f"{cost / 2**20:.0f} MiB"
    if result.work is None:
        return _with_prefix(cost, "s")
    amount, unit = result.work
    rate = f"{amount / cost:,.0f} {unit}" if unit == "jobs/s" else _with_prefix(amount / cost, unit)
    return f"{_with_prefix(cost, 's')} ({rate})"


def _cells(result: Result) -> list[str]:
    target = "" if result.target is None else f"{result.target:.3g}x"
    return [
        result.row,
        result.case,
        result.provider,
        _figure(result, result.ours),
        result.peer or "",
        "" if result.theirs is None else _figure(result, result.theirs),
        "" if result.ratio is None else f"{result.ratio:.2f}x",
        target if result.limit is None else _figure(result, result.limit),
        "" if result.share is None else f"{result.share:.0%}",
    ]


def line(result: Result) -> str:
    row, case, _, ours, peer, theirs, ratio, target, share = _cells(result)
    versus = f"; {peer} {theirs}: {ratio}" if peer else ""
    return f"{row}, {case}: {ours}{versus}" + (f"; {share} of the target, {target}" if share else "")


def table(results: Sequence[Result]) -> str:
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(_cells, results)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
