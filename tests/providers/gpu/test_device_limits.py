"""Lowered limits make small data reach every split of the GPU providers."""

import warnings

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS
from support.oracle import assert_product, assert_same, normal, read, whole, wide

import vkfuse as vf


@pytest.fixture(scope="module", params=GPU_PROVIDERS)
def gpu(request, start_module_daemon):
    limits = "binding_nbytes=1MiB,groups_per_axis=7,staging_nbytes=64KiB,bindings=8,shared_nbytes=16KiB"
    return start_module_daemon(request.param, device_limits=limits).provider


@pytest.mark.parametrize("size", [(64 << 10) - 1, (64 << 10) + 1, 1 << 20])
def test_transfers_larger_than_the_staging_buffer(gpu, size):
    x = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    assert_same(read(gpu, ~vf.asarray(x)), ~x)


@pytest.mark.one_gpu(every=2)
@pytest.mark.parametrize(
    "expression",
    [
        "x * 2 + x[0]", "x.T + 1", "x.sum()", "x.sum(axis=0)", "x.max(axis=1)", "x.reshape(-1, 3).sum(axis=1)",
        "x @ x.T", "x.reshape(-1, 3, 1) @ x.reshape(-1, 1, 3)[..., :1]", "x.ravel() @ x.ravel()[::-1]",
        "xp.diag(x[0], 1)", "x.ravel().cumsum()", "xp.sort(x[:50].ravel())",
    ],
)  # fmt: skip
def test_more_workgroups_than_the_grid_holds(gpu, expression):
    x = whole(509, 501)
    assert_same(read(gpu, eval(expression, {"xp": vf, "x": vf.asarray(x)})), eval(expression, {"xp": np, "x": x}))


@pytest.mark.one_gpu
def test_patterns_on_an_array_that_nearly_fills_a_binding(gpu):
    x = normal(509, 509)
    lazy, exact = vf.asarray(x), wide(x)
    results = (
        vf.cov(lazy),
        vf.image_normalize(lazy, eps=0),
        vf.power_step(lazy, lazy),
        vf.explained_variance(lazy, lazy),
    )
    product = exact @ exact
    expected = (
        np.cov(exact.T),
        (exact - exact.mean()) / exact.std(),
        product / np.linalg.norm(product, axis=0),
        np.diag(exact.T @ product),
    )
    for actual, each in zip(read(gpu, *results), expected, strict=True):
        assert_product(actual, each, each)


@pytest.mark.parametrize(("count", "fits"), [(6, True), (12, False)])
def test_a_group_with_more_arrays_than_a_shader_has_bindings_runs_on_the_cpu(gpu, count, fits):
    inputs = [whole(2000, seed=seed) for seed in range(count)]
    assert_same(read(gpu if fits else "cpu", sum(map(vf.asarray, inputs))), sum(inputs))


def test_a_small_fallback_is_counted_but_does_not_warn(gpu):
    with warnings.catch_warnings(action="error"):
        before = sum(vf.stats()["fallbacks"].values())
        assert vf.sort(vf.asarray([2j, 1j])).tolist() == [1j, 2j]
        assert sum(vf.stats()["fallbacks"].values()) == before + 1
