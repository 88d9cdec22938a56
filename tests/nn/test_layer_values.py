"""Every layer gives the values of its definition in float64, and the gradients of that definition's differences."""

import numpy as np
import pytest
from support import layers
from support.layer_cases import ALL, NAMES, ON_EVERY_PROVIDER, Case
from support.oracle import assert_within, read

import vkfuse as vf
from vkfuse import nn
from vkfuse._core.runs import evaluate
from vkfuse_plan import graph, ops

_STEP = 1e-6
# Shares of the largest expected value.
_VALUES = {np.float16: 2e-3, np.float32: 2e-6, np.float64: 1e-13}
_GRADIENTS = {np.float32: 1e-5, np.float64: 1e-7}


def _converter(dtype):
    return lambda values: vf.asarray(values, dtype if values.dtype.kind == "f" else None)


def _assert_close(actual, expected, share, dtype):
    assert_within(actual, expected, share * np.abs(expected).max(initial=0), dtype)


def _check(provider, text, dtype, *, is_evaluated=False):
    case, convert, rng = Case(text), _converter(dtype), np.random.default_rng(0)
    expected = case.run(layers, case.variables)
    weights = rng.standard_normal(expected.shape, np.float32)

    def loss(variables):
        y = case.run(nn, variables, convert)
        if is_evaluated:
            evaluate([node for node in graph.toposort([y.node]) if node.args and node.op != ops.CHECK])
        return (y * weights).sum(), y

    gradients, y = vf.grad(loss, has_aux=True)(list(map(convert, case.variables)))
    y, *gradients = read(provider, y, *gradients)
    _assert_close(y, expected, _VALUES[dtype], dtype)
    for number, (variable, gradient) in enumerate(zip(case.variables, gradients, strict=True)):
        assert (gradient.shape, gradient.dtype) == (variable.shape, dtype)
        for direction in rng.standard_normal((3, *variable.shape)):
            ahead, behind = (
                case.run(layers, [*case.variables[:number], variable + step * direction, *case.variables[number + 1 :]])
                for step in (_STEP, -_STEP)
            )
            slope = ((ahead - behind) * weights).sum() / (2 * _STEP)
            allowed = _GRADIENTS[dtype] * max(np.linalg.norm(gradient), 1e-2 * np.linalg.norm(expected * weights))
            assert abs((gradient * direction).sum() - slope) <= allowed, f"the gradient of array {number}"


@pytest.mark.providers("kompute", "vulkan")
@pytest.mark.parametrize("text", ON_EVERY_PROVIDER)
def test_values_and_gradients_on_the_gpu(provider, text):
    _check(provider, text, np.float32)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("text", ALL)
def test_values_and_gradients(provider, text, dtype):
    _check(provider, text, dtype)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("text", ON_EVERY_PROVIDER)
def test_gradients_after_each_step_has_been_evaluated(provider, text):
    _check(provider, text, np.float32, is_evaluated=True)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("text", ALL)
def test_values_in_float16_and_without_fusion(provider, text):
    case = Case(text)
    for dtype, fused in ((np.float16, True), (np.float32, False)):
        rounded = [each.astype(dtype) for each in case.variables]
        expected = case.run(layers, [each.astype(np.float64) for each in rounded])
        with vf.fusion(fused):
            y = case.run(nn, map(vf.asarray, rounded), _converter(dtype))
            _assert_close(y, expected, _VALUES[dtype], dtype)


@pytest.mark.parametrize("name", NAMES)
def test_every_function_has_a_case_on_every_provider(name):
    through = {"log_softmax": "cross_entropy"}.get(name, name)
    assert any(f"{through}(" in text for text in ON_EVERY_PROVIDER)


def test_the_logarithm_of_a_nearly_certain_class_keeps_its_digits(provider):
    logits = np.float32([[0, -20, -30], [5, 5, -40], [-np.inf, 1, -25]])
    expected = [-np.exp(-20.0) - np.exp(-30.0), -np.log(2), -np.exp(-26.0)]
    np.testing.assert_allclose(read(provider, nn.log_softmax(logits, 1).max(axis=1)), expected, rtol=1e-6)
