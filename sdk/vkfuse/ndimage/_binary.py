"""Morphology of binary images. Erosion is the dilation of the background, so only one of the two is spelt out."""

import itertools
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, Like, wrap
from vkfuse._client.session import session
from vkfuse._conversion import asarray
from vkfuse._functions import namespace as xp
from vkfuse.ndimage._arguments import Axes, Each, Out, Output, as_axes, if_array, per_axis, placed, real_image
from vkfuse.ndimage._ranks import box_extreme, ranked
from vkfuse_plan import graph, layout
from vkfuse_plan.composites.windows import HIGHEST
from vkfuse_plan.errors import TracingError
from vkfuse_plan.expressions.borders import Border
from vkfuse_plan.expressions.indexed import address_dtype
from vkfuse_plan.layout import Shape

# A box of more elements goes axis by axis.
_MAX_WHOLE_BOX = 27
# The most steps between two looks at whether anything still changes, each of which waits for the daemon.
_MAX_STEPS_UNSEEN = 8
# A step of a front takes as long as flooding so many elements does.
_FRONT_STEP_SIZE = 128
_CONSTANT: Border = "constant"


def generate_binary_structure(rank: int, connectivity: int) -> NDArray[np.bool_]:
    """The neighbours that differ along at most `connectivity` axes, as a NumPy array."""
    distances = np.abs(np.indices((3,) * rank) - 1).sum(axis=0)
    return np.asarray(distances <= max(connectivity, 1))


def iterate_structure(structure: Like, iterations: int, origin: Each[int] | None = None) -> Any:
    """The NumPy array that does in one step what `structure` does in `iterations`, and its origin if given one."""
    given = np.array(structure)
    if iterations < 2:
        return given
    grown = given != 0
    for _ in range(iterations - 1):
        last, grown = grown, np.zeros([n + taps - 1 for n, taps in zip(grown.shape, given.shape, strict=True)], bool)
        for corner in np.argwhere(given):
            grown[tuple(map(slice, corner, corner + last.shape))] |= last
    return grown if origin is None else (grown, [iterations * each for each in per_axis("origin", origin, given.ndim)])


def _as_mask(values: Like) -> Array:
    return real_image(values).astype(bool, copy=False)


class _Step(NamedTuple):
    """One dilation if it `grows`, or else one erosion. Only elements in `mask` change."""

    taps: NDArray[np.bool_]
    before: Shape
    mask: Array | None
    border_value: bool
    grows: bool

    def __call__(self, x: Array) -> Array:
        taps, rank = self.taps, HIGHEST * self.grows
        if taps.size > _MAX_WHOLE_BOX and taps.all():
            passes = [(axis, n, self.before[axis], _CONSTANT) for axis, n in enumerate(taps.shape) if n > 1]
            found = box_extreme(x, passes, self.border_value, rank, x.dtype)
        else:
            found = ranked(x, taps, self.before, "constant", self.border_value, rank)
        return found if self.mask is None else xp.where(self.mask, found, x)

    def _reaches(self, axis: int, offset: int) -> bool:
        place = [lead + offset * (each == axis) for each, lead in enumerate(self.before)]
        return 0 <= place[axis] < self.taps.shape[axis] and bool(self.taps[tuple(place)])

    def flooded(self, x: Array) -> Array:
        """What any number of steps do along straight lines, if nothing that has changed can change back."""
        for axis, offset in itertools.product(range(x.ndim), (-1, 1)):
            if self._reaches(axis, 0) and self._reaches(axis, offset):
                # The last source or barrier on the way to each element, as twice its position and 1 for a source.
                n, sources = x.shape[axis], x if self.grows else ~x
                dtype, along = address_dtype(2 * n), (slice(None),) * axis + (slice(None, None, -offset),)
                marks = xp.arange(0, 2 * n, 2, dtype=dtype).reshape(-1, *[1] * (x.ndim - axis - 1))[::-offset]
                marks = xp.where(sources, marks + 1, 0 if self.mask is None else xp.where(self.mask, 0, marks))
                latest = wrap(graph.scan("max", marks[along].node, axis), marks)[along]
                x = latest & 1 == int(self.grows)
        return x

    def followed(self, last: Array, x: Array) -> Array:
        """Some steps after the one from `last` to `x`, in this process, and only next to what has just changed."""
        margins = [(n - 1 - lead, lead) for n, lead in zip(self.taps.shape, self.before, strict=True)]
        may_change = x != self.grows if self.mask is None else (x != self.grows) & self.mask
        is_open, front = (np.pad(each.numpy(), margins).ravel() for each in (may_change, x != last))
        shape = tuple(n + taps - 1 for n, taps in zip(x.shape, self.taps.shape, strict=True))
        hops = (self.before - np.argwhere(self.taps)) @ layout.dense(shape).strides
        front, hops = np.flatnonzero(front), hops[hops != 0].tolist()
        for _ in range(1 + x.size // _FRONT_STEP_SIZE):
            reached = [front[:0]]
            for hop in hops:
                reached.append((near := front + hop)[is_open[near]])
                is_open[reached[-1]] = False
            if not (front := np.concatenate(reached)).size:
                break
        inside = tuple(slice(low, low + n) for (low, _), n in zip(margins, x.shape, strict=True))
        return x ^ may_change ^ asarray(is_open.reshape(shape)[inside])

    def settled(self, x: Array) -> Array:
        """After as many steps as change anything. A cycle is found by comparing with the rounds 1, 2, 4 and so on."""
        earlier, rounds = x, 0
        while _differ(stepped := self(x), x):
            if rounds > _MAX_STEPS_UNSEEN and not _differ(x, earlier):
                raise RuntimeError("ndimage: with this structure the image never stops changing: give iterations")
            earlier, rounds = x if rounds.bit_count() == 1 else earlier, rounds + 1
            # Without a GPU, passes over the whole image are left for fronts that go on and on.
            if rounds % 2 and x.ndim and self.taps[self.before] and _is_on_cpu():
                x = self.followed(x, stepped)
                continue
            x = self.flooded(stepped)
            for _ in range(min(rounds, _MAX_STEPS_UNSEEN) - 1):
                x = self(x)
        return x


def _is_on_cpu() -> bool:
    with session.lock:
        return bool(session.ready().daemon.get("provider") == "cpu")


def _differ(a: Array, b: Array) -> bool:
    try:
        return bool((a != b).any())
    except TracingError as error:
        raise TracingError(
            "jit: morphology that repeats until nothing changes reads values: give iterations"
        ) from error


def _repeated(
    input: Like, structure: "Like | None", iterations: int, mask: "Like | None", border_value: int, origin: Each[int],
    axes: Axes, *, grows: bool, is_flipped: bool | None = None,
) -> Array:  # fmt: skip
    x, iterations = _as_mask(input), operator.index(iterations)
    chosen, mask = as_axes(axes, x.ndim), None if mask is None else _as_mask(mask)
    if mask is not None and mask.shape != x.shape:
        raise RuntimeError(f"ndimage: mask must have the image's shape {x.shape}, not {mask.shape}")
    taps = generate_binary_structure(len(chosen), 1) if structure is None else np.asarray(structure).astype(bool)
    window = placed("structure", taps, origin, chosen, x.ndim, is_flipped=grows if is_flipped is None else is_flipped)
    step = _Step(*window, mask, bool(border_value), grows)
    for _ in range(iterations):
        x = step(x)
    return x if iterations > 0 or not x.size else step.settled(x)


def _delivered(result: Array, output: Out) -> Array:
    return Output(if_array(output), result).deliver(result)


def binary_erosion(
    input: Like, structure: "Like | None" = None, iterations: int = 1, mask: "Like | None" = None, output: Out = None,
    border_value: int = 0, origin: Each[int] = 0, brute_force: bool = False, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """True where all of `structure` lies on true elements. With `iterations` below 1, until nothing changes."""
    return _delivered(_repeated(input, structure, iterations, mask, border_value, origin, axes, grows=False), output)


def binary_dilation(
    input: Like, structure: "Like | None" = None, iterations: int = 1, mask: "Like | None" = None, output: Out = None,
    border_value: int = 0, origin: Each[int] = 0, brute_force: bool = False, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """True under `structure` round each true element. With `iterations` below 1, until nothing changes."""
    return _delivered(_repeated(input, structure, iterations, mask, border_value, origin, axes, grows=True), output)


def binary_opening(
    input: Like, structure: "Like | None" = None, iterations: int = 1, output: Out = None, origin: Each[int] = 0,
    mask: "Like | None" = None, border_value: int = 0, brute_force: bool = False, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """Erosions, then as many dilations."""
    eroded = binary_erosion(input, structure, iterations, mask, None, border_value, origin, axes=axes)
    return binary_dilation(eroded, structure, iterations, mask, output, border_value, origin, axes=axes)


def binary_closing(
    input: Like, structure: "Like | None" = None, iterations: int = 1, output: Out = None, origin: Each[int] = 0,
    mask: "Like | None" = None, border_value: int = 0, brute_force: bool = False, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """Dilations, then as many erosions."""
    dilated = binary_dilation(input, structure, iterations, mask, None, border_value, origin, axes=axes)
    return binary_erosion(dilated, structure, iterations, mask, output, border_value, origin, axes=axes)


def binary_hit_or_miss(
    input: Like, structure1: "Like | None" = None, structure2: "Like | None" = None, output: Out = None,
    origin1: Each[int] = 0, origin2: Each[int] | None = None, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """True where all of `structure1` lies on true elements, and all of `structure2` on false ones."""
    x = _as_mask(input)
    hits = generate_binary_structure(len(as_axes(axes, x.ndim)), 1) if structure1 is None else np.asarray(structure1)
    misses, origin2 = hits == 0 if structure2 is None else structure2, origin1 if origin2 is None else origin2
    is_hit = _repeated(x, hits, 1, None, 0, origin1, axes, grows=False)
    return _delivered(is_hit & ~_repeated(x, misses, 1, None, 0, origin2, axes, grows=True, is_flipped=False), output)


def binary_propagation(
    input: Like, structure: "Like | None" = None, mask: "Like | None" = None, output: Out = None, border_value: int = 0,
    origin: Each[int] = 0, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """Dilations within `mask`, until nothing changes."""
    return binary_dilation(input, structure, -1, mask, output, border_value, origin, axes=axes)


def binary_fill_holes(
    input: Like, structure: "Like | None" = None, output: Out = None, origin: Each[int] = 0, *, axes: Axes = None
) -> Array:
    """False only where the background is connected to the border."""
    background = ~_as_mask(input)
    return _delivered(
        ~binary_propagation(xp.zeros_like(background), structure, background, None, 1, origin, axes=axes), output
    )
