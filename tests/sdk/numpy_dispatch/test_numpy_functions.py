"""NumPy's functions, ufuncs and methods on our arrays: NumPy's results, lazily or with one warning."""

# ruff: noqa: E501

import collections
import pickle
import re
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing.overrides import get_overridable_numpy_array_functions
from support.numpy_code import VALUES, assert_alike, expected, run

import vkfuse as vf
import vkfuse.numpy as vnp
from vkfuse._core.trees import leaves_of
from vkfuse._numpy import functions, host

pytestmark = pytest.mark.filterwarnings("error::vkfuse.FallbackWarning")

LAZY = """
np.sum(x, 0) | np.sum(a=k, axis=(0, 1), dtype=np.float32, keepdims=True) | np.sum(x, where=b, initial=2) | b.sum(1)
np.prod(k, 1) | x.prod(0, None, None, True) | np.prod(x, where=b[0], initial=2) | np.nanprod(n, 0) | np.nansum(n, 1)
np.mean(k) | x.mean(1, where=b) | np.nanmean(n, axis=0) | np.std(x, 1, None, None, 1) | x.var(ddof=2) | np.var(z, 0)
np.std(x, correction=1) | np.nanstd(n[:, 0], ddof=1) | np.nanvar(n, 1) | np.nanmin(n, 0) | np.nanmax(n, 1)
np.min(x, 0, initial=-0.5) | np.max(k, where=b, initial=-9) | np.amin(x[:0], 0, initial=1) | np.amax(n, 1) | np.ptp(k, 0)
np.argmax(n, 1) | np.argmin(k) | s.argmax(keepdims=True) | np.any(b, 0) | np.all(k, 1, where=b) | np.count_nonzero(k, 0)
np.cumsum(k) | b.cumsum(1) | np.cumprod(x, 0) | np.cumulative_sum(u, include_initial=True) | np.cumulative_prod(k, axis=1)
np.average(x, 0, [0.1, 0.2, 0.7])
np.median(x) | np.median(n, 1) | np.median(s, (0, 2), keepdims=True) | np.median(k, 0, overwrite_input=False)
np.quantile(x, 0.3) | np.quantile(s, [0, 0.5, 1], axis=1) | np.percentile(f, 90, 0, keepdims=True) | np.percentile(k, 25)
np.cov(x) | np.cov(x, rowvar=False) | np.cov(v) | np.cov(v, i, bias=True) | np.cov(x.T, v, False, ddof=2)
np.cov(x, fweights=[1, 2, 0, 3]) | np.cov(f, dtype=np.float32) | np.cov(f) | np.corrcoef(f, dtype=np.float32) | np.cov(k) | np.corrcoef(x, rowvar=False) | np.corrcoef(v, i)
np.clip(x, 0, 1) | np.clip(k, None, 2) | np.clip(x, min=v) | x.clip(max=0) | np.round(x, 1) | np.around(k, -1)
np.where(b, x, 0) | np.real(z) | np.imag(z) | np.imag(k) | np.angle(z, deg=True) | z.conj() | b.conj() | divmod(k, 4)
np.nan_to_num(n) | np.nan_to_num(n + 1j, nan=5, posinf=6) | np.isposinf(n) | np.isneginf(n) | np.isclose(n, n + 1e-9)
np.isclose(n, 7, equal_nan=True) | np.isclose(k, x, 0.5, 2) | np.copy(x) | np.astype(x, np.float32) | x.astype(int)
np.zeros_like(k) | np.ones_like(x, np.int8) | np.full_like(x, 0.1, shape=(2,)) | np.empty_like(x, order='C').shape
np.linspace(v[1], v[2], 5) | np.linspace(v, 0.1, 3, False) | np.linspace(v[1], v[2], 1) | np.linspace(v[1], 9, 4, dtype=int)
np.tril(s, 1) | np.triu(v) | np.triu(k, -1) | np.meshgrid(v, u, i) | np.meshgrid(v, u, indexing='ij', sparse=True)
np.reshape(x, (2, 6), order='F') | x.T.reshape(-1, order='A') | np.ravel(s.T, 'K') | s.flatten('F') | np.ravel(x[:0])
np.transpose(s, (1, 2, 0)) | np.swapaxes(s, 0, 2) | np.moveaxis(s, [0, 1], [-1, 0]) | np.matrix_transpose(s)
np.expand_dims(x, (0, 3)) | np.squeeze(s[:1]) | np.flip(s, 1) | np.fliplr(x) | np.flipud(x) | np.rot90(s, 3, (1, 2))
np.rot90(x) | np.atleast_1d(v[0]) | np.atleast_2d(v, x) | np.atleast_3d(v, x, v[0]) | np.broadcast_to(v, (2, 4))
np.broadcast_arrays(v, x) | np.diag(v, 1) | np.diagonal(s, -1, 2, 1) | s.diagonal(1) | np.trace(k) | s.trace(1, 1, 2)
np.unstack(s, axis=1) | np.split(x, 2, 1) | np.split(v, [1, 9]) | np.array_split(f, 3)
np.concatenate([x, k]) | np.concatenate((x, host, x[:, :0]), 1) | np.concatenate([x, [0.1]], axis=None) | np.concatenate(s)
np.concatenate([u, u], dtype=np.int32) | np.stack([v, i], -1) | np.hstack([v, 0.1]) | np.hstack([x, k]) | np.vstack([x, v])
np.dstack([x, x]) | np.column_stack([v, x.T]) | np.append(v, [0.1]) | np.append(x, x, axis=1) | np.resize(v, (3, 3))
np.roll(x, 5) | np.roll(s, (1, -2), (0, 2)) | np.roll(x, 1, (1, 1)) | np.tile(x, 2) | np.tile(v, (2, 0, 1))
np.repeat(x, 2) | x.repeat([1, 0, 2], 0) | np.repeat(v[0], 3) | np.diff(k, 2) | np.diff(b, axis=0) | np.diff(v, prepend=0.1)
np.pad(x, 1) | np.pad(k, ((0, 1), (2, 0)), constant_values=((1, 2), (3, 4))) | np.pad(x, (5, 2), 'edge')
np.pad(x, 7, 'reflect') | np.pad(x, 7, mode='symmetric') | np.pad(v, (9, 0), 'wrap') | np.pad(v[:1], 2, 'reflect')
x.take([[0, -1]], 1) | np.take(v, [9, -9], mode='clip') | np.take(x, 1, 0)
np.take_along_axis(x, np.argsort(x), 1) | np.take_along_axis(x, np.array([[0], [3], [-1]]), axis=1) | x.flat[2:9:3]
np.sort(n) | np.sort(k, None) | np.sort(z, axis=0, kind='stable') | np.argsort(k, 0, stable=True) | x.argsort()
np.partition(v, 1)[1] | v[np.argpartition(v, [0, -1])[-1]] | np.searchsorted(np.sort(v), x) | np.sort(i).searchsorted(2, 'right')
np.searchsorted(u, 300) | np.searchsorted(v, 0.3, sorter=np.argsort(v)) | np.isin(k, i) | np.isin(n, [np.nan, 7], invert=True)
np.isin(k.astype(np.int64) + 2**62, np.uint64([2**62 + 3, 2**63])) | np.isin(x, [])
np.dot(x, v) | np.dot(x.T, s) | np.dot(s, v) | np.inner(x, s) | np.inner(v, 2) | np.outer(x, u) | np.vdot(z, z.T)
np.kron(x, v) | np.tensordot(s, x) | np.tensordot(s, k, ([2, 1], [1, 0])) | np.tensordot(v, v, 0) | np.cross(q, q[0, :, :1].T)
np.einsum('ij,kj', x, k) | np.einsum('bii->b', q) | np.einsum('...j,j->...', s, v) | np.einsum('ij,ij->i', b, b)
np.einsum('bij,bjk,kl->li', q, p, x, optimize=True) | np.einsum(x, [0, 1], v, [1], [0]) | np.einsum('ij,ij', x[:1], k)
np.einsum('i,j->ji', u, u) | np.einsum('a...,a...', s, q[:, :, :1]) | np.einsum('ij->', k) | np.einsum('Ba', x)
la.det(q) | la.slogdet(z) | la.qr(x)
la.qr(x.T, 'complete') | la.qr(s, mode='r')
la.matrix_power(q, 5) | la.matrix_power(k[:, :3], 0)
la.norm(s) | la.norm(x, axis=1) | la.norm(s, 1, (2, 0), True) | la.norm(k, -np.inf) | la.norm(v, 3)
la.vector_norm(s, axis=(0, 2), ord=0) | la.trace(q, offset=1) | la.diagonal(s)
la.outer(v, u) | la.cross(q, p, axis=-2) | la.matmul(x, v) | la.tensordot(x, x) | la.vecdot(z, z, axis=0) | la.matrix_transpose(s)
np.fft.fft(x, 6, 0) | np.fft.ifft(z, norm='ortho') | np.fft.rfft(f) | np.fft.irfft(z, 5) | np.fft.hfft(z) | np.fft.ihfft(k, norm='forward')
np.fft.fft2(s) | np.fft.ifft2(z, (2, 5)) | np.fft.rfft2(s) | np.fft.irfft2(z) | np.fft.fftn(s, (2, -1), (0, 2)) | np.fft.ifftn(s)
np.fft.rfftn(s, axes=(2, 1)) | np.fft.irfftn(z, (4, 3), (0, 1)) | np.fft.fftshift(s) | np.fft.ifftshift(x, 0)
np.gradient(x) | np.gradient(k, 0.3, axis=1) | np.gradient(s, 2, v[0], 0.1) | np.gradient(f, v[0], axis=(1, 0))
np.convolve(v, [0.1, 0.2]) | np.convolve(i, k.ravel(), 'same') | np.convolve(z[0], z[1], 'valid') | np.convolve(b[0], b[1]) | np.convolve(v, n[2])
np.correlate(z.ravel(), z[0], 'full') | np.correlate(x.ravel(), v, 'same') | np.correlate(u, u) | np.convolve(u, 2)
np.lib.stride_tricks.sliding_window_view(x.T, (2, 3)) | w = np.lib.stride_tricks.sliding_window_view(s, 2, -1); s += 1; w
np.histogram(x, 5, (-1, 1)) | np.histogram(n, [0, 1, 1, 7]) | np.histogram(u, 4, (0, 200), density=True) | np.histogram(f, [-1, 0.1, np.inf])
np.digitize(n, [0, 2, 7]) | np.digitize(f, [-0.1, 0.1], True)
np.select([b, x > 0], [k, 0.1], -1) | np.select([x < 0], [v]) | np.nancumsum(n) | np.nancumprod(n, 1) | np.nancumsum(u, dtype=float)
np.nanargmin(k, 0)
np.asarray(x, like=x) is x | np.asanyarray(k, np.float32, like=x) | np.array([x, x], like=x) | np.ascontiguousarray(x.T, like=x) | np.asfortranarray(x, like=x)
np.ones((2, 3), order='F', like=x).ravel('K') | np.empty(3, like=x).shape | np.full(2, 0.1, like=x) | np.eye(2, 3, 1, like=x) | np.identity(2, like=x) | np.tri(3, like=x)
np.arange(2, 9, 3, like=x) | np.fromfunction(lambda a, b: a / 3 + b, (2, 3), like=x)
np.sin(x) | np.arccosh(p) | np.power(x, 2) | np.hypot(x, host) | host - x | np.float32(2) * f | np.fmax(n, 1) | np.fmin(n, n[::-1])
np.fabs(k) | np.radians(k) | np.rad2deg(x) | np.left_shift(k, 2) | np.invert(b) | np.divmod(x, 0.3) | np.vecdot(x, x, axis=0)
np.add(u, u, dtype=np.int32) | np.divide(f, 3, dtype=np.float64) | np.multiply(x, 2, dtype=int, casting='unsafe')
np.add.reduce(x) | np.maximum.reduce(s, (0, 1), keepdims=True) | np.logical_or.reduce(k, None) | np.multiply.reduce(u, initial=2)
np.add.accumulate(k, 1) | np.minimum.accumulate(n) | np.logical_and.accumulate(k, 1) | np.subtract.outer(v, k)
np.shape(s), np.ndim(x), np.size(x, 1), np.result_type(f, 1j), np.iscomplexobj(z), np.can_cast(u.dtype, f.dtype)
np.shares_memory(x, x[1]), np.shares_memory(x[::2], x[1]), np.may_share_memory(x[::2], x[1]), np.shares_memory(x, x + 0)
np.exp(x, out=x) is x | np.add(v, 1, out=x[1:]); 0 | np.sqrt(k, x, where=k > 0) is x | np.sum(x, 0, out=v) is v
np.divmod(k, 2, out=(None, k)) | np.add.reduce(s, 0, out=x) | np.matmul(q[0], x, out=x) | x.cumsum(1, out=x)
np.sum(f, 0, out=v) | np.multiply.reduce(f, out=v) | np.subtract.at(x, (slice(None), [0, 0]), 0.1)
np.copyto(x, 0.1, where=b) | np.copyto(f, v) | np.fill_diagonal(x, [1, 2]) | np.fill_diagonal(f.T, 9) | x.fill(3) | k.sort(0)
np.put(x, [0, 5, 7], [1, 2]) | x.T.put(i, 9) | x.flat[::5] += 1; 0
t = k.sum(); w = t; t /= 2; t += v; t, w | t = xp.zeros((), float); w = t; t += x[0, 0]; w | t = x[0, 0, ...]; t += 1; t
t = x.sum(); w = t[None]; w += 1; np.atleast_1d(t)[0] = 0; t.reshape(1)[0] = 0; t, w, t.T | np.diff(v, 0)[0] = 9; 0
x[v.argmin()][2] = 7; 0 | w = x[i[0]]; w += 1; x[2, 0] = 5; w | w = s[i[2], 1:, i[0]]; s *= 2; w[::-1][0] = 0; w
w = s.T[i[0]][i[2]]; w[:] = 3; s[0] += 1; w | x[i[0]] += 1; x[i[1]] = x[i[0]]; x[:, i[0]] *= 2; 0 | x[i[0]] = x[i[0]][::-1]; 0
x[0], x[i[0]] = x[i[0]], x[0]; 0 | z.imag[i[2]][0] = 4; z[i[0]].real = 1; 0 | w = x[i[0], i[0]]; x += 1; w
x.flat == x[0, 0], x.flat != 0
x * [v[0], 0.1, 2, 3] | np.clip(0.1, v, 5) | np.clip([0.1], None, v) | np.logical_and(v, [1e-60]) | x.astype(int, subok=False)
xp.ascontiguousarray(x.T)[0] = 1; xp.ascontiguousarray(x[1:])[0] = 2; 0
np.nan_to_num(n, copy=False) is n | z.real[0] = 5; z.T.imag *= 2; 0 | w = z.imag; z += 1j; w | np.einsum('ii->i', z)[:] = 0; 0
np.histogram(x, 3, (-1, 1), weights=k) | np.histogram(f[:3], [-1, 0, 0.1, 5], density=True, weights=x * x) | np.histogram(f, 3, (-1, 1), weights=f) | np.histogram(z.real, 2, (0, 1), weights=z)
np.histogram(n, 7, (0, 7), weights=x) | np.histogram(np.arange(101, like=x) / 100, 100, (0, 1)) | np.histogram(k, np.arange(-5, 10)) | np.histogram_bin_edges(x, 4, (0, 1))
np.histogram2d(x[0], x[1], (2, 3), [(-1, 1), (-2, 2)], weights=v) | np.histogram2d(v, i, [-2, 0, 1, 2], density=True) | np.histogramdd(f[:, :3], 2, [(-1, 1)] * 3)
np.interp(x, [-1, 0, 0, 1], v) | np.interp(n, [0, 2, 7], [1, np.inf, np.inf], -1, 5) | np.interp(k, [3], [5.0], 0) | np.interp(0.5, np.sort(v), v) | np.interp(x, [0, 1, 2], z[0])
np.interp(k * 50, [190, -190, 350, -350], v, period=360) | np.interp(n, [0, 1, 7], [np.nan, 1, 2]) | np.interp(f, u, u)
np.gradient(x, edge_order=2) | np.gradient(f, [0, 1, 3, 7, 8], axis=0) | np.gradient(k, [0, 1, 3], [0, 2, 4, 6], edge_order=2) | np.gradient(s[:1], np.uint8(2), axis=1, edge_order=2)
np.trapezoid(x) | np.trapezoid(k, v) | np.trapezoid(f, f, axis=0) | np.trapezoid(u, dx=0.1) | np.sinc(k) | np.sinc(f) | np.unwrap(x * 9) | np.unwrap(f * 9, axis=0, period=4)
np.polyval([1, 0.1, -2], f) | np.polyval(v, x) | np.polyval(i, k) | np.polyval(v, 2) | np.polyval([], x) | np.poly1d([1, 2])(x) | np.vander(v) | np.vander(u, 5, True) | np.vander(f[0], 1)
np.convolve(np.tile(v, 19), np.arange(33.0), 'same') | np.correlate(z[0], z.ravel(), 'full') | np.correlate(v, x.ravel(), 'same') | np.correlate(np.tile(k[0], 10), np.tile(i, 9), 'full')
np.nanmedian(n, 0) | np.nanmedian(n[:2], 0, keepdims=True) | np.nanmedian(f) | np.nanmedian(k, 1) | np.nanmedian(np.where(s > 1, np.nan, s), (0, 2))
np.nanquantile(n[1], 0.3) | np.nanquantile(np.where(b, np.nan, x), [0, 0.4, 1], 0) | np.nanpercentile(x, [[10], [95]], 1, keepdims=True) | np.nanpercentile(f, 30) | np.nanquantile(n, 1, 1) | np.nanpercentile(k, 30)
np.block([[x, k], [k, host]]) | np.block([v, 0.1, 2]) | np.block([[s], [s]]) | np.rollaxis(s, 2)[0] = 5; 0 | np.rollaxis(s, 0, -1) | np.hsplit(x, 2)[1][...] = 0; 0 | np.hsplit(v, [1]) | np.vsplit(x, 3) | np.dsplit(s, 2)
np.delete(x, -1, 1) | np.delete(x, [0, 5]) | np.delete(s, slice(None, None, 2), 2) | np.insert(x, 1, 7, 1) | np.insert(x, -1, [1, 2, 3], 1) | np.insert(x, [1], [[1], [2], [3]], 1)
np.insert(k, [3, 0, 3], [0.5, 7, 8]) | np.insert(x, (1, 3), 9, 1) | np.insert(v, 4, v) | np.diagflat(q[0], -1) | np.ediff1d(k) | np.ix_(i, u)
np.putmask(x, b, 7) | np.putmask(k.T, b.T, [1, 2, 3, 4, 5]) | np.place(x[1:], b[1:], [1, 2]) | np.choose(k, [x, 0.1, v], mode='wrap') | np.piecewise(x, [x < 0, x > 1], [1, 2, 3])
np.iscomplex(z * b[:, :3]) | np.isreal(k) | np.fix(x * 3) | la.multi_dot([v, x.T, q[0], x]) | la.multi_dot([x, x.T, x, v]) | la.multi_dot([k, k.T])
np.cbrt(n) | np.cbrt(k**3) | np.cbrt(f * 1e30) | np.cbrt(u) | np.cbrt(x, out=x, where=b) is x | np.modf(n) | np.modf(f * 9) | np.fmod(k, -k[::-1]) | np.fmod(n, x) | np.fmod(x, n) | np.fmod(u, 7)
np.heaviside(n, 0.5) | np.heaviside(k, x) | np.logaddexp2(n, n[::-1]) | np.logaddexp2(f, 1) | np.float_power(k, -2) | np.float_power(f, 2)
np.subtract.reduce(x) | np.divide.reduce(x, 1, initial=2) | np.bitwise_xor.reduce(k, None) | np.bitwise_and.reduce(u) | np.logical_xor.reduce(k, 1, keepdims=True) | np.fmax.reduce(n, (0, 1))
np.hypot.reduce(x[:1]) | np.logaddexp.reduce(f, 1) | np.subtract.reduce(np.tile(i, 50)) | np.logical_and.reduce(b, initial=False) | np.subtract.accumulate(k, 1) | np.divide.accumulate(k[:2])
np.fmin.accumulate(n.ravel()) | np.logaddexp.accumulate(s, -1) | np.logical_xor.accumulate(b.ravel()[:11]) | np.bitwise_or.accumulate(u[:1]) | np.fmod.outer(i, u)
np.add.reduceat(v, [0, 2]) | np.add.reduceat(s.ravel(), [0, 23, 3, 3, 1, 18, 7]) | np.maximum.reduceat(n, [1, 0, 3], 1) | np.add.reduceat(u, [0, 1]) | np.logical_or.reduceat(k, [0, 2])
np.subtract.reduceat(x, [0, 3], axis=-1) | np.multiply.reduceat(f, [0, 3], out=x[:2]) | np.add.reduceat(b, [0], 1)
"""
# The values decide the shape or whether the call fails, or the result belongs on the host.
WAITING = """
np.average(x, 1, v) | np.average(s, (2, 0), s[:, 0].T) | np.average(k, weights=k * k) | np.take(x, i) | np.take(v, k, mode='wrap')
la.cholesky(p) | la.cholesky(z @ z.conj().T, upper=True) | la.inv(k[:, :3]) | la.solve(q, x[:, 0]) | la.solve(p, x) | la.eigh(p)
abs(la.eigh(z, 'U')[1]) | la.eigvalsh(z, 'U') | la.svd(x) | la.svd(s, False) | la.svd(z, compute_uv=False) | la.svdvals(s)
la.pinv(s) | la.pinv(x, 0.5) | la.pinv(z, rtol=None) | la.matrix_rank(x.T @ x) | la.matrix_rank(s, 1.5) | la.matrix_power(p, -2)
la.norm(z, 2) | la.norm(x, 'nuc') | la.matrix_norm(s, ord=-2, keepdims=True) | np.digitize(n, np.sort(n[0])) | np.digitize(x, np.sort(v)[::-1])
np.digitize(v, np.sort(v)[::-1], True) | np.digitize(k, v[:0]) | np.digitize(v, v[[0, 0]]) | np.unravel_index(s.argmax(), s.shape) | np.unravel_index(i, 3)
np.ravel_multi_index((i, i[:, None]), (3, 5)) | np.ravel_multi_index(np.unravel_index(s.argmax(), s.shape), s.shape) | np.add.at(v, i, 1) | np.add.at(k, (i, i), i)
np.put_along_axis(x, x.argmax(1, keepdims=True), 0, 1) | np.take(x, i[0], 0)[0] = 9; x[i[0, ...]][0] = 9; x[i[0], i][0] = 9; 0
np.nonzero(k) | np.where(b) | b.nonzero() | np.flatnonzero(n) | np.argwhere(s > 0) | np.argwhere(v[0]) | np.repeat(v, i)
np.unique(n) | np.unique(k, True, True, True) | np.unique(n, return_counts=True, equal_nan=False) | np.unique(i, axis=0)
np.unique_all(k) | np.unique_counts(n) | np.unique_inverse(b) | np.sort(np.unique_values(k)) | np.unique(x[:0])
np.histogram(x) | np.histogram(k, 7) | np.histogram(f, 3, density=True) | np.histogram(v[:1]) | np.histogram(x, np.sort(v)) | np.histogram(x, 2, (v[1], v[2]))
np.nanargmax(n, 1) | np.nanargmin(n) | np.nanargmin(f, 0, keepdims=True)
np.bincount(i) | np.bincount(i, v, minlength=6) | la.eig(q) | la.eig(p) | la.eigvals(p) | la.eigvals(z)
np.allclose(x, x + 1e-9), np.allclose(n, n), np.array_equal(n, n, equal_nan=True), np.array_equal(x, v), 9 in k
host += x; 0 | np.copyto(host, x, where=b) | np.sum(s, 0, out=host) is host | x.item(5), x.item(1, 2), k.tobytes()
[7] * i[0], i[0] * (7,), i[0] * i, v * [7] | np.shares_memory(x[i[0]], x), np.shares_memory(x[i[0]], x[i[1]]), np.shares_memory(x[i[0]][1:], x[2])
[{0: 'a', 1: 'b'}.get(each) for each in i], len(set(i)) | np.add.at(x, b, 2) | np.zeros(3, like=x) | np.array2string(k)
np.histogram(x, 3, weights=x) | np.histogram2d(x[0], f[0], 3) | np.histogramdd(x.T, (2, [-1, 0, 3], 1), density=True) | np.histogramdd(v) | np.histogramdd([i, i[::-1]], 2) | np.histogram_bin_edges(f)
np.gradient(x, np.cumsum(v * v), axis=1) | np.convolve(np.resize(x, 5000), np.resize(v, 901), 'same') | np.correlate(np.resize(k, 2100), np.resize(i, 2100), 'full') | np.correlate(np.resize(z, 5000), np.resize(z.T, 900))
np.convolve(np.concatenate([n[2], np.resize(x, 5000)]), np.resize(v, 901)) | np.convolve(np.resize(k, 17000), np.resize(i, 16500), 'valid')
x.compress([1, 0, 1], 0) | np.compress(b[0], x) | np.extract(b, x) | np.delete(v, i) | np.delete(x, b[0], 1) | np.insert(v, i, 9) | np.choose(i, x) | np.piecewise(x, [x < 0, x > 9], [np.exp, abs, lambda t: t[::-1]])
np.lexsort((v, i)) | np.lexsort(k) | np.lexsort((x, b), 0) | np.union1d(k, v) | np.intersect1d(k, i) | np.intersect1d(n, n) | np.setxor1d(k, i) | np.setxor1d(i[:0], i[:0]) | np.setdiff1d(k, i) | np.ix_(b[0], i)
np.add.reduceat(x, i, 1) | np.maximum.at(v, i, 1) | np.minimum.at(f, (i, i), v) | np.multiply.at(k, i, k[:1]) | np.add.at(i, [0, 0], 0.5) | np.negative.at(x, i) | np.divide.at(x.T, (i, 1), v)
np.logical_or.at(b, (i, 1), v > 0) | np.add.at(b, i, True) | np.maximum.at(k, i, x[0] * 5) | np.bitwise_xor.at(i, i, i) | np.maximum.at(x, b, 0) | np.maximum.at(v, i[:0], 1)
"""
THROUGH_HOST = """
np.histogram(x, 'auto') | np.digitize(x, [1, 0]) | la.lstsq(f, f[:, 0]) | np.gcd(k, 6) | np.frexp(x) | np.apply_along_axis(np.sum, 0, x)
np.pad(x, 1, 'mean') | np.pad(x, 1, 'reflect', reflect_type='odd') | np.unique(k, axis=1) | np.cov(x, aweights=v * v) | np.cov(z)
np.mean(k, dtype=int) | np.var(x, where=b) | np.quantile(x, 0.3, method='nearest') | np.average(x, returned=True) | np.sum(x, 0, out=i) is i
np.divide.reduce(np.tile(v, 17)) | np.gcd.at(k, i, 6) | np.spacing(x, out=x, where=b) is x | np.fill_diagonal(f, 0, wrap=True) | np.dot(q[0], x, x) is x
np.trim_zeros(k[2])[0] = 5; 0 | np.lib.stride_tricks.sliding_window_view(v[::-1], 2, writeable=True)
"""


def cases(text):
    return re.split(r" \| |\n", text.strip())


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    return start_module_daemon("cpu")


@pytest.mark.parametrize("code", cases(LAZY))
def test_it_stays_lazy(code):
    before = vf.stats()
    ours = run(code, vf)
    assert [vf.stats()[name] - before[name] for name in ("plans_run", "downloaded_bytes")] == [0, 0]
    assert_alike(ours, expected(code))


@pytest.mark.parametrize("code", cases(WAITING))
def test_it_waits_without_a_warning(code):
    assert_alike(run(code, vf), expected(code))


def test_vkfuse_numpy_answers_the_same_calls_with_arrays_that_follow_numpy():
    for code in cases(LAZY + WAITING.lstrip()):
        try:
            assert_alike(ours := run(code, vnp, vnp), expected(code))
            assert all(each.follows_numpy for each in leaves_of(ours) if isinstance(each, vf.Array))
        except Exception as error:
            error.add_note(code)
            raise


@pytest.mark.parametrize("code", cases(THROUGH_HOST))
def test_what_we_lack_goes_through_the_host_with_one_warning(code, monkeypatch):
    monkeypatch.setattr(host, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [run(code, vf) for _ in range(2)]
    assert [(each.category, each.filename) for each in caught] == [(vf.FallbackWarning, "<string>")]
    assert_alike(results, [expected(code)] * 2)


def test_every_function_that_has_a_counterpart_has_a_case():
    """A new name here takes over NumPy's function of that name, and so must mean the same."""
    text = (LAZY + WAITING).replace("la.", "np.linalg.")
    named = {eval(name) for name in re.findall(r"np\.(?:\w+\.)*\w+(?=\()", text)}
    overridable = get_overridable_numpy_array_functions()
    assert {functions._name(each) for each in overridable if functions.counterpart(each)} <= {
        functions._name(each) for each in named if not isinstance(each, np.ufunc) and hasattr(each, "__module__")
    }


@pytest.mark.parametrize(
    "code",
    cases("""
np.add(x, 1, out=k) | np.add(x, 1, out=v) | np.add(k, x, casting='no') | np.sum(x, 0, out=x) | x.sum(0, axis=1) | x.sum(dim=0)
np.max(x, where=b) | np.sum(x, where=k) | np.argmax(x[:0], 0) | np.argmax(x, (0, 1)) | np.cumulative_sum(x) | np.copyto(k, x)
np.concatenate([x, v]) | np.concatenate([v[0], v[0]]) | np.stack([x, x.T]) | np.concatenate([x, x], dtype=int) | np.split(x, 2)
np.repeat(v, [1, 2]) | np.repeat(v, -i) | np.tile(v, -1) | np.pad(x, -1) | np.pad(x, 0.5) | np.pad(x[:0], 1, 'edge') | np.diff(v[0])
np.take(v, [4]) | np.take_along_axis(x, i, 0) | np.sort(x, 2) | np.partition(v, 4) | np.searchsorted(x, 1) | np.quantile(x, 2)
np.einsum('ij,jk', x, x) | np.einsum('i', x) | np.einsum('ij->k', x) | np.einsum('ii', x) | np.einsum('i,i', v) | np.einsum('...i->i', x)
np.tensordot(x, x, 1) | np.vdot(v, u) | la.inv(x) | la.cholesky(v) | la.norm(s, 2) | la.norm(v, 'fro') | la.matrix_power(x, 2)
np.fft.fft(x, 0) | np.fft.rfft(z) | np.fft.fft(x, norm='half') | np.cov(x, ddof=0.5) | np.cov(x, fweights=[1, -1, 1, 1])
np.nanargmax(n * np.nan, 0) | np.nanargmin(x[:0], 0) | np.ravel_multi_index((i, -i), (3, 3)).tolist() | np.ravel_multi_index([v], 9)
np.digitize(x, np.sort(v)[[0, 3, 0]]).tolist() | np.unravel_index(i, 2)[0].tolist() | np.histogram(n) | np.histogram(x, 0) | np.gradient(x[:1]) | np.convolve(x, v) | np.select([k], [k])
np.bincount(k[0]) | np.bincount(v) | np.nonzero(v[0]) | x.T.reshape(-1, copy=False) | np.imag(x).fill(1) | np.fill_diagonal(v, 1)
np.putmask(np.broadcast_to(v, (3, 4)), b, 0) | np.broadcast_to(v, (3, 4))[i[0]].fill(0) | np.broadcast_to(v[0], 2).fill(0) | x.astype(int, casting='safe')
"""),
)
def test_the_error_is_numpys(code):
    with pytest.raises((ValueError, TypeError, IndexError)) as numpys:
        run(code, np)
    with pytest.raises(next(kind for kind in numpys.type.__mro__ if not kind.__name__.startswith(("_", "UFunc")))):
        run(code, vf)


def test_a_trial_on_empty_arrays_does_not_use_up_the_warning(monkeypatch):
    monkeypatch.setattr(host, "_warned", set())
    np.spacing(vf.empty(0))
    with pytest.warns(vf.FallbackWarning, match="spacing"):
        np.spacing(vf.ones(1))


def test_arrays_in_any_container_reach_the_host(monkeypatch):
    monkeypatch.setattr(host, "_warned", {"numpy.lexsort"})
    x = vf.asarray([2, 1])
    assert np.lexsort(collections.deque([x, x])).tolist() == [1, 0]


def test_another_librarys_arrays_get_their_turn():
    class Metres:
        def __array_function__(self, function, types, args, kwargs):
            return "metres"

    assert np.concatenate([vf.ones(2), Metres()]) == "metres"


def test_a_pickled_scalar_stays_a_scalar():
    total = other = pickle.loads(pickle.dumps(vf.ones(3).sum()))
    other += 1
    assert {total: "three"}[3] == "three"


def test_an_evaluated_row_lets_go_of_an_array_that_nothing_else_uses():
    x = vf.asarray(VALUES["x"])
    row, whole = x[x[:, 0].argmax()], weakref.ref(x.node)
    del x
    vf.eval(row)
    assert whole() is None


def test_a_live_float_is_copied_in_full():
    x = vf.zeros(2, vf.float64)
    vf.jit(lambda target, value: np.copyto(target, value))(x, 0.1)
    assert x.tolist() == [0.1, 0.1]


@pytest.mark.parametrize("dtype", [None, np.float32])
def test_a_covariance_is_one_group_in_any_dtype(dtype):
    result = np.cov(vf.asarray(VALUES["f"]), rowvar=False, dtype=dtype)
    assert [group.kind for group in vf.explain(result).groups] == ["covariance"]
    assert_alike(result, np.cov(VALUES["f"], rowvar=False, dtype=dtype))


def test_einsum_contracts_the_cheap_pair_first_as_products():
    a, v = vf.asarray(np.ones((300, 300), np.float32)), vf.asarray(np.ones(300, np.float32))
    result = vf.einsum("ij,jk,k->i", a, a, v)
    summaries = [group.summary for group in vf.explain(result).groups if group.kind == "matmul_epilogue"]
    assert len(summaries) == 2
    assert all("(300, 1)" in each or "(1, 300)" in each for each in summaries), summaries
    assert result.tolist() == [300 * 300] * 300
