"""Solves and factorisations: of one large matrix, and of stacks of small ones."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import Bench, Case
from benchmarks.data import Values, uniform
from benchmarks.kernels.common import lengths
from benchmarks.oracles import Oracle
from benchmarks.side_by_side import Inputs, Way, label

_PEERS = {"numpy": "NumPy", "cupy": "CuPy", "torch": "PyTorch"}
# Each takes a library's module and stacks of matrices.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "solve": lambda xp, a, b: xp.linalg.solve(a, b),
    "cholesky": lambda xp, a: xp.linalg.cholesky(a),
    "inv": lambda xp, a: xp.linalg.inv(a),
    "qr": lambda xp, a: xp.linalg.qr(a)[0],
    "eigh": lambda xp, a: xp.linalg.eigh(a)[0],
    "svd": lambda xp, a: xp.linalg.svd(a)[1],
}


def _values(shape: tuple[int, ...], dtype: str, seed: int) -> Values:
    part = np.finfo(dtype).dtype
    parts = uniform((*shape, np.dtype(dtype).itemsize // part.itemsize), -1, 1, seed=seed, dtype=part.type)
    return parts.view(dtype)[..., 0]


def _case(bench: Bench, name: str, count: int, n: int, dtype: str, right_sides: int = 1) -> Case:
    """The matrices are well conditioned, so that a small residual means a small error. The last one is checked."""
    a, formula = _values((count, n, n), dtype, 0), _FORMULAS[name]
    a[:, np.arange(n), np.arange(n)] = 4 * n**0.5
    if name not in ("cholesky", "eigh"):
        a = a[:, np.random.default_rng(0).permutation(n)]
    operands = [np.ascontiguousarray(a), *[_values((count, n, right_sides), dtype, 1)] * (name == "solve")]
    expected = formula(np, *[each[-1].astype(np.result_type(each, np.float64)) for each in operands])
    bound = 30 * n * np.finfo(dtype).eps * np.linalg.norm(expected)
    oracle = Oracle((count, *expected.shape), -1, expected, bound, in_norm=True, dtype=dtype)
    ways = {key: Way(peer, formula, {}) for key, peer in _PEERS.items()}
    title = f"{name}, {label(a.shape[count == 1 :])} {dtype}" + f", {right_sides} right sides" * (right_sides > 1)
    demands = sum(each.nbytes for each in operands) + count * expected.size * a.itemsize
    return Inputs(bench.with_cupy(), *operands).case(
        title, lambda *x: formula(vf, *x), ways, oracle, {"memory": demands}
    )


def factorisations(bench: Bench) -> Iterator[Case]:
    n, small, right_sides = lengths(bench, 3000, 600, 1000)
    for name in ("solve", "cholesky"):
        for dtype in ("float64", "float32"):
            yield _case(bench, name, 1, n, dtype)
    yield _case(bench, "solve", 1, small, "complex128", right_sides)
    for name in ("inv", "qr"):
        yield _case(bench, name, 1, n, "float64")


def small_matrices(bench: Bench) -> Iterator[Case]:
    for full, n in [(100_000, 3), (4000, 32)]:
        (count,) = lengths(bench, full, axes=1)
        for name in ("solve", "cholesky", "eigh", "svd"):
            yield _case(bench, name, count, n, "float32")
