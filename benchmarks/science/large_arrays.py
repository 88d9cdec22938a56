"""What NumPy programs do with large arrays: float64 products, sorts, running sums and sums into bins."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import Bench, Case
from benchmarks.data import sample, uniform
from benchmarks.kernels.common import lengths
from benchmarks.oracles import PRODUCT_RTOL, Oracle
from benchmarks.side_by_side import Inputs, Way, label

_LINES, _ELEMENTS = 16, 4096
_BINS, _LEAST_IN_A_BIN = 1000, 1000
_SUM_RTOL, _DOUBLE_RTOL = 1e-6, PRODUCT_RTOL**2


def _case(
    inputs: Inputs,
    name: str,
    formula: Callable[..., Any],
    oracle: Oracle,
    nbytes: int,
    in_torch: Callable[..., Any] | None = None,
) -> Case:
    """`formula` takes a library's module and then the inputs."""
    ways = {"numpy": Way("NumPy", formula, {}), "cupy": Way("CuPy", formula, {})}
    ways["torch"] = Way("PyTorch", in_torch or formula, {})
    return inputs.case(name, lambda *arrays: formula(vf, *arrays), ways, oracle, {"memory": nbytes})


def _positive_sums(shape: tuple[int, ...], index: Any, expected: Any) -> Oracle:
    return Oracle(shape, index, expected, _DOUBLE_RTOL * expected, dtype="float64")


def products(bench: Bench) -> Iterator[Case]:
    (n,) = lengths(bench, 3000)
    a, b = (uniform((n, n), seed=seed, dtype=np.float64) for seed in range(2))
    inputs, rows = Inputs(bench.with_cupy(), a, b), sample(n, _LINES)
    formulas: dict[str, tuple[Callable[..., Any], Any]] = {
        "a @ b": (lambda _, a, b: a @ b, a[rows] @ b),
        "a.T @ a": (lambda _, a, b: a.T @ a, a.T[rows] @ a),
    }
    for name, (formula, expected) in formulas.items():
        case = _case(inputs, f"{name}, {label(a.shape)}", formula, _positive_sums((n, n), rows, expected), 0)
        yield replace(case, work=(2 * n**3, "FLOP/s"), demands={})

    (n,) = lengths(bench, 20_000)
    a, x = uniform((n, n), dtype=np.float64), uniform((n,), seed=1, dtype=np.float64)
    inputs, rows = Inputs(bench.with_cupy(), a, x), sample(n, _LINES)
    formulas = {
        "a @ x": (lambda _, a, x: a @ x, a[rows] @ x),
        "x @ a": (lambda _, a, x: x @ a, x @ a[:, rows]),
        "1.5 * a @ x": (lambda _, a, x: 1.5 * a @ x, 1.5 * a[rows] @ x),
    }
    for name, (formula, expected) in formulas.items():
        yield _case(inputs, f"{name}, {label(a.shape)}", formula, _positive_sums((n,), rows, expected), a.nbytes)


def sorts(bench: Bench) -> Iterator[Case]:
    x = uniform(tuple(lengths(bench, 50_000_000, axes=1)), -1, 1)
    inputs, some, order = Inputs(bench.with_cupy(), x), sample(x.size, _ELEMENTS), np.argsort(x, kind="stable")
    oracle = Oracle(x.shape, some, x[order[some]], 0)
    yield _case(
        inputs, f"sort of {x.size}", lambda xp, x: xp.sort(x), oracle, 2 * x.nbytes, lambda _, x: x.sort().values
    )
    oracle = Oracle(x.shape, some, order[some], 0, dtype="int64")
    ways = {
        "numpy": Way("NumPy", lambda xp, x: xp.argsort(x, kind="stable"), {}),
        "cupy": Way("CuPy", lambda xp, x: xp.argsort(x), {}),
        "torch": Way("PyTorch", lambda xp, x: xp.argsort(x, stable=True), {}),
    }
    yield inputs.case(f"argsort of {x.size}", vf.argsort, ways, oracle, {"memory": 3 * x.nbytes})


def running_sums(bench: Bench) -> Iterator[Case]:
    x = uniform(tuple(lengths(bench, 50_000_000, axes=1)), -1, 1)
    some = sample(x.size, _ELEMENTS)
    sums, magnitudes = (np.cumsum(each, dtype=np.float64)[some] for each in (x, np.abs(x)))
    oracle = Oracle(x.shape, some, sums, _SUM_RTOL * magnitudes)
    yield _case(
        Inputs(bench.with_cupy(), x), f"cumsum of {x.size}", lambda xp, x: xp.cumsum(x, 0), oracle, 2 * x.nbytes
    )


def bins(bench: Bench) -> Iterator[Case]:
    shape = tuple(lengths(bench, 40_000_000, axes=1))
    count = min(_BINS, max(shape[0] // _LEAST_IN_A_BIN, 1))
    index = np.minimum(uniform(shape, 0, count).astype(np.int64), count - 1)
    weights = uniform(shape, seed=1, dtype=np.float64)
    inputs = Inputs(bench.with_cupy(), index, weights, plans=2)  # the first finds the result's length
    counts, sums = np.bincount(index, minlength=count), np.bincount(index, weights, count)
    oracle = Oracle((count,), ..., counts, 0, dtype="int64")
    name = f"{index.size} into {count} bins"
    yield _case(inputs, name, lambda xp, i, _: xp.bincount(i, minlength=count), oracle, index.nbytes)
    oracle, nbytes = _positive_sums((count,), ..., sums), index.nbytes + weights.nbytes
    yield _case(inputs, f"{name}, weighted", lambda xp, i, w: xp.bincount(i, w, minlength=count), oracle, nbytes)
