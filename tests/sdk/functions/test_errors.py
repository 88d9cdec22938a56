"""Bad input raises at the user's line, with NumPy's type. These arrays hold no values, so nothing could raise later."""

import numpy as np
import pytest
from support.plans import lazy

import vkfuse as vf

_ARRAYS = {
    "x": ((3, 4), "float32"),
    "v": ((3,), "float32"),
    "i": ((3,), "int32"),
    "u": ((3,), "uint8"),
    "b": ((3,), "bool"),
}


def scope(xp, make):
    return {"xp": xp, **{name: make(shape, dtype) for name, (shape, dtype) in _ARRAYS.items()}}


def lazy_scope():
    return scope(vf, lambda shape, dtype: lazy(*shape, dtype=dtype))


@pytest.mark.parametrize(
    "statement",
    [
        "x + v", "xp.where(b, x, 0)", "x @ x", "x @ 2", "xp.zeros((2, 3, 4)) @ xp.zeros((3, 4, 5))", "v += x.T",
        "x.sum(axis=2)", "x.mean(axis=-3)", "x.sum(axis=(0, 0))", "x.max(axis=0.5)", "x[:0].max()",
        "xp.nanmin(x[:0], 0)", "x.reshape(5)", "x.reshape(-1, -1)", "x.reshape(-1, 5)", "x.reshape(2.0, 6)",
        "x.transpose(0, 0)", "x.transpose(0)", "x.swapaxes(0, 2)", "x.squeeze(0)", "v.mT", "xp.expand_dims(x, 3)",
        "xp.broadcast_to(x, (3,))", "xp.diag(x[None])", "xp.diag(x, 0.5)", "xp.moveaxis(x, (0, 1), 0)", "xp.flip(x, 2)",
        "x[3]", "x[0, -5]", "x[0, 0, 0]", "x[..., ...]", "x[0.5]", "x['a']", "x[::0]", "x[0.5:]", "x[0] = v",
        "x[9] = 0", "u[0] = 300", "xp.broadcast_to(v, (2, 3))[0] = 1", "xp.diag(x)[0] = 1", "x & x", "~x", "-b",
        "b - b", "x << 1", "x + 'a'", "x + None", "u + 300", "u * -1", "i += 0.5", "i /= 2", "i ** -1",
        "x.astype('float33')", "x.round(0.5)", "xp.zeros(-1)", "xp.zeros(2.5)", "xp.eye(-1)", "xp.eye(2, k=0.5)",
        "xp.arange(0, 5, 0)", "xp.asarray([[1], [2, 3]])", "xp.asarray([300], dtype='uint8')", "xp.full((2, 2), v)",
        "bool(x)", "float(x)", "x.item()", "len(x.sum())", "iter(x[0, 0, ...])", "range(v)", "hash(x)",
    ],
)  # fmt: skip
def test_the_error_is_numpys(statement):
    with pytest.raises((ValueError, TypeError, IndexError, ArithmeticError)) as numpys:
        exec(statement, scope(np, np.ones))
    public = next(kind for kind in numpys.type.__mro__ if kind.__module__ in ("builtins", "numpy.exceptions"))
    with pytest.raises(public):
        exec(statement, lazy_scope())


@pytest.mark.parametrize(
    ("statement", "kind", "message"),
    [
        ("x @ x", ValueError, r"matmul: \(3, 4\) @ \(3, 4\): inner sizes 4 and 3"),
        ("x + v", ValueError, r"add: .* \(3, 4\) \(3,\)"),
        ("xp.asarray(['a'])", TypeError, "not supported"),
        ("xp.asarray([None])", TypeError, "not supported"),
        ("xp.eval([1.0])", TypeError, "takes vkfuse arrays"),
        ("xp.cov(x[None])", ValueError, "observations"),
        ("xp.cov(x, weights=x[0])", ValueError, "each of 3 rows"),
        ("xp.cov(x, nan_policy='drop')", ValueError, "nan_policy"),
        ("xp.cov(x * 1j)", TypeError, "real"),
        ("xp.image_normalize(v)", np.exceptions.AxisError, "image_normalize"),
        ("xp.image_normalize(x, gain=v)", ValueError, "gain must be a number"),
        ("xp.image_normalize(x, eps=None)", TypeError, "not supported"),
        ("xp.power_step(x, x)", ValueError, "power_step"),
        ("xp.explained_variance(x, x)", ValueError, "explained_variance"),
        ("x.var(ddof=1, correction=1)", ValueError, "only one"),
        ("x.numpy(out=v)", ValueError, "out must be"),
    ],
)
def test_the_message_names_the_rule(statement, kind, message):
    with pytest.raises(kind, match=message):
        exec(statement, lazy_scope())
