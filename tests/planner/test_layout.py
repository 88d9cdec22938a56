"""Index maps against brute force."""

import itertools
import math

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.effort import pick
from support.programs import any_shape, any_view

from vkfuse_plan import layout
from vkfuse_plan.layout import Layout


def elements(seen_as):
    indices = itertools.product(*map(range, seen_as.shape))
    return [seen_as.offset + sum(i * step for i, step in zip(index, seen_as.strides, strict=True)) for index in indices]


def layout_of(view, base):
    offset = (view.ctypes.data - base.ctypes.data) // base.itemsize
    return layout.strided(view.shape, [stride // base.itemsize for stride in view.strides], offset)


@st.composite
def layouts(draw, reach):
    axes = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(-reach, reach)), max_size=3))
    seen_as = layout.strided([n for n, _ in axes], [stride for _, stride in axes])
    return seen_as._replace(offset=draw(st.integers(0, 3)) - min(elements(seen_as)))


@settings(max_examples=pick(quick=200, thorough=500))
@given(layouts(4), layouts(30))
def test_a_composed_map_picks_what_the_two_pick_in_turn(outer, inner):
    assume(max(elements(outer)) < math.prod(inner.shape))
    composed = layout.compose(outer, inner)
    assume(composed is not None)
    picked = elements(inner)
    assert (composed.shape, elements(composed)) == (outer.shape, [picked[index] for index in elements(outer)])


@settings(max_examples=pick(quick=200, thorough=500))
@given(st.randoms(use_true_random=True))
def test_maps_compose_exactly_where_numpy_needs_no_copy(random):
    base = view = np.empty(any_shape(random, random.randint(1, 4)))
    for _ in range(4):
        template, fresh = any_view(random, view.shape), np.empty(view.shape)
        composed = layout.compose(layout_of(eval(template.format("fresh")), fresh), layout_of(view, base))
        view = eval(template.format("view"))
        assert composed == (layout_of(view, base) if np.shares_memory(view, base) else None)
        if composed is None:
            break


@given(layouts(6), st.data())
def test_collapsing_keeps_the_order_of_every_operand(first, data):
    second = data.draw(st.sampled_from([layout.dense(first.shape), first._replace(strides=first.strides[::-1])]))
    shape, strides = layout.collapse(first.shape, [first.strides, second.strides])
    for before, after in zip((first, second), strides, strict=True):
        assert elements(Layout(shape, after, before.offset)) == elements(before)


def test_a_dense_array_collapses_to_one_axis():
    assert layout.collapse((2, 1, 3, 4), [layout.dense((2, 1, 3, 4)).strides]) == ((24,), [(1,)])


@given(layouts(30))
def test_the_extent_is_the_lowest_and_highest_element(seen_as):
    assert layout.extent(seen_as) == (min(elements(seen_as)), max(elements(seen_as)))
