"""Chooses the lengths that a model's inputs leave open, from the user's `--dim` options and from their usual names."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vkfuse.onnx import NodeArg
from vkfuse_plan.errors import Error

_TOKENS, _SIDE, _CHANNELS, _SAMPLES = 32, 224, 3, 16000
_IMAGE_RANK, _MAX_CHANNELS = 4, 4
# So few that a slow model still warms up in reasonable time.
_DRAWS = 32

Shapes = dict[str, tuple[int, ...]]


class Span(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}:{self.high}"


def parse_dims(options: Sequence[str]) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for option in options:
        if not (found := re.fullmatch(r"(.+)=([0-9]{1,12})(?::([0-9]{1,12}))?", option)):
            raise Error(f"--dim {option}: write NAME=LENGTH or NAME=LOW:HIGH, such as sequence_length=8:128")
        name, span = found[1], Span(int(found[2]), int(found[3] or found[2]))
        if span.low > span.high:
            raise Error(f"--dim {option}: the lower end comes first")
        if spans.setdefault(name, span) != span:
            raise Error(f"--dim {name} is given twice")
    return spans


def _axes(arg: NodeArg) -> list[int | str]:
    """An axis without a name is called after its input."""
    return [f"{arg.name}.{axis}" if each is None else each for axis, each in enumerate(arg.shape)]


def _is_cache(arg: NodeArg) -> bool:
    return "past" in arg.name and "float" in arg.type


def _usual(arg: NodeArg, axis: int, name: str, *, has_cache: bool) -> int:
    rank, last = len(arg.shape), arg.shape[-1]
    if "batch" in name.lower() or (axis == 0 and rank > 1):
        return 1
    if _is_cache(arg):
        return _TOKENS
    if rank == _IMAGE_RANK:
        has_channels_last = isinstance(last, int) and last <= _MAX_CHANNELS
        return _CHANNELS if axis == 1 and not has_channels_last else _SIDE
    if "float" in arg.type and re.search("sample|audio|wave|input_values", f"{arg.name} {name}"):
        return _SAMPLES
    return 1 if has_cache and arg.name.endswith("_ids") else _TOKENS


class Lengths:
    """`given` has the shapes of the inputs whose values the user has."""

    def __init__(self, args: Sequence[NodeArg], dims: Mapping[str, Span], given: Shapes) -> None:
        self._axes = {arg.name: _axes(arg) for arg in args}
        self.spans: dict[str, Span] = {}
        has_cache = any(map(_is_cache, args))
        for arg in sorted(args, key=lambda arg: not arg.name.endswith("_ids")):  # the first to use a name decides
            for axis, name in enumerate(self._axes[arg.name]):
                if isinstance(name, str):
                    self.spans.setdefault(name, Span(*[_usual(arg, axis, name, has_cache=has_cache)] * 2))
        if unknown := [name for name in dims if name not in self.spans]:
            choice = f"it has {', '.join(map(repr, self.spans))}" if self.spans else "all its lengths are fixed"
            raise Error(f"--dim: the model has no length {unknown[0]!r}: {choice}")
        chosen = dict(dims)
        for each, shape in given.items():
            for name, length in zip(self._axes[each], shape, strict=False):  # the session refuses another rank
                if isinstance(name, str) and dims.get(name, Span(length, length)) != (length, length):
                    raise Error(f"--dim {name}={dims[name]} does not fit the given {each!r}, where it is {length}")
                chosen |= {name: Span(length, length)} if isinstance(name, str) else {}
        self.spans |= chosen
        # A decoder's mask covers the cached tokens and the new ones, whatever its length is called.
        self._total: tuple[str, int | str, int | str] | None = None
        cache = next((self._axes[arg.name] for arg in args if _is_cache(arg) and len(arg.shape) > 1), None)
        ids, mask = self._axes.get("input_ids"), self._axes.get("attention_mask")
        if cache and ids and mask and isinstance(total := mask[-1], str) and total not in (*chosen, cache[-2], ids[-1]):
            self._total = total, cache[-2], ids[-1]
            del self.spans[total]

    def _shapes(self, lengths: dict[str, int]) -> Shapes:
        def length(axis: int | str) -> int:
            return axis if isinstance(axis, int) else lengths[axis]

        if self._total is not None:
            total, past, new = self._total
            lengths[total] = length(past) + length(new)
        return {name: tuple(map(length, axes)) for name, axes in self._axes.items()}

    def draws(self) -> list[Shapes]:
        """The shapes of some requests, in which each length is spread evenly over its span."""
        rng, count = (
            np.random.default_rng(0),
            min(_DRAWS, max((x.high - x.low for x in self.spans.values()), default=0) + 1),
        )
        spread = {name: rng.permutation(np.linspace(*span, count).round()) for name, span in self.spans.items()}
        return [self._shapes({name: int(each[draw]) for name, each in spread.items()}) for draw in range(count)]
