"""Plugins implement and replace the entry points of composites by the fields of their groups."""

from pathlib import Path

import by_fields
import numpy as np
import pytest
from support import layers
from support.daemons import with_plugins
from support.oracle import normal, whole, wide
from support.plans import planned_kinds
from support.quantised import of_bytes, shifted

import vkfuse as vf

X, Q, G = normal(9, 4), normal(4, 2, seed=1), normal(4, 4, seed=2) + 4 * np.eye(4, dtype=np.float32)
PLAIN = {"plain": "plain_convolutions", "wrapping": "wrapping"}


def cases():
    x, q, g = vf.asarray(X), vf.asarray(Q), vf.asarray(G)
    yield "covariance", vf.cov(x[::-1], ddof=0), np.cov(X.T, ddof=0)
    scaled = (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 0.5)
    found = vf.image_normalize(x, axis=1, eps=0.5, gain=2, bias=1, gamma=3)
    yield "image_normalize", found, np.maximum(scaled * 2 + 1, 0) ** 3
    yield "power_step", vf.power_step(x, q, eps=0.5), X @ Q / np.sqrt(((X @ Q) ** 2).sum(0) + 0.5)
    yield "explained_variance", vf.explained_variance(q, g), np.diag(Q.T @ G @ Q)
    yield "host", vf.linalg.inv(g.T), np.linalg.inv(G.T)
    yield "host", vf.fft.rfft(x, 6, norm="ortho"), np.fft.rfft(X, 6, norm="ortho")
    yield "custom", vf.Operation("scale", by_fields.same_type)(x.T, factor=3.0), X.T * 3


@pytest.mark.parametrize("name", ["fields", "cpu"], ids=["implemented", "replaced"])
def test_a_plugin_computes_each_from_its_fields(start_daemon, tmp_path, name):
    start_daemon(name, further_variables=with_plugins(tmp_path, Path(__file__).parent, fields="by_fields"))
    for kind, found, expected in cases():
        (group,) = [each for each in vf.explain(found).groups if each.kind == kind]
        assert group.provider == name
        assert (f"the {kind} of plugin fields" in group.reason) == (name == "cpu")
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["plain", "cpu", "wrapping"], ids=["implemented", "replaced", "wrapped"])
def test_a_plugin_that_knows_only_plain_convolutions_gets_them_all(start_daemon, tmp_path, name):
    start_daemon(name, further_variables=with_plugins(tmp_path, Path(__file__).parent, **PLAIN))
    x, w = (whole(*shape, dtype=np.float16) // 5 for shape in ((2, 17, 3, 5), (17, 17, 1, 1)))
    found = vf.nn.conv2d(vf.nn.conv2d(x, w) + 2, w)
    assert "channels_last_convolution" in planned_kinds(found)
    groups = vf.explain(found).groups
    assert [each.kind for each in groups] == ["convolution", "elementwise", "convolution"]
    for group in groups[::2]:
        assert group.provider == name
        assert ("the convolution of plugin plain" in group.reason) == (name == "cpu")
    np.testing.assert_array_equal(found.numpy(), layers.conv2d(layers.conv2d(wide(x), wide(w)) + 2, wide(w)))


@pytest.mark.parametrize("name", ["plain", "cpu", "wrapping"], ids=["implemented", "replaced", "wrapped"])
def test_a_plugin_that_knows_only_plain_products_gets_them_all(start_daemon, tmp_path, name):
    start_daemon(name, further_variables=with_plugins(tmp_path, Path(__file__).parent, **PLAIN))
    x, packed, scales = whole(2, 32), of_bytes(5, 16), whole(5, 2)
    lazy = vf.asarray(packed), vf.asarray(scales)
    found = x @ shifted(vf, *lazy).T + 1
    assert planned_kinds(found) == ["fused_matmul"]
    unpacking, product = vf.explain(found).groups
    assert (unpacking.kind, product.kind, product.provider) == ("elementwise", "matmul_epilogue", name)
    assert ("the matmul_epilogue of plugin plain" in product.reason) == (name == "cpu")
    np.testing.assert_array_equal(found.numpy(), x @ shifted(np, packed, scales).T + 1)
