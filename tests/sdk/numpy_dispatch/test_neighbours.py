"""xarray, einops and joblib on our arrays, which stay in the daemon."""

# ruff: noqa: E501

import gc
import os
import re
import time

import einops
import joblib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from joblib.externals import loky
from support.daemons import run_python, wait_until
from support.numpy_code import assert_alike

import vkfuse as vf
import vkfuse.numpy as vnp

pytestmark = pytest.mark.filterwarnings("error::vkfuse.FallbackWarning")

VALUES = np.random.default_rng(0).standard_normal((12, 4, 6))
COORDINATES = {"t": pd.date_range("2020-01-01", periods=12, freq="20D"), "y": [0, 1, 3, 4.5], "x": np.arange(6) * 10}

XARRAY = """
a.rolling(t=3).mean() | a.rolling(t=3, center=True, min_periods=1).std() | a.rolling(x=2, y=2).sum() | a.rolling(x=3).median()
a.rolling(x=3).construct('w') | a.cumulative('x').max() | a.differentiate('x') | a.differentiate('y', edge_order=2) | a.differentiate('t', datetime_unit='D') | a.integrate('y')
a.loc['2020-01-21'] | a.sel(y=1.2, method='nearest') | a.isel(x=[0, 2], y=[3, 1]) | a.isel(x=xr.DataArray([0, 1]), y=xr.DataArray([1, 2])) | a.idxmax('x')
a[{'x': [0, 3], 'y': [1, 2]}] = 7; a.loc[{'x': 10}] = 0; a += 1; a | np.sin(a).T - a.mean('t') | a[:-1] - a[1:] | (a > 0).mean() | a.median('t') | a.quantile([0.1, 0.5], 't')
a.groupby('t.month') - a.groupby('t.month').mean() | a.resample(t='2MS').mean() | a.coarsen(t=3).max() | a.weighted(np.cos(a.y)).mean('y') | xr.corr(a, a**2, 't')
a.where(a.x > 10, drop=True) | a.fillna(0).dot(a.fillna(1), dim='x') | a.dropna('t') | a.shift(t=1).diff('x') | a.stack(z=('x', 'y')).unstack() | a.reindex(x=[0, 5]) | xr.concat([a, a], 'n')
"""
EINOPS = """
rearrange(x, 'b h (w c) -> (b c) w h', c=2) | rearrange([x, x + 1], 'n b h w -> h (n b w)') | rearrange(x, 'b ... -> b 1 (...)') | repeat(x[0], 'h w -> (h 2) w c', c=3)
reduce(x, 'b (h 2) (w 3) -> b h w', 'max') | x - reduce(x, 'b h w -> b () ()', 'mean') | reduce(x > 0, 'b h w -> w', 'any') | reduce(x, 'b h w -> h', np.sum)
einsum(x, x, 'b i k, b j k -> b i j') | pack([x, x[:, 0], x[:, 0, 0]], 'b *') | unpack(x, [[], [3]], 'b * w') | parse_shape(x, 'b _ w')
"""


@pytest.fixture(scope="module", autouse=True)
def daemon(start_module_daemon):
    yield start_module_daemon("cpu")
    loky.get_reusable_executor().shutdown(kill_workers=True)  # its workers would go on pointing at this daemon


def cases(text):
    return re.split(r" \| |\n", text.strip())


@pytest.mark.parametrize("code", cases(XARRAY))
def test_xarray_gives_numpys_results(code):
    def run(xp):
        a = xr.DataArray(xp.array(VALUES), COORDINATES, ("t", "y", "x"))
        a[3, 1, 2] = np.nan
        *statements, last = code.split("; ")
        exec("\n".join(statements), scope := {"a": a, "np": np, "xr": xr})
        return eval(last, scope)

    ours, numpys = run(vf), run(np)
    assert isinstance(ours.data, vf.Array)
    assert ours.dtype == numpys.dtype
    xr.testing.assert_allclose(ours.as_numpy(), numpys, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("xp", [vf, vnp])
def test_xarray_keeps_a_mean_lazy_and_takes_a_lazy_index(xp):
    a = xr.DataArray(xp.array(VALUES), COORDINATES, ("t", "y", "x"))
    assert a[0, 0].idxmax().item() == 10 * VALUES[0, 0].argmax()
    assert_alike(a.mean().data, VALUES.mean())
    assert_alike(a.isel(x=xp.arange(3).argmax()).data, VALUES[..., 2])


@pytest.mark.parametrize("code", cases(EINOPS))
def test_einops_stays_lazy(code):
    x, before = vf.asarray(VALUES), vf.stats()["plans_run"]
    ours = eval(code, vars(einops) | {"x": x, "np": np})
    assert vf.stats()["plans_run"] == before
    assert_alike(ours, eval(code, vars(einops) | {"x": VALUES, "np": np}))


def test_einops_under_jit_and_grad():
    def pooled(x):
        return einops.reduce(x, "b (h 2) w -> w b h", "sum")

    jitted = vf.jit(pooled)
    for n in (12, 5, 7, 12):
        assert_alike(jitted(vf.asarray(VALUES[:n])), pooled(VALUES[:n]))
    gradient = einops.asnumpy(vf.grad(lambda x: pooled(x * x).sum())(vf.asarray(VALUES)))
    assert_alike(gradient, 2 * VALUES, np.ndarray)


@pytest.mark.parametrize("imports", ["vkfuse, einops", "einops, vkfuse"])
def test_einops_may_be_imported_first_or_last(imports):
    code = f"import {imports}; print(einops.rearrange(vkfuse.ones((2, 3)), 'a b -> b a').shape)"
    assert run_python(code, os.environ).strip() == "(3, 2)"


def _settles_at(**figures):
    gc.collect()
    wait_until(lambda: {name: vf.stats()[name] for name in figures} == figures, f"the daemon to hold only {figures}")


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_joblib_passes_arrays_by_reference_and_keeps_none(backend):
    gc.collect()
    before = vf.stats()
    x = vnp.arange(100_000) % 3
    results = joblib.Parallel(2, backend=backend)(joblib.delayed(vnp.multiply)(x, n) for n in range(5))
    assert [(each.sum() / 99_999).item() for each in results] == list(range(5))
    after = vf.stats()
    assert all(after[name] - before[name] < 1000 for name in ("uploaded_bytes", "downloaded_bytes"))
    del x, results
    _settles_at(tickets=0, resident_bytes=before["resident_bytes"])


def test_tasks_that_joblib_gives_up_hold_no_array():
    def fail(x):
        time.sleep(0.2)  # more tasks are sent meanwhile
        raise KeyError

    gc.collect()
    before = vf.stats()["resident_bytes"]
    with pytest.raises(KeyError):
        joblib.Parallel(2, pre_dispatch="all")(joblib.delayed(fail)(vf.arange(10_000) + n) for n in range(12))
    _settles_at(tickets=0, resident_bytes=before)


def test_a_result_that_nobody_read_goes_with_its_worker():
    gc.collect()
    before = vf.stats()["resident_bytes"]
    code = "import vkfuse, joblib; joblib.externals.loky.backend.reduction.dumps(vkfuse.arange(10_000) + 1)"
    assert run_python(f"{code}; print(vkfuse.stats()['tickets'])", os.environ).strip() == "1"
    _settles_at(tickets=0, resident_bytes=before)


def test_joblibs_files_and_hashes_are_of_the_values(tmp_path):
    x = vf.arange(5) * 2
    joblib.dump(x, tmp_path / "x")
    assert [joblib.load(tmp_path / "x").tolist() for _ in range(2)] == [[0, 2, 4, 6, 8]] * 2
    assert joblib.hash(x) == joblib.hash(vf.arange(0, 10, 2)) != joblib.hash(x + 1)
    assert vf.stats()["tickets"] == 0
