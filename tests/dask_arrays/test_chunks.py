"""dask.array on our arrays as chunks, against NumPy. One process, so that one daemon counts all transfers."""

import os
import pickle
import re

import dask
import dask.array as da
import numpy as np
import pytest
from dask.base import tokenize
from dask.sizeof import sizeof
from support.daemons import run_python
from support.oracle import assert_same, normal

import vkfuse as vf
import vkfuse.dask

pytestmark = pytest.mark.filterwarnings("error::vkfuse.FallbackWarning")

VALUES = {"x": normal(12, 10), "k": np.int32([3, 0, 5, 1, 1, 4, 2, 5, 0, 3, 3, 4])}
VALUES["n"] = np.where(normal(12, 10, seed=1) > 0.8, np.nan, VALUES["x"])
VALUES["n"][:5, 0] = np.nan  # all of one chunk's column
CHUNKS = (5, 4, 3), (6, 4)

# `da` is NumPy for the expected value, which follows `=>` where NumPy spells it otherwise.
RESIDENT = """
da.sqrt(x * x + 1) - da.exp(-abs(x)) / 2 | da.where(x > 0, x, x[0] * 2).clip(-1, 1).round(2) | (k % 3 == 1) & (k > 0)
x.astype(np.float16) | x + np.arange(10, dtype=np.float32) | np.float32(2) * x - x.mean(0) | da.isclose(x, n)
da.nan_to_num(n) | da.divmod(k, 3)[1] | (x + 1j * x[::-1]).conj().imag | x.sum() | x.prod(0) | x.min(1)
x.max(axis=(0, 1), keepdims=True) | (x > 1).any(0) | (x > -2).all() | x.mean() | x.mean(1) | k.mean() | x.var()
x.var(0, ddof=1) | x.std(1, keepdims=True) | k.std() | (x + 1j * x[::-1]).var(0) | da.nansum(n, 0) | da.nanprod(n, 1)
da.nanmean(n) | da.nanmean(n, 0) | da.nanvar(n, 1) | da.nanstd(n) | da.nanmin(n, 0) | da.nanmax(n)
x.argmin(0) | x.argmax(1) | da.count_nonzero(k) | da.ptp(x, 0) | da.average(x, 0, weights=k + 1) | da.median(x, 0)
x.cumsum(0) | da.cumprod(x, 1) | da.nancumsum(n, 0) | da.nancumprod(n, 0) | da.trace(x) | x[3:9, ::-2] | x[5, 7]
x[None, ..., 2] | x[[7, 0, 3, 3]] | x[:, np.arange(10) % 3 == 0] | da.take(x, [1, 8], axis=1) | x.T
x.reshape(3, 4, 10) | x.ravel() | da.concatenate([x, x * 2], 1) | da.concatenate([np.ones((2, 10), np.float32), x])
da.stack([x, n], -1) | da.block([[x, x], [n, x]]) | da.broadcast_to(x[0], (3, 10)) | da.roll(x, 5, 0) | da.flip(x, 1)
da.tile(x, 2) | da.repeat(x, 2, 1) | da.pad(x, 2) | da.pad(x, 2, "reflect") | da.pad(x, 1, "edge")
da.diff(x, axis=0) | da.gradient(x, axis=0) | da.tril(x) | da.diagonal(x) | da.diag(x[0])
da.zeros_like(x) + da.full_like(x, 3) | x @ x.T | x @ np.ones((10, 3), np.float32) | da.dot(x, x[0])
da.tensordot(x, x, ((0,), (0,))) | da.einsum("ij,kj->ik", x, x) | da.outer(x[0], x[1]) | da.vdot(x, x)
da.linalg.norm(x, axis=0) | da.cov(x, rowvar=False) | da.corrcoef(x) | da.histogram(x, bins=4, range=(-2, 2))[0]
da.isin(k, [1, 4]) | da.searchsorted(da.cumsum(k), k)
x.rechunk((7, 3)) => x | x.map_blocks(vf.sin) => np.sin(x) | x.topk(2, 0) => -np.sort(-x, 0)[:2]
x.argtopk(2, 0) => np.argsort(-x, 0)[:2] | x.vindex[[1, 7], [2, 9]] => x[[1, 7], [2, 9]]
x.map_overlap(lambda b: b + np.roll(b, 1, 0), 1, boundary="periodic") => x + np.roll(x, 1, 0)
x.map_overlap(lambda b: np.roll(b, 1, 1), 1, boundary=7) => np.pad(x, ((0, 0), (1, 0)), constant_values=7)[:, :-1]
x.map_overlap(lambda b: np.roll(b, 1, 0), 1, boundary="reflect") => np.concatenate([x[:1], x[:-1]])
da.moment(x, 3) => ((x - x.mean()) ** 3).mean() | da.fft.rfft(x.rechunk({1: -1})) => np.fft.rfft(x)
da.quantile(x, np.float32([0.5]), axis=0)
da.coarsen(np.mean, x.rechunk(2), {0: 2}) => x.reshape(6, 2, 10).mean(1)
da.from_array(np.arange(9), 4).to_backend("vkfuse") * x[0, :9] => np.arange(9) * x[0, :9]
"""
# Each task reads a count, a flag or the indices, or waits for a call that can fail, and reads no chunk of values.
WAITING = """
x.argmax() | da.digitize(x, np.float32([-1, 0, 1])) | da.linalg.svd(x[:, :3])[1] => np.linalg.svd(x[:, :3])[1]
da.nanargmax(n) | da.nanargmin(n, 0) | x[x > 0] | x[k > 2] | x[k] | da.bincount(k, minlength=6) | da.unique(k)
"""


def cases(text):
    return re.split(r" \| |\n", text.strip())


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    with dask.config.set(scheduler="synchronous"):
        yield start_module_daemon("cpu")


def downloaded_bytes():
    return vf.stats()["downloaded_bytes"]


def downloads_of(code):
    """Checks the result. Returns the bytes that were read while the graph was built and while it ran."""
    ours, _, numpys = code.partition(" => ")
    chunked = {name: da.from_array(vf.asarray(each), CHUNKS[: each.ndim]) for name, each in VALUES.items()}
    before = downloaded_bytes()
    lazy = eval(ours, {"da": da, "np": np, "vf": vf, **chunked})
    built = downloaded_bytes()
    result = lazy.compute()
    counts = built - before, downloaded_bytes() - built
    assert type(result) is vf.Array and result.dtype == lazy.dtype
    expected = eval(numpys or ours, {"da": np, "np": np, **VALUES})
    np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-5, atol=1e-5, strict=True)
    return counts


@pytest.mark.parametrize("code", cases(RESIDENT))
def test_nothing_goes_through_the_host(code):
    assert downloads_of(code) == (0, 0)


@pytest.mark.parametrize("code", cases(WAITING))
def test_only_what_decides_the_shape_is_read(code):
    building, running = downloads_of(code)
    assert building <= 8  # Dask asks an empty array for its count
    assert running <= 3 * VALUES["k"].nbytes < VALUES["x"].nbytes


@pytest.mark.parametrize("code", ["u / 255", "255 / u", "u / u[0]", "(u > 9) * 0.1", "(u / 7).astype('f8') + 1e9"])
def test_small_integers_give_the_dtype_that_dask_announces(code):
    pixels = np.uint8([[1, 200], [33, 7], [5, 255]])
    assert_same(eval(code, {"u": da.from_array(vf.asarray(pixels), 2)}).compute(), eval(code, {"u": pixels}))


def test_a_float32_variance_has_no_float64_group_as_large_as_a_chunk():
    for variance in (da.var, da.nanvar):
        groups = vf.explain(variance(da.from_array(vf.asarray(normal(2000, 3)), 1000), axis=0).compute()).groups
        large = [group.summary for group in groups if "1000" in group.summary]
        assert large and not any("float64" in each for each in large), groups


def test_the_backend_moves_chunks_both_ways():
    x = da.from_array(VALUES["x"], CHUNKS).to_backend("vkfuse")
    assert type(x._meta) is vf.Array and x.to_backend("vkfuse") is x
    back = x.to_backend("numpy").compute()
    assert type(back) is np.ndarray
    assert_same(back, VALUES["x"])


def test_dask_makes_our_chunks_when_it_is_asked_to():
    with dask.config.set({"array.backend": "vkfuse"}):
        for name, args in {"ones": [(5, 2)], "zeros": [()], "full": [5, 2.5], "arange": [1, 9, 2]}.items():
            lazy = getattr(da, name)(*args, chunks=2)
            result = lazy.compute()
            assert type(lazy._meta) is type(result) is vf.Array
            assert_same(result, getattr(np, name)(*args))
        assert type(da.ones_like(da.from_array(VALUES["x"])).compute()) is np.ndarray
        with pytest.raises(NotImplementedError, match="then call to_backend"):
            da.random.default_rng(0)
    for convert in (da.asarray, da.asanyarray):
        assert type(convert(VALUES["x"], like=vf.empty(0)).compute()) is vf.Array


def test_a_token_follows_the_value_and_moves_nothing():
    x = vf.asarray(VALUES["x"])
    before, token = vf.stats(), tokenize(x)
    assert tokenize(x) == tokenize(x.copy()) == token != tokenize(x + 1)
    assert tokenize(vf.empty((0, 2))) == tokenize(vf.empty((0, 2))) != tokenize(vf.empty((0, 2), vf.int8))
    assert tokenize(vf.asarray(0.0)) == tokenize(vf.asarray(0.0)) != tokenize(vf.asarray(-0.0))
    x[0][0] = 5
    assert tokenize(x) != token
    assert sizeof({"chunk": x}) > sizeof(x) == x.nbytes
    assert all(vf.stats()[name] == before[name] for name in ("uploaded_bytes", "downloaded_bytes", "plans_run"))


def test_a_pickled_array_is_copied_once_and_uploaded_when_a_plan_needs_it():
    buffers = []
    raw = pickle.dumps(vf.asarray(VALUES["x"]), 5, buffer_callback=buffers.append)
    assert [each.raw().nbytes for each in buffers] == [VALUES["x"].nbytes]
    before, x = vf.stats(), pickle.loads(raw, buffers=buffers)
    assert_same(x.reshape(-1), VALUES["x"].ravel())
    assert tokenize(x) == tokenize(pickle.loads(pickle.dumps(x)))
    assert all(vf.stats()[name] == before[name] for name in ("uploaded_bytes", "downloaded_bytes"))
    assert_same(x + x, VALUES["x"] * 2)
    assert_same(-x, -VALUES["x"])
    assert vf.stats()["uploaded_bytes"] - before["uploaded_bytes"] == x.nbytes


PASS_ON = """
import pickle, sys
arrays = pickle.loads(pickle.dumps(pickle.loads(bytes.fromhex(sys.argv[1]))))
print([each.tolist() for each in arrays], "dask" in sys.modules)
"""


def test_a_process_without_dask_or_a_daemon_passes_arrays_on(tmp_path):
    x = vf.arange(3)
    raw = pickle.dumps([x, x.sum(), x[:0]]).hex()
    assert run_python(PASS_ON, os.environ | {"VKFUSE_RUNTIME_DIR": str(tmp_path)}, raw) == "[[0, 1, 2], 3, []] False"


def test_load_maps_the_file_in_each_task(tmp_path):
    np.save(path := tmp_path / "x.npy", values := np.asfortranarray(normal(3000, 10)).astype(">f4"))
    before, x = vf.stats()["uploaded_bytes"], vkfuse.dask.load(path, (1000, 5))
    assert len(pickle.dumps(x)) < values.nbytes / 20 and vf.stats()["uploaded_bytes"] == before
    assert_same(x[:1500].compute(), values[:1500].astype(np.float32))
    np.save(path, values[:2000])
    with pytest.raises(ValueError, match=r"now holds >f4 of shape \(2000, 10\)"):
        x.compute()
    np.savez(tmp_path / "x.npz", values)
    with pytest.raises(ValueError, match="is an archive"):
        vkfuse.dask.load(tmp_path / "x.npz")
