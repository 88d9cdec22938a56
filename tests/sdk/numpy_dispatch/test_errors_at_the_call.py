"""NumPy's own functions raise at the call for bad values in our arrays. `vf`'s stay lazy and raise at the read."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import vkfuse as vf

_VALUES = {
    "x": np.float32([1, 2, 3]),
    "rows": np.float32([[1, 2, 4], [3, 1, 0]]),
    "k": np.int32([2, -1, 0]),
    "stray": np.int32([0, 7, 1]),
    "indefinite": np.float32([[1, 2], [2, 1]]),
    "singular": np.ones((2, 2), np.float32),
    "holed": np.float32([[1, np.nan], [np.nan, 1]]),
}


def scope(xp):
    return {"np": np, "la": np.linalg} | {name: xp.array(values) for name, values in _VALUES.items()}


@pytest.mark.parametrize(
    "call",
    [
        "la.cholesky(indefinite)", "la.inv(singular)", "la.solve(singular, x[:2])", "la.matrix_power(singular, -1)",
        "la.svd(holed)", "la.svdvals(holed)", "la.pinv(holed)", "la.matrix_rank(holed)", "la.norm(holed, 2)",
        "la.eig(holed)", "la.eigvals(holed)", "np.average(x, weights=x - 2)", "np.average(x, weights=[3, -1, -2])",
        "np.average(rows, 1, rows * x[:2, None].round(-1))", "np.average(rows, 0, np.array([[1, 1, 0], [1, -1, 2]]))",
        "np.average(x[:0], weights=x[:0])", "np.cov(rows, fweights=k)", "np.cov(rows, fweights=x / 2)",
        "np.cov(rows, fweights=[1, 0.5, 2])", "np.digitize(x, stray)", "np.unravel_index(stray, (2, 2))",
        "np.ravel_multi_index((stray, stray), (3, 3))", "np.take(x, stray)", "x.take(stray)",
        "np.take_along_axis(x, stray, 0)", "np.take_along_axis(x[:2], np.argsort(x), 0)",
        "np.take(x[:2], rows.argmax())", "np.take(x, np.sort(stray))", "np.searchsorted(x, 2, sorter=stray)",
        "np.repeat(x, k)", "np.bincount(k)", "np.power(k, k)", "np.power(2, k)", "np.int32([1, 2, 3]) ** k",
        "np.power.outer(k, k)",
    ],
)  # fmt: skip
def test_the_call_raises_numpys_error(provider, call):
    with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError)) as numpys:
        eval(call, scope(np))
    with pytest.raises(IndexError if "sorter" in call else numpys.type):
        eval(call, scope(vf))


@pytest.mark.parametrize(
    "call",
    ["np.put(k, stray, 5)", "np.put_along_axis(k, stray, 5, 0)", "np.add.at(k, stray, 1)", "np.power(k, k, out=k)"],
)
def test_a_write_that_fails_leaves_its_target_as_it_was(provider, call):
    arrays = scope(vf)
    with pytest.raises((IndexError, ValueError)):
        eval(call, arrays)
    assert arrays["k"].tolist() == _VALUES["k"].tolist()


def test_our_own_functions_raise_at_the_read(provider):
    arrays = scope(vf)
    with pytest.raises(LinAlgError):
        np.linalg.inv(arrays["singular"])
    before = vf.stats()["plans_run"]
    inverse, mean = vf.linalg.inv(arrays["singular"]), vf.average(arrays["x"], weights=arrays["x"] - 2)
    doubled = np.multiply(inverse, 2)  # it adds nothing that can fail
    assert vf.stats()["plans_run"] == before
    with pytest.raises(LinAlgError):
        doubled.numpy()
    with pytest.raises(ZeroDivisionError):
        mean.numpy()


def test_a_decomposition_that_was_waited_for_runs_once(provider):
    values, vectors = np.linalg.eigh(vf.asarray(_VALUES["indefinite"]))
    assert "host" not in [group.kind for group in vf.explain(values, vectors).groups]
    assert values.tolist() == [-1, 3]


def test_a_gradient_passes_through_the_wait(provider):
    def log_determinant(a):
        try:
            return 2 * np.log(np.diag(np.linalg.cholesky(a))).sum()
        except LinAlgError:
            return a.sum()

    definite = np.float32([[2, 1], [1, 2]])
    np.testing.assert_allclose(vf.grad(log_determinant)(vf.asarray(definite)), np.linalg.inv(definite), 1e-5)
    assert vf.grad(log_determinant)(vf.asarray(_VALUES["indefinite"])).tolist() == [[1, 1], [1, 1]]


def is_definite(a):
    try:
        np.linalg.cholesky(a)
    except LinAlgError:
        return False
    return True


def test_a_jitted_function_catches_what_the_plain_one_would(provider):
    matrices = [vf.eye(2), vf.asarray(_VALUES["indefinite"])] * 2
    for order in (matrices, matrices[::-1]):
        assert list(map(vf.jit(is_definite), order)) == list(map(is_definite, order))
    assert list(map(is_definite, matrices)) == [True, False] * 2


def test_a_jitted_function_raises_at_the_call_before_its_later_writes(provider):
    @vf.jit
    def add_picked(total, x, index):
        total += np.take(x, index)

    arrays, total = scope(vf), vf.zeros(3)
    add_picked(total, arrays["x"], arrays["k"])
    with pytest.raises(IndexError):
        add_picked(total, arrays["x"], arrays["stray"])
    assert total.tolist() == [3, 3, 1]


def test_a_jitted_function_that_draws_cannot_run_again_to_catch(provider):
    noisy = vf.jit(lambda a, rng: is_definite(a + rng.random() / 10))
    assert noisy(vf.eye(2), vf.random.default_rng(0))
    with pytest.raises(LinAlgError, match="put the try around it"):
        noisy(vf.asarray(_VALUES["indefinite"]), vf.random.default_rng(0))
