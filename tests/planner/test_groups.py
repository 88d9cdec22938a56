"""How many groups a graph becomes, and of which kinds."""

import numpy as np
import pytest
from support.plans import lazy, plan_of, planned_kinds

import vkfuse as vf
from vkfuse_plan.limits import MAX_GROUP_OPERANDS

E, R, M, W = "elementwise", "reduction", "matmul_epilogue", "rowwise"


def scope():
    return {"vf": vf, "x": lazy(64, 32), "y": lazy(64, 32), "w": lazy(32, 32), "v": lazy(32), "big": lazy(4096, 512)}


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ("vf.tanh(vf.sin(x) * y + 1) / vf.sqrt(abs(y))", [E]),
        ("vf.where(x > v, x, y.astype('int32').astype('float32'))", [E]),
        ("(x + 1).T[::2] * 2", [E]),
        ("(s := vf.exp(vf.sin(x))) + s * s", [E]),
        ("(s := vf.exp(x)) + 1, s * y", [E]),
        ("x + 1, x * y", [E]),
        ("x + 1, v + 1", [E, E]),
        ("vf.sqrt(((x - y) ** 2).sum(axis=1)) + 1", [R]),
        ("x.max(axis=0) - x.min(axis=0), x.std(axis=0)", [R]),
        ("vf.nanmean(x, axis=1)", [R]),
        ("x.sum(axis=0), x.sum(axis=1)", [R, R]),
        ("x - x.max(axis=1, keepdims=True)", [W]),
        ("big - big.max(axis=0)", [R, E]),
        ("(e := vf.exp(x - x.max(axis=1, keepdims=True))) / e.sum(axis=1, keepdims=True)", [W]),
        ("(s := x.sum(axis=1, keepdims=True)) @ x[:1], x / s", [W, M]),
        ("x / (s := x.sum(axis=1, keepdims=True)) + s @ x[:1]", [R, M]),
        ("x - x.sum(axis=1)[::-1, None]", [R, E]),
        ("w - w.sum(axis=1)", [R, E]),
        ("(x - x.max(axis=1, keepdims=True)).sum(axis=0)", [R, R]),
        ("vf.maximum(x @ w + v, 0) * y", [M]),
        ("x.T @ y[:, ::2]", [M]),
        ("vf.tanh(vf.tanh(x @ w + v) @ w + v)", [M, M]),
        ("x @ w + y @ w", [M, M]),
        ("(x * 2) @ w", [E, M]),
        ("(p := w @ w) + p.T", [M, E]),
        ("big * vf.exp(vf.sin(big[0]))", [E, E]),
    ],
)
def test_kinds(outputs, expected):
    assert planned_kinds(*eval(f"[{outputs}]", scope())) == expected


def test_with_fusion_off_each_operation_is_a_group():
    x, w = lazy(8, 4), lazy(4, 4)
    assert planned_kinds(vf.tanh(x @ w + 1).sum(axis=0) * 2, fused=False) == [M, E, E, R, E]


@pytest.mark.parametrize(
    "call", ["vf.cov(x)", "vf.image_normalize(x)", "vf.power_step(x, w)", "vf.explained_variance(w, w)"]
)
def test_with_fusion_off_a_pattern_is_written_out(call):
    assert {R} <= set(planned_kinds(eval(call, scope()), fused=False)) <= {E, R, M}


def test_equal_subexpressions_are_computed_once():
    x, w = lazy(8, 4), lazy(4, 4)
    assert planned_kinds((x @ w) * (x @ w)) == [M]


def test_intermediates_do_not_reach_memory():
    plan = plan_of(vf.sin(lazy(100) + 1) * lazy(100))
    assert len(plan.slots) == plan.input_count + 1


def test_float64_does_not_take_float32_results_with_it_to_the_cpu():
    x = lazy(100)
    narrow = vf.exp(x)
    plan = plan_of(narrow, narrow.astype(np.float64) + 1)
    assert [[slot.dtype for slot in call.group.results()] for call in plan.calls] == [["float32"], ["float64"]]


def test_many_inputs_are_split_into_few_groups():
    calls = plan_of(sum(lazy(5) for _ in range(100))).calls
    assert len(calls) == 5
    assert max(len(call.inputs) + len(call.outputs) for call in calls) <= MAX_GROUP_OPERANDS


def test_a_product_that_another_group_goes_on_with_is_stored_narrow():
    def branch():
        return vf.nn.conv2d(x, lazy(8, 4, 1, 1, dtype=np.float16), lazy(8, dtype=np.float16))

    x = lazy(2, 4, 5, 5, dtype=np.float16)
    assert planned_kinds(vf.nn.gelu(branch())) == ["convolution"]
    for result, count in (vf.nn.relu(branch() + branch()), 2), (branch().mean(axis=(2, 3)), 2):
        plan = plan_of(result)
        assert len(plan.calls) == count and {slot.dtype for slot in plan.slots} == {"float16"}


@pytest.mark.parametrize(("size", "expected"), [(1 << 20, [R]), (1 << 23, [E, R])])
def test_a_float64_quotient_is_not_repeated_for_each_of_very_many_elements(size, expected):
    x, limit = lazy(size, dtype="float64"), lazy(dtype="float64")
    assert planned_kinds(x[x < limit / 3].sum()) == expected
