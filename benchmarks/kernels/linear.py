"""Matrix products as models have them.

Where one is shorter than a Python call, a jitted stack of layers is timed beside the same stack in PyTorch. Each layer
has weights of its own, so that together they do not fit the cache.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks import oracles
from benchmarks.cases import Bench, Case, gpu_targets
from benchmarks.data import Values, in_threads, sample, uniform
from benchmarks.hardware import Amounts
from benchmarks.kernels.common import Float, centred, demands, in_torch, lengths, sums, wide
from benchmarks.oracles import Oracle
from benchmarks.side_by_side import Inputs, Way, label

_LAYERS = 6
_LINES = 16
# The weights that share a scale, at 4 bits each.
_BLOCK = 32
# Of a matrix, for one thread of the host.
_BAND = 256


def _stack(layers: Any, x: Any, *weights: Any) -> Any:
    return functools.reduce(layers.linear, weights, x)


def _shapes(k: int, n: int) -> list[tuple[int, int]]:
    """Layers widen and narrow in turn."""
    return [(n, k), (k, n)] * (_LAYERS // 2)


def _weights(k: int, n: int) -> list[Values]:
    return [centred(shape, "float16", seed=seed, terms=shape[1]) for seed, shape in enumerate(_shapes(k, n), 1)]


def _in_bands(function: Callable[..., Values], *matrices: Values) -> Values:
    starts = range(0, len(matrices[0]), _BAND)
    return np.concatenate(in_threads(lambda at: function(*(each[at : at + _BAND] for each in matrices)), starts))


def _stack_oracle(x: Values, weights: Sequence[Values]) -> Oracle:
    def layer(columns: Values, w: Values) -> Values:
        return _in_bands(lambda band: np.einsum("nk,mk->nm", wide(band), columns), w).T.copy()

    rows = sample(len(x), 1)
    expected = functools.reduce(layer, weights, wide(x[rows]))
    return replace(oracles.products_in_series(expected, len(weights), x.dtype.name), shape=x.shape, index=rows)


def _stack_name(x: Values, n: int, weights: str) -> str:
    return f"{_LAYERS} jitted layers of {label((*x.shape, n))}, {weights}"


def linear(bench: Bench) -> Iterator[Case]:
    m, k, n = lengths(bench, 6144, 3072, 5120)
    targets: dict[Float, float | None] = {"float16": 0.65, "bfloat16": None}
    for dtype, target in targets.items():
        x, w = centred((m, k), dtype), centred((n, k), dtype, seed=1, terms=k)
        rows, columns = sample(m, _LINES), sample(n, _LINES)
        left, right = wide(x[rows]), wide(w[columns]).T
        oracle = sums((m, n), np.ix_(rows, columns), dtype, left @ right, np.abs(left) @ np.abs(right))
        needs = demands(dtype, 2 * m * k * n, x.nbytes + w.nbytes + m * n * x.itemsize)
        name = f"{label((m, k, n))}, {dtype}"
        yield Inputs(bench, x, w).case(name, vf.nn.linear, in_torch(_stack, target), oracle, needs)
    m, k, n = lengths(bench, 3072, 384, 1536)
    x, weights = centred((m, k), "float16"), _weights(k, n)
    needs = demands("float16", _LAYERS * 2 * m * k * n, _LAYERS * (m * k + k * n + m * n) * x.itemsize)
    ours, oracle = vf.jit(functools.partial(_stack, vf.nn)), _stack_oracle(x, weights)
    yield Inputs(bench, x, *weights).case(_stack_name(x, n, "float16"), ours, in_torch(_stack, 0.6), oracle, needs)


def few_rows(bench: Bench) -> Iterator[Case]:
    k, n = lengths(bench, 4096, 11008)
    weights = _weights(k, n)
    needs: Amounts = {"memory": sum(each.nbytes for each in weights)}
    for rows in (1, 8):
        x, ours = centred((rows, k), "float16"), vf.jit(functools.partial(_stack, vf.nn))
        name, oracle = _stack_name(x, n, "float16"), _stack_oracle(x, weights)
        yield Inputs(bench, x, *weights).case(name, ours, in_torch(_stack, 1.0), oracle, needs)


def _from_int8(xp: Any, steps: Any, scales: Any) -> Any:
    """With a scale for each row."""
    return steps.astype(scales.dtype) * scales


def _from_4_bits(xp: Any, packed: Any, scales: Any) -> Any:
    """Two to a byte, the low half first, about a zero of 8 and with a scale for each block."""
    steps = (packed[..., None] >> xp.arange(0, 8, 4, dtype=xp.uint8)) & 15
    return ((steps.reshape(*scales.shape, -1).astype(scales.dtype) - 8) * scales[..., None]).reshape(len(packed), -1)


def _quantised(bits: int, shape: tuple[int, int], seed: int) -> tuple[Values, Values]:
    """The bytes and the scales of a layer's weights."""
    (n, k), dtype = shape, np.int8 if bits == 8 else np.uint8
    stored = np.frombuffer(np.random.default_rng(seed).bytes(n * k * bits // 8), dtype).reshape(n, -1).copy()
    usual = (12 / k) ** 0.5 / 2**bits
    return stored, uniform((n, 1 if bits == 8 else k // _BLOCK), usual / 2, 1.5 * usual, seed=seed, dtype=np.float16)


def quantised(bench: Bench) -> Iterator[Case]:
    """PyTorch has the same weights in float16."""
    k, n = lengths(bench, 4096, 11008, multiple=_BLOCK)
    x = centred((1, k), "float16")

    def case(name: str, bits: int, unpack: Callable[..., Any], target: float) -> Case:
        @vf.jit
        def ours(x: vf.Array, *parts: vf.Array) -> Any:
            return _stack(vf.nn, x, *map(functools.partial(unpack, vf), parts[::2], parts[1::2]))

        layers = in_threads(lambda each: _quantised(bits, each[1], each[0]), enumerate(_shapes(k, n)))
        weights = [_in_bands(functools.partial(unpack, np), *layer) for layer in layers]
        parts = [part for layer in layers for part in layer]
        needs: Amounts = {"memory": sum(part.nbytes for part in parts)}
        inputs, oracle = Inputs(bench, x, *parts, theirs=[x, *weights]), _stack_oracle(x, weights)
        return inputs.case(_stack_name(x, n, name), ours, in_torch(_stack, target), oracle, needs)

    yield case("int8", 8, _from_int8, 1.6)
    yield case(f"4 bits in blocks of {_BLOCK}", 4, _from_4_bits, 2.5)


def _chained(x: Any, *others: Any) -> Any:
    return functools.reduce(lambda a, b: a @ b, others, x)


def stacks(bench: Bench) -> Iterator[Case]:
    (count,), side = lengths(bench, 4096, axes=1), 48
    ways = {"torch": Way("PyTorch", lambda _, *inputs: _chained(*inputs), gpu_targets(1.0))}
    for dtype in ("float32", "float16"):
        values = [
            centred((count, side, side), dtype, seed=seed, terms=side if seed else 1) for seed in range(_LAYERS + 1)
        ]
        some = sample(count, _LINES)
        oracle = oracles.products_in_series(_chained(*(wide(each[some]) for each in values)), _LAYERS, dtype)
        oracle = replace(oracle, shape=values[0].shape, index=some)
        needs = demands(dtype, _LAYERS * 2 * count * side**3, _LAYERS * 3 * values[0].nbytes)
        name = f"{_LAYERS} jitted layers of {count} products of {side}x{side}, {dtype}"
        yield Inputs(bench, *values).case(name, vf.jit(_chained), ways, oracle, needs)
