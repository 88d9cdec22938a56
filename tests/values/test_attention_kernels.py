"""Each variant of attention on the GPU. lavapipe is long in compiling each kernel, so it runs few of the shapes."""

import numpy as np
import pytest
from support import effort
from support.daemons import require_features
from support.oracle import assert_within, normal, quietly, read, wide

import vkfuse as vf
from vkfuse import nn

NEEDS = {
    "tiles": [],
    "few": [],
    "tensor": ["cooperative_matrix"],
    "tensor2": ["cooperative_matrix2"],
}


def force(start, variant, provider="vulkan"):
    """lavapipe has cooperative matrices only with subgroups of eight."""
    settings = {"further_variables": {"LP_NATIVE_VECTOR_WIDTH": "256"}, "silence_timeout_s": 240}
    start(provider, variants=f"attention={variant}", **settings)
    require_features(*NEEDS[variant])
    return variant


@pytest.fixture(scope="module", params=NEEDS)
def variant(request, start_module_daemon):
    return force(start_module_daemon, request.param)


def is_lavish():
    return effort.is_thorough or "llvmpipe" not in vf.stats()["device"]


def dtypes_of(variant):
    if variant == "tensor2":
        return [vf.float16]
    return (
        [vf.float32, vf.float16, vf.bfloat16] if is_lavish() else [vf.float32, vf.float16][: 1 + (variant == "tensor")]
    )


def check(variant, q, k, v, mask=None, *, window=None, scale=0.25, rows=slice(None)):
    """Query i sees the keys from i + window[0] to before i + window[1]. Only `rows` are compared."""

    def masked(xp, scores, mask, queries):
        if mask is not None:
            scores = xp.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        if window is None:
            return scores
        keys = xp.arange(k.shape[-2])
        return xp.where((keys >= queries + window[0]) & (keys < queries + window[1]), scores, -np.inf)

    widened = [vf.asarray(x).astype(vf.float32) for x in (q, k, v)]
    scores = masked(vf, widened[0] @ widened[1].mT * scale, mask, vf.arange(q.shape[-2])[:, None])
    result = (nn.softmax(scores, -1) @ widened[2]).astype(q.dtype)
    assert f"attention={variant}," in vf.explain(result).groups[-1].variants
    found = read(vf.stats()["provider"], result)[..., rows, :]
    with quietly():
        own, queries = wide(q)[..., rows, :], np.arange(q.shape[-2])[rows, None]
        scores = masked(np, own @ wide(k).mT * scale, mask, queries)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        terms = np.nan_to_num(abs(own) @ abs(wide(k)).mT * scale, posinf=0).max(axis=-1, keepdims=True)
        limits = vf.finfo(q.dtype)
        share = 2e-6 + 4e-7 * terms + (q.dtype != np.float32) * float(limits.eps)
        bound = share * (np.nan_to_num(weights) @ np.nan_to_num(abs(wide(v)), posinf=0))
        assert_within(found, weights @ wide(v), bound + float(limits.smallest_normal) * float(limits.eps), q.dtype)


def operands(dtype, length, count, width, columns, batch=(2,)):
    shapes = (length, width), (count, width), (count, columns)
    return [normal(*batch, *shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


def test_odd_sizes_under_a_mask(variant):
    widths = [(8, 8), (72, 40)] if variant == "tensor2" else [(7, 5), (67, 93)]
    for dtype in dtypes_of(variant):
        for width, columns in widths[: 1 + is_lavish()]:
            for length, count in (37, 70), (33, 3), (61, 129):
                check(variant, *operands(dtype, length, count, width, columns), normal(length, count) > -1)


def test_hidden_blocks_are_skipped_but_their_values_count(variant):
    for dtype in dtypes_of(variant):
        q, k, v = operands(dtype, 61 if variant == "few" else 301, 777, *[64 if is_lavish() else 8] * 2)
        for window in (-999, 1), (200, 270), (700, 999):
            check(variant, q, k, v, window=window)
        v[0, 0, 1], v[0, 776, 2], v[0, 400, 3], k[1, 500] = np.inf, np.nan, -np.inf, np.nan
        check(variant, q, k, v, window=(200, 270))


def test_numbers_that_float16_does_not_hold(variant):
    for dtype in dtypes_of(variant):
        q, k, v = operands(dtype, 37, 70, 8, 8, batch=(12,))
        bias = np.zeros((12, 37, 70), np.float32)
        bias[0, 0], bias[0, 1, :64], bias[0, 2, 64:], bias[0, 3] = -np.inf, -np.inf, -np.inf, np.finfo(np.float32).min
        bias[1, 0, 3], bias[1, 1, 66], bias[1, 2, 5] = np.nan, np.nan, np.inf
        v[2, 69, 0], v[2, 1, 1], bias[2, 1, 69], q[3, 4, 0], q[4] = np.inf, np.nan, -np.inf, np.nan, q[4] * 30
        v[5], q[0, 3] = vf.finfo(dtype).max * 0.9, 0
        if dtype != vf.float16:
            v[6], v[7, :, 3], q[8], k[8] = v[6] * 1e-25, v[7, :, 3] * 1e-9, q[8] * 1e12, k[8] * 1e-12
            q[9], k[9], q[10], k[10] = q[9] * 1e-7, k[9] * 1e4, q[10] * 1e4, k[10] * 1e-4
            # Slight weights on the only values that are not zero.
            bias[11, :, 1:], v[11, 0] = -40, 0
        check(variant, q, k, v, bias)


def test_long_rows_go_in_chunks_and_their_queries_in_passes(variant):
    q, k, v = operands(dtypes_of(variant)[-1], 5 if variant == "few" else 4500, 33001, 8, 8, batch=())
    check(variant, q, k, abs(v), window=(24500, 24600), rows=slice(None, None, 101))


def test_long_and_wide(variant):
    count, width = (70001, 128) if is_lavish() else (8301, 8)
    for dtype in dtypes_of(variant)[0 if is_lavish() else -1 :]:
        check(variant, *operands(dtype, 3, count, width, width))
    if variant in ("tiles", "few") and is_lavish():
        check(variant, *operands(np.float32, 9, 70, 301, 523))


@pytest.mark.parametrize("name", ["tensor", "tensor2"])
def test_kompute_reaches_tensor_cores_too(start_daemon, name):
    check(force(start_daemon, name, "kompute"), *operands(np.float16, 37, 70, 8, 8))
