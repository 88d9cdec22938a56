"""Where finite differences have no answer, PyTorch's is ours: at ties, kinks and the edges of domains."""

import itertools

import numpy as np
import pytest
import torch
from support.oracle import normal

import vkfuse as vf

POINTS = [-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0]
UNARY = [
    "abs", "sign", "square", "sqrt", "reciprocal", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh",
    "asinh", "acosh", "atanh", "erf", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "floor", "ceil", "round",
    "trunc",
]  # fmt: skip
BINARY = [
    "add", "subtract", "multiply", "divide", "pow", "remainder", "minimum", "maximum", "fmin", "fmax", "hypot", "atan2",
    "logaddexp", "copysign",
]  # fmt: skip
TIED = np.float32([[2, 0, 2, -1], [0, 0, 0, 0], [1, 3, 0, 1]])
SQUARE = normal(4, 4)
SYMMETRIC = SQUARE @ SQUARE.T + np.eye(4, dtype=np.float32)


def compare(f, *values, theirs=None, rtol=1e-5):
    """`f` takes the library first. Wherever PyTorch's gradient is not NaN, ours must be the same."""

    def loss(xp, function, *arrays):
        y = function(xp, *arrays)
        weights = np.cos(np.arange(np.prod(y.shape, dtype=int), dtype=np.float32)).reshape(y.shape)
        return (y * xp.asarray(weights)).sum()

    tensors = [torch.tensor(each.astype(np.result_type(each, float)), requires_grad=True) for each in values]
    wanted = torch.autograd.grad(loss(torch, theirs or f, *tensors), tensors)
    found = vf.grad(lambda arrays: loss(vf, f, *arrays))(values)
    for ours, expected in zip(found, (each.numpy(force=True) for each in wanted), strict=True):
        known = ~np.isnan(expected)
        assert known.any()
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(ours.numpy()[known], expected[known], rtol, rtol * scale)


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_operand(provider, name):
    compare(lambda xp, x: getattr(xp, name)(x), np.float32(POINTS[2:] if name == "acosh" else POINTS))
    compare(lambda xp, x: xp.where(x > 1, getattr(xp, name)(x), 0), np.float32(POINTS))


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_operands(provider, name):
    pairs = [pair for pair in itertools.product(POINTS, POINTS) if name != "remainder" or pair[1]]
    compare(lambda xp, x, y: getattr(xp, name)(x, y), *np.float32(pairs).T)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, 1.5])
def test_constant_powers(provider, exponent):
    compare(lambda xp, x: x**exponent, np.float32(POINTS))


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: xp.clip(x, 0, 2),
        lambda xp, x: x.max(),
        lambda xp, x: xp.amax(x, 1),
        lambda xp, x: xp.amin(x, 0),
        lambda xp, x: x.prod(0),
        lambda xp, x: xp.cumprod(x, 1),
        lambda xp, x: xp.std(x, 1, correction=1),
        *(lambda xp, x, order=order: xp.linalg.norm(x, order, 1) for order in (2, 1, 3, 0.5, np.inf)),
        lambda xp, x: x[[2, 2, 0], 1:],
    ],
)
def test_ties_and_zeros(provider, f):
    compare(f, TIED)


def test_sorts_and_running_extremes_among_ties(provider):
    compare(lambda _, x: vf.sort(x), TIED, theirs=lambda _, x: x.sort(stable=True).values)
    compare(lambda _, x: np.maximum.accumulate(x, 1), TIED, theirs=lambda _, x: x.cummax(1).values)


def test_symmetric_matrices_have_symmetric_gradients(provider):
    compare(lambda xp, x: xp.linalg.cholesky(x), SYMMETRIC, rtol=1e-4)
    compare(lambda xp, x: xp.linalg.eigvalsh(x), SYMMETRIC, rtol=1e-4)
    compare(lambda xp, x: xp.linalg.eigh(x)[1] ** 2, SYMMETRIC, rtol=1e-4)


def test_complex_arguments(provider):
    compare(lambda xp, z: abs(xp.fft.fft(xp.exp(z) @ z.conj())), SQUARE + 1j * SQUARE.T)


def test_covariance(provider):
    counts = np.int64([1, 2, 1, 3, 1, 1])
    compare(
        lambda _, x: vf.cov(x, weights=counts), normal(6, 3), theirs=lambda _, x: x.T.cov(fweights=torch.tensor(counts))
    )
