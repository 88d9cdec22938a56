"""NVIDIA's compiler ignores [[unroll]] in a shader whose calls nest too deep, which can make it ten times as slow."""

from collections import defaultdict

import numpy as np
from support.daemons import require_features
from support.oracle import normal, read

import vkfuse as vf

DEEPEST = 7
OP_FUNCTION, OP_FUNCTION_CALL = 54, 57


def call_depth(spirv):
    words, at, callees = np.frombuffer(spirv, np.uint32).tolist(), 5, defaultdict(list)
    while at < len(words):
        length, op = divmod(words[at], 1 << 16)
        if op == OP_FUNCTION:
            calls = callees[words[at + 2]]
        elif op == OP_FUNCTION_CALL:
            calls.append(words[at + 3])
        at += length

    def below(function):
        return max((1 + below(callee) for callee in set(callees[function])), default=0)

    return max(map(below, list(callees)))


def test_common_kernels_stay_shallow(start_daemon, tmp_path):
    start_daemon("vulkan", dump_shaders=tmp_path / "shaders")
    require_features("subnormals")  # as NVIDIA's have
    x = vf.asarray(normal(40, 64))
    for result in (
        vf.sin(x) * vf.tanh(x) + vf.log1p(abs(x) ** x),
        vf.log(vf.exp(x).sum(axis=0)),
        vf.nn.softmax(x),
        vf.log(abs(vf.fft.rfft(x))),
        vf.nn.layer_norm(x, 64),
        vf.nn.gelu(x @ x.T),
    ):
        read("vulkan", result)
    depths = [call_depth(path.read_bytes()) for path in (tmp_path / "shaders").glob("*.spv")]
    assert len(depths) >= 5
    assert 3 < max(depths) <= DEEPEST
