"""The `cpu` provider's shortcuts for rows, epilogues and patches, on each side of the conditions that choose them."""

import itertools

import numpy as np
import pytest
from support.oracle import SUM, VARIANCE, assert_same, assert_within, normal, quietly, whole, wide

import vkfuse as vf
from vkfuse_plan.plan import Window
from vkfuse_providers.cpu.kernels import patches

ROWS = [(2311, 3), (701, 17), (7, 59, 97), (23, 513), (9, 1024), (3, 65_537)]


@pytest.mark.parametrize("shape", ROWS)
def test_sums_and_extremes_of_rows(run, shape):
    x = normal(*shape)
    rows = x.reshape(-1, shape[-1])
    rows[0, :3], rows[1, -1], rows[-1, 0] = [3e38, 3e38, -3e38], np.nan, -np.inf
    assert_within(run(lambda x: x.sum(-1), x), wide(rows).sum(1), SUM * np.abs(wide(rows)).sum(1))
    for name in ("max", "min", "nanmax", "nanmin"):
        for view in (lambda x: x, lambda x: x[..., :0:-1]):
            found = run(lambda x: getattr(vf, name)(view(x), axis=-1), x)  # noqa: B023
            assert_same(found, getattr(np, name)(view(rows), axis=1))


@pytest.mark.parametrize("shape", ROWS)
@pytest.mark.parametrize("offset", [0, 250, 400, 1e6])
def test_variances_of_rows_far_from_zero(run, shape, offset):
    x = normal(*shape) + np.float32(offset)
    rows = x.reshape(-1, shape[-1])
    for first in (rows[0].copy(), 0, 0.1, np.inf):
        rows[0] = first
        with quietly():
            variances = wide(rows).var(1)
        assert_within(run(lambda x: x.var(-1), x), variances, VARIANCE * variances)


@pytest.mark.parametrize("shape", ROWS)
@pytest.mark.parametrize("axis", [0, -1, None])
def test_sums_of_squares(run, shape, axis):
    x, point = normal(*shape), normal(shape[-1])
    x.reshape(-1)[0] = 1 if axis is None else 3e30
    with quietly():
        for terms, arrays in ((lambda x, point: x - point, (x, point)), (lambda x: x[::-1], (x,))):
            expected = wide(np.square(wide(terms(*arrays))).sum(axis).astype(np.float32)).ravel()
            found = run(lambda *arrays: vf.square(terms(*arrays)).sum(axis), *arrays)  # noqa: B023
            assert_within(found, expected, SUM * expected)


def test_a_mean_that_comes_with_a_variance(run):
    def shifted(x):
        return vf.minimum(x, vf.fmax(x.mean(1, keepdims=True), x.var(1, keepdims=True)))

    x = whole(301, 64) + np.float32(40)
    x[5, 7] = -np.inf
    with quietly():
        most = np.fmax(wide(x).mean(1, keepdims=True), wide(x).var(1, keepdims=True))
    assert_same(run(shifted, x), np.minimum(x, most.astype(np.float32)).ravel())


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda xp, p, x: (p + x) * p,
        lambda xp, p, x: xp.maximum(p, x[0, 0]),
        lambda xp, p, x: xp.maximum(p - x, x[0, 0]),
        lambda xp, p, x: xp.where(p > x, x, p),
        lambda xp, p, x: (p * p).astype(np.int32),
    ],
)
@pytest.mark.parametrize("shape", [(37, 41), (411, 1001)])
def test_epilogues_that_read_the_product_in_their_last_step(run, epilogue, shape):
    def function(xp, x):
        return epilogue(xp, x[:, :19] @ x[:19], x)

    x = whole(*shape)
    assert_same(run(lambda x: function(vf, x), x), function(np, x).ravel())


def test_threads_share_the_filters_of_a_small_image(run):
    x, w = whole(1, 67, 9, 11), whole(263, 67, 3, 3)
    under = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    assert_same(run(lambda x, w: vf.nn.conv2d(x, w, padding=1), x, w), np.einsum("cijhw,fchw->fij", under, w).ravel())


def _gathered(x, axis, window, taps, outputs):
    at = np.add.outer(window.dilation * np.arange(taps), window.stride * np.arange(outputs.start, outputs.stop))
    index, between = np.divmod(at - window.padding, window.spacing)
    hits = (between == 0) & (index >= 0) & (index < x.shape[axis])
    return x.take(index, axis, mode="clip") * hits.reshape(hits.shape + (1,) * (x.ndim - axis - 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_patches_under_any_windows(dtype):
    images = whole(2, 3, 2, 101, 67, dtype=dtype)[:, ::-1, :, ::-1]
    axes = [
        (Window(1, 0, 1), 3, slice(2, 31)),
        (Window(2, 3, 1), 7, slice(0, 35)),
        (Window(3, -5, 2), 1, slice(1, 18)),
        (Window(1, 4, 2, 3), 5, slice(3, 210)),
        (Window(29, 1, 1), 2, slice(0, 9)),
        (Window(1, 10**9, 10**9), 3, slice(0, 13)),
        (Window(10**9, 10**9, 3), 4, slice(0, 3)),
        (Window(1, 500, 1, 2), 2, slice(0, 5)),
    ]
    for down, along in itertools.product(axes, repeat=2):
        wanted = _gathered(_gathered(images, 4, *along), 3, *down).transpose(0, 1, 3, 5, 2, 4, 6).astype(np.float32)
        out = np.full(wanted.shape, np.nan, np.float32)
        patches.fill(images, [patches.Axis.of(*down), patches.Axis.of(*along)], out)
        assert_same(out, wanted)
