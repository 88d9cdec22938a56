"""`x[mask]` waits for its length only when that is needed, and gives NumPy's answers either way."""

import copy
import gc
import pickle
import threading

import numpy as np
import pytest
from support.daemons import OPTIMISED
from support.oracle import assert_same, quietly, read

import vkfuse as vf
import vkfuse.numpy
from vkfuse._core import counts

pytestmark = pytest.mark.one_gpu(every=8)
on_cpu = pytest.mark.providers("cpu")

_rng = np.random.default_rng(0)
GIVEN = {
    "x": _rng.standard_normal((7, 9)).astype(np.float32),
    "y": _rng.standard_normal((7, 9)).astype(np.float32),
    "p": _rng.standard_normal((7, 9, 3)).astype(np.float32),
    "k": _rng.integers(-7, 7, (7, 9)).astype(np.int32),
}
# `m` is `y > limit`. The last expression is the result.
NEVER_COUNTED = [
    "x[m] = x[m] ** 2 + y[m]; x",
    "x[m] += 1; x[m] *= y[m]; x",
    "x[y > limit] = np.sqrt(abs(x[y > limit])) / 3; x",
    "x[m] = xp.where(x[m] > 0, xp.exp(y[m]), x[m].clip(-1, 1)); x",
    "x.T[m.T] -= y.T[m.T] * y.max(); x",
    "k[m] = (x[m] * 4).astype(k.dtype) // 2; k",
    "k[m] **= abs(k[m]) % 3; k",
    "k[k >= 0] = 2 ** k[k >= 0]; k",
    "p[m] = p[m] * p[0, 0] - 1; p",
    "s = x[m]; x[...] = 0; m &= False; s += 2; y[y > limit] = s; y",
    "s = x[m]; t = s.copy(); s *= 0; t.sum()",
    "x[m].sum() + np.mean(x[m] * y[m]) + (x[m] / 9 + 1).prod()",
    "p[m].mean(axis=0) + p[m].sum() + p[m].std(axis=0, ddof=1)",
    "k[m].mean(dtype='float32') + k[m].sum(dtype='float32')",
    "(x[m] > 0).any() ^ (x[m] > -2).all() ^ (np.count_nonzero(k[m]) > 20)",
    "xp.sum(x[m]) + xp.mean(xp.abs(x[m])) + xp.std(xp.maximum(x[m], y[m])) + x[m].ndim",
    "(x + 1j * y)[m].std() + (x + 1j * y)[m].mean()",
    "x[m].var() + x[m].max(initial=-5)",
    "x[0, 0] = y[0, 0] = np.nan; xp.stack([x[m].std(), x[~m].std(), np.nanmean(x[~m]), np.nanvar(x[~m])])",
    "(x * 1e37 + 2e38)[m].mean(dtype='float64' if xp is np else None).astype('float32')",
    "x[k[m], k[m] + 1] = y[m]; x",
    "k[~m] = 99; x[0, k[m]] = 5; x",
    "np.add.at(x[0], k[m], y[m]); x",
]
COUNTED_ONCE = [
    "x[m]",
    "xp.concatenate([x[m], y[m] * 2, x[~m], m.nonzero()[0].astype(x.dtype)])",
    "s = x[m]; t = s * 2; x[m] = t + len(s); x",
    "s = x[m]; t = s * 2; len(s); t.sum()",
    "s = x[m]; v = s[::2]; s += 1; v",
    "p[m].sum(axis=1)",
    "p[m] * x[m][:, None]",
    "x[m] * p[0, :, :1]",
    "x[m] = x[m][::-1]; x",
    "x[m].sum(keepdims=True)",
    "x[m].max() - x[m].min() if limit < 9 else x[m]",
    "s = x[m]\nfor _ in range(70): s = s + 1\nx[m] = s; x",
    "p[:, m[0]] + 1",
]


@pytest.fixture
def waits(monkeypatch):
    made, read_count = [], counts._read_count
    monkeypatch.setattr(counts, "_read_count", lambda mask: made.append(mask.shape) or read_count(mask))
    return made


def run(xp, source, limit):
    names = {"xp": xp, "np": np, "limit": limit} | {name: xp.asarray(each.copy()) for name, each in GIVEN.items()}
    statements, _, last = f"m = y > limit; {source}".replace("; s = x[m]\n", "\ns = x[m]\n").rpartition("; ")
    exec(statements, names)
    return eval(last, names)


@pytest.mark.parametrize("source", NEVER_COUNTED + COUNTED_ONCE)
def test_numpys_answers_with_some_all_and_none_selected(provider, waits, source):
    for xp, limit in [(vf, 0.3), (vkfuse.numpy, 0.3), (vf, -9.0), (vf, 9.0)]:
        waits.clear()
        with quietly():
            expected = run(np, source, limit)
        np.testing.assert_allclose(np.asarray(run(xp, source, limit)), expected, rtol=1e-5, atol=1e-5, strict=True)
        assert len(waits) == (source in COUNTED_ONCE)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("x[y > 9].max()", ValueError),
        ("x[m] + x[y > 1]", ValueError),
        ("x[m] + x[0]", ValueError),
        ("p[m] = p[m][:, :2]; p", ValueError),
        ("k[m] += 0.5; k", TypeError),
        ("k[m] ** -1", ValueError),
        ("x[m].sum(axis=1)", np.exceptions.AxisError),
    ],
)
@on_cpu
def test_errors_are_raised_at_their_line(provider, source, error):
    for xp in (np, vf):
        with pytest.raises(error):
            run(xp, source, 0.3)


@pytest.mark.parametrize(
    "statement",
    [
        "x[m] = x[0]",
        "x[m] = []",
        "x[m] = np.ones(2)",
        "x[m] = y[y > 1]",
        "x[y > 9] = x[0]",
        "x.T[1:][m.T[1:]] = x[0]",
        "x[m[:, 0]] = y",
        "x[:, m[0]] = y",
    ],
)
@on_cpu
def test_an_array_survives_an_assignment_of_the_wrong_length(provider, statement):
    for xp in (np, vf, vkfuse.numpy):
        x, y = (xp.asarray(GIVEN[name].copy()) for name in "xy")
        with pytest.raises(ValueError, match=r"cannot assign|shape mismatch"):
            exec(statement, {"np": np, "x": x, "y": y, "m": y > 0.3})
        assert_same(np.asarray(x), GIVEN["x"])


@pytest.mark.parametrize(
    ("source", "error"), [("x[0, k[m] * 3] = 1; x", IndexError), ("(2 ** k[m]).sum()", ValueError)]
)
def test_only_selected_elements_can_be_at_fault(provider, source, error):
    assert np.isfinite(run(vf, source, 9.0).numpy()).all()
    with pytest.raises(error):
        run(vf, source, 0.3).numpy()


@on_cpu
def test_gradients_ignore_the_elements_that_are_left_out(provider):
    def loss(x, w, *, counted):
        picked = x[x > 0]
        assert not counted or len(picked) == 2
        changed = x.copy()
        changed[x > 0] = vf.log(picked * w)
        return (changed**2).sum() + vf.sqrt(picked * w).mean() + picked.std()

    x, w = vf.asarray([0.0, 2.0, -1.0, 5.0]), vf.asarray(3.0)
    lazily, eagerly = (vf.grad(loss, argnums=(0, 1))(x, w, counted=counted) for counted in (False, True))
    for actual, expected in zip(lazily, eagerly, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-5, equal_nan=False)


def _in_thread(picked):
    found = []
    threads = [threading.Thread(target=lambda: found.append(picked.numpy())) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert all(np.array_equal(each, found[0]) for each in found[1:])
    return found[3]


def _published(picked):
    vf.publish("picked", picked)
    found = vf.lookup("picked")
    vf.unpublish("picked")
    return found


@pytest.mark.parametrize(
    "use",
    [
        lambda s: pickle.loads(pickle.dumps(s)),
        copy.deepcopy,
        np.from_dlpack,
        lambda s: vf.eval(s) or s,
        lambda s: vf.explain(s).groups and s,
        vf.jit(lambda s: s + 0),
        lambda s: vf.jit(lambda zero: s + zero)(vf.zeros(())),
        vf.grad(lambda s: (s * s).sum() / 2),
        _published,
        _in_thread,
    ],
)
@on_cpu
def test_an_uncounted_selection_goes_wherever_an_array_does(provider, use):
    x = GIVEN["x"]
    picked = (lazy := vf.asarray(x))[lazy > 0] * 2
    assert type(picked) is vf.Array
    np.testing.assert_array_equal(np.asarray(use(picked)), x[x > 0] * 2, strict=True)


@on_cpu
def test_uncounted_selections_do_not_keep_dropped_arrays(provider):
    gc.collect()
    values, before, kept = np.arange(1 << 18, dtype=np.float32), vf.stats()["resident_bytes"], []
    for n in range(8):
        x = vf.asarray(values)
        kept.append(x[x < n] + 1)
    del x
    assert vf.stats()["resident_bytes"] - before < values.nbytes
    assert [each.tolist() for each in kept] == [list(range(1, n + 1)) for n in range(8)]

    x = vf.asarray(values)
    x.sum().item()
    few = x[:9]
    picked = few[few > 6]
    del x
    assert vf.stats()["resident_bytes"] - before < values.nbytes
    assert picked.tolist() == [7, 8]


@pytest.mark.both_gpus
def test_true_positions_at_the_ends_of_words_and_tiles(provider):
    chances = np.random.default_rng(1).random(70_000)
    for size, share in [(1, 1), (31, 0.5), (33, 1), (8192, 0.999), (8193, 1), (69_999, 0.5), (69_999, 0.0002)]:
        mask = vf.asarray(chances < share)
        for key in (np.s_[:size], np.s_[-size:], np.s_[size - 1 :: -1]):
            assert_same(read(provider, vf.flatnonzero(mask[key])), np.flatnonzero(chances[key] < share))


def test_true_positions_where_a_workgroup_takes_several_tiles(start_daemon):
    start_daemon("vulkan", further_variables=OPTIMISED, workgroup_size=64)
    mask = np.zeros(8_500_001, bool)
    mask[[0, 2047, 2048, 4096, 5_000_000, -1]] = True
    assert_same(read("vulkan", vf.flatnonzero(mask)), np.flatnonzero(mask))
