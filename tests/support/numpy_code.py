"""Runs one piece of NumPy code on NumPy's arrays and on ours, and compares all that comes out."""

import numpy as np

import vkfuse as vf
from support.oracle import quietly

_rng = np.random.default_rng(0)
_square = _rng.standard_normal((2, 3, 3))
VALUES = {
    "x": _rng.standard_normal((3, 4)),
    "f": _rng.standard_normal((5, 4), np.float32),
    "v": np.array([0.3, -1.5, 2.0, 0.3]),
    "s": _rng.standard_normal((2, 3, 4)),
    "q": _square,
    "p": _square @ _square.mT + np.eye(3),
    "z": _rng.standard_normal((3, 3)) + 1j * _rng.standard_normal((3, 3)),
    "n": np.array([[1, np.nan, -np.inf, 0], [np.nan, np.nan, 2, 7], [3, np.inf, -0.0, 7]]),
    "i": np.array([2, 0, 1, 2]),
    "k": np.array([[3, -1, 4, 1], [-5, 9, 2, 6], [5, 3, -5, 0]], np.int32),
    "u": np.array([1, 100, 200], np.uint8),
    "b": np.array([[1, 0, 1, 1], [0, 0, 1, 0], [1, 0, 0, 1]], bool),
}


class _Scope(dict):
    """Makes each of the arrays when it is first named."""

    def __init__(self, xp, convert, np_):
        super().__init__(np=np_, xp=xp, la=np_.linalg, host=np.ones((3, 4)))
        self._convert = convert

    def __missing__(self, name):
        self[name] = self._convert(VALUES[name])
        return self[name]


def run(code, xp, np_=np):
    """The value of the last of the `;`-separated statements, and the arrays that they named, by name."""
    *statements, expression = code.split("; ")
    scope = _Scope(xp, xp.array, np_)
    exec("\n".join(statements), {}, scope)
    return eval(expression, {}, scope), {name: scope[name] for name in scope.keys() & {*VALUES, "host"}}


def expected(code):
    with quietly():
        return run(code, np)


def assert_alike(ours, numpys, kind=vf.Array):
    if isinstance(numpys, dict):
        for name in numpys:
            assert_alike(ours[name], numpys[name], np.ndarray if name == "host" else kind)
    elif isinstance(numpys, tuple | list):
        assert isinstance(ours, tuple if isinstance(numpys, tuple) else list)
        assert getattr(ours, "_fields", None) == getattr(numpys, "_fields", None)
        for one, other in zip(ours, numpys, strict=True):
            assert_alike(one, other, kind)
    elif isinstance(numpys, np.ndarray | np.generic):
        assert isinstance(ours, kind)
        assert kind is not vf.Array or ours.is_scalar or not isinstance(numpys, np.generic), "+= would change it"
        tolerance = 1e-5 if numpys.dtype.char in "fF" else 1e-12 if numpys.dtype.char in "dD" else 0
        np.testing.assert_allclose(np.asarray(ours), numpys, tolerance, tolerance, strict=True)
    else:
        assert ours == numpys
