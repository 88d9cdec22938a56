"""The specification is documented, and its helpers keep their word."""

import inspect
import re

import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.daemons import ROOT

from vkfuse_daemon.plugins.discovery import HOOKS
from vkfuse_plan import layout, plan
from vkfuse_providers import spec
from vkfuse_providers.arrays import Operands

MEMBERS = [name for name in {*vars(spec.Provider), *spec.Provider.__annotations__} if not name.startswith("_")]


def test_every_hook_and_member_has_a_row_in_the_manual():
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / "providers.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"`(\w+)", " ".join(rows)))
    assert {*HOOKS, *MEMBERS, *spec.ENTRY_POINTS.values()} - documented == set()


def test_every_hook_and_method_has_a_docstring():
    members = [getattr(spec.hooks, name) for name in HOOKS] + [getattr(spec.Provider, name, None) for name in MEMBERS]
    assert [
        each for each in members if (callable(each) or isinstance(each, property)) and not inspect.getdoc(each)
    ] == []


@pytest.mark.parametrize("xp", [np, array_api_strict], ids=lambda xp: xp.__name__)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, -1, 2, 3, 4, -4, 8, 16, -20])), max_size=4), st.data()
)
def test_a_load_reads_any_strides(xp, axes, data):
    shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
    lowest, highest = layout.extent(layout.Layout(shape, strides))
    offset = data.draw(st.integers(0, 5)) - lowest
    flat = xp.arange(offset + highest + data.draw(st.integers(1, 20)), dtype=xp.int64)
    found = Operands(xp, lambda *_: flat, [], xp.asarray).load(plan.Load("int64", 0, offset, strides), shape)
    expected = offset + np.tensordot(np.array(strides, int), np.indices(shape), 1)
    np.testing.assert_array_equal(np.from_dlpack(xp.asarray(found, copy=True)), expected, strict=True)


def test_a_transposed_slice_is_loaded_without_a_copy():
    flat = np.arange(60)
    found = Operands(np, lambda *_: flat, [], np.asarray).load(plan.Load("int64", 0, 53, (1, -10)), (4, 5))
    assert np.shares_memory(found, flat)
    np.testing.assert_array_equal(found, flat.reshape(6, 10)[:0:-1, 3:7].T)
