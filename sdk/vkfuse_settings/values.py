"""From the text of a setting to its value. Each parser raises ValueError with what it expected."""

import grp
import re
from collections.abc import Callable
from decimal import Decimal
from typing import TypeVar

T = TypeVar("T")

SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
NOTHING = ("none", "off", "false", "unlimited", "never", "no", "null", "nil", "disabled", "auto")
QUOTES = "\"'\u2018\u2019\u201c\u201d"
_QUOTED = re.compile(f"[{QUOTES}](.*)[{QUOTES}]", re.DOTALL)
# With a byte order mark and a space of no width, which come along when text is pasted.
_MARGINS = re.compile(r"^[\s\ufeff\u200b]+|[\s\ufeff\u200b]+$")
# Nobody limits memory to fewer bytes, and many programs would read such a number as megabytes.
_LEAST_BARE_NBYTES = 10**6
_QUANTITY = re.compile(r"\+?((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)")

_PREFIXES = (("k", "kilo", "kibi"), ("m", "mega", "mebi"), ("g", "giga", "gibi"), ("t", "tera", "tebi"))
_BYTES = dict.fromkeys(("", "b", "byte", "bytes"), 1) | {
    unit: base**power
    for power, (letter, decimal, binary) in enumerate(_PREFIXES, 1)
    for base, units in (
        (1000, (f"{letter}b", f"{decimal}byte", f"{decimal}bytes")),
        (1024, (letter, f"{letter}i", f"{letter}ib", f"{binary}byte", f"{binary}bytes")),
    )
    for unit in units
}
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}


def bare(text: str) -> str:
    """Without the spaces, line ends and quotes round it."""
    text = _MARGINS.sub("", text)
    return bare(quoted[1]) if (quoted := _QUOTED.fullmatch(text)) else text


def _items(text: str) -> list[str]:
    """Those of `a,b`, or of a list or table as TOML and JSON write them."""
    items = re.sub(f"[][{{}}{QUOTES}]", "", text.lower()).split(",")
    return [item for item in map(str.strip, items) if item not in ("", *NOTHING)]


def _quantity(text: str, units: dict[str, int]) -> Decimal:
    """Zero for anything that is not a number and one of `units`."""
    found = _QUANTITY.fullmatch(text.lower())
    return Decimal(found[1]) * units.get(found[2], 0) if found else Decimal()


def switch(text: str) -> bool:
    if text.lower() not in SWITCHES:
        raise ValueError("expected true or false")
    return SWITCHES[text.lower()]


def size(text: str) -> int:
    if not 0 < (nbytes := int(_quantity(text, _BYTES))) < 1 << 63:
        hint = ", with no comma" if "," in text else ""
        raise ValueError(f"expected a size above zero, such as 512MiB, 2G or 1.5GB{hint}")
    return nbytes


def memory(text: str) -> int:
    if 0 < _quantity(text, {"": 1}) < _LEAST_BARE_NBYTES:
        raise ValueError(f"expected a unit, as in {text}MiB or {text}GiB: without one, a size is in bytes")
    return size(text)


def seconds(text: str) -> float:
    if not (duration_s := float(_quantity(text, _SECONDS))):
        raise ValueError("expected a time above zero, such as 30, 30s or 5min")
    return duration_s


def pairs(text: str, second: str = "value") -> dict[str, str]:
    items = [item.partition("=") for item in _items(text)]
    if not all(equals for _, equals, _ in items):
        raise ValueError(f"expected name={second} pairs with commas between them")
    return {name.strip(): value.strip() for name, _, value in items}


def limits(text: str) -> dict[str, int]:
    return {name: size(amount) for name, amount in pairs(text, "size").items()}


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"expected {' or '.join(words)}")
        return text.lower()

    return parse


def workgroup_size(text: str) -> int:
    return int(one_of("64", "128", "256", "512", "1024")(text))


def names(text: str) -> tuple[str, ...]:
    return tuple(name for item in _items(text) for name in item.split())


def port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 16):
        raise ValueError("expected a port from 1 to 65535, with no address: metrics are served on 127.0.0.1")
    return int(text)


def group(text: str) -> int:
    if text.isdecimal() and int(text) < (1 << 32) - 1:
        return int(text)
    try:
        return grp.getgrnam(text).gr_gid
    except KeyError:
        raise ValueError("expected the name or number of a group on this machine") from None


def optional(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    """Lets a flag or a variable take back what a file has set."""
    return lambda text: None if text.lower() in NOTHING else parse(text)
