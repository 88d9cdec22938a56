"""Random numbers, drawn inside the kernel that uses them.

Element `i` of a draw depends only on the generator's key, the draw's number and `i`. So a lazy draw has the same values
whenever, wherever and however often it is computed.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, MutableSequence
from typing import Any, SupportsIndex, TypeGuard

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import as_operand, asarray, holds_arrays
from vkfuse._core.basic_indexing import ShapeLike, as_axis, as_shape
from vkfuse._core.tracing import Tracer, tracing
from vkfuse._core.trees import mapped_in_sequences
from vkfuse._functions import namespace as xp
from vkfuse._functions.faults import unless
from vkfuse._functions.reductions import scan
from vkfuse._functions.sampling import start_of_shuffle
from vkfuse._functions.sorting import gathered
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.dtypes import FLOAT32, FLOAT64, UINT64, DType
from vkfuse_plan.errors import TracingError
from vkfuse_plan.expressions import indexed, ordering
from vkfuse_plan.graph import Node, Operand, apply
from vkfuse_plan.layout import Shape

__all__ = ["Generator", "default_rng"]

_ARRAYS = Array, np.ndarray
_WORD = (1 << 32) - 1
# Places within a range, by the golden ratio: no grid of float32 runs through them all.
_SHARES = np.append(np.arange(32) * (math.sqrt(5) - 1) / 2 % 1, 1)
# Up to this, float32 blurs a range by less than a thousandth of its span.
_MAX_SIZE_PER_SPAN = 1e4
# A sample without replacement is cut from a whole permutation, unless the population exceeds both of these.
_MAX_PERMUTED, _MAX_PERMUTED_PER_SAMPLE = 1 << 20, 8


def _as_array(x: Like) -> Array | NDArray[Any]:
    return asarray(x) if holds_arrays(x) else np.asarray(x)


def _parameters(name: str, *given: Like) -> list[Any]:
    """Each as a Python number, a NumPy array or one of ours. NumPy's scalars would widen a draw to float64."""
    found = [each if isinstance(each, Array | int | float) else _as_array(each) for each in given]
    for each in found:
        if isinstance(each, Array | np.ndarray) and dtypes.kind_of(each.dtype) not in "biuf":
            raise TypeError(f"{name}: takes real numbers, not {each.dtype}")
    return [each.item() if isinstance(each, np.ndarray | np.generic) and not each.shape else each for each in found]


def _dtype_for(name: str, dtype: DTypeLike | None, *given: object) -> DType:
    """Without `dtype`, what the arrays ask for. Integers on the host ask for nothing, as their values are known."""
    if dtype is not None:
        if (chosen := dtypes.as_dtype(dtype)) not in (FLOAT32, FLOAT64):
            raise TypeError(f"{name}: draws float32 or float64, not {chosen}")
        return chosen
    for x in given:
        if isinstance(x, _ARRAYS) and (dtypes.floating(x.dtype) if isinstance(x, Array) else x.dtype) == FLOAT64:
            return FLOAT64
    return FLOAT32


def _is_array(x: object) -> TypeGuard[Array | NDArray[Any]]:
    return isinstance(x, _ARRAYS)


def _is_ordinary(low: Any, high: Any) -> Any:
    """A quick test that most ranges pass, and only those that float32 holds."""
    size, span = abs(low) + abs(high), high - low
    return (span > 1e-20) & (size < 1e20) & (size < _MAX_SIZE_PER_SPAN * span)


def _holds_range(low: Any, high: Any) -> bool:
    """Whether float32 holds what is drawn from `low` to `high`, by the rule for Python's floats."""
    if _is_ordinary(low, high) is True:
        return True
    with np.errstate(all="ignore"):
        starts, ends = np.broadcast_arrays(np.asarray(low, FLOAT64), np.asarray(high, FLOAT64))
        doubtful = ~_is_ordinary(starts, ends)
        starts, spans = starts[doubtful], (ends - starts)[doubtful]
        samples = starts[:, None] + spans[:, None] * _SHARES
    return dtypes.is_in_float32s_range(spans) and all(map(dtypes.float32_holds, samples))


def _holds_normal(loc: Any, scale: Any) -> bool:
    """Nearly all draws lie within three deviations, but none may overflow."""
    return all(_holds_range(loc - reach * scale, loc + reach * scale) for reach in (3.0, 7.0))


def _holds_lone(parameter: Any) -> bool:
    """The other parameter is in the daemon, so the spread is not known. It is taken to be 1."""
    return dtypes.is_in_float32s_range(1.0 * parameter) and bool(np.all(abs(parameter) < _MAX_SIZE_PER_SPAN))


def _with_dtype(name: str, dtype: DTypeLike | None, holds: Callable[..., bool], *given: Like) -> tuple[Any, ...]:
    """The dtype of a draw, followed by its parameters. Those on the host can widen it by their values."""
    chosen, found = _dtype_for(name, dtype, *given), _parameters(name, *given)
    found = [each.astype(FLOAT64) if isinstance(each, np.ndarray) else each for each in found]
    known = [each.as_operand() if isinstance(each, Array) else each for each in found]
    numbers = [each for each in known if not isinstance(each, Node)]
    holds = holds if len(numbers) == len(known) else _holds_lone
    if dtype is None and chosen == FLOAT32 and numbers and not graph.require(holds, *numbers):
        chosen = FLOAT64
    return chosen, *(each.astype(chosen, copy=False) if type(each) is Array else each for each in found)


def _shape_for(name: str, size: ShapeLike | None, *parameters: Any) -> Shape:
    common: Shape = ()
    for each in parameters:
        if own := getattr(each, "shape", ()):
            common = np.broadcast_shapes(common, own)
    if size is None:
        return common
    shape = (size,) if type(size) is int and size >= 0 else as_shape(size)
    if common and np.broadcast_shapes(common, shape) != shape:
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

    def __init__(self, key: int, first_draw: int = 0, first_child: int = 0) -> None:
        self._key = key
        # One node for all draws, so that a kernel with many of them works out the round keys once.
        self._key_node = graph.constant(key, UINT64)
        self._last_positions: weakref.ref[Node] | None = None
        self._draws = itertools.count(first_draw)
        self._children = itertools.count(first_child)

    def __reduce__(self) -> tuple[type["Generator"], tuple[int, int, int]]:
        if tracing.get() is not None:
            raise TracingError(
                "jit: a generator's state is not known while tracing: copy it outside, and pass the copy"
            )
        self._draws = itertools.count(draw := next(self._draws))
        self._children = itertools.count(child := next(self._children))
        return Generator, (self._key, draw, child)

    def __repr__(self) -> str:
        return "Generator(Philox4x32)"

    def _number_in(self, tracer: Tracer) -> int:
        if self not in tracer.generators:
            tracer.generators[self] = tracer.fixed(self)
        return tracer.generators[self]

    def spawn(self, n_children: SupportsIndex) -> list["Generator"]:
        """New generators, whose streams are independent of this one's, each other's and those of earlier calls."""
        if (count := operator.index(n_children)) < 0:
            raise ValueError(f"spawn: n_children must not be negative, as {count} is")
        if (tracer := tracing.get()) is None:
            return [self._child() for _ in range(count)]
        return [_made_in_each_call(tracer, Generator._child, self._number_in(tracer)) for _ in range(count)]

    def _child(self) -> "Generator":
        return _seeded(np.random.SeedSequence(self._key, spawn_key=(next(self._children),)))

    def _own_key(self) -> int:
        return self._key

    def _count_draw(self) -> int:
        return next(self._draws)

    def _next_draw(self) -> tuple[Node, Node]:
        """The run-time scalars of a draw: the key, and a number that no other draw has."""
        if (tracer := tracing.get()) is None:
            return self._key_node, graph.constant(next(self._draws), UINT64)
        live = self._number_in(tracer)
        if self not in tracer.keys:
            tracer.keys[self] = tracer.scalar(tracer.step(Generator._own_key, live), UINT64)
        return tracer.keys[self], tracer.scalar(tracer.step(Generator._count_draw, live), UINT64)

    def _positions(self, size: int) -> Node:
        """Draws of one size share the node, which leaves a loop less to record and to trace."""
        if tracing.get() is not None:  # the size may be a symbol
            return graph.positions(size, indexed.address_dtype(size))
        node = None if self._last_positions is None else self._last_positions()
        if node is None or node.op != ops.POSITION or node.shape[0] != size:
            self._last_positions = weakref.ref(node := graph.positions(size, indexed.address_dtype(size)))
        return node

    def _words(self, shape: Shape) -> Node:
        size = math.prod(shape)
        if size == 0:
            return graph.full(shape, 0, dtypes.UINT32)
        position, (key, draw) = self._positions(size), self._next_draw()
        position = position if len(shape) == 1 else graph.reshape(position, shape)
        return Node("philox", (position, key, draw), shape, dtypes.UINT32)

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
        chosen, start, end = _with_dtype("uniform", dtype, _holds_range, low, high)
        shape, span = _shape_for("uniform", size, start, end), 1.0 * end - start
        width = unless(span < 0, "negative_span", _as(span, chosen))
        width = unless((span > float(dtypes.finfo_of(chosen).max)) | (span != span), "endless_span", width)
        return wrap(apply("add", apply("multiply", self._unit(shape, chosen), width), _as(start, chosen)), low, high)

    def normal(
        self, loc: Like = 0.0, scale: Like = 1.0, size: ShapeLike | None = None, *, dtype: DTypeLike | None = None
    ) -> Array:
        chosen, mean, spread = _with_dtype("normal", dtype, _holds_normal, loc, scale)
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
        if dtypes.kind_of(chosen) not in "biu":
            raise TypeError(f"integers: draws integers or bool, not {chosen}")
        first, end = map(_whole, _parameters("integers", *((0, low) if high is None else (low, high))))
        least, most = (0, 1) if dtypes.kind_of(chosen) == "b" else (np.iinfo(chosen).min, np.iinfo(chosen).max)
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
        if isinstance(x, int | np.integer) or (_is_array(x) and not x.shape and dtypes.kind_of(x.dtype) in "iu"):
            return wrap(ordering.argsort(self._long_words((max(operator.index(x), 0),)), 0))
        array = asarray(x)
        axis = as_axis("permutation", axis, array.ndim)
        order = self.permutation(array.shape[axis]).node
        shuffled = indexed.gather(graph.move_axis(array.node, axis, 0), [order], check=False)
        return wrap(graph.move_axis(shuffled, 0, axis), array)

    def shuffle(self, x: Array | NDArray[Any] | MutableSequence[Any], axis: SupportsIndex = 0) -> None:
        """`permutation` in place. For anything but a vkfuse array, it waits for the order."""
        if isinstance(x, Array | np.ndarray):
            axis = as_axis("shuffle", axis, x.ndim)
            order = self.permutation(x.shape[axis])
            x[...] = gathered(x, order, axis) if isinstance(x, Array) else x.take(order.numpy(), axis)
        elif isinstance(x, MutableSequence):
            as_axis("shuffle", axis, 1)
            for place, item in enumerate([x[each] for each in self.permutation(len(x)).tolist()]):
                x[place] = item
        else:
            raise TypeError(f"shuffle: takes an array or a list, not {type(x).__name__}")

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
            index = self.integers(n, size=count) if replace else self._distinct(n, count)
        index = wrap(graph.reshape(index.node, shape), index)
        return index if population is None else gathered(population, index, axis)

    def _distinct(self, n: int, count: int) -> Array:
        if n <= max(_MAX_PERMUTED, _MAX_PERMUTED_PER_SAMPLE * count):
            return self.permutation(n)[:count]
        if n > 1 << 63:
            raise ValueError(f"choice: a population of {n} is out of bounds for int64")
        steps = graph.cast(graph.positions(count), UINT64)
        beyond = self._up_to(apply("subtract", n - 1, steps), (count,), is_long=n > _WORD)
        return start_of_shuffle(wrap(graph.cast(apply("add", steps, beyond), dtypes.INT64)))

    def _weighted(self, p: Array, count: int, *, replace: bool) -> Array:
        """The 24 bits of a float32 draw cannot tell small chances apart, so float32 `p` gets 64."""
        if not replace:  # each waits an exponential time at its own rate, and the first to come are drawn
            unit = self.random(p.shape, FLOAT64) if p.dtype == FLOAT64 else self._fine_unit(p.shape)
            return xp.argsort(xp.where(p > 0, -xp.log1p(-unit) / p, math.nan))[:count]
        if p.dtype == FLOAT64:
            # A sum in parallel rounds unevenly, and must neither fall nor rise where p is zero.
            totals = scan("max", xp.where(p > 0, xp.cumsum(p), 0), 0, None)
            return xp.searchsorted(totals / totals[-1], self.random(count, FLOAT64), side="right")
        totals = xp.cumsum((p * 2.0**62).astype(UINT64))
        return xp.searchsorted(
            totals, wrap(self._up_to((totals[-1] - 1).node, (count,), is_long=True), totals), "right"
        )

    def _fine_unit(self, shape: Shape) -> Array:
        return wrap(apply("multiply", graph.cast(self._long_words(shape), FLOAT32), 2.0**-64))


def _probabilities(p: Like, n: int, least_count: int) -> Array:
    """`p`, which must have `least_count` that are not zero. In a vkfuse array, its faults come with the read."""
    (given,) = _parameters("choice", p)
    if np.shape(given) != (n,):
        raise ValueError(f"choice: p must have shape ({n},), not {np.shape(given)}")
    given = given.astype(_dtype_for("choice", None, given))
    is_sound = abs(given.sum() - 1) <= math.sqrt(dtypes.finfo_of(given.dtype).eps)
    is_sound &= (given >= 0).all() & (np.count_nonzero(given) >= least_count)
    return wrap(unless(~is_sound, "bad_probabilities", (array := asarray(given)).node), array)


def _whole(bound: Any) -> Any:
    """A bound of `integers`. NumPy truncates one that is a float."""
    if isinstance(bound, int | float):
        return int(bound)
    return bound if dtypes.kind_of(bound.dtype) in "iu" else bound.astype(np.int64)


def _seeded(sequence: "np.random.SeedSequence") -> Generator:
    return Generator(int(sequence.generate_state(1, np.uint64)[0]))


def _made_in_each_call(tracer: Tracer, make: Callable[[Any], Generator], source: int) -> Generator:
    tracer.generators[stand_in := Generator(0)] = tracer.step(make, source)
    return stand_in


def default_rng(seed: Any = None) -> Generator:
    """`seed` is None for a fresh one, an integer or several, a `SeedSequence`, or a generator of NumPy's or ours."""
    if isinstance(seed, Generator):
        return seed
    seed = mapped_in_sequences(lambda each: each.tolist() if _is_array(each) else each, seed)
    if (tracer := tracing.get()) is not None:
        return _made_in_each_call(tracer, default_rng, tracer.fixed(seed))
    if isinstance(seed, np.random.Generator | np.random.BitGenerator | np.random.RandomState):
        return Generator(int(np.random.default_rng(seed).integers(1 << 64, dtype=np.uint64)))
    return _seeded(seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed))
