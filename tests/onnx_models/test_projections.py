"""Products of one input by several weights run as one."""

import numpy as np
import pytest
from small_models import assert_matches_runtime, model_of, normal

import vkfuse as vf

WEIGHTS = {"a": normal(8, 72), "b": normal(8, 96), "c": normal(8, 72, seed=1), "u": normal(72), "v": normal(96)}
HEADS = "q = Reshape(p, heads)  s = Reshape(r, heads)  y = Concat<axis = 1>(q, s)"


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(
    ("nodes", "products"),
    [
        ("p = MatMul(x, a)  r = MatMul(x, b)", 1),
        ("m = MatMul(x, a)  n = MatMul(x, b)  p = Add(m, u)  r = Add(v, n)", 1),
        ("m = MatMul(x, a)  n = MatMul(x, c)  p = Add(m, u)  r = Add(n, u)", 1),
        ("m = MatMul(x, a)  p = Add(m, u)  r = MatMul(x, b)", 2),
        ("m = MatMul(x, a)  p = Relu(m)  r = MatMul(x, b)", 2),
        ("m = MatMul(x, a)  p = Add(m, m)  r = MatMul(x, b)", 2),
        ("z = Neg(x)  p = MatMul(z, a)  r = MatMul(x, b)", 2),
    ],
)
def test_which_products_merge(provider, nodes, products):
    text = f"layer (float[rows, 8] x) => (float[rows, count, 4] y) {{ {nodes}  {HEADS} }}"
    feeds = [{"x": normal(rows, 8)} for rows in (3, 5, 1)]
    session = assert_matches_runtime(model_of(text, heads=np.array([0, -1, 4]), **WEIGHTS), feeds)
    assert [group.kind for group in vf.explain(session(**feeds[0])["y"]).groups].count("matmul_epilogue") == products
