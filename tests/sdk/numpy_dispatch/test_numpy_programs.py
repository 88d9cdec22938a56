"""Programs written for NumPy, run with `vkfuse.numpy` in its place: the same values, dtypes, text and errors."""

# ruff: noqa: E501

import importlib
import itertools
import operator
import pickle
import re
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support.numpy_code import assert_alike
from support.oracle import quietly

import vkfuse as vf
import vkfuse.numpy as vnp

# Each ends in an expression, all of whose arrays have to be in the daemon.
IN_THE_DAEMON = r"""
np.zeros(3), np.ones((2, 0)), np.full((2, 2), 7), np.full(2, 0.1), np.full(2, 1.9, int), np.eye(3, k=1), np.identity(2, bool), np.tri(2, 3)
np.array([1, 2.5]), np.array([[1j]]), np.array(3), np.array(range(3)), np.array([], int), np.array([]), np.asarray([True]), np.array([0.1], ndmin=3)
np.arange(5), np.arange(5.0), np.arange(1, 2, 0.1), np.arange(9, 2, -3, dtype=np.float32), np.arange(3, dtype=np.uint8), np.arange(stop=4), np.arange(np.ones(3, int).sum())
np.linspace(0, 1, 7), np.linspace(0, 1, 4, False), np.logspace(0, 2, 3), np.geomspace(1, 8, 4), np.hanning(5), np.fft.fftfreq(5, 0.1), np.fromiter(range(3), float)
np.mgrid[0:3, 1:2:3j], np.mgrid[-1:1:5j], np.mgrid[:2, :3, :1], np.ogrid[:2, 0:1:0.5], np.indices((2, 3)), np.indices((2, 3), sparse=True), np.triu_indices(3, 1)
np.fromfunction(lambda i, j: (i * j % 3) / 7, (3, 4), dtype=np.int16), np.fromfunction(lambda i: i, (3,)), np.meshgrid([1, 2], [0.5])
a = np.arange(3, dtype=np.float32); np.r_[a, 0.1, 4], np.r_[a, [0.1]], np.r_[0:3, -1:1:3j, a], np.r_['0,2', a, a], np.r_['1,2,0', a, a], np.c_[a, a * 2], np.c_[a[None], 0, 1], np.r_[1, 2], np.r_['0,3,1', a, a]
a = np.ndarray((2, 3), np.int32); a[:] = 1; a, np.ndarray(2).shape, isinstance(a, np.ndarray), isinstance(a.sum(), np.ndarray), isinstance([], np.ndarray), type(a) == np.ndarray
s = np.ones(2).sum(); np.isscalar(s), np.isscalar(s[None]), isinstance(s, float), isinstance(s, np.floating), isinstance(s, int), isinstance(np.arange(2)[0], numbers.Integral), s.is_integer()
a = np.arange(6); b = a[::2]; a.shape = 2, -1; a[1, 1] = 9; b.shape = 3, 1; b += 1; a, b, a.T.shape
a = np.arange(6.0) * 2; a.shape = (3, 2); a += 1; b = np.ones((2, 3), order='F'); b.shape = 2, 3, 1; a, b, b.flags.f_contiguous
a = np.arange(12).reshape(3, 4); a.strides, a.T.strides, a[::2, ::-1].strides, a[:1].strides, a.flags.c_contiguous, a.T.flags['F'], a.flags.owndata, str(a.copy().flags)
a = np.arange(4); b = a[1:]; b.base is a, a.base is None, b.copy().base is None, b[1:].base is a, np.arange(4).reshape(2, 2).base
a = np.arange(6); w = np.lib.stride_tricks.as_strided(a, (4, 3), a.strides * 2); a[2] = 9; w, np.lib.stride_tricks.as_strided(a[1::2], (2, 2), (8, 16)), np.lib.stride_tricks.as_strided(a[:2], (5,))
a = np.arange(4).reshape(2, 2).copy(); a.resize(2, 3); b = np.arange(4); b.resize((2, 2)); c = np.arange(5); c.resize(2); a, b, c, b.byteswap()
a = np.array([-1, 2]); b = a.view(np.uint64); b[1] = 7; a[0] = -2; z = np.array([1 + 2j, 3j]); p = z.view(float); p[0] = 5; a, b, z, p, p.view(complex), (a > 0).view(np.uint8), a.view(np.ndarray)
u = np.arange(4, dtype=np.uint8); u / 255.0, 0.5 * u, u.mean(), u.std(), (u > 1) * 0.1, (u > 1).mean(), u[u > 0] ** 0.5, u.T.copy()[1] / 3, np.sqrt(u), u.astype(np.int16).var(), u.clip(0.5, 2), u.dot(0.5)
u = np.arange(4, dtype=np.uint8); [v / 3 for v in (u.flat[:2], copy.deepcopy(u), u.real, u.imag, u.view(np.int8), +u, divmod(u, 2)[0], u @ u, u[u.argmax()], u == None, u > 300, u.byteswap(), u[:0].any(), u.nonzero()[0] > 0, u.compress([1]), np.ndarray.flatten(u))]
f = np.ones(2, np.float32); g = f.copy(); g += [1e-8, 0.1]; f * [0.1, 0.2], (0.1, 0.2) - f, f * 0.1, f * np.float64(0.1), f.dot([0.1, 0.2]), f == [1 + 1e-9, 1], g, f * range(2)
s = np.arange(3, dtype=np.int8)[1]; s /= 3; t = (np.ones(2) > 0).sum(); t += 0.5; s, t, [each / 2 for each in np.arange(2, dtype=np.uint16)]
a = np.ones(3); b = np.zeros(3); np.add(a, 1, b); np.multiply(b, b, out=(b,)); np.negative(b, a, where=[True, False, True]); np.divmod(b, 3, None, b); a, b
np.add.outer([1, 2], [3.0]), np.add.reduce(np.ones((2, 3)), 1, None, None, True), np.maximum.accumulate([1, 3, 2]), np.sqrt([1, 4]), np.add.reduceat(np.arange(5), [0, 3])
np.add.identity, np.add.nin, np.sin.__name__, np.add.types[0], np.matmul.signature, isinstance(np.add, np.ufunc), np.abs is np.absolute, repr(np.exp), np.float32 is np.dtype('f4').type
np.matvec(np.ones((2, 2, 3)), [1, 2, 3]), np.vecmat([1j, 2], np.ones((2, 3))), np.polynomial.polynomial.polyval(np.arange(3), [1, 2, 3]), np.polynomial.chebyshev.chebval(np.ones(2, 'f4') / 3, [1, 2, 3, 4])
np.random.seed(3); np.random.rand(2, 2), np.random.randn(3), np.random.randint(0, 9, 4), np.random.choice(np.arange(5), 2, p=np.ones(5) / 5), np.random.permutation(np.arange(4.0))
r = np.random.default_rng(1); a = np.arange(6); r.shuffle(a); b = np.zeros(2); r.random(out=b); a, b, r.normal(np.arange(3), 2), r.integers(5, size=3), r.choice(9, 3, False), r.multivariate_normal(np.zeros(2), np.eye(2), 2), r.spawn(1)[0].random(2)
r = np.random.RandomState(np.arange(2)[1]); c = copy.deepcopy(r); g = copy.deepcopy(np.random.Generator(np.random.MT19937(5))); r.rand(2), c.rand(2), g.random(2), isinstance(g, np.random.Generator)
f = io.BytesIO(); np.savez(f, a=np.eye(2), b=np.arange(3)); f.seek(0); g = io.BytesIO(); np.save(g, np.ones((2, 3)).T); g.seek(0); np.load(f)['b'], np.load(g), np.loadtxt(io.StringIO('1 2\n3 4')), np.genfromtxt(io.StringIO('1,\n3,4'), delimiter=',')
repr(np.arange(3)), repr(np.zeros((40, 40), 'f4')), str(np.eye(2)), repr([np.ones(2).sum()]), f'{np.ones(3).mean():.2f}', '%d' % np.arange(3)[2], repr(np.ones((0, 2)))
a = np.arange(6).reshape(2, 3); [int(x) for x in np.nditer(a.T)], [int(x) for _, x in np.ndenumerate(a.T)], list(np.ndindex(2, 1)), np.broadcast(a, 1).shape
a = np.arange(3); [operator.imul(x, 2) for x in np.nditer(a, op_flags=['readwrite'])]; a += 1; a
np.testing.assert_allclose(np.ones(2) / 3, 1 / 3); np.testing.assert_equal({'a': np.arange(2)[1]}, {'a': 1}); np.testing.assert_array_equal(np.eye(1), [[1]], strict=False); np.allclose([1], np.ones(1))
z = np.zeros((6, 6), int); z[2, 1:4] = 1; n = sum(np.roll(z, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - z; ((n == 3) | (z & (n == 2))).astype(np.uint8)
x = np.random.default_rng(0).random((20, 2)); c = x[:3].copy(); k = np.linalg.norm(x[:, None] - c, axis=2).argmin(1); np.array([x[k == j].mean(0) for j in range(3)]), np.bincount(k)
x = np.linspace(-2, 1, 9); c = x + 1j * x[:, None]; z = c * 0; m = abs(c) < 2; z[m] = z[m] ** 2 + c[m]; z, np.angle(c), np.tile(np.eye(2), (2, 2)), np.pad(np.ones((2, 2)), 1)
t = np.arange(16) / 16; s = np.fft.rfft(np.sin(2 * np.pi * 3 * t) * np.hamming(16)); np.fft.rfftfreq(16, 1 / 16)[abs(s).argmax()], np.cov(t, t * t), np.linalg.solve(np.eye(2) * 2, np.ones(2))
a = np.arange(10); a[(3 < a) & (a < 8)] *= -1; a[a.argmax()] = 0; a, a[np.argsort(a)[-3:]], a.flat[abs(a - 2.2).argmin()], np.array([a.min(), 0.5]), np.sum([a, a], 0), np.unique(a % 3, return_counts=True)
a = np.arange(4); b = a[1:]; b.dtype = np.uint64; b[0] = 9; a[2] = 5; z = np.array([1 + 2j]); w = z[:]; z.dtype = float; z[0] = 7; a, b, z, w
f = functools.singledispatch(str); f.register(np.ndarray, len); k = np.arange(5)[3]; f(np.ones(2)), type(np.ones(1)) in {np.ndarray}, fractions.Fraction(k, 6), fractions.Fraction(k / 4)
x = np.arange(40).reshape(20, 2) % 7 - 2; i = [0, 4, 4, 3, 11, 19]; [f.reduceat(v, i) for f in (np.add, np.multiply, np.minimum, np.logical_or) for v in (x, x.astype('i1'), np.where(x == 4, np.nan, x))], np.maximum.reduceat(x.T, np.array(i), 1), np.add.reduceat(x > 0, i), np.add.reduceat(x, [0] * 30), np.add.reduceat(x, [1, 0, 19]), np.multiply.reduceat(np.array([np.inf, 2, 2j]), [0, 1])
np.zeros_like([1.5]), np.concatenate([[1], [2.5]]), np.where([True, False], 1, 0.5), np.reshape(range(4), (2, 2)), np.dot([[1, 2]], [3, 4]), np.linalg.inv([[2.0]]), np.zeros(1, device='cpu')
"""
# Some of their results are NumPy's own arrays or scalars, as the docs say.
PARTLY_ON_THE_HOST = r"""
np.sqrt(2), np.exp(1j), np.prod((2, 3)), np.ceil(2.5), np.max([1, 2]), np.float32(1) / 3, np.mean([1, 2]), np.round(2.567, 1), np.random.default_rng(0).random()
names = np.array(['a', 'b', 'c']); i = np.arange(3); names[i > 0].tolist(), names[i.argmax()] == 'c', i.astype(str).tolist(), np.char.upper(names).tolist(), np.unique(names, return_counts=True)[1]
r = np.zeros(2, [('x', float), ('n', int)]); r['x'] = np.arange(2) / 2; np.sqrt(r['x']), np.sort(r, order='x')['x'], np.array([None, 1]).shape, np.ones(2, np.longdouble).sum().item()
d = np.arange('2020-01', '2020-03', dtype='datetime64[M]'); str(d + np.arange(2)), np.diff(d).astype(int), np.uint8(np.arange(3.0)), np.isnat(d)
m = np.ma.masked_less(np.arange(4.0), 1); w = np.ma.masked_array(np.ones(2), [0, 1]); w[0] = 5; np.mean(m), str(np.sqrt(m)), str(np.ones(4) + m), str(np.add(np.ones(4), m)), m.filled(0), str(w), np.ma.add.reduce(m)
p = np.polynomial.Polynomial.fit(np.arange(4.0), np.arange(4.0) ** 2, 2); p(np.arange(2)), np.polyfit(np.arange(4), np.arange(4) ** 2, 2), np.roots([1, -3, 2]), np.emath.sqrt(np.array([-4.0]))
np.vectorize(lambda x: x if x > 1 else np.sqrt(x))(np.arange(3.0)), np.apply_along_axis(lambda r: np.sort(r) / np.sum(r), 1, np.eye(2) + 1), np.frompyfunc(abs, 1, 1)(np.arange(2)).tolist()
h = host.arange(6.0); np.reshape(h, (2, 3))[1] = 0; np.fill_diagonal(h.reshape(2, 3), 7); np.add(h, 1, out=h); np.add.at(h, [0], 1); np.hsplit(h, 2)[0][1] = 5; h, np.sum(h * np.ones(6))
a = np.ones(2, np.float32); b = a.view(np.uint32); b[0] += 1; a[1] = 2; a, b, a.view(np.uint8), np.asarray(np.matrix(np.eye(2)) * np.matrix([[1], [2]]))
h = host.ones(2); np.asarray(h, copy=False) is h, (np.arange(2) * fractions.Fraction(1, 3)).tolist(), np.empty_like(np.ones(2), [('a', int)]).shape
i = np.arange(3); d = np.datetime64('2020-01-01'); h = np.timedelta64(1, 'h'); str([d + i, i + d, h * i, i * h, i + (d + i), np.add(i, d), d + i[1], np.longdouble(2) * i, i + np.ones(3, 'g'), i * np.ones(3, object), np.where(i > 0, i, None)])
h = host.ones((2, 2)); np.einsum('ii->i', h)[:] = 0; np.meshgrid(h[0], copy=False)[0][1] = 7; h
g = pandas.Series(np.arange(4.0)).groupby([0, 0, 1, 1]); g.apply(lambda s: np.sum(s.values**2)).to_numpy()
x = np.arange(8.0).reshape(4, 2); [sklearn.neighbors.KNeighborsRegressor(k).fit(x, x[:, 0]).predict(x) for k in [np.arange(3)[2]]], sklearn.linear_model.Ridge(x.mean()).fit(x, x[:, 0]).coef_
a = scipy.sparse.linalg.LinearOperator((3, 3), lambda v: 2 * v - np.flip(np.array(v)) / 3); scipy.sparse.linalg.gmres(a, np.arange(3.0))
f = io.BytesIO(); scipy.io.wavfile.write(f, 8000, np.arange(4, dtype='i2')); f.getvalue(), np.eye(2).data.tolist()
K = type('K', (np.ndarray,), {}); k = np.arange(3).view(K); isinstance(k + 1, K), isinstance(np.ones(1), K), isinstance(k, np.ndarray), isinstance(np.sin(k), K), np.asanyarray(k) is k
scipy.sparse.random(3, 3, 0.5, random_state=np.random.default_rng(0)).toarray(), scipy.stats.norm.rvs(size=2, random_state=np.random.RandomState(0)), scipy.optimize.minimize(lambda x: np.sum(np.cos(x)), np.ones(2)).x.round(3)
x = np.arange(12.0).reshape(6, 2) ** 2; sklearn.model_selection.GridSearchCV(sklearn.linear_model.Ridge(), {'alpha': np.logspace(-1, 1, 3)}, cv=2).fit(x, x.sum(1)).best_params_, statistics.mean(x[0])
s = pandas.Series(np.arange(3.0), list('abc')); np.sqrt(s).to_dict(), s.apply(np.exp).to_dict(), np.mean(s), np.where(s > 0, 1, 0), np.asarray(s), pandas.DataFrame(np.eye(2)).apply(np.cumsum).to_dict()
"""
ERRORS = r"""
np.zeros(-1) | np.zeros(2.5) | np.ones(2, order='K') | np.array([[1], [1, 2]]) | np.arange(0, 1, 0) | np.arange() | np.sin() | np.add(np.ones(2), 1, np.ones(3))
np.add(1, 2, np.ones(1), out=np.ones(1)) | np.no_such_name | np.float | np.linalg.inv(np.zeros((2, 2))) | np.ones((2, 3)).T.shape = 6 | np.ones(3).shape = 2
a = np.ones(2); a.flags.writeable = False; a[0] = 1 | a = np.ones(2); a.setflags(write=False); a += 1 | a = np.ones(2); b = a[1:]; a.resize(5)
np.add.reduceat(np.ones(2), [2]) | np.choose(np.arange(3), [1, 2]) | np.interp(np.ones(1), [], []) | np.histogram(np.array([np.nan, 1])) | np.histogram2d(np.ones(2), np.ones(3))
np.subtract.reduce(np.ones(0)) | np.subtract.reduce(np.ones((2, 2)), None) | np.sin.reduce(np.ones(2)) | np.bitwise_or.at(np.ones(2), [0], 1) | np.maximum.at(np.ones(2), [2], 1)
np.delete(np.ones(2), 2) | np.insert(np.ones(2), 3, 0) | np.block([[np.ones(2)], np.ones(2)]) | np.nanquantile(np.ones(2), 2) | np.gradient(np.ones(2), edge_order=2) | np.testing.assert_equal(np.ones(1), 2)
"""


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("cpu")


def run(code, namespace):
    *statements, last = code.split("; ")
    scope = {"np": namespace, "host": np}
    for name in re.findall(r"\b(copy|fractions|functools|io|numbers|operator|pandas|scipy|sklearn|statistics)\.", code):
        scope[name] = importlib.import_module(name)
    exec("\n".join(statements), scope)
    return eval(last, scope)


@pytest.mark.filterwarnings("error::vkfuse.FallbackWarning")
@pytest.mark.parametrize("code", IN_THE_DAEMON.strip().splitlines())
def test_a_program_gives_numpys_results_in_the_daemon(code):
    assert_alike(run(code, vnp), run(code, np))


@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
@pytest.mark.parametrize("code", PARTLY_ON_THE_HOST.strip().splitlines())
def test_a_program_gives_numpys_results_wherever_they_are(code):
    assert_alike(run(code, vnp), run(code, np), (vf.Array, np.ndarray, np.generic))


@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
@pytest.mark.parametrize("code", re.split(r" \| |\n", ERRORS.strip()))
def test_a_mistake_raises_numpys_kind_of_error(code):
    with pytest.raises(Exception, match=r".") as numpys:
        run(f"{code}; 0", np)
    with pytest.raises(next(each for each in numpys.type.__mro__ if not each.__name__.startswith("_"))):
        run(f"{code}; 0", vnp)


def test_functions_of_numbers_do_not_reach_the_daemon():
    before = vf.stats()["uploaded_bytes"]
    found = run(PARTLY_ON_THE_HOST.strip().splitlines()[0], vnp)
    assert all(isinstance(each, np.generic | float) for each in found)
    assert vf.stats()["uploaded_bytes"] == before


def test_large_new_arrays_are_made_in_the_daemon():
    before = vf.stats()["uploaded_bytes"]
    made = run("np.ones((300, 300)), np.eye(300), np.mgrid[:300, :300], np.fromfunction(np.add, (300, 300))", vnp)
    vf.eval(*made, vnp.arange(90_000), vnp.indices((300, 300)), vnp.full((300, 300), 0.5))
    assert vf.stats()["uploaded_bytes"] - before <= 2 * 300 * 8


def test_numpys_arrays_are_computed_on_in_the_daemon():
    host = np.arange(4.0)
    assert all(
        type(each) is vf.Array for each in (vnp.sin(host), vnp.sum(host), vnp.asarray(host), vnp.outer(host, host))
    )


def test_work_on_the_host_is_warned_of(monkeypatch):
    monkeypatch.setattr("vkfuse._numpy.host._warned", set())
    for call in (vnp.spacing, vnp.roots, vnp.vectorize(abs), lambda x: x.view(int)):
        with pytest.warns(vf.FallbackWarning) as caught:
            call(vnp.ones(2))
        assert [each.filename for each in caught] == [__file__]


def test_asking_for_floating_point_errors_is_warned_of():
    with vnp.errstate(all="ignore"):
        assert np.geterr()["over"] == "ignore"
        with pytest.warns(RuntimeWarning, match="isfinite"):
            vnp.seterr(over="raise")
        assert np.geterr()["over"] == "raise"
    with pytest.warns(RuntimeWarning, match="isfinite"), vnp.errstate(all="raise"), pytest.raises(FloatingPointError):
        vnp.log(0.0)


def test_every_operator_gives_numpys_dtype():
    values = [np.ones(2, each) for each in "?bBhHiLefdF"]
    operators = [getattr(operator, name) for name in ("add", "mul", "truediv", "floordiv", "mod", "pow", "lt")]
    for function, a, b in itertools.product(
        operators, values, [*values, True, 2, 3, 0.5, 1j, [0.5], (2,), np.float32(2)]
    ):
        for step in (1, -1):
            try:
                with quietly():
                    wanted = function(*(a, b)[::step]).dtype
            except TypeError:
                continue
            ours = vnp.ones(2, a.dtype), vf.ones(2, b.dtype) if isinstance(b, np.ndarray) else b
            assert function(*ours[::step]).dtype == wanted, (function, a, b, step)


def test_vkfuses_own_arrays_still_prefer_float32():
    own, marked = vf.ones(2, vf.uint8), vnp.ones(2, vnp.uint8)
    vnp.add(marked, marked, out=own)
    assert (vnp.asarray(own) / 255).dtype == (own / marked).dtype == np.float64
    assert (own / 255).dtype == own.mean().dtype == vf.zeros(1).dtype == vf.mean(marked).dtype == np.float32
    assert vnp.asarray(marked) is marked


def test_an_array_follows_numpy_through_jit_grad_and_pickles():
    own, marked = vf.ones(2, vf.uint8) + 1, vnp.ones(2, vnp.uint8) + 1
    scaled = vf.jit(lambda x: (x / 255, x + 1))
    for x, dtype in [(own, np.float32), (marked, np.float64)] * 2:
        ratio, following = scaled(x)
        copies = pickle.loads(pickle.dumps(x)), pickle.loads(ForkingPickler.dumps(x)), pickle.loads(pickle.dumps(x[0]))
        assert {each.dtype for each in (ratio, *(each / 3 for each in (following, *copies)))} == {np.dtype(dtype)}
    gradient = vf.grad(lambda x: vnp.sum(vnp.interp(x, [0, 2], [0, 6]) * (x > 0).mean()))(vnp.ones(3))
    assert gradient.tolist() == [3, 3, 3]
    assert ((gradient > 0) / 3).dtype == np.float64


def test_jit_follows_new_sizes_through_the_namespace():
    def smooth(np, x):
        return np.convolve(x, np.ones(3) / 3, "same") + np.zeros(len(x)) + np.arange(x.size) / np.sqrt(len(x))

    jitted = vf.jit(lambda x: smooth(vnp, x))
    for n in (5, 6, 7, 9, 5):
        assert_alike(jitted(vnp.arange(n) / 2), smooth(np, np.arange(n) / 2))


def test_jit_does_not_repeat_draws_or_lose_a_new_shape():
    generator = vnp.random.default_rng(0)
    for draw in (lambda x: x + vnp.random.rand(2), lambda x: x + generator.random(2)):
        jitted = vf.jit(draw)
        try:
            assert len({tuple(jitted(vnp.zeros(2)).tolist()) for _ in range(3)}) == 3
        except vf.TracingError as error:
            assert "vf.random" in str(error)
    with pytest.raises(vf.TracingError, match="shape of an argument"):
        vf.jit(lambda x: setattr(x, "shape", (1, 2)))(vnp.ones(2))
    with pytest.raises(vf.TracingError, match="dtype of an argument"):
        vf.jit(lambda x: setattr(x, "dtype", np.uint64))(vnp.arange(2))


def test_strides_that_leave_the_memory_are_refused():
    with pytest.raises(ValueError, match="outside the array's memory"):
        vnp.lib.stride_tricks.as_strided(vnp.ones(4), (3, 3), (8, 8))


def test_strides_are_not_applied_to_a_copy_on_the_host():
    x = vnp.arange(6).reshape(2, 3)
    assert np.lib.stride_tricks.as_strided(x, (2,), x.strides[:1]).tolist() == [0, 3]
    for view in (x.T, x[0]):
        with pytest.raises(ValueError, match=r"vkfuse\.numpy"):
            np.lib.stride_tricks.as_strided(view, (2,), (24,))
    assert not eval(compile("hasattr(x, 'strides')", "/site-packages/library.py", "eval"), {"x": x})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "path",
    ["", ".linalg", ".fft", ".random", ".lib", ".lib.stride_tricks", ".lib.recfunctions", ".testing", ".ma", ".polynomial",
     ".polynomial.legendre", ".strings", ".char", ".rec", ".dtypes", ".exceptions", ".typing"],
)  # fmt: skip
def test_every_public_name_is_there(path):
    original, ours = {}, {}
    exec(f"from numpy{path} import *", original)
    exec(f"from vkfuse.numpy{path} import *", ours)
    assert ours.keys() == original.keys()
    for name in original.keys() - {"__builtins__"}:
        assert callable(ours[name]) == callable(original[name]), name
        assert getattr(ours[name], "__doc__", None) or not callable(ours[name]) or not original[name].__doc__, name


def test_functions_are_pickled_as_ours():
    for function in (vnp.zeros, vnp.sqrt, vnp.linalg.norm, vnp.random.rand, vnp.emath.sqrt, vnp.ndarray, vnp.isscalar):
        assert type(again := pickle.loads(pickle.dumps(function))) is type(function)
        assert again == function
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("vkfuse.numpy.no_such_module")
