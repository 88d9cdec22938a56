"""Libraries that know only NumPy: what reads our arrays gets NumPy's answer, and no write to one vanishes."""

import importlib
import io

import numpy as np
import pytest

import vkfuse as vf

pytestmark = [
    pytest.mark.usefixtures("provider"),
    pytest.mark.providers("cpu"),
    pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning", "ignore::FutureWarning"),
]

MODULES = {
    "np": "numpy", "pd": "pandas", "xr": "xarray", "Image": "PIL.Image", "ndi": "scipy.ndimage",
    **{name: f"scipy.{name}" for name in ("fft", "interpolate", "linalg", "signal", "sparse", "spatial", "stats")},
    **{name: f"sklearn.{name}" for name in ("cluster", "decomposition", "impute", "linear_model", "metrics")},
    **{name: f"sklearn.{name}" for name in ("neighbors", "preprocessing", "svm", "tree")},
    **{name: f"skimage.{name}" for name in ("color", "draw", "exposure", "feature", "filters", "measure")},
    **{name: f"skimage.{name}" for name in ("morphology", "restoration", "segmentation", "transform", "util")},
}  # fmt: skip
_rng = np.random.default_rng(0)
ARRAYS = {
    "x": _rng.random((12, 12)),
    "out": np.zeros((12, 12)),
    "rgb": _rng.random((12, 12, 3)),
    "grey": _rng.integers(0, 256, (12, 12), np.uint8),
    "mask": _rng.random((12, 12)) > 0.4,
    "labels": _rng.integers(0, 3, (12, 12), np.int32),
    "v": _rng.random(12),
    "y": np.arange(12) % 2,
}

READS = """
morphology.erosion(x); morphology.dilation(grey); morphology.opening(x); morphology.closing(x)
morphology.white_tophat(x); morphology.black_tophat(grey); morphology.binary_erosion(mask)
morphology.remove_small_objects(mask, max_size=3); morphology.remove_small_holes(mask, max_size=3)
morphology.flood_fill(labels, (0, 0), 7); morphology.local_maxima(x); morphology.convex_hull_image(mask)
filters.gaussian(x); filters.sobel(x); filters.median(grey); filters.threshold_otsu(x); filters.unsharp_mask(x)
filters.laplace(x); filters.threshold_local(x); filters.rank.mean(grey, np.ones((3, 3))); filters.gabor(x, 0.3)
transform.resize(x, (6, 6)); transform.rescale(x, 2); transform.rotate(x, 30); transform.swirl(x)
transform.integral_image(x); transform.radon(x, circle=False)
color.rgb2gray(rgb); color.rgb2hsv(rgb); color.rgb2lab(rgb); color.gray2rgb(x); color.label2rgb(labels)
exposure.equalize_hist(x); exposure.rescale_intensity(x); exposure.adjust_gamma(x, 2); exposure.histogram(grey)[0]
feature.canny(x); feature.corner_harris(x); feature.peak_local_max(x); feature.graycomatrix(labels, [1], [0], 3)
measure.label(mask); measure.moments(x)
restoration.denoise_tv_chambolle(x); segmentation.clear_border(labels)
segmentation.find_boundaries(labels); segmentation.slic(rgb, 4); util.img_as_ubyte(x)
util.invert(grey); util.random_noise(x, rng=0)
ndi.gaussian_filter(x, 1); ndi.median_filter(x, 3); ndi.label(mask)[0]; ndi.zoom(x, 2); ndi.binary_dilation(mask)
ndi.distance_transform_edt(mask); ndi.convolve(x, x[:3, :3]); ndi.center_of_mass(x); ndi.binary_fill_holes(mask)
fft.dct(x); interpolate.CubicSpline(np.arange(12), v)(0.5); linalg.solve(x, v); linalg.expm(x); linalg.lu(x)
signal.convolve2d(x, x); signal.lfilter([1, 1], [2], v); signal.find_peaks(v)[0]; signal.savgol_filter(v, 5, 2)
sparse.csr_array(np.eye(12)) @ v; spatial.distance.cdist(x, x); spatial.KDTree(x).query(x)[1]; stats.zscore(v)
cluster.KMeans(2, random_state=0).fit_predict(x); decomposition.PCA(2).fit_transform(x); svm.SVC().fit(x, y).predict(x)
linear_model.LinearRegression().fit(x[:, :3], v).coef_; linear_model.Lasso(0.01).fit(x, v).coef_
linear_model.LogisticRegression().fit(x, y).coef_; tree.DecisionTreeClassifier(random_state=0).fit(x, y).predict(x)
neighbors.KNeighborsClassifier(3).fit(x, y).predict(x); metrics.roc_auc_score(y, v); metrics.confusion_matrix(y, y)
preprocessing.StandardScaler().fit_transform(x); preprocessing.normalize(x); impute.SimpleImputer().fit_transform(x)
pd.DataFrame(x).describe(); pd.Series(v).rolling(3).mean(); pd.DataFrame({'v': v, 'y': y}).groupby('y').sum()
pd.Series(v).sort_values(); pd.cut(v, 3, labels=False); pd.DataFrame(x).assign(v=v); pd.Series(v, y).loc[1]
xr.DataArray(x).mean('dim_0').values; (xr.DataArray(x) * 2).values; xr.DataArray(x).isel(dim_0=[1, 2]).values
Image.fromarray(np.asarray(grey)).rotate(10); Image.frombytes('L', (12, 12), bytes(grey))
Image.fromarray(grey.T); Image.fromarray(mask); Image.fromarray((rgb * 255).astype('u1')); Image.fromarray(x[::2])
spatial.transform.Rotation.from_rotvec(v[:3]).apply(x[:, :3]); signal.sosfilt(x[:1, :6] / x[0, 3], v)
sparse.csr_array((v, y, [0, 12])).max(); metrics.pairwise.chi2_kernel(x)
decomposition.NMF(12, init='custom', tol=1).fit_transform(x, W=x + 1, H=x + 2)
preprocessing.StandardScaler(copy=False).fit(x).transform(x, copy=True); preprocessing.scale(labels, copy=False)
np.where(mask, 'a', 'b') == 'a'; np.broadcast_arrays(v, None)[0]; np.equal(v, None)
"""

WRITES = """
np.asarray(x)[0] = 5; np.asarray(x).sort(); np.asarray(x).T.fill(1); np.asanyarray(x)[0] += 1
np.ascontiguousarray(x)[0] = 5; np.negative(x, out=np.asarray(x)); np.from_dlpack(x)[0] = 5
a = np.asarray(x)@@a.flags.writeable = True@@a[0] = 5; np.ma.asarray(x)[0] = 5
np.random.default_rng(0).random(out=out); np.random.default_rng(0).permuted(x, axis=0, out=x)
np.nditer(x, op_flags=['readwrite'])[0][...] = 5; memoryview(np.asarray(v))[0] = 5.0; io.BytesIO(b'12').readinto(grey)
ndi.gaussian_filter(x, 1, output=out); ndi.median_filter(x, 3, output=x); ndi.shift(x, 1, output=out)
ndi.sobel(x, output=out); ndi.grey_erosion(x, 3, output=out); ndi.label(mask, output=labels)
ndi.binary_dilation(labels, output=mask); ndi.binary_fill_holes(mask, None, mask)
ndi.distance_transform_edt(mask, distances=out); ndi.fourier_gaussian(x, 1, output=out); ndi.laplace(x, out)
morphology.erosion(x, out=out); morphology.opening(x, out=out); morphology.white_tophat(x, out=x)
morphology.binary_dilation(labels, out=mask); morphology.isotropic_erosion(labels, 1, out=mask)
morphology.remove_small_objects(mask, max_size=3, out=mask); morphology.remove_small_holes(mask, max_size=3, out=mask)
morphology.remove_objects_by_distance(labels, 2, out=labels); morphology.flood_fill(labels, (0, 0), 7, in_place=True)
segmentation.clear_border(labels, out=labels); filters.gaussian(x, out=out); filters.median(x, out=out)
filters.rank.mean(grey, np.ones((3, 3)), out=out); util.map_array(y, np.arange(2), np.arange(2) + 5.0, out=v)
draw.set_color(rgb, draw.line(0, 0, 5, 5), (1, 1, 1)); util.crop(x, 1)[0] = 5; util.view_as_blocks(x, (2, 2))[0] = 5
util.view_as_windows(x, 2)[0] = 5; util.slice_along_axes(x, [(0, 2)])[0] = 5
xr.DataArray(x).values[0] = 5; xr.DataArray(x)[0] = 5; xr.DataArray(x).data[0] = 5
frame = pd.DataFrame(x, copy=False)@@frame.iloc[0] = 5; preprocessing.scale(x, copy=False)
signal.detrend(v, overwrite_data=True); xr.DataArray(x).to_numpy()[0] = 5; xr.DataArray(x).as_numpy()[0] = 5
"""
IN_PLACE_TRANSFORMS = """
preprocessing.StandardScaler(copy=False).fit_transform(x); preprocessing.minmax_scale(x, copy=False)
preprocessing.StandardScaler().fit(x).transform(x, copy=False); impute.SimpleImputer(copy=False).fit_transform(x)
preprocessing.normalize(x, copy=False); preprocessing.MinMaxScaler(copy=False).fit_transform(x)
preprocessing.binarize(x, threshold=0.5, copy=False); preprocessing.PowerTransformer(copy=False).fit_transform(x)
"""
IN_PLACE_IF_IT_CAN = """
linalg.solve(x, v, overwrite_a=True, overwrite_b=True); fft.fft(v, overwrite_x=True); fft.dct(v, overwrite_x=True)
cluster.KMeans(2, copy_x=False, random_state=0).fit_predict(x); decomposition.PCA(2, copy=False).fit_transform(x)
"""


def _cases(text):
    return [each.strip().replace("@@", "; ") for line in text.strip().splitlines() for each in line.split(";")]


@pytest.fixture(scope="module")
def both():
    modules = {name: importlib.import_module(path) for name, path in MODULES.items()} | {"io": io}
    return lambda: [modules | {name: make(each) for name, each in ARRAYS.items()} for make in (np.array, vf.asarray)]


def _assert_alike(ours, numpys):
    assert np.shape(ours) == np.shape(numpys)
    np.testing.assert_allclose(np.asarray(ours, complex), np.asarray(numpys, complex), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("code", _cases(READS))
def test_a_call_that_only_reads_gives_numpys_answer(both, code):
    numpys, ours = both()
    _assert_alike(eval(code, ours), eval(code, numpys))
    assert all(np.array_equal(ours[name].numpy(), values) for name, values in ARRAYS.items())


@pytest.mark.parametrize("code", _cases(WRITES))
def test_a_write_arrives_or_raises(both, code):
    numpys, ours = both()
    exec(code, numpys)
    assert not all(np.array_equal(numpys[name], values) for name, values in ARRAYS.items())
    try:
        exec(code, ours)
    except (ValueError, TypeError, AttributeError, RuntimeError):
        return
    for name in ARRAYS:
        _assert_alike(ours[name], numpys[name])


@pytest.mark.parametrize("code", _cases(IN_PLACE_TRANSFORMS))
def test_scikit_learn_does_not_transform_a_copy_in_place_of_the_array(both, code):
    with pytest.raises(ValueError, match=r"copy=False cannot write .* x\[...\] = result"):
        eval(code, both()[1])


@pytest.mark.parametrize("code", _cases(IN_PLACE_IF_IT_CAN))
def test_leave_to_overwrite_gives_the_right_result(both, code):
    numpys, ours = both()
    _assert_alike(eval(code, ours), eval(code, numpys))


def test_a_write_that_we_cannot_make_is_refused_and_harms_nothing():
    with pytest.raises(ValueError, match="copy=False"):
        vf.nan_to_num(np.array([np.nan]), copy=False)
    x = vf.ones(4)
    with pytest.raises(ValueError, match="read-only"):
        np.lib.stride_tricks.sliding_window_view(x, 2, writeable=True)[:] = 5
    assert x.tolist() == [1, 1, 1, 1]


def test_numpys_view_is_read_only_and_its_copies_are_not():
    x = vf.ones((4, 4))
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 5
    for copy in (np.array(x), x.numpy(), np.asarray(x, np.float64), np.asarray(x).copy()):
        copy[0] = 5
        assert copy.sum() == 32
    assert x.sum() == 16
