"""The same plan and inputs give the same bits."""

import pytest
from support.oracle import normal, read

import vkfuse as vf


@pytest.mark.parametrize(
    "expression",
    [
        "x.sum()", "x.var(axis=0)", "x.T @ x", "vf.cov(x)", "vf.image_normalize(x)", "vf.power_step(x, x[:9].T)",
        "vf.explained_variance(x[:9], x[9:18])",
    ],
)  # fmt: skip
def test_the_same_bits_whatever_the_memory_held_before(provider, expression):
    results = set()
    for garbage in (0, vf.nan):
        vf.eval(vf.full(1 << 20, float(garbage)))
        results.add(read(provider, eval(expression, {"vf": vf, "x": vf.asarray(normal(40_001, 9))})).tobytes())
    assert len(results) == 1
