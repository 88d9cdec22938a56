"""An option may be one of NumPy's scalars, as it is in a loop over an array of choices."""

import numpy as np
from support.oracle import normal

import vkfuse as vf


def test_numpys_strings_mean_what_pythons_do(start_daemon):
    start_daemon()
    x = normal(11, 3)
    for spelt in (np.str_, str):  # the two are equal, so the second meets whatever the first has left in a cache
        np.testing.assert_allclose(vf.cov(x, nan_policy=spelt("omit")).numpy(), np.cov(x.T), atol=1e-5)
        np.testing.assert_allclose(vf.fft.fft(x, norm=spelt("ortho")).numpy(), np.fft.fft(x, norm="ortho"), atol=1e-5)
