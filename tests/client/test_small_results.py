"""A small result that has been read does not keep its large input resident."""

import gc

import numpy as np
import pytest
from support.daemons import wait_until
from support.oracle import equal

import vkfuse as vf

VALUES = np.random.default_rng(0).permutation(1 << 19).astype(np.float32).reshape(2048, 256)
SMALL_NBYTES = VALUES.nbytes // 32


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon()


@pytest.fixture(autouse=True)
def _without_the_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def top(x, k):
    if isinstance(x, vf.Array):
        return vf.topk(x, k, 0)
    return np.take_along_axis(x, indices := np.argsort(-x, 0)[:k], 0), indices


def gradient(x):
    if isinstance(x, vf.Array):
        return vf.value_and_grad(lambda w: ((x > 9e4) * w).sum())(vf.ones(256))
    return (x > 9e4).sum(), (x > 9e4).sum(0)


RESULTS = [
    "x[3],", "x[:2],", "x[3], x[4], x[:0]", "x[3, 4],", "x[:2].copy(),", "(x * 2)[3], x.T[::9, 5]", "np.diag(x),",
    "x[[1, 5]],", "x[:4, x[0].argsort()[:2]],", "x[x[:, 0].argmax()],", "x.T[x[0].argmin()][3:],", "x[x < 9],",
    "x[x[:, 0].argmax(), 3],", "x.flat[3:9],", "np.take_along_axis(x, x.argmax(0)[None], 0),", "top(x, 3)",
    "top(x.ravel(), 5)", "np.sort(x.ravel())[-5:],", "np.nonzero(x < 9)", "np.median(x, 0),", "x.min(), x.max(0)",
    "np.unique(x % 5, return_index=True, return_counts=True)", "np.bincount(x.ravel().astype(int) % 7),",
    "np.searchsorted(np.sort(x.ravel()), [7.5]),", "np.isin([1.0, 1.5], x),", "gradient(x)",
    "np.linalg.svd(x / 1e6, False)[1].round(0)[:1],",
]  # fmt: skip
READS = {
    "whole": lambda results: [each.numpy() for each in results],
    "the last": lambda results: [each for each in results if each.size][-1].numpy(),
    "an element": lambda results: results[0].item(0),
    "a sum": lambda results: float(abs(results[0]).sum()),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("is_dropped_first", [False, True])
def test_the_input_goes_and_the_result_stays_right(read, is_dropped_first):
    for code in RESULTS:
        names = {"x": vf.asarray(VALUES)}
        results = eval(code, globals(), names)
        if is_dropped_first:
            names.clear()
        READS[read](results)
        names.clear()
        assert vf.stats()["resident_bytes"] < SMALL_NBYTES, code
        assert all(map(equal, results, eval(code, globals(), {"x": VALUES}))), code


def test_it_goes_without_a_further_call(daemon):
    x = vf.asarray(VALUES)
    (values, indices), row = vf.topk(x, 2, 0), x[7]
    assert equal(indices, top(VALUES, 2)[1])
    del x
    wait_until(lambda: daemon.status()["resident_bytes"] < SMALL_NBYTES, "the input has gone")
    assert equal(values, top(VALUES, 2)[0]) and equal(row, VALUES[7])


def test_nothing_is_evaluated_that_would_free_nothing_or_that_no_plan_has_come_near():
    turned, unread = vf.asarray(VALUES).T, vf.asarray(VALUES).sum(0)
    part, rows = turned[[1, 2]], list(vf.asarray(VALUES))
    assert part[0, 0] == VALUES[0, 1] and rows[0][0] == VALUES[0, 0]
    assert vf.stats()["resident_bytes"] // SMALL_NBYTES == 3 * 32
    assert all(vf.explain(each).groups for each in (unread, part, rows[1]))


def test_a_failure_waits_for_the_read():
    x = vf.asarray(VALUES)
    wrong, total = x[vf.asarray([1, 5000])], x.max()
    assert total == VALUES.max()
    del x
    assert vf.stats()["resident_bytes"] < SMALL_NBYTES
    with pytest.raises(IndexError, match="5000"):
        wrong.numpy()


def test_a_write_to_a_lone_view_needs_no_room_for_its_dropped_base():
    x = vf.asarray(VALUES)
    vf.eval(row := x[3])
    del x
    row[:2] += 1
    assert all(str(VALUES.shape) not in group.summary for group in vf.explain(row).groups)
    assert equal(row, VALUES[3] + (np.arange(256) < 2))


VIEWS = [
    lambda x: x[1:], lambda x: x[::-2], lambda x: x.T, lambda x: x[..., :3], lambda x: x[0], lambda x: x.real,
    lambda x: x.imag if x.dtype.kind == "c" else x[None], lambda x: np.broadcast_to(x, (2, *x.shape)),
    lambda x: x[(abs(x).reshape(len(x), -1).sum(1)).argmax()], lambda x: x[:0],
]  # fmt: skip


@pytest.mark.parametrize(("dtype", "order"), [("int32", "C"), ("float32", "F"), ("complex64", "C"), ("bool", "F")])
def test_views_of_a_dropped_base_still_share_their_elements(dtype, order):
    rng = np.random.default_rng(0)
    for _ in range(25):
        host = rng.integers(0, 9, (4, 5, 6)).astype(dtype, order)
        pairs = [(vf.asarray(host), host)]
        for step in range(16):
            x, expected = pairs[number := rng.integers(len(pairs))]
            action = "view" if step < 3 else "drop" if step == 3 else rng.choice(["view", "write", "write", "drop"])
            if action == "view" and x.ndim > 1 and x.size:
                pairs.append(tuple(map(VIEWS[rng.integers(len(VIEWS))], (x, expected))))
            elif action == "write" and expected.flags.writeable:
                x[..., ::2] = expected[..., ::2] = rng.integers(0, 9, expected[..., ::2].shape).astype(x.dtype)
            elif action == "drop" and len(pairs) > 1:
                del pairs[0 if step == 3 else number]
            del x
            assert rng.random() < 0.3 or all(equal(*pair) for pair in pairs)
