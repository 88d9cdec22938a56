"""Differentiable expressions, and their derivatives by finite differences of NumPy in float64.

A case is Python's source. NumPy's functions hand our arrays to vkfuse, so one text serves both.
"""

import re
from types import SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import vkfuse as vf
from support.oracle import assert_within

_rng = np.random.default_rng(0)


def _drawn(*shape, low=-1.0, high=1.0):
    """Evenly spread, so that no two are tied within a difference's step, and exact in float32."""
    count = int(np.prod(shape))
    places = (_rng.permutation(count) + _rng.uniform(0.2, 0.8, count)) / count
    return (low + (high - low) * places).astype(np.float32).astype(np.float64).reshape(shape)


VARIABLES = {
    "x": _drawn(3, 4),
    "y": _drawn(3, 4),
    "p": _drawn(3, 4, low=0.5, high=2),
    "v": _drawn(4),
    "w": _drawn(3, low=1, high=2),
    "line": _drawn(11),
    "s": _drawn(low=0.6, high=0.9),
    "t": _drawn(2, 3, 4),
    "a": _drawn(3, 3) + 2 * np.eye(3),
    "stack": _drawn(2, 3, 3) + 2 * np.eye(3),
    "rows": _drawn(7, 3),
    "counts": _drawn(7, low=1, high=3),
}
HOLES = np.zeros((7, 3))
HOLES[[1, 4, 4], [0, 1, 2]] = np.nan


def _cov(x, ddof=1, weights=None, nan_policy="propagate"):
    weights, found = np.ones(len(x)) if weights is None else weights, np.empty((x.shape[1],) * 2)
    for i, j in np.ndindex(found.shape):
        kept = ~np.isnan(x if nan_policy == "omit" else x[:, [i, j]]).any(1)
        pair, counts = x[kept][:, [i, j]], weights[kept]
        found[i, j] = counts @ (pair - counts @ pair / counts.sum()).prod(1) / (counts.sum() - ddof)
    return found


def _image_normalize(x, axis=(-2, -1), eps=1e-6, gain=1, bias=0, gamma=None):
    y = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps) * gain + bias
    return y if gamma is None else np.maximum(y, 0) ** gamma


_ON_HOST = SimpleNamespace(
    asarray=np.asarray,
    erf=scipy.special.erf,
    topk=lambda x, k, axis=-1: (-np.sort(-x, axis).take(range(k), axis),),
    cov=_cov,
    image_normalize=_image_normalize,
    power_step=lambda a, b, eps=0: a @ b / np.sqrt(((a @ b) ** 2).sum(0) + eps),
    explained_variance=lambda q, g: np.diag(q.T @ g @ q),
)
_Z = "z = x + 1j * y; "
_HOLOMORPHIC = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
_REDUCERS = "sum prod mean var std min max nansum nanmean nanvar nanstd nanmin nanmax median"

ELEMENTWISE = [
    *(f"np.{name}(x)" for name in ["negative", "abs", "sign", "square", "sin", "cos", "tan", "asin", "acos", "atan"]),
    *(f"np.{name}(x)" for name in ["sinh", "cosh", "tanh", "asinh"]),
    *(f"np.{name}(x)" for name in ["atanh", "exp", "exp2", "expm1", "log1p", "conj", "deg2rad", "nan_to_num"]),
    *(f"np.{name}(3 * x) * x" for name in ["floor", "ceil", "rint", "trunc"]),
    *(f"np.{name}(p)" for name in ["sqrt", "reciprocal", "log", "log2", "log10"]),
    *(f"np.{name}(x, v)" for name in ["add", "subtract", "multiply", "hypot", "atan2", "logaddexp", "copysign"]),
    *(f"np.{name}(x, v)" for name in ["minimum", "maximum", "fmin", "fmax", "nextafter"]),
    "np.acosh(p + 1)", "vf.erf(x)", "x / p", "s / p", "5 * x % p", "5 * x // p * x", "p ** x", "2.0 ** x", "x ** 2",
    "x ** 3", "x ** 4", "x ** 1", "x ** 0 * x", "p ** -1.5", "x * x", "x * x * x - x", "w[:, None] * v + t",
    "np.where(x > 0, x * y, v)", "np.clip(x, -0.5, 0.4)", "np.clip(x, v - 0.5, s - 0.3)", "np.tril(x)",
    "(3 * x).astype(np.int32).astype(x.dtype) * x", "np.select([x > 0.5, y > 0], [x, y], s)",
]  # fmt: skip
VIEWS = [
    "x.T", "x.reshape(2, 6)", "x.T.reshape(2, 6)", "t.transpose(2, 0, 1)", "x[1]", "x[1, 2]", "x[:, 1]", "x[::-1]",
    "t[::-1, 1:, ::-2]", "line[9:1:-3]", "np.broadcast_to(v, (2, 3, 4))", "np.broadcast_to(x[::-1, 1:2], (2, 3, 5))",
    "np.diagonal(x, 1)", "np.diag(v)", "np.trace(a)", "windows(line, 4)", "windows(line[::-1], 3)[::2]",
    "windows(x, (2, 2))", "windows(line, 2)[::3]", "x[0] * x[2] + x[0]", "x[:, 0] * x[:, 3] + x[:, 1:3].sum(1)",
    "line[1:] * line[:-1]", "line[:3] * line[2:5] * line[4:7] * line[8:]", "t[:, 0] * t[:, 2] * t[1, :2]",
    "x[:2, :2] * x[1:, 2:]", "np.stack(list(t))", "np.concatenate([x, y, x], 1)", "np.stack([line[0]] * 30)",
    "np.tile(v, (2, 2))", "np.repeat(x, 2, 1)", "np.roll(x, 1, 1)", "np.rot90(x)", "np.pad(x, 1, constant_values=s)",
    "np.pad(x, 2, 'reflect')", "np.diff(x)", "np.gradient(line)", "np.convolve(line, v)", "np.linspace(s, v, 3)",
    "np.interp(x, [-1, 0.1, 2], x[0, :3])", "np.polyval(v, x)", "np.add.reduceat(line, [0, 3])", "np.cbrt(x)",
    "np.nanmedian(x, 0)", "np.histogram([0, 5, 1], 2, (0, 1), weights=line[:3])[0]", "np.logaddexp2(x, x[0])",
    "x[:0].sum() + np.concatenate([x[:0], y])",
]  # fmt: skip
WRITES = [
    "c = x.copy(); c[1] = v; c",
    "c = x.copy(); c[::-1, 1:3] *= y[:, :2]; c",
    "c = x.copy(); row = c.T[2]; row += w; row *= row; c",
    "c = x.copy(); row = c[0]; c *= y; row",
    "c = x.copy(); c[...] = s; c * x",
    "c = x.copy(); c[x > 0] = s; c",
    "c = x.copy(); c[x > 0] = y[x > 0] * 2; c",
    "c = line.copy(); c[[3, 1, 3, 7]] = v; c",
    "c = x.copy(); c[[2, 0], 1:] = y[:2, 1:]; c",
    "c = x.copy(); c[np.eye(3, 4, dtype=bool)] = w; c",
    "c = line.copy(); np.add.at(c, [3, 1, 3, 7], v); c",
    "c = x.copy(); row = c[np.argmax(w)]; row *= v; c",
    "c = x.copy(); np.multiply(c, y, out=c, where=y > 0); c",
    "np.bincount(vf.asarray([0, 2, 0, 1]), v)",
]
LOOKUPS = [
    "x[[2, 0, 2]]", "x.T[[-1, 1], [0, 2]]", "x[:, vf.asarray([3, 3, 0])]", "x[y > 0]",
    "line[[0, 5]] * line[[5, 1]] * line[:2]",
    "np.take_along_axis(x, np.argsort(y, 0), 0)", "np.sort(x)", "np.sort(t, 1)", "np.sort(x, None)[::-1]",
    "vf.topk(x, 2, 0)[0]", "np.quantile(line, [0.25, 0.93])", "np.unique(line)",
]  # fmt: skip
REDUCTIONS = [
    *(f"np.{name}(t, (0, 2))" for name in _REDUCERS.split()),
    *(f"np.{name}(rows + HOLES, 0, keepdims=True)" for name in _REDUCERS.split() if name.startswith("nan")),
    "x.sum()", "x.mean(1)", "x.var(0, ddof=1)", "np.nanvar(rows + HOLES, ddof=2)", "t.prod(1)", "x.max()",
    "(x - np.eye(3, 4) * X).prod(1)", "(v - [1, 1, 0, 0] * V).prod()", "np.average(x, 0, w)", "x.sum(where=y > 0)",
    "np.cumsum(t, 1)", "np.cumprod(t, 1)", "np.cumprod(line + 1)", "np.cumprod(v - [0, 1, 1, 0] * V)",
    "np.maximum.accumulate(line)", "np.minimum.accumulate(t, 1)", "np.linalg.norm(x)", "np.linalg.norm(x, 3, 1)",
    "np.linalg.norm(v, 0.5)", "np.linalg.norm(x, 1)", "np.linalg.norm(v, np.inf)",
]  # fmt: skip
PRODUCTS = [
    "x @ y.T", "x.T @ x", "x @ v", "w @ x", "v @ v", "t @ x.T", "a @ t", "stack @ t", "stack[:, None] @ t",
    "t.mT @ stack.mT", "np.broadcast_to(v, (3, 4)) @ y.T", "np.tanh(x @ y.T + w)", "np.einsum('bij,kj,i->bk', t, x, w)",
    "np.broadcast_to(a, (2, 3, 3)) @ np.broadcast_to(x, (2, 3, 4))", "s.prod() * s.max() + s.var()",
    "np.outer(v, w)", "np.kron(a, x)", "np.cross(a, w)", "np.linalg.matrix_power(a / 2, 3)", "np.corrcoef(x)",
]  # fmt: skip
ENTRY_POINTS = [
    "vf.cov(rows)", "vf.cov(rows, ddof=0, weights=counts)", "vf.cov(rows + HOLES, nan_policy='omit')",
    "vf.cov(rows + HOLES, weights=counts, nan_policy='omit')", "vf.cov(rows + HOLES, nan_policy='pairwise')",
    "vf.cov(rows + HOLES, ddof=2, weights=counts, nan_policy='pairwise')", "vf.image_normalize(t)",
    "vf.image_normalize(t, axis=(0, 2), eps=s, gain=v[0], bias=v[1])", "vf.image_normalize(x, gamma=1)",
    "vf.image_normalize(t, eps=w[0], gain=w[1], bias=v[2], gamma=s)", "vf.image_normalize(x, bias=0.2, gamma=1.8)",
    "vf.power_step(a, x)", "vf.power_step(a, a, eps=s)", "vf.power_step(x, v)", "vf.explained_variance(x, a)",
    "d = t - t.mean(2, keepdims=True); d / np.sqrt((d * d).mean(2, keepdims=True) + s)",
    "d = rows - rows.mean(0); d.T @ d / 6",
]  # fmt: skip
ROUTINES = [
    "la.inv(stack)", "la.det(stack) / 9", "la.slogdet(-a)[1] * la.slogdet(-a)[0]", "la.solve(stack, x)",
    "la.solve(a, w)",
    "la.solve(a, t)", "la.cholesky(stack @ stack.mT)", "la.cholesky(a @ a.T, upper=True)", "la.eigvalsh(a + a.T)",
    "e, q = la.eigh(stack + stack.mT); q * q * e[:, None]", "la.qr(rows).Q", "la.qr(rows, 'r')",
    "q, r = la.qr(t); r + q[..., :1]", "la.qr(a, 'complete').Q", "la.svdvals(t)", "la.svd(rows).S",
    "u, e, vh = la.svd(rows, False); u * u + e * vh[0] ** 2", "u, e, vh = la.svd(t, False); vh * vh + u[..., :1] ** 2",
    "sla.solve_triangular(stack, x, lower=True)", "sla.solve_triangular(a, w, 'T', unit_diagonal=True)",
    "sla.lu_factor(stack[:, ::-1])[0]", "sla.lu_solve(sla.lu_factor(a[::-1]), x)", "sla.cho_solve((a, False), w)",
    "la.svd(a).U ** 2", "la.pinv(t)", "la.pinv(rows)", "la.pinv(np.outer(v, w))", "la.norm(x, 'nuc')",
]  # fmt: skip
COMPLEX = [
    *(f"{_Z}np.{name}(z)" for name in (*_HOLOMORPHIC.split(), "abs", "sign", "conj", "angle", "cumprod", "var")),
    _Z + "z * z.conj()[::-1] / (z + 2)", _Z + "z ** z * z ** 3", _Z + "z @ z.T.conj()", _Z + "z.imag *= v; z",
    _Z + "la.inv(a + z[:, 1:])", _Z + "la.det(z[:, 1:])", _Z + "sign, size = la.slogdet(z[:, 1:]); sign + size",
    _Z + "la.pinv(z)", _Z + "np.fft.fft(z, 6)", _Z + "np.fft.ifft(z, 2, 0, 'ortho')", "np.fft.rfft(line)",
    "np.fft.rfft2(x, (4, 3))", _Z + "np.fft.irfft(z)", _Z + "np.fft.irfft(z, 5, norm='forward')",
    _Z + "np.fft.irfft(z, 10)", _Z + "np.fft.irfft(z, 6, 0)",
]  # fmt: skip
# Their first derivative rests on vectors that have none.
ONCE_ONLY = ["(la.eigvals(a) ** 3).sum() / 9", "(la.eig(a)[0] ** 2).sum() / 9", _Z + "la.svdvals(z)"]
REAL = [*ELEMENTWISE, *VIEWS, *WRITES, *LOOKUPS, *REDUCTIONS, *PRODUCTS, *ENTRY_POINTS]


class Case:
    """The loss weighs a curved function of each element, so that no second derivative is zero by linearity."""

    def __init__(self, source, variables=VARIABLES):
        *statements, last = source.split("; ")
        self._code = compile("\n".join([*statements, f"result = {last}"]), source, "exec")
        self.values = {name: value for name, value in variables.items() if re.search(rf"(?<![.\w']){name}\b", source)}
        self.direction = {name: np.cos(5 * value + 1) for name, value in self.values.items()}

    def result(self, values):
        first = next(iter(values.values()))
        names = {"np": np, "la": np.linalg, "windows": sliding_window_view, "X": VARIABLES["x"], "V": VARIABLES["v"]}
        names |= {"vf": vf if isinstance(first, vf.Array) else _ON_HOST, "HOLES": HOLES.astype(first.dtype), **values}
        names["sla"] = vf.linalg if isinstance(first, vf.Array) else scipy.linalg
        exec(self._code, names)
        return names["result"]

    def loss(self, values):
        y = self.result(values)
        y = y.real + y.imag / 2 if y.dtype.kind == "c" else y
        return (np.sin(y) * np.cos(np.arange(y.size) + 0.5).reshape(y.shape).astype(y.dtype)).sum()

    def _differences(self, function, step):
        found = {name: np.empty_like(value) for name, value in self.values.items()}
        for name, value in self.values.items():
            for index in np.ndindex(value.shape):
                moved = np.zeros_like(value)
                moved[index] = step
                above, below = (function(self.values | {name: value + sign * moved}) for sign in (1, -1))
                found[name][index] = (above - below) / (2 * step)
        return found

    def expected_gradient(self):
        return self._differences(self.loss, 1e-6)

    def expected_curvature(self, step=3e-5):
        """The Hessian times `direction`."""

        def slope(values):
            moved = ({name: values[name] + sign * step * d for name, d in self.direction.items()} for sign in (1, -1))
            return np.subtract(*map(self.loss, moved)) / (2 * step)

        return self._differences(slope, step)

    def arrays(self, dtype):
        return {name: vf.asarray(value, dtype) for name, value in self.values.items()}

    def slope(self, values):
        """Along `direction`, with the gradient beside it."""
        gradient = vf.grad(self.loss)(values)
        return sum((each * self.direction[name].astype(each.dtype)).sum() for name, each in gradient.items()), gradient


def assert_close(actual, expected, share, dtype=np.float64):
    """Within `share` of the largest element, or of one."""
    assert list(actual) == list(expected)
    scale = max(1, *(np.abs(each).max() for each in expected.values()))
    for name, each in expected.items():
        assert np.isfinite(each).all()
        assert_within(actual[name], each, share * scale, dtype)
