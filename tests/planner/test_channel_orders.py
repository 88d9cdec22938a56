"""Which arrays of a network have their channels last."""

import ml_dtypes
import numpy as np
import pytest
from support import convnets
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse import nn
from vkfuse_plan import plan
from vkfuse_plan.fusion import channels_last
from vkfuse_plan.fusion.plan_cache import PlanCache
from vkfuse_plan.fusion.planner import make_plan
from vkfuse_plan.fusion.traces import trace


@pytest.fixture(scope="module", autouse=True)
def _daemon(start_module_daemon):
    """For the tables of `interpolate`."""
    start_module_daemon()


def layers(dtype=np.float16):
    return convnets.Layers(nn, vf, lambda values: lazy(*values.shape, dtype=dtype))


def network(name, batch=2, side=24, width=16, dtype=np.float16):
    return getattr(convnets, name)(layers(dtype), lazy(batch, 3, side, side + 4, dtype=dtype), width)


def orders(*results):
    """For each convolution of more than a pixel, whether it reads and writes channels first or last."""
    groups = [call.group for call in plan_of(*results).calls if isinstance(call.group, plan.ConvolutionGroup)]
    return " ".join("FL"[x.reads_channels_last] + "FL"[x.is_channels_last] for x in groups if x.x.shape[3:] != (1, 1))


def work(result):
    return [(call.inputs, call.outputs) for call in plan_of(result).calls]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("resnet", "FL LL LL LL LL LL"), ("mobilenet", "FL LL LL LL LL LL"), ("unet", "FL LL LL LL LF FF")],
)
def test_a_network_changes_order_only_at_its_ends_and_makes_no_copy(monkeypatch, name, expected, dtype, batch):
    result = network(name, batch, dtype=dtype)
    assert orders(result) == expected
    reordered = work(result)
    monkeypatch.setattr(channels_last, "DTYPES", frozenset())
    assert "L" not in orders(result)
    assert work(result) == reordered


@pytest.mark.parametrize("name", convnets.STEPS)
def test_the_order_passes_through_other_steps(name):
    make = layers()
    x = make.conv(lazy(3, 3, 7, 9, dtype=np.float16), 36)
    assert orders(make.conv(convnets.STEPS[name](make, x), 16)) in ("FL LF", "FL LL LF")


def test_other_dtypes_and_few_channels_stay_as_they_are():
    assert "L" not in orders(network("resnet", dtype=np.float64))
    assert "L" not in orders(network("resnet", width=channels_last.MIN_CHANNELS // 2 - 1))


def test_results_are_in_c_order_and_no_reordered_array_is_handed_out():
    make = layers()
    first = make.conv(lazy(2, 3, 7, 9, dtype=np.float16), 16)
    second = make.conv(first, 16)
    third = make.conv(second, 16)
    assert orders(second, third) == "FL LF FF"
    traced = trace([second.node, third.node])
    assert {traced.nodes[number] for number, _ in make_plan(traced).stored} == {second.node, third.node}


def test_an_array_that_is_looked_up_anywhere_stays_as_it_is():
    make = layers()
    x = make.conv(lazy(2, 3, 7, 9, dtype=np.float16), 16)
    assert orders(make.conv(x, 16), x.reshape(-1)[vf.arange(x.size - 1) + 1]) == "FF FF"
    assert orders(make.conv(x, 16), vf.take_along_axis(x, lazy(2, 1, 7, 9, dtype=np.int32), axis=1)) == "FF FF"


@pytest.mark.parametrize("name", ["resnet", "mobilenet"])
def test_one_plan_serves_many_sizes(monkeypatch, name):
    cache, sizes = PlanCache(), [(2, 72), (3, 88), (5, 104), (7, 120), (4, 136), (6, 152)]
    traces = [trace([network(name, *each).node]) for each in sizes]
    planned = list(map(cache.plan, traces))
    assert planned[-1].template is planned[-2].template
    assert [each.plan for each in planned] == [make_plan(each).plan for each in traces]
