"""Results as lines and as a Markdown table."""

from benchmarks.record import Record, Result

_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n"))
_COLUMNS = ("row", "case", "provider", "ours", "peer", "peer's figure", "ratio", "target", "share of target")
_HARDWARE_COLUMNS = ("hardware limit", "share of limit")


def _with_prefix(value: float, unit: str) -> str:
    value = float(f"{value:.3g}")
    factor, prefix = next((each for each in _PREFIXES if value >= each[0]), (1, ""))
    return f"{value / factor:.3g} {prefix}{unit}"


def _figure(result: Result, cost: float) -> str:
    if result.unit == "B":
        return f"{cost / 2**20:.0f} MiB"
    if result.unit != "s":
        return f"{cost:.3g}{result.unit}"
    if result.work is None:
        return _with_prefix(cost, "s")
    amount, unit = result.work
    rate = (
        f"{amount / cost:,.0f} {unit}"
        if unit in ("jobs/s", "tokens/s", "sentences/s", "images/s")
        else _with_prefix(amount / cost, unit)
    )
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


def _hardware_cells(record: Record, result: Result) -> list[str]:
    if (least := record.floor(result)) is None:
        return ["", ""]
    return [f"{_with_prefix(least.seconds, 's')} ({least.resource})", f"{least.seconds / result.ours:.0%}"]


def line(result: Result) -> str:
    row, case, _, ours, peer, theirs, ratio, target, share = _cells(result)
    versus = f"; {peer} {theirs}{ratio and ': '}{ratio}" if peer else ""
    return f"{row}, {case}: {ours}{versus}" + (f"; {share} of the target, {target}" if share else "")


def table(record: Record) -> str:
    columns = _COLUMNS + _HARDWARE_COLUMNS if record.hardware else _COLUMNS
    body = [[*_cells(result), *_hardware_cells(record, result)][: len(columns)] for result in record.results]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *body])
