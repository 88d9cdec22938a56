"""FFTs: of images, of long lines and of volumes, at smooth lengths and at primes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import Bench, Case
from benchmarks.data import Values, uniform
from benchmarks.hardware import Amounts
from benchmarks.kernels.common import lengths
from benchmarks.oracles import Oracle
from benchmarks.side_by_side import Inputs, Way, label

_PEERS = {"numpy": "NumPy", "cupy": "CuPy", "torch": "PyTorch"}


def _values(shape: tuple[int, ...], dtype: str) -> Values:
    part = np.finfo(dtype).dtype
    return uniform((*shape, np.dtype(dtype).itemsize // part.itemsize), -1, 1, dtype=part.type).view(dtype)[..., 0]


def _case(bench: Bench, name: str, formula: Callable[..., Any], shape: tuple[int, ...], dtype: str) -> Case:
    """`formula` takes a library's module and a stack, of which the last member is checked."""
    x = _values(shape, dtype)
    expected = formula(np, x[-1:].astype(np.result_type(x, np.float64)))[0]
    bound = 2 * np.finfo(dtype).eps * math.log2(x[0].size) * np.linalg.norm(expected.ravel())
    part = np.finfo(dtype).dtype
    result = np.result_type(part, np.complex64) if expected.dtype.kind == "c" else part
    oracle = Oracle((len(x), *expected.shape), -1, expected, bound, in_norm=True, dtype=result.name)
    ways = {key: Way(peer, formula, {}) for key, peer in _PEERS.items()}
    demands: Amounts = {"memory": x.nbytes + len(x) * expected.size * result.itemsize}
    return Inputs(bench.with_cupy(), x).case(
        f"{name}, {label(shape)} {dtype}", lambda x: formula(vf, x), ways, oracle, demands
    )


def _prime_from(n: int) -> int:
    return next(each for each in range(n, 2 * n) if all(each % d for d in range(2, math.isqrt(each) + 1)))


def fft(bench: Bench) -> Iterator[Case]:
    (side,) = lengths(bench, 2048, multiple=16)
    singles = [(n, "float32") for n in (side, side * 15 // 16, _prime_from(side))]
    for n, dtype in [*singles, (side, "float64")]:
        yield _case(bench, "rfft2", lambda xp, x: xp.fft.rfft2(x), (8, n, n), dtype)
    yield _case(bench, "abs(rfft2) ** 2", lambda xp, x: abs(xp.fft.rfft2(x)) ** 2, (8, side, side), "float32")
    short, long = lengths(bench, 1 << 20, 1 << 24, axes=1, multiple=16)
    for shape in [(1, short), (1, _prime_from(short)), (1, long), (long // 16, 16)]:
        yield _case(bench, "fft", lambda xp, x: xp.fft.fft(x), shape, "complex64")
    cube = (1, *lengths(bench, 256, 256, 256, axes=3))
    yield _case(bench, "fftn", lambda xp, x: xp.fft.fftn(x[0])[None], cube, "complex64")
