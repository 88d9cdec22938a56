"""NumPy's functions that are written in several of our operations: its values, with all of the work on the provider."""

import numpy as np
import pytest
from support.oracle import normal, quietly

import vkfuse as vf
import vkfuse.numpy as vnp

pytestmark = pytest.mark.filterwarnings("error::vkfuse.FallbackWarning")

X, Y = normal(2, 1237)
HOLED = np.where(Y > 1, np.float32("nan"), X)
EDGES = np.histogram_bin_edges(X, 37, (-1.1, 2.3))
AT_EDGES = np.concatenate([EDGES, np.nextafter(EDGES, -9), np.nextafter(EDGES, 9), np.float32([np.nan, np.inf, -3e38])])
PLACES = np.arange(1237, dtype=np.int32) * 7 % 23

IN_FLOAT32 = {
    "histogram": lambda np, x, y, holed: np.histogram(holed, 13, (-2, 2), weights=y)[0],
    "edges": lambda np, *_: np.histogram(np.asarray(AT_EDGES), 37, (-1.1, 2.3))[0],
    "convolve": lambda np, x, y, _: np.convolve(x, y[:41], "same"),
    "long convolve": lambda np, x, y, _: np.convolve(np.tile(x, 3), y) / 64,
    "nanmedian": lambda np, x, y, holed: np.nanmedian(holed[:1221].reshape(33, 37), 0),
    "reduceat": lambda np, x, *_: np.add.reduceat(x[:30], [0, 13, 13, 2, 29]),
    "uneven reduceat": lambda np, x, *_: np.add.reduceat(x[:40], [*range(20), 13]),
    "accumulate": lambda np, x, y, holed: np.fmax.accumulate(holed[:7]),
    "at": lambda np, x, y, _: (np.maximum.at(x, np.asarray(PLACES[:60]), y[:60]), x)[1],
    "formulas": lambda np, x, y, _: np.cbrt(x) + np.fmod(x, y) + np.logaddexp2(x, y),
}
IN_FLOAT64 = {
    "interp": lambda np, x, y, holed: np.interp(holed, np.linspace(-1, 1, 19), y[:19]),
    "histogram2d": lambda np, x, y, _: np.histogram2d(x, y, (5, 7), weights=x)[0],
    "nanquantile": lambda np, x, y, holed: np.nanquantile(holed[:1221].reshape(33, 37), [0.1, 0.75], 0),
}


@pytest.mark.parametrize("name", IN_FLOAT32 | IN_FLOAT64)
def test_it_gives_numpys_values_on_the_provider(provider, name):
    call, before = (IN_FLOAT32 | IN_FLOAT64)[name], vf.stats()
    found = call(vnp, *map(vnp.asarray, (X, Y, HOLED))).numpy()
    with quietly():
        np.testing.assert_allclose(found, call(np, X.copy(), Y, HOLED), 1e-5, 1e-5, strict=True)
    if name in IN_FLOAT32 or "float64" in before["features"]:
        assert {each for each, count in vf.stats()["groups_run"].items() if count > before["groups_run"][each]} == {
            provider
        }
