"""How many kernels layers become. The programs of the GPU providers are built here, but not run."""

import numpy as np
import pytest
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse import nn
from vkfuse_providers.gpu.codegen.program import Machine, Program
from vkfuse_providers.gpu.compiling.compiler import Compiler, find_glslang
from vkfuse_providers.gpu.device.cores import Cores
from vkfuse_providers.gpu.device.features import THREADS, Limits
from vkfuse_providers.gpu.kernels.groups import emit

E, R, M, W, C = "elementwise", "reduction", "matmul_epilogue", "rowwise", "convolution"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    compiler = Compiler(find_glslang(), frozenset(), tmp_path_factory.mktemp("kernels"))
    limits = Limits(1 << 31, 32, 65535, 48 << 10, 1 << 25)
    yield Machine(compiler, limits, frozenset({"float_controls"}), True, Cores(), THREADS)
    compiler.close()


def scope():
    arrays = {"x": lazy(8, 512, 768), "w": lazy(768, 768), "b": lazy(768), "q": lazy(8, 12, 512, 64)}
    arrays |= {"images": lazy(32, 64, 28, 28), "filters": lazy(64, 64, 3, 3), "c": [lazy(64) for _ in range(4)]}
    return {"vf": vf, "lazy": lazy, "np": np, **vars(nn), **arrays}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        *((f"{name}(linear(x, w, b))", [M]) for name in ("relu", "sigmoid", "tanh", "gelu", "silu")),
        ("gelu(linear(x, w, b), 'tanh') + x", [M]),
        ("dropout(relu(linear(x, w, b)), 0.1)", [M]),
        ("gelu(layer_norm(linear(x, w, b), 768, b, b))", [M, W]),
        ("layer_norm(x + gelu(x), 768, b, b)", [W]),
        ("(h := x + gelu(x)), layer_norm(h, 768, b, b)", [W]),
        ("softmax(x, -1)", [W]),
        ("log_softmax(x * 2, 1)", [W]),
        ("silu(group_norm(images, 32, *c[:2]))", [W]),
        ("(e := vf.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)", [W]),
        ("x / vf.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * b", [W]),
        ("(x - x.mean(-1, keepdims=True)) / vf.sqrt(x.var(-1, keepdims=True) + 1e-5) * b + b", [W]),
        ("relu(batch_norm(conv2d(images, filters, padding=1), *c) + images)", [C]),
        ("relu(batch_norm(conv2d(images, lazy(64, 1, 3, 3), c[0], groups=64), *c))", [C]),
        ("max_pool2d(images, 3, 2, 1)", [E]),
        ("avg_pool2d(relu(images), 2)", [E]),
        ("adaptive_avg_pool2d(images, 1)", [R]),
        ("interpolate(images, scale_factor=2)", [E]),
        ("scaled_dot_product_attention(q, q, q)", ["attention"]),
        ("scaled_dot_product_attention(q, q, q, is_causal=True)", [E, "attention"]),
        ("vf.grad(lambda x: (softmax(x, -1) * b).sum())(x)", [W]),
        ("vf.grad(lambda x: (layer_norm(x, 768, b, b) * b).sum())(x)", [W]),
    ],
)
def test_each_group_is_one_kernel(machine, expression, expected):
    calls = plan_of(*eval(f"[{expression}]", scope())).calls
    assert [call.group.kind for call in calls] == expected
    for call in calls:
        program = Program.for_group(machine, call.group)
        emit(program, call.group, range(program.input_count, program.array_count))
        assert len(program.dispatches) - sum(len(each.dispatches) for each in program.marked) == 1


def test_a_loss_and_its_gradient_read_the_logits_once():
    results = vf.value_and_grad(nn.cross_entropy)(lazy(4096, 10), lazy(4096, dtype=np.int64))
    assert [call.group.kind for call in plan_of(*results).calls] == [R, "check", W, R]


def test_a_row_past_one_workgroup_takes_a_pass_for_each_step():
    assert [call.group.kind for call in plan_of(nn.softmax(lazy(4, 50000), 1)).calls] == [R, R, E]
