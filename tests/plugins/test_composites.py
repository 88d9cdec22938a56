"""A composite from outside the source gets everything from its definition. Plugins' operations share its outputs."""

import dataclasses
import gc
import os
import re
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from support import unit_rows
from support.daemons import ROOT, run_python, vkfuse, with_plugins
from support.oracle import kinds, normal, read, wide
from support.plans import lazy, plan_of, planned_kinds
from support.unit_rows import UNIT_ROWS

import vkfuse as vf
from vkfuse._array import wrap
from vkfuse._functions.products import as_number
from vkfuse_plan import dtypes, graph, plan
from vkfuse_plan.composites import Composite
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.fusion import lowering
from vkfuse_plan.wire.validate import validate
from vkfuse_providers import oracle
from vkfuse_providers.conformance.cases import cases

X = normal(40, 9)


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    unit_rows.add(monkeypatch)


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    variables = with_plugins(tmp_path_factory.mktemp("plugin"), Path(__file__).parent, composites="with_composites")
    return {"PYTHONPATH": f"{variables['PYTHONPATH']}:{ROOT / 'tests'}"}


@pytest.fixture(scope="module", params=["cpu", "vulkan", "kompute"])
def served(request, start_module_daemon, plugin):
    start_module_daemon(request.param, further_variables=plugin, verify=request.param == "kompute")
    return request.param


def unit(x, eps=0.5, gain=2.0, composite=UNIT_ROWS):
    x = vf.asarray(x)
    results = composite(x.node, eps=as_number("eps", eps, dtypes.working(x.dtype)), gain=gain)
    return tuple(wrap(node, x, eps) for node in results)


def plainly(x, eps=0.5, gain=2.0):
    length = np.sqrt((x * x).sum(1, keepdims=True) + eps)
    return x / length * gain, length


def assert_close(found, wanted, tolerance=1e-5):
    for actual, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("x", [X, X.T[::-1], normal(3, 200), X.astype(np.float16)])
def test_both_outputs_come_from_one_group(served, x):
    rows, length = unit(x)
    (group,) = vf.explain(rows, length).groups
    assert (group.kind, group.summary) == ("unit_rows", f"of {x.shape}: gain=2.0 -> {x.dtype}, float32")
    has_kernel = served == "vulkan" and x.dtype == np.float32 and x.shape[1] <= 64
    assert (group.variants == "") == has_kernel or served == "kompute"  # which --verify has wrapped
    assert_close(read(served, rows, length), plainly(wide(x)), 2e-3 if x.dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("first", [0, 1])
def test_outputs_that_are_read_apart_share_one_run(served, first):
    results, wanted = unit(X), plainly(X)
    assert_close([results[first] + 1], [wanted[first] + 1])
    assert kinds(results[1 - first] * 2) == ["elementwise"]
    assert_close(results, wanted)


def test_an_output_that_nobody_holds_is_freed(served):
    gc.collect()  # earlier tests' arrays
    before, length = vf.stats()["arrays"], unit(vf.asarray(normal(4000, 9)) + 1)[1]
    vf.eval(length)
    vf.sync()
    assert vf.stats()["arrays"] == before + 1


def test_without_fusion_or_elements_the_definition_runs(served):
    with vf.fusion(False):
        results = unit(X)
        assert "unit_rows" not in kinds(*results)
        assert_close(results, plainly(X))
    assert_close(unit(X[:, :0]), plainly(X[:, :0]))


def test_it_is_recognised_and_traced(served):
    x = vf.asarray(X)
    spelt = x / vf.sqrt((x * x).sum(1, keepdims=True) + 0.5)
    assert kinds(spelt) == ["unit_rows"]
    assert_close([spelt], plainly(X, gain=1)[:1])
    traced = vf.jit(unit)
    for eps in (0.5, 3.0):
        assert_close(traced(x, eps), plainly(X, eps))


@pytest.mark.parametrize("has_rules", [True, False], ids=["by its rules", "through its definition"])
@pytest.mark.parametrize("is_evaluated", [False, True])
def test_first_and_second_derivatives(served, has_rules, is_evaluated):
    composite = UNIT_ROWS if has_rules else dataclasses.replace(UNIT_ROWS, gradients=())

    def derivatives(function):
        def loss(values):
            rows, length = function(*values)
            if is_evaluated:
                vf.eval(rows)
            return (rows * X).sum() + vf.log(length).sum()

        def slope(values):
            gradients = vf.grad(loss)(values)
            return (gradients[0] ** 2).sum() + gradients[1]

        values = [vf.asarray(X[::-1]), vf.asarray(np.float32(0.5))]
        return [*vf.grad(loss)(values), *(vf.grad(slope)(values) if served == "cpu" else [])]

    assert_close(derivatives(lambda x, eps: unit(x, eps, composite=composite)), derivatives(plainly), 1e-4)


def test_its_gradient_uses_the_outputs_of_the_forward_pass(served):
    def loss(x):
        vf.eval(rows := unit(x)[0])
        return (rows * X).sum()

    assert "unit_rows" not in kinds(vf.grad(loss)(vf.asarray(X)))


def test_a_routine_may_have_a_kernel(served):
    for n, place in ((2, served), (3, "cpu")):
        result = vf.linalg.det(x := normal(5, n, n))
        assert [(each.kind, each.provider) for each in vf.explain(result).groups] == [("host", place)]
        assert_close([result], [np.linalg.det(x)])


def two_results(x):
    return [x, (x.shape, np.int32)]


def test_an_operation_of_a_plugin_may_have_several_results(served):
    split = vf.Operation("split", two_results, [lambda grad, out, x: [grad * out[1]], None])
    rest, whole = split(X * 5)
    assert_close(read(served, whole, rest), [np.floor(X * 5), X * 5 % 1])
    assert (whole.dtype, [each.shape for each in split(X[:0])]) == (np.int32, [(0, 9)] * 2)
    assert_close([vf.grad(lambda x: split(x)[0].sum())(vf.asarray(X))], [np.floor(X)])
    with pytest.raises(vf.PluginError, match="a list with a rule for each of 2 results"):
        vf.grad(lambda x: vf.Operation("split", two_results, abs)(x)[0].sum())(vf.asarray(X))
    with pytest.raises(vf.PluginError, match=r"half on cpu returned float32 of shape \(40, 9\): it must return a list"):
        vf.Operation("half", two_results)(X)[1].numpy()
    with pytest.raises(vf.PluginError, match=r"expects float32 of shape \(40, 9\), but .* and int32 of shape"):
        vf.Operation("split", lambda x: x)(X).numpy()
    with pytest.raises(ValueError, match="one of several results only if all are"):
        vf.Operation("split", lambda x: [x, ((0,), x.dtype)])(X)


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_the_kit_runs_its_examples(plugin, name):
    script = "import runpy, with_composites; runpy.run_module('vkfuse_daemon', run_name='__main__')"
    printed = run_python(script, os.environ | plugin, "providers", "test", name, "--only=unit_rows")
    assert re.search(r"unit_rows +6 passed\n", printed)


def test_the_kit_holds_each_result_of_an_operation(plugin):
    printed = vkfuse("providers", "test", "composites", "--verbose", "--on=vulkan", **plugin).stdout
    assert printed.count("passed custom: example 1 of split, strided") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "nonsense"}, "unknown composite"),
        ({"name": "power_step"}, "unknown composite"),
        ({"options": (("gain", "2"),)}, "Expected `float`"),
        ({"options": (("gain", 2.0), ("gain", 3.0))}, "a keyword twice"),
        ({"options": (("gain", 2.0), ("eps", 3.0)), "numbers": ()}, "no option 'eps'"),
        ({"options": (), "numbers": (("gain", plan.Scalar("float32", 0)),)}, "no number 'gain'"),
        ({"options": ()}, "missing 1 required keyword"),
        ({"outputs": (plan.Output((3, 4), "float32"), plan.Output((4, 1), "float32"))}, "results of unit_rows do not"),
    ],
)
def test_the_validator_holds_a_group_to_the_shape_rule(changes, message):
    sound = plan_of(*unit(lazy(4, 3)))
    (call,) = sound.calls
    with pytest.raises(ProtocolError, match=message):
        validate(replace(sound, calls=(replace(call, group=replace(call.group, **changes)),)))


def test_every_definition_has_examples_and_gives_what_its_shape_rule_says():
    groups = [call.group for case in cases() for call in plan_of(*case.results.values()).calls]
    for name, composite in COMPOSITES.items():
        own = [group for group in groups if group.kind == name]
        assert own
        for group in own:
            wanted = [(each.shape, each.dtype) for each in group.signature().outputs]
            assert len(composite.gradients) in (0, len(wanted))
            for as_formula in (False, True):
                assert [(x.shape, x.dtype) for x in lowering.definition(group, as_formula=as_formula)] == wanted


def test_a_definition_may_move_its_operands_or_give_them_back(monkeypatch):
    def define(x):
        rough = graph.apply("exp", x)
        return [x, twice := graph.concat([rough, x], 0), twice]

    def shape(x):
        return [x, *[ArrayType((2 * x.shape[0],), x.dtype)] * 2]

    monkeypatch.setitem(COMPOSITES, "moves", Composite("moves", shape, define))
    results = COMPOSITES["moves"](lazy(9).node)
    assert "moves" not in planned_kinds(*results, fused=False)
    same, twice, again = oracle.expected(plan_of(*results).calls[0].group, [X[0]], [], {})
    assert_close([same.value, twice.value, again.value], [X[0], *[np.append(np.exp(X[0]), X[0])] * 2])
    assert (twice.errors > 0).tolist() == [True] * 9 + [False] * 9
