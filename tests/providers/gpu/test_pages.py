"""An array larger than one binding stays on the GPU, as pages."""

import warnings

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS
from support.oracle import assert_product, assert_same, normal, read, whole, wide

import vkfuse as vf

PAGE_NBYTES = 1 << 20
BINDINGS = 16
# Two and a half pages of float32, and no row ends where a page does.
SHAPE = (1301, 503)


@pytest.fixture(scope="module", params=GPU_PROVIDERS)
def gpu(request, start_module_daemon):
    limits = f"binding_nbytes={PAGE_NBYTES},bindings={BINDINGS}"
    return start_module_daemon(request.param, device_limits=limits).provider


def check(provider, expression, x):
    lazy = eval(expression, {"xp": vf, "x": vf.asarray(x)})
    assert_same(read(provider, lazy), eval(expression, {"xp": np, "x": x}))


@pytest.mark.one_gpu(every=3)
@pytest.mark.parametrize(
    "expression",
    [
        "x * 2 + x[-1]", "x.T + 1", "x[::-1, 1::3] - 1", "x.ravel()[1:] + x.ravel()[:-1]", "x[:, :1] * x[0]",
        "x.sum()", "x.sum(axis=0)", "x.max(axis=1)", "x.ravel()[1:].reshape(-1, 2).sum(axis=1)",
        "x @ x[:5].T", "x[:, :3].T @ x", "x[:, :7] @ x[:7] + 1", "x.ravel() @ x.ravel()[::-1]",
        "2 * x @ x[-1]", "x[:, 1] @ x[:, 1:]",
    ],
)  # fmt: skip
def test_expressions(gpu, expression):
    check(gpu, expression, whole(*SHAPE))


@pytest.mark.one_gpu(every=3)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64"])
def test_elements_of_other_widths(gpu, dtype):
    rows = 5 * PAGE_NBYTES // 2 // np.dtype(dtype).itemsize // 503 | 1
    x = np.frombuffer(np.random.default_rng(0).bytes(rows * 503 * np.dtype(dtype).itemsize), dtype).reshape(rows, 503)
    check(gpu, "x[::-1] + x", x)
    check(gpu, "x.sum(axis=0)", x)


@pytest.mark.one_gpu
def test_elements_of_sixteen_bytes(gpu):
    x = whole(327, 503, dtype=np.float64) + 1j * whole(327, 503, seed=1)
    check(gpu, "x[::-1] * x", x)
    check(gpu, "x @ x[:31].T", x)


@pytest.mark.one_gpu
@pytest.mark.parametrize(("dtype", "rows"), [("float32", 1301), ("uint8", 4301)])
def test_assignment(gpu, dtype, rows):
    host = whole(rows, 503, dtype=dtype)
    x = vf.asarray(host)
    for each in (host, x):
        each[rows // 3 :, 1::2] = each[0, 1::2] + 20
    assert_same(read(gpu, x), host)


@pytest.mark.one_gpu
def test_indexing_scans_and_sorts(gpu):
    x = whole(*SHAPE).ravel()[:300_001]
    index = np.random.default_rng(0).integers(-x.size, x.size, 20_000)
    lazy, written = vf.asarray(x), vf.asarray(x)
    written[index] = lazy[: index.size]
    expected = x.copy()
    expected[index] = x[: index.size]
    results = read(gpu, written[index[::-1]], written, lazy.cumsum(), vf.sort(lazy))
    for actual, wanted in zip(results, (expected[index[::-1]], expected, x.cumsum(), np.sort(x)), strict=True):
        assert_same(actual, wanted)


@pytest.mark.one_gpu
def test_patterns(gpu):
    x = normal(20_011, 33)
    lazy, exact = vf.asarray(x), wide(x)
    results = read(gpu, vf.cov(lazy), vf.image_normalize(lazy, eps=0))
    for actual, expected in zip(results, (np.cov(exact.T), (exact - exact.mean()) / exact.std()), strict=True):
        assert_product(actual, expected, expected)


def test_shared_memory_that_spans_pages(gpu):
    array = vf.host_empty(np.prod(SHAPE) + 1)[1:]
    array[:] = values = whole(len(array))
    assert_same((vf.asarray(array) * 2).numpy(out=array), values * 2)


@pytest.fixture
def huge():
    """More pages than the device has bindings, one for each row."""
    return whole(BINDINGS + 4, PAGE_NBYTES // 4)


@pytest.mark.one_gpu
def test_a_slice_binds_only_the_pages_that_it_reaches(gpu, huge):
    check(gpu, "x[-1, 5:] + x[-3, :-5]", huge)
    check(gpu, "x[-2:].max(axis=1)", huge)


@pytest.mark.one_gpu
def test_a_group_that_needs_more_bindings_than_there_are_runs_on_the_cpu_visibly(gpu, huge):
    lazy = vf.asarray(huge)
    (group,) = vf.explain(lazy + 1).groups
    assert (group.provider, f"more than the device's {BINDINGS} bindings" in group.reason) == ("cpu", True)
    before = vf.stats()["fallbacks"].get(group.reason, 0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        added, summed = (lazy + 1).numpy(), lazy.sum(axis=0).numpy()
    assert_same(added, huge + 1)
    assert_same(summed, huge.sum(axis=0))
    assert [(each.category, each.filename) for each in caught] == [(vf.FallbackWarning, __file__)]
    assert group.reason in str(caught[0].message)
    assert vf.stats()["fallbacks"][group.reason] == before + 2
