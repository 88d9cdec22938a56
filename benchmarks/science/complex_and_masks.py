"""Complex arithmetic, and indexing by masks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import Bench, Case
from benchmarks.data import Values, sample, uniform
from benchmarks.kernels.common import lengths
from benchmarks.oracles import PRODUCT_RTOL, Oracle
from benchmarks.side_by_side import Inputs, Way, label

_LINES, _ELEMENTS = 16, 4096
_ULPS = 16


def _case(inputs: Inputs, name: str, formula: Callable[..., Any], oracle: Oracle, nbytes: int) -> Case:
    """`formula` takes a library's module and then the inputs."""
    ways = {peer.lower(): Way(peer, formula, {}) for peer in ("NumPy", "CuPy")} | {"torch": Way("PyTorch", formula, {})}
    return inputs.case(name, lambda *arrays: formula(vf, *arrays), ways, oracle, {"memory": nbytes})


def _complex(shape: tuple[int, ...], dtype: str, seed: int) -> Values:
    return uniform((*shape, 2), -1, 1, seed=seed, dtype=np.finfo(dtype).dtype).view(dtype)[..., 0]


def complex_numbers(bench: Bench) -> Iterator[Case]:
    for dtype in ("complex64", "complex128"):
        eps, shape = float(np.finfo(dtype).eps), tuple(lengths(bench, 1 << 25, axes=1))
        a, b = (_complex(shape, dtype, seed) for seed in range(2))
        inputs, some = Inputs(bench.with_cupy(), a, b), sample(a.size, _ELEMENTS)
        expected = np.exp(a[some].astype(np.complex128)) * b[some].conj()
        oracle = Oracle(shape, some, expected, _ULPS * eps * abs(expected), dtype=dtype)
        name = f"exp(a) * conj(b), {a.size} {dtype}"
        yield _case(inputs, name, lambda xp, a, b: xp.exp(a) * b.conj(), oracle, 3 * a.nbytes)

        (n,) = lengths(bench, 2048)
        a, b = (_complex((n, n), dtype, seed) for seed in range(2))
        rows = sample(n, _LINES)
        bound = PRODUCT_RTOL * eps / np.finfo(np.float32).eps * np.linalg.norm(abs(a[rows]) @ abs(b))
        oracle = Oracle((n, n), rows, a[rows].astype(np.complex128) @ b, bound, in_norm=True, dtype=dtype)
        name = f"a @ b, {label(a.shape)} {dtype}"
        yield _case(Inputs(bench.with_cupy(), a, b), name, lambda _, a, b: a @ b, oracle, 3 * a.nbytes)


def _assigned(xp: Any, x: Any, y: Any) -> Any:
    result = x + 1
    result[y > 0] = xp.sqrt(y[y > 0]) * x[y > 0]
    return result


def masks(bench: Bench) -> Iterator[Case]:
    shape = tuple(lengths(bench, 1 << 26, axes=1))
    x, y = uniform(shape), uniform(shape, -1, 1, seed=1)
    inputs, some, eps = Inputs(bench.with_cupy(), x, y), sample(x.size, _ELEMENTS), np.finfo(x.dtype).eps
    expected = _assigned(np, x[some].astype(np.float64), y[some].astype(np.float64))
    oracle = Oracle(shape, some, expected, _ULPS * eps * expected)
    yield _case(inputs, f"x[m] = f(x[m], y[m]), {x.size}", _assigned, oracle, 3 * x.nbytes)

    picked = x[y > 0]
    oracle = Oracle((), ..., picked.mean(dtype=np.float64), _ULPS * eps)
    yield _case(inputs, f"x[m].mean(), {x.size}", lambda _, x, y: x[y > 0].mean(), oracle, 2 * x.nbytes)

    some, inputs = sample(picked.size, _ELEMENTS), Inputs(bench.with_cupy(), x, y, plans=2)  # the first one counts
    oracle = Oracle(picked.shape, some, picked[some], 0)
    yield _case(inputs, f"x[m], {x.size}", lambda _, x, y: x[y > 0], oracle, 2 * x.nbytes + picked.nbytes)
