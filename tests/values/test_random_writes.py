"""Random programs that write, share and fork give NumPy's answers. `--examples-times N` runs N times as many."""

import random

import pytest
from support.effort import pick
from support.stateful import check_a_program

import vkfuse as vf

_LINES = 30


@pytest.mark.one_gpu
@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
def test_every_holder_sees_what_it_would_in_numpy(provider, request, dtype, is_large):
    """A GPU compiles a kernel for most lines, so it gets few programs."""
    count = (10 if provider == "cpu" else pick(quick=1, thorough=3)) * request.config.getoption("--examples-times")
    before = vf.stats()["writes_in_place"]
    for number in range(count):
        check_a_program(random.Random(f"{provider} {dtype} {is_large} {number}"), dtype, _LINES, is_large=is_large)
    assert vf.stats()["writes_in_place"] > before
