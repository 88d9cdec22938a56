"""lavapipe's memory is the machine's, as an integrated GPU's is."""

from pathlib import Path

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS, only_lavapipe, with_plugins

import vkfuse as vf

pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
MIB = 1 << 20


def fill(dtype):
    """Arrays of 20 MiB, for as long as there is room."""
    held = []
    with pytest.raises(vf.OutOfMemory):
        for number in range(40):
            x = vf.asarray(np.full(20 * MIB // np.dtype(dtype).itemsize, number, dtype))
            assert x[-1].item() == number
            held.append(x)
    return held


@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_the_device_and_the_host_share_one_default_limit(start_daemon, tmp_path, name):
    variables = only_lavapipe() | with_plugins(tmp_path, Path(__file__).parent, small="small_machine")
    start_daemon(name, further_variables=variables, disabled_features="float64")
    # The GPU has no float64, so the second round needs the memory that the first left in the device's pools.
    for dtype, place in [(np.float32, "device_bytes"), (np.float64, "host_bytes"), (np.float32, "device_bytes")]:
        held, stats = fill(dtype), vf.stats()
        assert stats["device_bytes"] + stats["host_bytes"] <= 320 * MIB and stats[place] >= 260 * MIB
        assert [x[0].item() for x in held] == list(range(len(held)))
        del held
