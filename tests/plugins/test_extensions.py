"""Replaced entry points and added operations, on a daemon whose plugins misbehave on demand."""

import numpy as np
import planted
import pytest
from support.oracle import assert_same, whole

import vkfuse as vf

X = whole(2, 3)
misbehave = vf.Operation("misbehave", planted.same_type)


def test_explain_shows_whose_code_runs(daemon):
    for length, note in ((6, "; the sort of plugin sorter"), (3, "; plugin sorter declined: three is too few")):
        result = vf.sort(vf.asarray(x := whole(2, length)))
        assert vf.explain(result).groups[0].reason.endswith(note)
        assert_same(result, np.sort(x))
    assert_same(vf.sort(vf.arange(4)), np.arange(4)[::-1])
    assert "the NumPy code of plugin operations" in repr(vf.explain(misbehave(X, how="well")))


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (
            lambda: misbehave(X, how="transposes"),
            r"misbehave on cpu returned float32 of shape \(3, 2\): it must return float32 of shape \(2, 3\)",
        ),
        (lambda: misbehave(X, how="widens"), r"returned float64 of shape \(2, 3\): it must return float32"),
        (lambda: misbehave(X, how="lists"), r"returned a list"),
        (lambda: misbehave(X, how="writes"), r"read-only"),
        (lambda: misbehave(X, how="exits"), r"raised SystemExit\(3\)"),
        (lambda: vf.sort(whole(2, 5)), r"steps gave a ndarray: a task writes to its outputs"),
        (
            lambda: vf.Operation("nonesuch", planted.same_type)(X),
            r"no operation 'nonesuch': install its plugin .* `vkfuse stop`",
        ),
        (
            lambda: vf.Operation("misbehave", lambda x, how: ((6,), x.dtype))(X, how=""),
            r"client expects float32 of shape \(6,\), but .* gives float32 of shape \(2, 3\)",
        ),
        (
            lambda: vf.Operation("spell", planted.same_type)(X),
            r"shape rule of the daemon's plugin operations raised TypeError",
        ),
    ],
    ids=["shape", "dtype", "no array", "in place", "exit", "no steps", "missing", "another rule", "refused"],
)
def test_a_fault_fails_only_what_depends_on_it(daemon, failing, message):
    before = vf.stats()
    bad, good = failing() + 1, misbehave(vf.asarray(X)[::-1, ::2], how="well")
    vf.eval(bad, good)
    assert_same(good, X[::-1, ::2] * 2)
    with pytest.raises((vf.Error, ValueError), match=message):
        bad.numpy()
    assert vf.stats()["pid"] == before["pid"]


def test_options_that_compare_equal_are_kept_apart(daemon):
    spell, sign, x = vf.Operation("spell", planted.spelt), vf.Operation("sign", planted.same_type), vf.ones(1)
    for options in ([1.0], [True], [100], [100.0, None, "é\n", np.float32(0.5), 2**64 - 1, float("nan")]):
        vf.eval(*(results := [spell(x, option=each) for each in options]))
        assert [each.numpy().tobytes().decode() for each in results] == [
            repr(np.array(each).item()) for each in options
        ]
    assert [sign(x, like=each).item() for each in (0.0, -0.0, 0, False)] == [1, -1, 1, 1]
    assert vf.concat([sign(x, like=0.0), sign(x, like=-0.0)]).tolist() == [1, -1]


def differentiate(rule):
    return vf.grad(lambda x: vf.Operation("f", planted.same_type, rule)(x).sum())(vf.asarray(X))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: misbehave(), TypeError, "takes from 1 to 23 arrays, not 0"),
        (lambda: misbehave(X, how=[1]), TypeError, "how is a list"),
        (lambda: misbehave(X, how=vf.ones(())), TypeError, "how is a Array"),
        (lambda: vf.jit(lambda x, how: misbehave(x, how=how))(vf.asarray(X), 0.5), TypeError, "pass what varies"),
        (lambda: misbehave(X, how=2**64), OverflowError, "64 bits"),
        (lambda: misbehave(X, how="\udc80"), ValueError, "UTF-8"),
        (lambda: vf.Operation("", planted.same_type), ValueError, "1 to 256 printable"),
        (lambda: vf.Operation("f", lambda x: x.shape)(X), vf.Error, r"f: its shape rule must return .* not \(2, 3\)"),
        (lambda: vf.Operation("f", lambda x: ((-1,), x.dtype))(X), vf.Error, "must return a shape"),
        (lambda: vf.Operation("f", lambda x: ((), x.dtype))(X[:0]), ValueError, "empty only if the result is"),
        (lambda: differentiate(None), TypeError, "f cannot be differentiated"),
        (lambda: differentiate(lambda g, *_: g[0]), vf.Error, r"shape \(3,\) for an operand of shape \(2, 3\)"),
        (lambda: differentiate(lambda g, *_: (g, g)), vf.Error, "2 values for 1 operands"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_raised_at_its_line(daemon, call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_empty_result_needs_no_daemon():
    assert_same(vf.Operation("nonesuch", planted.same_type)(X[:0]), X[:0])
