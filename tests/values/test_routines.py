"""Decompositions are NumPy's, on the daemon's host."""

import numpy as np
import pytest
from support.nodes import node, on
from support.oracle import assert_same, kinds, normal

import vkfuse as vf
from vkfuse._array import wrap
from vkfuse_plan import graph
from vkfuse_plan.composites import routines
from vkfuse_plan.composites.routines import ROUTINES


def sample(dtype, *shape):
    x = normal(*shape) + (1j * normal(*shape, seed=1) if np.dtype(dtype).kind == "c" else 0)
    return x.astype(dtype)


@on()
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("stack, m, n", [((), 5, 3), ((2, 3), 2, 4), ((0,), 2, 2), ((2,), 3, 0), ((), 0, 2)])
def test_every_decomposition(provider, dtype, stack, m, n):
    x = sample(dtype, *stack, m, n)
    given = {"mn": x, "nn": x.mT.conj() @ x + np.eye(n, dtype=dtype), "nr": sample(dtype, n, 2)}
    for name, routine in ROUTINES.items():
        if not given.keys() >= set(routine.operands):
            continue
        operands = [given[letters] for letters in routine.operands]
        expected = routine.compute(*operands)
        expected = expected if isinstance(expected, tuple) else (expected,)
        for actual, wanted in zip(routines.linalg(name, *map(node, operands)), expected, strict=True):
            wanted = wanted.astype(np.result_type(wanted, 1j)) if routine.is_complex else wanted
            assert_same(wrap(actual).numpy(), wanted)


def test_results_share_one_run_and_explain_says_where(provider):
    x = normal(6, 4)
    u, s, _ = map(wrap, routines.linalg("svd", graph.transpose(node(x))))
    host = vf.explain(u).groups[0]
    assert (host.kind, host.provider) == ("host", "cpu") and "svd" in host.summary
    assert provider == "cpu" or "stacks of small ones" in host.reason
    assert_same(u.numpy(), np.linalg.svd(x.T, full_matrices=False).U)
    assert "host" not in kinds(s)
    assert_same(s.numpy(), np.linalg.svd(x.T, full_matrices=False).S)


def test_failures_reach_the_reader_as_numpys(provider):
    with pytest.raises(np.linalg.LinAlgError, match="must be square"):
        routines.linalg("inv", node(normal(2, 3)))
    with pytest.raises(ValueError, match=r"shapes \(2, 2\) and \(3, 1\) do not fit"):
        routines.linalg("solve", node(normal(2, 2)), node(normal(3, 1)))
    for name, value, message in [("inv", 0, "Singular"), ("cholesky", -1, "positive"), ("svd", np.inf, "converge")]:
        result = wrap(routines.linalg(name, node(np.full((3, 3), value, np.float32)))[0]) + 1
        with pytest.raises(np.linalg.LinAlgError, match=message):
            result.numpy()
