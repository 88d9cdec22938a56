"""Random numbers, drawn inside the kernel that uses them.

Element `i` of a draw depends only on the generator's key, the draw's number and `i`. So a lazy draw has the same values
whenever, wherever and however often it is computed.
"""

import itertools
import math
import operator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

import vkfuse as vf
from vkfuse._array import Array, Like, as_operand, wrap
from vkfuse._conversion import asarray
from vkfuse._faults import unless
from vkfuse._indexing import ShapeLike, as_axis, as_shape
from vkfuse._reductions import scan
from vkfuse._sorting import gathered
from vkfuse._tracing import tracing
from vkfuse_plan import dtypes, graph, indexed, ordering
from vkfuse_plan.dtypes import FLOAT32, FLOAT64, UINT64, DType
from vkfuse_plan.errors import TracingError
from vkfuse_plan.graph import Node, Operand, apply
from vkfuse_plan.layout import Shape

__all__ = ["Generator", "default_rng"]

_WORD = (1 << 32) - 1


def _float_dtype(name: str, dtype: DTypeLike) -> DType:
    if (chosen := np.dtype(dtype)) not in (FLOAT32, FLOAT64):
        raise TypeError(f"{name}: draws float32 or float64, not {chosen}")
    return chosen


def _parameters(name: str, *given: Like) -> list[Any]:
    """Each as a Python number, a NumPy array or one of ours. NumPy's scalars would widen a draw to float64."""
    found = [each if isinstance(each, Array | int | float) else np.asarray(each) for each in given]
    for each in found:
        if isinstance(each, Array | np.ndarray) and each.dtype.kind not in "biuf":
            raise TypeError(f"{name}: takes real numbers, not {each.dtype}")
    return [each.item() if isinstance(each, np.ndarray | np.generic) and not each.shape else each for each in found]


def _dtype_for(name: str, dtype: DTypeLike | None, *given: object) -> DType:
    if dtype is not None:
        return _float_dtype(name, dtype)
    is_wide = (isinstance(each, Array | np.ndarray) and each.dtype == FLOAT64 for each in given)
    return FLOAT64 if any(is_wide) else FLOAT32


def _shape_for(name: str, size: ShapeLike | None, *parameters: Any) -> Shape:
    shapes = [each.shape for each in parameters if getattr(each, "shape", ())]
    common = np.broadcast_shapes(*shapes) if shapes else ()
    if size is None:
        return common
    shape = as_shape(size)
    if shapes and np.broadcast_shapes(common, shape) != shape:
        raise ValueError(f"{name}: parameters of shape {common} do not fit size {shape}")
    return shape


def _as(parameter: Any, dtype: DType) -> Node:
    return graph.cast(as_operand(parameter), dtype)


def _high_half(x: Operand) -> Node:
    return apply("bitwise_right_shift", x, 32)


def _into(out: Array | None, name: str, result: Array) -> Array:
    if out is None:
        return result
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError(f"{name}: out is {out.dtype} {out.shape}, and the draw {result.dtype} {result.shape}")
    out[...] = result
    return out


class Generator:
    """NumPy's `Generator` on Philox4x32-10. Make one with `default_rng`. Floats are float32 unless asked otherwise."""

    def __init__(self, key: int, first_draw: int = 0) -> None:
        self._key = key
        # One node for all draws, so that a kernel with many of them works out the round keys once.
        self._key_node = graph.constant(key, UINT64)
        self._draws = itertools.count(first_draw)

    def __reduce__(self) -> tuple[type["Generator"], tuple[int, int]]:
        if tracing.get() is not None:
            raise TracingError(
                "jit: a generator's state is not known while tracing: copy it outside, and pass the copy"
            )
        self._draws = itertools.count(draw := next(self._draws))
        return Generator, (self._key, draw)

    def __repr__(self) -> str:
        return "Generator(Philox4x32)"

    def _next_draw(self) -> tuple[Node, Node]:
        """The run-time scalars of a draw: the key, and a number that no other draw has."""
        if (tracer := tracing.get()) is None:
            return self._key_node, graph.constant(next(self._draws), UINT64)
        if self not in tracer.generators:
            tracer.generators[self] = tracer.fixed(self)
        live = tracer.generators[self]
        if self not in tracer.keys:
            tracer.keys[self] = tracer.scalar(tracer.step(lambda generator: generator._key, live), UINT64)
        return tracer.keys[self], tracer.scalar(tracer.step(lambda generator: next(generator._draws), live), UINT64)

    def _words(self, shape: Shape) -> Node:
        size = math.prod(shape)
        if size == 0:
            return graph.full(shape, 0, dtypes.UINT32)
        position = graph.reshape(graph.positions(size, indexed.address_dtype(size)), shape)
        return Node("philox", (position, *self._next_draw()), shape, dtypes.UINT32)

    def _long_words(self, shape: Shape) -> Node:
        high = apply("bitwise_left_shift", graph.cast(self._words(shape), UINT64), 32)
        return apply("bitwise_or", high, self._words(shape))

    def _unit(self, shape: Shape, dtype: DType) -> Node:
        """As many random bits as the dtype's significand holds, after the point. No step rounds."""
        words, bits = (self._words(shape), 24) if dtype == FLOAT32 else (self._long_words(shape), 53)
        whole = apply("bitwise_right_shift", words, 8 * dtype.itemsize - bits)
        return apply("multiply", graph.cast(whole, dtype), 2.0**-bits)

    def _standard_normal(self, shape: Shape, dtype: DType) -> Node:
        if dtype == FLOAT32:
            return Node("normal", (self._words(shape),), shape, dtype)
        # Box and Muller's transform.
        radius = apply("sqrt", apply("multiply", apply("log1p", apply("negative", self._unit(shape, dtype))), -2))
        return apply("multiply", radius, apply("cos", apply("multiply", self._unit(shape, dtype), 2 * math.pi)))

    def _up_to(self, reach: Node, shape: Shape, *, is_long: bool) -> Node:
        """floor(u * (reach + 1)) by long multiplication, for a fraction u with at least 32 bits more than `reach`."""
        total: Operand = 0
        for _ in range(3 if is_long else 2):
            word = graph.cast(self._words(shape), UINT64)
            if is_long:
                carried = graph.cast(total, UINT64)
                low = apply("multiply", word, apply("add", apply("bitwise_and", reach, _WORD), 1))
                low = apply("add", low, apply("bitwise_and", carried, _WORD))
                high = apply("add", apply("multiply", word, _high_half(reach)), _high_half(carried))
                total = apply("add", high, _high_half(low))
            else:
                total = _high_half(apply("add", apply("multiply", word, apply("add", reach, 1)), total))
        return graph.cast(total, UINT64)

    def random(self, size: ShapeLike | None = None, dtype: DTypeLike | None = None, out: Array | None = None) -> Array:
        """Uniform from 0 up to, but never reaching, 1."""
        shape = _shape_for("random", size, out)
        return _into(out, "random", wrap(self._unit(shape, _dtype_for("random", dtype, out))))

    def standard_normal(
        self, size: ShapeLike | None = None, dtype: DTypeLike | None = None, out: Array | None = None
    ) -> Array:
        name = "standard_normal"
        chosen = _dtype_for(name, dtype, out)
        return _into(out, name, wrap(self._standard_normal(_shape_for(name, size, out), chosen)))

    def uniform(
        self, low: Like = 0.0, high: Like = 1.0, size: ShapeLike | None = None, *, dtype: DTypeLike | None = None
    ) -> Array:
        """`low + (high - low) * random()`. Rounding can give `high` itself, as in NumPy."""
        chosen = _dtype_for("uniform", dtype, low, high)
        start, end = _parameters("uniform", low, high)
        shape, span = _shape_for("uniform", size, start, end), 1.0 * end - start
        width = unless(span < 0, "negative_span", _as(span, chosen))
        width = unless((span > float(np.finfo(chosen).max)) | (span != span), "endless_span", width)
        return wrap(apply("add", apply("multiply", self._unit(shape, chosen), width), _as(start, chosen)), low, high)

    def normal(
        self, loc: Like = 0.0, scale: Like = 1.0, size: ShapeLike | None = None, *, dtype: DTypeLike | None = None
    ) -> Array:
        chosen = _dtype_for("normal", dtype, loc, scale)
        mean, spread = _parameters("normal", loc, scale)
        width = unless(spread < 0, "negative_scale", _as(spread, chosen))
        drawn = self._standard_normal(_shape_for("normal", size, mean, spread), chosen)
        return wrap(apply("add", apply("multiply", drawn, width), _as(mean, chosen)), loc, scale)

    def integers(
        self,
        low: Like,
        high: "Like | None" = None,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
    ) -> Array:
        """From `low` up to `high`, or from 0 up to `low`. No value's chance is out by more than one part in 2^32."""
        chosen = dtypes.supported(dtype)
        if chosen.kind not in "biu":
            raise TypeError(f"integers: draws integers or bool, not {chosen}")
        first, end = map(_whole, _parameters("integers", *((0, low) if high is None else (low, high))))
        least, most = (0, 1) if chosen.kind == "b" else (np.iinfo(chosen).min, np.iinfo(chosen).max)
        shape, beyond = _shape_for("integers", size, first, end), 0 if endpoint else 1
        if 0 in shape:
            return wrap(graph.full(shape, 0, chosen))
        start, last = (_as(each % (1 << 64) if isinstance(each, int) else each, UINT64) for each in (first, end))
        start = unless(first > end if endpoint else first >= end, "empty_range", start)
        start = unless((first < least) | (end > most + beyond), "range_past_dtype", start)
        is_short = chosen.itemsize < 8 or (isinstance(first, int) and isinstance(end, int) and end - first <= _WORD)
        reach = apply("subtract", apply("subtract", last, start), beyond)
        return wrap(graph.cast(apply("add", start, self._up_to(reach, shape, is_long=not is_short)), chosen), low, high)

    def permutation(self, x: Like, axis: SupportsIndex = 0) -> Array:
        """`arange(x)` for an integer, or else a copy of `x`, in a random order along `axis`."""
        if isinstance(x, int | np.integer):
            return wrap(ordering.argsort(self._long_words((max(operator.index(x), 0),)), 0))
        array = asarray(x)
        axis = as_axis("permutation", axis, array.ndim)
        order = self.permutation(array.shape[axis])._node
        shuffled = indexed.gather(graph.move_axis(array._node, axis, 0), [order], check=False)
        return wrap(graph.move_axis(shuffled, 0, axis), array)

    def shuffle(self, x: Array, axis: SupportsIndex = 0) -> None:
        """`permutation` in place."""
        if not isinstance(x, Array | np.ndarray):
            raise TypeError(f"shuffle: takes an array, not {type(x).__name__}")
        x[...] = self.permutation(x, axis)

    def choice(
        self, a: Like, size: ShapeLike | None = None, replace: bool = True, p: "Like | None" = None,
        axis: SupportsIndex = 0, shuffle: bool = True,
    ) -> Array:  # fmt: skip
        """Samples along `axis` of an array, or of `arange(a)` for an integer, with the probabilities `p`."""
        population = None if np.ndim(a) == 0 else asarray(a)
        axis = 0 if population is None else as_axis("choice", axis, population.ndim)
        n = operator.index(a) if population is None else population.shape[axis]  # type: ignore[arg-type]
        count = math.prod(shape := _shape_for("choice", size))
        if count > max(n, 0) and (n <= 0 or not replace):
            raise ValueError(f"choice: cannot take {count} samples from {n}" + " without replacement" * (n > 0))
        if p is not None:
            index = self._weighted(_probabilities(p, n, 0 if replace else count), count, replace=replace)
        else:
            index = self.integers(n, size=count) if replace else self.permutation(n)[:count]
        index = wrap(graph.reshape(index._node, shape), index)
        return index if population is None else gathered(population, index, axis)

    def _weighted(self, p: Array, count: int, *, replace: bool) -> Array:
        if replace:
            # A sum in parallel rounds unevenly, and must neither fall nor rise where p is zero.
            totals = scan("max", vf.where(p > 0, vf.cumsum(p), 0), 0, None)
            return vf.searchsorted(totals / totals[-1], self.random(count, p.dtype), side="right")
        # Each waits an exponential time at its own rate, and the first to come are drawn.
        return vf.argsort(vf.where(p > 0, -vf.log1p(-self.random(p.shape, p.dtype)) / p, math.nan))[:count]


def _probabilities(p: Like, n: int, least_count: int) -> Array:
    """`p`, which must have `least_count` that are not zero. In a vkfuse array, its faults come with the read."""
    (given,) = _parameters("choice", p)
    if np.shape(given) != (n,):
        raise ValueError(f"choice: p must have shape ({n},), not {np.shape(given)}")
    given = given.astype(_dtype_for("choice", None, given))
    is_sound = abs(given.sum() - 1) <= math.sqrt(np.finfo(given.dtype).eps)
    is_sound &= (given >= 0).all() & (np.count_nonzero(given) >= least_count)
    return wrap(unless(~is_sound, "bad_probabilities", (array := asarray(given))._node), array)


def _whole(bound: Any) -> Any:
    """A bound of `integers`. NumPy truncates one that is a float."""
    if isinstance(bound, int | float):
        return int(bound)
    return bound if bound.dtype.kind in "iu" else bound.astype(np.int64)


def default_rng(seed: Any = None) -> Generator:
    """`seed` is None for a fresh one, an integer or several, a `SeedSequence`, or a generator of NumPy's or ours."""
    if isinstance(seed, Generator):
        return seed
    if (tracer := tracing.get()) is not None:  # each call makes its own
        tracer.generators[stand_in := Generator(0)] = tracer.step(default_rng, tracer.fixed(seed))
        return stand_in
    if isinstance(seed, np.random.Generator | np.random.BitGenerator):
        return Generator(int(np.random.default_rng(seed).integers(1 << 64, dtype=np.uint64)))
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return Generator(int(sequence.generate_state(1, np.uint64)[0]))
