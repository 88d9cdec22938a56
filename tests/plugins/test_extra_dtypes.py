"""A plugin meets bfloat16 only if it says that it knows it."""

import contextlib

import numpy as np
import pytest

import vkfuse as vf
from vkfuse_plan import plan
from vkfuse_providers.arrays import ArrayProvider
from vkfuse_providers.cpu.provider import CpuProvider
from vkfuse_providers.extensions import Extensions
from vkfuse_providers.spec import Declined, Replacement
from vkfuse_providers.spec.provider import check_slot

# Its arrays are all float32.
THERE_AND_BACK = plan.ElementwiseGroup(
    (3,),
    plan.Expression(
        (plan.Load("float32", 0, 0, (1,)), plan.Apply("bfloat16", "cast", (0,)), plan.Apply("float32", "cast", (1,))),
        (2,),
    ),
)


class Trusting(ArrayProvider):
    name = "trusting"

    def check_array(self, slot):
        pass

    def fused_elementwise(self, group):
        return print


def test_a_provider_is_offered_it_only_if_it_asks():
    with contextlib.closing(Trusting(np)) as provider:
        offers = (
            lambda: check_slot(provider, plan.Slot("bfloat16", 3)),
            lambda: Extensions().prepare(provider, THERE_AND_BACK),
        )
        for offer in offers:
            with pytest.raises(Declined, match="trusting has no bfloat16"):
                offer()
        provider.extra_dtypes = ("bfloat16",)
        assert (offers[0](), offers[1]().task) == (None, print)


@pytest.mark.parametrize(("known", "runner"), [((), None), (("bfloat16",), "mine")])
def test_a_replacement_is_offered_it_only_if_it_asks(known, runner):
    extensions = Extensions([("mine", Replacement("fused_elementwise", ["cpu"], lambda *_: print, known))])
    with contextlib.closing(CpuProvider()) as provider:
        assert extensions.prepare(provider, THERE_AND_BACK).plugin == runner


def test_an_operation_takes_it_as_float32():
    same = vf.Operation("same", lambda x: (x.shape, x.dtype))
    assert same(vf.ones(3, vf.bfloat16)).dtype == vf.float32
