"""Fits scikit-learn's estimators on our arrays and on NumPy's, and compares them.

SciPy must find SCIPY_ARRAY_API=1 when it is first imported, so this needs a process of its own.
"""

import warnings

import numpy as np
import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics import pairwise
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import vkfuse as vf


def scaled(scaler, x):
    result = scaler.fit_transform(x)
    return result, scaler.scale_, scaler.inverse_transform(result)


def components(x, solver):
    pca = PCA(8, svd_solver=solver)
    return pca.fit_transform(x), pca.components_, pca.explained_variance_ratio_, pca.score(x)


def ridge(x, y):
    model = Ridge(solver="svd").fit(x, y.astype(x.dtype))
    return model.coef_, model.predict(x), model.score(x, y.astype(x.dtype))


def discriminant(x, y):
    model = LinearDiscriminantAnalysis().fit(x, y)
    return model.coef_, model.predict(x), model.predict_proba(x), model.transform(x)


def mixture(x, covariance_type):
    model = GaussianMixture(
        3, covariance_type=covariance_type, init_params="random", random_state=0, reg_covar=0.1, max_iter=4, tol=0
    ).fit(x)
    return model.weights_, model.means_, model.covariances_, model.predict_proba(x), model.score(x)


def kernels(x):
    a, b = x[:200] / 16, x[200:300] / 16
    names = ["linear", "poly", "rbf", "sigmoid", "cosine", "laplacian", "chi2", "additive_chi2"]
    return pairwise.euclidean_distances(a, b), *(pairwise.pairwise_kernels(a, b, metric=name) for name in names)


CASES = {
    "StandardScaler": lambda x, y: scaled(StandardScaler(), x),
    "MinMaxScaler": lambda x, y: scaled(MinMaxScaler(), x),
    "PCA": lambda x, y: components(x, "full") + components(x, "covariance_eigh"),
    "Ridge": ridge,
    "LinearDiscriminantAnalysis": discriminant,
    "GaussianMixture": lambda x, y: mixture(x, "full") + mixture(x, "tied") + mixture(x, "diag"),
    "kernels": lambda x, y: kernels(x),
}


def compare(name, dtype, share):
    """Each result is within `share` of the largest magnitude in NumPy's."""
    x, y = load_digits(return_X_y=True)
    x = x.astype(dtype)
    expected = CASES[name](x, y)
    with sklearn.config_context(array_api_dispatch=True):
        actual = CASES[name](vf.asarray(x), vf.asarray(y))
    for number, (ours, numpys) in enumerate(zip(actual, expected, strict=True)):
        assert isinstance(ours, vf.Array) or not isinstance(numpys, np.ndarray), (name, number, type(ours))
        is_strict = dtype == "float64"  # for NumPy's float32, some kernels go through SciPy and come back widened
        bound = share * np.abs(numpys).max()
        np.testing.assert_allclose(np.asarray(ours), numpys, 0, bound, err_msg=f"{name} {number}", strict=is_strict)


def main(dtype, *names):
    warnings.simplefilter("ignore", sklearn.exceptions.ConvergenceWarning)
    warnings.filterwarnings("error", "vkfuse has no")
    for name in names:
        compare(name, dtype, {"float64": 1e-8, "float32": 1e-3}[dtype])
        print(name)
