"""The attributes that say how windows slide, which convolutions and pooling share."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from vkfuse.nn._windows import Sweep

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Ints: TypeAlias = tuple[int, ...]


def for_each(name: str, key: str, values: Sequence[int], count: int, default: int) -> Ints:
    """`count` numbers, none less than the default."""
    if not values:
        return (default,) * count
    if len(values) != count or min(values) < default:
        raise ValueError(f"{name}: {key} must be {count} numbers of at least {default}, not {tuple(values)}")
    return tuple(values)


def padding_before(total: int, auto_pad: AutoPad) -> int:
    """The odd element of a padding goes to the end only for SAME_UPPER."""
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2


def sweeps_of(
    name: str, image: Sequence[int], kernel_shape: Sequence[int], strides: Ints, pads: Ints, dilations: Ints,
    auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0,
) -> list[Sweep]:  # fmt: skip
    rank, found = len(image), []
    if not rank or len(kernel_shape) != rank:
        raise ValueError(f"{name}: a kernel of shape {tuple(kernel_shape)} does not fit images of {tuple(image)}")
    pads = for_each(name, "pads", pads if auto_pad == "NOTSET" else (), 2 * rank, 0)
    taps, strides = for_each(name, "kernel_shape", kernel_shape, rank, 1), for_each(name, "strides", strides, rank, 1)
    axes = zip(image, taps, strides, pads, pads[rank:], for_each(name, "dilations", dilations, rank, 1), strict=False)
    for n, count, stride, before, after, gap in axes:
        if auto_pad.startswith("SAME"):
            total = max((count - 1) * gap - ((n - 1) % stride if stride > 1 else 0), 0)
            before = padding_before(total, auto_pad)
            after = total - before
        found.append(Sweep.fitted(name, n, count, stride, before, after, gap, bool(ceil_mode)))
    return found
