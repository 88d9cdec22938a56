"""scikit-learn with `array_api_dispatch=True` gives NumPy's results on its digits data."""

import os
from pathlib import Path

import pytest
from support.daemons import run_python
from support.effort import pick


def fit(dtype, *names):
    script = "import sys; from support.estimators import main; main(*sys.argv[1:])"
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    assert run_python(script, environment, dtype, *names, cwd=Path(__file__).parents[2]).split() == list(names)


@pytest.mark.providers("cpu")
def test_in_float64(provider):
    scalers = "StandardScaler", "MinMaxScaler"
    fit("float64", *scalers, "PCA", "Ridge", "LinearDiscriminantAnalysis", "GaussianMixture", "kernels")


@pytest.mark.providers("vulkan")
def test_in_float32_on_a_gpu(provider):
    fit("float32", *pick(quick=["MinMaxScaler"], thorough=["MinMaxScaler", "Ridge"]))
