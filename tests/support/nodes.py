"""Graph builders called on NumPy arrays, below the public functions."""

import numpy as np
import pytest

import vkfuse as vf
from support.oracle import assert_same, read
from vkfuse._array import wrap


def on(*gpus):
    """For a test on `cpu` and these only. The GPU providers share their kernels, and compiling is what a test costs."""
    return pytest.mark.providers("cpu", *gpus)


def shared_out(*, kompute=(), vulkan=(), cpu=()):
    """Parameters, each for `cpu` and at most one GPU provider."""
    shares = [(kompute, on("kompute")), (vulkan, on("vulkan")), (cpu, on())]
    return [
        pytest.param(*(each if isinstance(each, tuple) else (each,)), marks=mark)
        for share, mark in shares
        for each in share
    ]


def node(values):
    return vf.asarray(np.asarray(values)).node


def values_of(provider, *nodes):
    """The values of `nodes`, as a list, computed as one plan whose groups must all run on `provider`."""
    values = read(provider, *map(wrap, nodes))
    return values if len(nodes) > 1 else [values]


def assert_all_same(provider, cases):
    """Each case is a node and its exact value, the sign of zero included."""
    nodes, expected = zip(*cases, strict=True)
    for actual, wanted in zip(values_of(provider, *nodes), expected, strict=True):
        assert_same(actual, wanted)
        if actual.dtype.kind == "f":
            assert_same(np.signbit(actual[actual == 0]), np.signbit(np.asarray(wanted)[actual == 0]))


def tricky(dtype, *shape, seed=0):
    """Values with many ties, the ends of the range, and for floats NaN, infinities and both zeros."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        x = np.empty(shape, dtype)
        x.real, x.imag = rng.choice([0, 1, -1, 2, 0.5, np.inf, np.nan], (2, *shape))
        return x
    if dtype.kind == "f":
        x = rng.standard_normal(shape).astype(dtype)
        special = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, -np.nan, np.finfo(dtype).max], dtype)
    else:
        limits = np.iinfo(dtype)
        x = rng.integers(limits.min, limits.max, shape, dtype)
        special = np.array([0, 1, 2, limits.max, limits.max - 1, limits.min], dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(special, shape), x)
