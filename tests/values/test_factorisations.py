"""Factorisations and solves, judged by their residuals and by NumPy's and SciPy's conventions."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from support import effort
from support.nodes import on, shared_out
from support.oracle import assert_same, quietly, read

import vkfuse as vf
from vkfuse import linalg as la
from vkfuse_plan.composites.routines import ROUTINES
from vkfuse_providers.oracle.residuals import MAX_RATIO, ratio

# kompute's device has no float64, so it alone runs the kernels in single precision.
_FURTHER = ["complex64"] * effort.is_thorough
DTYPES = pytest.mark.parametrize("dtype", shared_out(kompute=["float32", *_FURTHER], vulkan=["float64", "complex128"]))
REAL_DTYPES = pytest.mark.parametrize("dtype", shared_out(kompute=["float32"], vulkan=["float64"]))
FUNCTIONS = {
    "cholesky": la.cholesky, "det": la.det, "slogdet": la.slogdet, "inv": la.inv, "solve": la.solve,
    "solve_lower": lambda a, b: la.solve_triangular(a, b, lower=True), "lu_factor": la.lu_factor, "qr": la.qr,
    "qr_complete": lambda a: la.qr(a, "complete"), "eigh": la.eigh, "eigvalsh": la.eigvalsh, "svdvals": la.svdvals,
    "svd": lambda a: la.svd(a, full_matrices=False), "svd_full": la.svd,
}  # fmt: skip


def sample(dtype, *shape, seed=0):
    real, imag = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def with_values(dtype, m, values, n=None):
    """Hermitian, unless `n` is given."""
    wide = np.result_type(dtype, float)
    u = np.linalg.qr(sample(wide, m, len(values))).Q
    v = u if n is None else np.linalg.qr(sample(wide, n, len(values), seed=1)).Q
    return (u * values @ v.conj().T).astype(dtype)


def difficult(dtype, m, n=None, *, may_be_singular=False):
    """A stack: plain, ill-conditioned, tiny and huge, and then of low rank. Positive definite, unless `n` is given."""
    k, limits = min(m, n or m), np.finfo(dtype)
    plain = with_values(dtype, m, np.linspace(1, 4, k), n)
    stack = [plain, with_values(dtype, m, np.geomspace(1, 200 * limits.eps, k), n)]
    stack += [plain * scale for scale in (1e-30, 1e30, *(1e-280, 1e280) * (limits.bits == 64))]
    if may_be_singular:
        stack += [
            with_values(dtype, m, np.arange(k) % 2.0, n),
            np.ones_like(plain),
            0 * plain,
            np.tri(*plain.shape, -2),
        ]
        stack += [plain * np.geomspace(1, 1e-20, plain.shape[1])]
    return np.stack(stack).astype(dtype)


def results_of(provider, name, *operands):
    found = FUNCTIONS[name](*map(vf.asarray, operands))
    return read(provider, *found) if isinstance(found, tuple) else [read(provider, found)]


def check(provider, name, *operands):
    results = results_of(provider, name, *operands)
    assert ratio(name, operands, results) <= MAX_RATIO, (name, operands[0].shape)
    return results


def assert_near(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert abs(actual - expected).max() <= 3000 * np.finfo(expected.dtype).eps * abs(expected).max()


@DTYPES
def test_square_systems_of_every_kind(provider, dtype):
    for n in (1, 2, 7, 53, *[33, 71] * effort.is_thorough):
        general, definite, b = difficult(dtype, n, n), difficult(dtype, n), sample(dtype, n, 19)
        check(provider, "cholesky", definite)
        check(provider, "solve", general, b)
        check(provider, "inv", general)
        check(provider, "slogdet", general)
        check(provider, "det", general[:1])
        check(provider, "solve_lower", np.linalg.cholesky(definite) + np.triu(np.full((n, n), np.nan, dtype), 1), b)


@DTYPES
def test_matrices_of_several_bands(provider, dtype):
    n = 289 if dtype == "float64" or effort.is_thorough else 163
    check(provider, "cholesky", with_values(dtype, n, np.geomspace(1, 1e-3, n)))
    check(provider, "solve", sample(dtype, n, n), sample(dtype, n, 3))


@DTYPES
def test_lu_and_qr_of_any_shape_and_rank(provider, dtype):
    for m, n in [(1, 4), (4, 1), (6, 6), (5, 9), (35, 201), (133, 35)]:
        stack = difficult(dtype, m, n, may_be_singular=True)
        if max(m, n) > 9 and not effort.is_thorough:
            stack = stack[[2, -4] if m > n else [1]]
        check(provider, "lu_factor", stack)
        check(provider, "qr", stack)
        _, r = check(provider, "qr_complete" if m < 99 or effort.is_thorough else "qr", a := sample(dtype, m, n))
        assert_near(r[:n], np.linalg.qr(a).R)


@pytest.mark.parametrize("dtype", shared_out(vulkan=["float64", *["complex128", "float32"] * effort.is_thorough]))
def test_tall_panels(provider, dtype):
    """A GPU has a kernel for each of these heights, and lavapipe one for all."""
    for m in (401, 701, 1501, 2901, 4201):
        a = sample(dtype, m, 35 if m == 401 or effort.is_thorough else 9)
        pivots = check(provider, "lu_factor", a)[1]
        assert_same(pivots, scipy.linalg.lu_factor(a.astype(np.result_type(a, float)))[1])
    check(provider, "qr", sample(dtype, 301, 34))


@pytest.mark.parametrize("dtype", shared_out(vulkan=["float64", *["complex128"] * effort.is_thorough]))
def test_a_product_that_takes_the_large_tile(provider, dtype):
    check(provider, "qr_complete", sample(dtype, 1101, 1))


@DTYPES
def test_values_and_vectors_of_stacks(provider, dtype):
    for n in (1, 2, 3, 12):
        stack = difficult(dtype, n, n, may_be_singular=True)
        check(provider, "eigh", np.concatenate([stack, difficult(dtype, n)]))
        check(provider, "eigvalsh", stack)
    for m, n in [(1, 1), (3, 3), (2, 7), (13, 6)]:
        for name in ("svd", "svd_full", "svdvals"):
            check(provider, name, difficult(dtype, m, n, may_be_singular=True))


@DTYPES
def test_matrices_full_of_ties_and_zeros(provider, dtype):
    count = 20_000 if effort.is_thorough else 150
    for shape in [(count, 3, 3), (count // 10, 6, 6)]:
        a = (sample(dtype, *shape) / 1.5).round()
        for name in ("lu_factor", "qr", "eigh", "svd"):
            check(provider, name, a)


@on("vulkan")
def test_the_largest_matrices_that_are_rotated(provider):
    stack = difficult("float64", n := 63 if effort.is_thorough else 47, n)[1:2]
    check(provider, "eigh", stack)
    check(provider, "svd", stack)


@REAL_DTYPES
def test_long_stacks_and_views(provider, dtype):
    a, b = sample(dtype, 601, 3, 3), sample(dtype, 601, 3, 1)
    check(provider, "solve", a, b)
    check(provider, "eigh", a)
    for n in (5, 12):
        a, b = sample(dtype, 2, 1, n, 2 * n), sample(dtype, 3, 2, n)
        x = read(provider, la.solve(vf.asarray(a)[..., ::-1, ::2], vf.asarray(b).mT))
        assert x.shape == (2, 3, n, 2) and ratio("solve", [a[..., ::-1, ::2], b.mT], [x]) <= MAX_RATIO


@REAL_DTYPES
def test_pivots_are_lapacks(provider, dtype):
    for n in (8, 60):
        ties = np.tril(np.full((n, n), -1, dtype), -1) + np.eye(n, dtype=dtype)
        for a in (sample(dtype, n, n), ties, np.eye(n, dtype=dtype)[::-1]):
            assert_same(results_of(provider, "lu_factor", a)[1], scipy.linalg.lu_factor(a.astype(float))[1])


@on("vulkan")
def test_single_precision_fails_no_sooner_than_numpys(provider):
    a = np.float32([[3, 1], [1, np.float32(1 / 3)]])
    assert_near(*results_of(provider, "inv", a), np.linalg.inv(a))
    assert_near(*results_of(provider, "cholesky", a), np.linalg.cholesky(a))


@on("kompute")
def test_a_cutoff_below_single_precision_finds_numpys_rank(provider):
    """`np.linalg.pinv` cuts at 1e-15 whatever the dtype."""
    a = (sample("float32", 2, 40, 2).round() @ sample("float32", 2, 2, 26).round()) / 64
    assert_near(np.linalg.pinv(vf.asarray(a), 1e-12).numpy(), np.linalg.pinv(a, 1e-12))
    assert_same(la.matrix_rank(a, tol=1e-12), np.int64([2, 2]))


@REAL_DTYPES
def test_errors_are_numpys(provider, dtype):
    for n in (3, 53):
        stack = np.stack([with_values(dtype, n, np.linspace(1, 2, n))] * 2)
        broken = stack.copy()
        broken[1, -2], broken[1, :, -2] = 0, 0
        for name, message in [("inv", "Singular"), ("cholesky", "not positive definite"), ("solve_lower", "Singular")]:
            right = [stack[0]] * (name == "solve_lower")
            for _ in range(2):  # a plan's later runs are replays
                with pytest.raises(np.linalg.LinAlgError, match=message):
                    FUNCTIONS[name](vf.asarray(broken), *right).numpy()
                check(provider, name, stack, *right)
        sign, size = results_of(provider, "slogdet", broken)
        assert (sign[1], size[1], results_of(provider, "det", broken)[0][1]) == (0, -np.inf, 0)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        np.linalg.solve(vf.asarray(np.array([[1, 2], [2, 4]], dtype)), np.ones(2, dtype))


@DTYPES
def test_rows_and_columns_that_repeat_are_singular(provider, dtype):
    """A fused multiply-add misses the first kind, and a complex z / z that is not quite 1 the second."""
    for a in ([[1, 2], [3, 6]], [[1, 1], [3, 3]], [[1, 2, 2], [3, 6, 1], [2, 4, 7]]):
        for right_sides in (1, 1500):
            with pytest.raises(np.linalg.LinAlgError, match="Singular"):
                results_of(provider, "solve", np.array(a, dtype), np.ones((len(a), right_sides), dtype))
    for n in (2, 7, *[53] * (np.dtype(dtype).kind == "f")) if provider != "cpu" else ():
        stack = sample(dtype, 9, n, n)
        stack[:, -1] = stack[:, 0]
        assert not results_of(provider, "slogdet", stack)[0].any()


@REAL_DTYPES
def test_nan_stays_in_its_own_matrix(provider, dtype):
    for n in (3, 65):
        stack = np.stack([with_values(dtype, n, np.linspace(1, 2, n))] * 3)
        stack[1, n // 2, n // 2] = np.nan
        for name in ("cholesky", "inv", "det", "qr"):
            found = results_of(provider, name, stack)
            with quietly():
                wanted = getattr(np.linalg, name)(stack)
            assert ratio(name, [stack[::2]], [each[::2] for each in found]) <= MAX_RATIO
            assert np.isnan(found[-1][1]).any()
            assert name == "qr" or np.isnan(found[0])[np.isnan(wanted)].all()
    for name in ("eigh", "svd"):
        with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
            results_of(provider, name, np.full((2, 3, 3), np.nan, dtype))
    assert np.isnan(results_of(provider, "eigvalsh", np.full((2, 2, 2), np.nan, dtype))).all()


@REAL_DTYPES
def test_a_determinant_overflows_only_as_a_whole(provider, dtype):
    huge = np.finfo(dtype).max / 4
    stack = np.stack([np.diag(x) for x in ([huge, huge, 1 / huge, -1 / huge], [huge, huge, 1, -1], [1 / huge] * 4)])
    np.testing.assert_allclose(results_of(provider, "det", stack.astype(dtype))[0], [-1, -np.inf, 0], 1e-6)


@pytest.mark.parametrize("dtype", shared_out(kompute=["float32"], cpu=["float64", "complex128"]))
def test_scipys_functions(provider, dtype):
    a = sample(dtype, 7, 7) + np.roll(4 * np.eye(7, dtype=dtype), 2, 0)
    definite, b = with_values(dtype, 7, np.linspace(1, 3, 7)), sample(dtype, 7, 2)
    factors, full = la.lu_factor(a), definite + np.triu(a, 1) / 4
    for trans in (0, 1, 2) if provider == "cpu" else (2,):
        wanted = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b, trans)
        assert_near(read(provider, la.lu_solve(factors, b, trans)), wanted)
        for lower, unit in itertools.product((False, True) if provider == "cpu" else (False,), repeat=2):
            found = read(provider, la.solve_triangular(full, b[:, 0], "NTC"[trans], lower, unit))
            assert_near(found, scipy.linalg.solve_triangular(full, b[:, 0], trans, lower, unit))
    for lower in (True, False) if provider == "cpu" else ():
        found = la.cho_solve(scipy.linalg.cho_factor(definite, lower), b[:, 0]).numpy()
        assert_near(found, np.linalg.solve(definite, b[:, 0]))
        assert_near(la.cho_solve(la.cho_factor(definite, lower), b).numpy(), np.linalg.solve(definite, b))


@on()
@pytest.mark.parametrize("shape", [(5, 5), (2, 6, 3), (3, 20)])
@pytest.mark.parametrize("options", [{}, {"permute_l": True}, {"p_indices": True}])
def test_lu_is_scipys(provider, shape, options):
    a = sample("complex64", *shape)
    for found, wanted in zip(la.lu(a, **options), scipy.linalg.lu(a, **options), strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-5, strict=True)


@on()
def test_empty_matrices(provider):
    p, lower, upper = la.lu(np.ones((2, 3, 0)))
    assert_same(p, np.stack([np.eye(3)] * 2))
    assert (lower.shape, upper.shape) == ((2, 3, 0), (2, 0, 0))
    assert la.lu_solve(la.lu_factor(np.ones((0, 0))), np.ones(0)).numpy().shape == (0,)
    assert la.solve_triangular(np.eye(2), np.ones((2, 0))).numpy().shape == (2, 0)


@on()
def test_mistakes_are_named(provider):
    a, b = np.eye(3), np.ones(3)
    with pytest.raises(ValueError, match="trans must be"):
        la.solve_triangular(a, b, "X")
    with pytest.raises(ValueError, match="must be square"):
        la.solve_triangular(a[:2], b)
    with pytest.raises(ValueError, match="do not fit"):
        la.lu_solve(la.lu_factor(a), b[:2])
    with pytest.raises(IndexError, match="out of bounds"):
        la.lu_solve((a, np.array([0, 3, 2])), b).numpy()


@on("vulkan")
def test_the_rest_runs_on_the_host_and_says_why(provider):
    for result, reason in [
        (la.eigvalsh(vf.eye(3)), "stacks of small ones"),
        (la.svdvals(vf.ones((2, 65, 65))), "up to 64 values"),
        (la.eigvals(vf.ones((2, 3, 3))), "leaves eigvals to NumPy"),
    ]:
        (group,) = [each for each in vf.explain(result).groups if each.kind == "host"]
        assert group.provider == "cpu" and (provider == "cpu" or reason in group.reason)


@on("kompute")
def test_gradients_stay_on_the_device(provider):
    a = np.stack([with_values("float32", 4, np.linspace(1, 2, 4))] * 2)
    found = read(provider, vf.grad(lambda x: vf.log(la.diagonal(la.cholesky(x))).sum())(vf.asarray(a)))
    assert_near(found, np.linalg.inv(a) / 2)


@pytest.mark.parametrize("dtype", shared_out(vulkan=["float32"] * effort.is_thorough, cpu=["float64", "complex64"]))
def test_the_gradient_of_a_large_determinant(provider, dtype):
    n = 67
    shift, holes = np.eye(n, k=1), np.diag(np.arange(n) % 2.0)
    stack = [
        with_values(dtype, n, np.linspace(1, 1.1, n), n),
        shift,
        shift.T,
        np.diag(np.arange(n) != 5),
        holes,
        0 * holes,
    ]
    stack = np.stack([*stack, shift @ shift]).astype(dtype)
    u, s, vh = np.linalg.svd(stack)
    others = np.where(np.eye(n), 1, s[:, None]).prod(-1)
    cofactors = np.linalg.det(u @ vh)[:, None, None] * (u * others[:, None] @ vh).conj()
    found = read(provider, vf.grad(lambda x: la.det(x).real.sum())(vf.asarray(stack)))
    assert_near(found, cofactors.conj().astype(dtype))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_residual_notices_a_small_error(name):
    a = with_values("float64", 4, np.linspace(1, 2, 4))[None]
    from_numpy = ROUTINES[name].compute(*(operands := [a] * len(ROUTINES[name].operands)))
    results = list(from_numpy) if isinstance(from_numpy, tuple) else [from_numpy]
    assert ratio(name, operands, results) <= MAX_RATIO < ratio(name, operands, [results[0] * (1 + 1e-11), *results[1:]])
