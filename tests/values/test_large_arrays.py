"""Past the 128 MiB that Vulkan guarantees for a binding, which is all that lavapipe has."""

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS
from support.oracle import assert_same, read

import vkfuse as vf


@pytest.mark.providers(*GPU_PROVIDERS)
def test_an_array_of_more_than_128_mib_stays_on_the_gpu(provider):
    x = np.arange(8209 * 4099, dtype=np.int32).reshape(8209, 4099)
    assert x.nbytes > 128 << 20
    result = vf.asarray(x)[::-1] + 1
    assert np.array_equal(read(provider, result), x[::-1] + 1)
    assert_same(read(provider, result.max(axis=1)), x[::-1, -1] + 1)
