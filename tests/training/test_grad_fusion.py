"""Backward passes are cheap graphs: counted in groups and in operations."""

from collections import Counter

import numpy as np
import pytest
from support.oracle import kinds, normal

import vkfuse as vf
from vkfuse_plan import graph

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]


def array(*shape):
    return vf.asarray(normal(*shape))


def operations(*arrays):
    return Counter(node.op for node in graph.toposort(each.node for each in arrays) if node.args)


def working_kinds(*arrays):
    """Without the group that puts a lone number in memory, such as the zero around a slice."""
    return [group.kind for group in vf.explain(*arrays).groups if group.summary != "over (): copy -> float32"]


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: vf.tanh(vf.sin(x) * vf.exp(-x / 10)), ["elementwise"]),
        (lambda x: vf.sin(x.T[::-1].reshape(4, 8, 64)), ["elementwise"]),
        (lambda x: vf.sin(x + array(5, 1, 32)), ["reduction"]),
        (lambda x: vf.sin(vf.broadcast_to(x, (5, 64, 32))), ["reduction"]),
        (lambda x: vf.sin(x[1:, ::2]), ["elementwise", "assign"]),
        (lambda x: x[:, :16] * x[:, 16:], ["concat"]),
        (lambda x: sum(x[row] * x[row + 1] for row in range(0, 20, 2)), ["concat"]),
        (lambda x: vf.sin(x[[1, 2, 2]]), ["scatter"]),
        (lambda x: vf.sin(np.lib.stride_tricks.sliding_window_view(x, 3, 0)), ["scatter"]),
        (lambda x: vf.tanh(array(4, 8, 64) @ x), ["matmul_epilogue"] * 2),
        (lambda x: vf.tanh(array(8, 32) @ x.T), ["matmul_epilogue"] * 2),
    ],
)
def test_the_groups_of_a_gradient(f, expected):
    assert working_kinds(vf.grad(lambda x: f(x).sum())(array(64, 32))) == expected


def test_nothing_is_multiplied_by_one_and_no_trace_of_the_tape_is_left():
    x, y = array(4, 3) + 1, array(4, 3)
    assert vf.grad(lambda x: (x * y).sum())(x).node is y.node
    assert operations(vf.grad(lambda x: vf.sin(x).sum())(x)) == {"add": 1, "cos": 1}
    gradient = vf.grad(lambda x: (x.T * vf.stop_gradient(x).T).sum())(x)
    assert gradient.node is x.node
    second = vf.grad(lambda x: vf.grad(lambda y: vf.nn.relu(y @ y.T).sum())(x).sum())(x)
    assert "cast" not in operations(second)


def test_a_weight_shared_by_a_stack_gets_no_gradient_for_each_matrix():
    gradient = vf.grad(lambda w: vf.tanh(array(50, 2, 40) @ w).sum())(array(40, 30))
    assert (gradient.node.op, gradient.node.args[0].shape) == ("matmul", (40, 100))


def test_patterns_are_still_found_in_the_forward_pass():
    def f(x):
        d = x - x.mean(axis=1, keepdims=True)
        return (y := d / vf.sqrt((d**2).mean(axis=1, keepdims=True) + 1e-6)).sum(), y

    assert kinds(vf.grad(f, has_aux=True)(array(8, 64) * 2)[1]) == ["elementwise", "image_normalize"]


def test_a_training_step_is_its_products_and_a_sum_for_each_bias():
    params, x, y = [(array(32, 16), array(32)), (array(4, 32), array(4))], array(64, 16), array(64, 4)
    optimizer = vf.optim.SGD(0.1, momentum=0.9)

    def loss(params):
        return ((vf.nn.linear(vf.nn.relu(vf.nn.linear(x, *params[0])), *params[1]) - y) ** 2).mean()

    step = vf.jit(lambda params, state: optimizer.update(params, vf.grad(loss)(params), state))
    state = optimizer.init(params)
    before = vf.stats()
    step(*step(params, state))
    after = vf.stats()
    assert after["plans_run"] - before["plans_run"] == 2
    # Two products forwards and three backwards. Activations and updates are all in epilogues.
    assert after["groups_run"]["cpu"] - before["groups_run"]["cpu"] == 2 * (5 + 2)
