"""Quantised weights reach their products as bytes."""

import numpy as np
import onnxruntime
import pytest
from small_models import assert_close, model_of, normal
from support.quantised import of_bytes

import vkfuse as vf
from vkfuse.onnx import InferenceSession

K, N = 96, 200
N_BITS = f"com.microsoft.MatMulNBits<K = {K}, N = {N}, block_size = 32, bits = 4>"
CASES = {
    "per tensor": (
        "w = DequantizeLinear(q, s, z)  y = MatMul(x, w)",
        {"q": of_bytes(K, N), "s": normal(1).reshape(()), "z": np.array(7, np.uint8)},
    ),
    "per row": (
        "w = DequantizeLinear<axis = 0>(q, s)  y = Gemm<transB = 1>(x, w)",
        {"q": of_bytes(N, K, dtype=np.int8), "s": normal(N)},
    ),
    "in blocks": (
        "w = DequantizeLinear<axis = 0, block_size = 32>(q, s, z)  y = MatMul(x, w)",
        {"q": of_bytes(K, N), "s": normal(3, N), "z": of_bytes(3, N)},
    ),
    "4 bits": (f"y = {N_BITS}(x, q, s)", {"q": of_bytes(N, 3, 16), "s": normal(3 * N)}),
    "4 bits with zero points": (
        f"y = {N_BITS}(x, q, s, z)",
        {"q": of_bytes(N, 3, 16), "s": normal(3 * N), "z": of_bytes(2 * N)},
    ),
    "integers": (
        "a, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(a, q, z)  y = Cast<to = 1>(p)",
        {"q": of_bytes(K, N, dtype=np.int8) // 2},  # ONNX Runtime's sums of larger ones saturate without VNNI
    ),
}


@pytest.mark.one_gpu(every=3)
@pytest.mark.parametrize("case", CASES)
def test_no_group_stores_the_weights(provider, case):
    nodes, weights = CASES[case]
    model = model_of(f"layer (float[n, {K}] x) => (float[n, {N}] y) {{ {nodes} }}", **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # or it quantises x too
    ours, theirs = InferenceSession(source := model.SerializeToString()), onnxruntime.InferenceSession(source, options)
    for rows in (1, 2):
        assert_close(ours.run(None, feed := {"x": normal(rows, K)}), theirs.run(None, feed))
    assert vf.explain(ours(**feed)["y"]).groups[-1].kind == "fused_matmul"
