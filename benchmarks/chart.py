"""The ratios to the peers as an SVG chart: a line for each case and peer, and a lane in it for each provider."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.record import Record

# In pixels. Text cannot be measured here, so a character is taken to be as wide as in a wide font.
_CHARACTER, _MARGIN, _HEAD, _LINE, _PLOT_WIDTH, _LANE = 6.4, 16, 96, 20, 420, 7
# The chart has a ground of its own, since a page's theme need not be the one that the media query sees.
_STYLE = (
    "svg{font:12px sans-serif;fill:#24292f}.ground{fill:#fff}.band{fill:#888;opacity:.12}.name{font-weight:bold}"
    ".grid{stroke:#888;opacity:.35}.par{stroke:#888}.target{stroke-width:2}"
    "@media(prefers-color-scheme:dark){svg{fill:#e6edf3}.ground{fill:#0d1117}}"
)
# They stay apart for the colour-blind, and show on both grounds.
_COLOURS = ("#2b8ad6", "#e07b00", "#009e73", "#cc79a7")


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 4:.0f}"{attributes}>{escape(words)}</text>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:g}" r="3.5" fill="{colour}"/>'


def _tick(x: float, y: float, colour: str) -> str:
    return f'<path class="target" d="M{x:.1f} {y - 5:g}v10" stroke="{colour}"/>'


class _Axis:
    """Whole powers of two that take in 1 and all of `ratios`."""

    def __init__(self, ratios: Sequence[float], left: float) -> None:
        self._left = left
        self._low = math.floor(math.log2(min([0.5, *ratios])))
        self._high = math.ceil(math.log2(max([2, *ratios])))

    def x(self, ratio: float) -> float:
        return self._left + _PLOT_WIDTH * (math.log2(ratio) - self._low) / (self._high - self._low)

    def draw(self, bottom: float) -> Iterator[str]:
        every = math.ceil((self._high - self._low) / 10)
        for power in range(self._low + -self._low % every, self._high + 1, every):
            x, label = self.x(2.0**power), f"{2**power}x" if power >= 0 else f"1/{2**-power}"
            yield f'<path class="{"grid" if power else "par"}" d="M{x:.1f} {_HEAD}V{bottom}"/>'
            yield from (_text(x, y, label, ' text-anchor="middle"') for y in (_HEAD - 10, bottom + 12))


def _head(record: Record, colours: dict[str, str]) -> Iterator[str]:
    yield _text(_MARGIN, 20, "Speed relative to the peer: right of 1x, vkfuse is ahead", ' class="name"')
    yield _text(_MARGIN, 38, "; ".join(dict.fromkeys(record.devices.values())))
    x: float = _MARGIN + 4
    for provider, colour in colours.items():
        yield _dot(x, 60, colour) + _text(x + 9, 60, provider)
        x += 32 + _CHARACTER * len(provider)
    yield _tick(x, 60, "#888") + _text(x + 9, 60, "its target")


def svg(record: Record) -> str:
    """Raises ValueError if no case has a peer."""
    # By row, and by case and peer: each provider's ratio and target.
    rows: defaultdict[str, dict[str, dict[str, tuple[float, float | None]]]] = defaultdict(dict)
    for each in record.results:
        if each.ratio:
            rows[each.row].setdefault(f"{each.case} vs {each.peer}", {})[each.provider] = each.ratio, each.target
    if not (lines := [line for row in rows.values() for line in row.items()]):
        raise ValueError("no case was timed beside a peer, so there is no ratio to draw")
    providers = list(dict.fromkeys(provider for _, marks in lines for provider in marks))
    colours = {provider: _COLOURS[number % len(_COLOURS)] for number, provider in enumerate(providers)}
    labels_x = 2 * _MARGIN + 1.15 * _CHARACTER * max(map(len, rows))
    left = labels_x + _CHARACTER * max(len(label) for label, _ in lines) + _MARGIN
    axis = _Axis([value for _, marks in lines for pair in marks.values() for value in pair if value], left)
    line_height = max(_LINE, _LANE * len(providers) + 6)
    width, bottom = round(left + _PLOT_WIDTH + 2 * _MARGIN), _HEAD + line_height * len(lines)

    parts, top = [*_head(record, colours), *axis.draw(bottom)], _HEAD
    for number, (name, row) in enumerate(rows.items()):
        if number % 2 == 0:
            parts.append(f'<rect class="band" y="{top}" width="{width}" height="{line_height * len(row)}"/>')
        parts.append(_text(_MARGIN, top + line_height / 2, name, ' class="name"'))
        for label, marks in row.items():
            parts.append(_text(labels_x, middle := top + line_height / 2, label))
            for provider, (ratio, target) in marks.items():
                y, colour = middle + _LANE * (providers.index(provider) - (len(providers) - 1) / 2), colours[provider]
                if target:
                    join = f'<path d="M{axis.x(target):.1f} {y:g}H{axis.x(ratio):.1f}" stroke="{colour}"/>'
                    parts.append(join + _tick(axis.x(target), y, colour))
                parts.append(_dot(axis.x(ratio), y, colour))
            top += line_height
    size = f'width="{width}" height="{bottom + 30}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {bottom + 30}">'
    return "\n".join([opening, f"<style>{_STYLE}</style>", f'<rect class="ground" {size}/>', *parts, "</svg>\n"])
