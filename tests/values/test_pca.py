"""`power_step` and `explained_variance`, alone and in a loop."""

import numpy as np
import pytest
from support.oracle import assert_product, assert_same, kinds, normal, read, wide

import vkfuse as vf


@pytest.mark.parametrize(
    ("first", "second"), [((1, 1), (1, 1)), ((67, 67), (67, 5)), ((301, 40), (40, 70)), ((50, 33), (33,))], ids=str
)
@pytest.mark.parametrize("eps", [0, 100])
def test_power_step(provider, first, second, eps):
    a, b = normal(*first), normal(*second, seed=1)
    result = vf.power_step(a, b, eps=eps)
    assert kinds(result) == ["power_step"]
    product = wide(a) @ wide(b)
    lengths = np.sqrt((product**2).sum(axis=0) + eps)
    assert_product(read(provider, result), product / lengths, abs(wide(a)) @ abs(wide(b)) / lengths)


def test_a_column_of_zeros_is_nan_without_eps_and_zero_with_it(provider):
    a, b = normal(67, 67), normal(67, 5)
    b[:, 2] = 0
    bare, guarded = read(provider, vf.power_step(a, b), vf.power_step(a, b, eps=vf.asarray([1e-6])[0]))
    assert np.isnan(bare).any(axis=0).tolist() == [False, False, True, False, False]
    assert_same(guarded[:, 2], b[:, 2])


@pytest.mark.parametrize("shape", [(1, 1), (67, 5), (5, 67), (130, 130)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_explained_variance(provider, shape, transposed):
    q, g = normal(*shape), normal(shape[0], shape[0], seed=1)
    result = vf.explained_variance(vf.asarray(q.T).T if transposed else q, g)
    assert kinds(result) == ["explained_variance"]
    q, g = wide(q), wide(g)
    assert_product(read(provider, result), np.diag(q.T @ g @ q), np.diag(abs(q.T) @ abs(g) @ abs(q)))


def test_power_iteration_finds_the_largest_eigenvalue(provider):
    x = normal(500, 12) * np.float32([5, *[1] * 11])
    g, q = vf.cov(x), vf.asarray(normal(12, 1))
    for _ in range(30):
        q = vf.power_step(g, q)
    largest = np.linalg.eigvalsh(np.cov(wide(x), rowvar=False))[-1:]
    assert_product(read(provider, vf.explained_variance(q, g)), largest, largest)
