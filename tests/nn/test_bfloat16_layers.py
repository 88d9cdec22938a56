"""Every layer in bfloat16 gives float32's value and gradients, rounded."""

import numpy as np
import pytest
from support.layer_cases import ALL, Case

import vkfuse as vf


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("text", ALL)
def test_values_and_gradients(provider, text):
    case = Case(text)

    def results(dtype):
        def convert(values):
            return vf.asarray(values, vf.bfloat16).astype(dtype) if values.dtype.kind == "f" else vf.asarray(values)

        def loss(variables):
            y = case.run(vf.nn, variables, convert)
            return (y.astype(vf.float32) * (vf.arange(y.size, dtype=vf.float32).reshape(y.shape) % 7 - 2)).sum(), y

        gradients, y = vf.grad(loss, has_aux=True)(list(map(convert, case.variables)))
        return [y, *gradients]

    for narrow, wide in zip(results(vf.bfloat16), results(vf.float32), strict=True):
        assert narrow.dtype == vf.bfloat16
        found, wanted = narrow.numpy().astype(np.float32), wide.numpy()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2.0**-6 * np.abs(wanted).max(initial=0) + 1e-6)
