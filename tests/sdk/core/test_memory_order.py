"""Arrays that NumPy keeps in another order than C's: which of their views write through, and the orders K and A."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracle import assert_same

import vkfuse as vf

pytestmark = [
    pytest.mark.usefixtures("provider"),
    pytest.mark.providers("cpu"),
    pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning"),
]

VALUES = np.random.default_rng(0).permutation(60).reshape(3, 4, 5).astype(np.float64)
MAKERS = [
    "xp.array(a)", "xp.array(np.asfortranarray(a))", "xp.array(a.transpose(1, 0, 2))", "xp.array(a[0].T)",
    "xp.asarray(a.copy(), order='F')", "xp.array(a).T", "xp.array(a).transpose(2, 0, 1)", "xp.array(a)[:, ::2]",
    "xp.array(a).T[::-1]",
]  # fmt: skip
RESULTS = """
x; x + 1; x * x[0]; x > 9; +x; x + np.ones(x.shape); x + np.ones(x.shape, order='F'); np.sqrt(x); np.clip(x, 9, 20)
np.where(x > 9, x, 0); np.add(x, 1, order='F'); np.add(x, 1, order='A'); np.nan_to_num(x); np.real(x + 0j); np.triu(x)
x.astype('f4'); x.astype('f4', order='C'); x.astype('f8', 'F', copy=False); x.copy(); x.copy('K'); x.copy('A')
np.copy(x); copy.copy(x); copy.deepcopy(x); pickle.loads(pickle.dumps(x)); np.zeros_like(x); np.ones_like(x, order='F')
x.sum(0); x.max(1, keepdims=True); x.std(0); x.argmax(0); x.cumsum(0); np.sort(x, 0); np.argsort(x, 0); np.diff(x)
np.concatenate([x, x]); np.stack([x, x]); np.roll(x, 1, 0); np.pad(x, 1); np.pad(x, 1, 'edge'); np.tile(x, 2)
x[[0, 1]]; x[:, [0, 1]]; x[..., [0, 1]]; x[x.ravel()[:2].argmax()]; np.take(x, [0, 1], 1); x @ x.mT; np.fft.fft(x)
np.gradient(x, axis=0); np.cbrt(x); np.hsplit(x, [1])[1]
"""
VIEWS = [
    "y.ravel()", "y.ravel('F')", "y.ravel('K')", "y.ravel('A')", "y.reshape(-1)", "y.reshape(-1, order='F')",
    "y.reshape(-1, order='A')", "y.reshape(len(y), -1)", "y.T.reshape(-1)", "y.flatten('K')", "xp.ascontiguousarray(y)",
]  # fmt: skip


def _scopes(maker):
    scopes = [{"np": np, "xp": xp, "a": VALUES, "copy": copy, "pickle": pickle} for xp in (vf, np)]
    return [scope | {"x": eval(maker, scope)} for scope in scopes]


@pytest.mark.parametrize("result", [each.strip() for each in RESULTS.strip().replace("\n", ";").split(";")])
def test_a_result_has_numpys_views_and_copies(result):
    for maker in MAKERS:
        ours, numpys = (scope | {"y": eval(result, scope)} for scope in _scopes(maker))
        for view in VIEWS:
            found, expected = eval(view, ours), eval(view, numpys)
            assert np.shares_memory(found, ours["y"]) == np.shares_memory(expected, numpys["y"]), (maker, view)
        for view in VIEWS[2:4]:
            np.testing.assert_allclose(eval(view, ours).numpy(), eval(view, numpys), atol=1e-9, err_msg=maker)


STEPS = [*VIEWS, "y.T", "y[::-1]", "y[..., :2]", "y[None]", "y + 0", "y.copy('K')"]


@settings(max_examples=300)
@given(st.sampled_from(MAKERS), st.lists(st.tuples(st.sampled_from(STEPS), st.booleans()), min_size=1, max_size=5))
def test_writes_reach_the_arrays_that_they_reach_in_numpy(maker, steps):
    chains = []
    for scope in _scopes(maker):
        chain = [scope["x"]]
        for number, (step, is_read) in enumerate(steps):
            chain.append(eval(step, scope | {"y": chain[-1]}))
            chain[-1][..., 1:7:2] = -number
            chain[0][0] += 100
            if is_read:
                np.array(chain[-1])
        chains.append(chain)
    for ours, numpys in zip(*chains, strict=True):
        assert_same(ours, numpys)


@pytest.mark.parametrize("maker", MAKERS)
def test_the_order_outlasts_an_evaluation_and_the_base(maker):
    ours, numpys = (scope["x"] for scope in _scopes(maker))
    vf.eval(ours)
    for x in (ours, numpys):
        x.ravel()[1] = -1
        x.ravel("F")[2] = -2
    assert_same(ours, numpys)
    assert [ours.tobytes(order) for order in "CFA"] == [numpys.tobytes(order) for order in "CFA"]


def test_a_write_to_a_fortran_array_transposes_nothing():
    plans = []
    for values in (VALUES, np.asfortranarray(VALUES)):
        x = vf.asarray(values)
        row = x[1]
        row += 1
        plans.append([group.kind for group in vf.explain(x).groups])
    assert plans[0] == plans[1]
