"""Broadcasting, views, and writes through them."""

import numpy as np
import pytest
from support.oracle import assert_same, kinds, read, whole

import vkfuse as vf

X = np.arange(4 * 5 * 6).reshape(4, 5, 6)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((7,), ()), ((64, 8), (8,)), ((5, 7), (7,)), ((5, 7), (5, 1)), ((5, 1), (1, 7)), ((1, 1), (3,)),
        ((2, 1, 3, 1), (4, 1, 5)), ((300, 301, 3), (3,)), ((2,) * 8, (2, 1) * 4),
    ],
)  # fmt: skip
def test_broadcasting(provider, first, second):
    a, b = whole(*first), whole(*second, seed=1)
    assert_same(read(provider, vf.asarray(a) - vf.asarray(b)), a - b)


VIEWS = [
    "x.T", "x[1]", "x[..., -1]", "x[::-1, 1:4, ::2]", "x[:, None, 2, ::-2]", "x.reshape(-1)[1:]", "x.reshape(-1)[4:-4]",
    "x.T.reshape(10, 12)", "x[:, :4].reshape(2, -1).T", "xp.moveaxis(x, 0, -1)", "xp.flip(x, (0, 2))",
    "xp.broadcast_to(x[0, :, :1], (3, 5, 4))", "xp.diag(x[1])", "xp.diag(x[1], -2)", "xp.diag(x[1, :, ::-1], 1)",
    "xp.diag(x[1, 2])", "xp.diag(x[1, 2], -1)", "xp.expand_dims(x, (0, 2)).squeeze(0).swapaxes(0, 3)", "x.mT[2, 3, 4]",
]  # fmt: skip


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_views_pick_the_elements_that_numpy_picks(provider, dtype):
    x = X.astype(dtype)
    lazy = vf.asarray(x)
    results = read(provider, *(eval(view, {"xp": vf, "x": lazy}) for view in VIEWS))
    for view, actual in zip(VIEWS, results, strict=True):
        assert_same(actual, eval(view, {"xp": np, "x": x}))


def test_views_of_lazy_values_fold_into_one_group(provider):
    def formula(x):
        return ((x + 1).T[::-1] * 2)[1:, :, 2] - x[0, :, :5]

    x = X.astype(np.float32)
    result = formula(vf.asarray(x))
    assert kinds(result) == ["elementwise"]
    assert_same(read(provider, result), formula(x))


def test_outputs_that_are_constant_along_an_axis_share_a_group_with_others(provider):
    x = whole(6)
    ones = vf.ones(6)
    results = read(provider, ones, ones * 3 + x)
    assert_same(results, [np.ones(6, np.float32), x + 3])


@pytest.mark.parametrize(
    "statements",
    [
        "y = x[0]; y += 1",
        "y = x.T; x[1:3, ::2] = 7",
        "y = x.reshape(-1); y[3:50:7] = x[0, 0, 0] + 9",
        "y = x[::-1][1]; y[:, 1] = [1, 2, 3, 4, 5]",
        "y = x[1:]; y[...] = x[:-1]",
        "y = x[2]; x[2] *= 2",
        "y = x + 1; x[0] = 0",
        "y = x.copy(); y[0] = 0",
        "y = x.T.reshape(-1); y[:9] = 0",
        "y = x.reshape(-1)[::2].ravel(); y[:9] = 0",
        "y = x[1, 2, 3]; x[1] = 0",
        "y = x[1, 2, 3, ...]; x[1] = 0",
        "y = xp.diag(x[0]); x[0, 1, 1] = 99",
        "y = x[3:3]; y += 1",
        "y = x[0]; y.tolist(); x[0] = 1; x.tolist(); y[1] = 2",
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_write_reaches_what_it_reaches_in_numpy(provider, statements, dtype):
    host, lazy = {"xp": np, "x": X.astype(dtype)}, {"xp": vf, "x": vf.asarray(X.astype(dtype))}
    exec(statements, host)
    exec(statements, lazy)
    for name, actual in zip("xy", read(provider, lazy["x"], lazy["y"]), strict=True):
        assert_same(actual, host[name])


def test_asarray_takes_a_snapshot_and_a_read_is_a_copy(provider):
    host = np.ones(100_000, np.float32)
    x = vf.asarray(host)
    host[:] = 2
    x.numpy()[:] = 3
    assert_same(x, np.ones_like(host))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize(("width", "axis"), [(8, 1), (7, 1), (7, 2), (8, 0)])
def test_views_are_concatenated_along_any_axis(provider, dtype, width, axis):
    def joined(xp, x, y):
        return xp.concatenate([x, y.swapaxes(0, 1), x[::-1, :, ::-1].take([0], axis), x[:, ::-1]], axis)

    x, y = whole(3, 5, width, dtype=dtype), whole(5, 3, width, dtype=dtype)
    assert_same(read(provider, joined(vf, vf.asarray(x), vf.asarray(y))), joined(np, x, y))
