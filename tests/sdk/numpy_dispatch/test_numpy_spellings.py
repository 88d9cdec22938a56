"""NumPy's other names and keywords for the same functions give NumPy's results, lazily."""

import numpy as np
import pytest
from support.plans import lazy

import vkfuse as vf

_VALUES = {
    "x": np.arange(12, dtype=np.float32).reshape(3, 4) / 2 - 2,
    "v": np.arange(4, dtype=np.float32),
    "s": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    "u": np.array([1, 100, 200], np.uint8),
}


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("cpu")


def spell(expression, xp, convert):
    return eval(expression, {"np": np, "xp": xp, **{name: convert(values) for name, values in _VALUES.items()}})


@pytest.mark.parametrize(
    "expression",
    [
        "xp.dot(v, v)", "x.dot(v)", "v.dot(x.T)", "x.dot(x.T)", "s.dot(v)", "s.dot(x.T)", "xp.dot(v[2], s)",
        "s.dot(v[2])", "u.dot(2)", "xp.dot(0.1, x)", "u.dot(x)", "x[:, :0].dot(v[:0])",
        "x.diagonal()", "x.diagonal(2)", "x.T.diagonal(offset=-1)",
        "xp.rint(x)", "xp.rint(xp.arange(3))", "np.rint(xp.arange(3))",
        "xp.amax(x)", "xp.amin(x, axis=1, keepdims=True)",
        "x.reshape(2, 6, order='C')", "xp.reshape(x.T, -1, order='C')", "np.reshape(x, (6, 2))",
        "xp.clip(x, a_min=0, a_max=1)", "xp.clip(x, 0, a_max=1)", "xp.clip(x, a_min=None, a_max=1)",
        "xp.swapaxes(s, axis1=0, axis2=2)",
        "xp.arange(start=2, stop=9, step=3)", "xp.arange(stop=4)", "xp.arange(4, step=2)", "xp.arange(-3, 0)",
    ],
)  # fmt: skip
def test_the_result_is_numpys(expression):
    result = spell(expression, vf, vf.asarray)
    assert isinstance(result, vf.Array)
    np.testing.assert_array_equal(result.numpy(), spell(expression, np, np.asarray), strict=True)


def test_the_builtin_round_is_lazy_but_for_one_number():
    x = vf.asarray([0.5, 1.5, 2.25])
    assert (round(x).tolist(), round(x, 1).tolist()) == ([0, 2, 2], np.float32([0.5, 1.5, 2.2]).tolist())
    assert (type(round(x[1])), round(x[1])) == (int, 2)
    assert isinstance(round(x[1], 0), vf.Array)


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("x.dot(x)", ValueError, "dot: .* inner sizes 4 and 3"),
        ("v.diagonal()", ValueError, "diagonal: .* two dimensions"),
        ("x.reshape(-1, order='K')", ValueError, "reshape: order"),
        ("xp.clip(x, 0, a_min=1)", TypeError, "clip: .* twice"),
        ("xp.arange(step=2)", TypeError, "arange: stop"),
    ],
)
def test_the_rest_is_refused_by_name(expression, error, message):
    with pytest.raises(error, match=message):
        spell(expression, vf, lambda values: lazy(*values.shape, dtype=values.dtype))
