"""Reductions in one group with what uses them give what they give apart."""

import random
from collections import Counter

import numpy as np
import pytest
from support.effort import pick
from support.oracle import assert_same, assert_within, kinds, normal, read, runner, whole, wide
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_plan.fusion import lowering
from vkfuse_plan.plan import Call
from vkfuse_providers.cpu.provider import CpuProvider


def _two_levels(x, v, axis):
    shifted = x - x.max(axis, keepdims=True)
    total = (shifted * shifted).sum(axis, keepdims=True)
    return shifted * v + total, total, x.min(axis) * 2


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300, 2), 1),
        ((70, 10), 1),
        ((9, 768), 1),
        ((3, 1001), 1),
        ((2, 16384), 1),
        ((5, 37, 33), 1),
        ((500, 3), 0),
        ((4, 5, 6, 8), (0, 2, 3)),
        ((7, 9), None),
    ],
)
def test_rows_of_any_length_along_any_axes(provider, shape, axis):
    x, v = whole(*shape), whole(shape[-1])
    results = _two_levels(vf.asarray(x), vf.asarray(v), axis)
    assert kinds(*results) == ["rowwise"]
    for actual, expected in zip(read(provider, *results), _two_levels(x, v, axis), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, np.float64])
def test_narrow_and_wide_rows_do_not_touch_their_neighbours(provider, dtype):
    def centred(x):
        return x.max(1, keepdims=True) - x, x.argmax(1)

    x = whole(33, 7, dtype=dtype)
    results = centred(vf.asarray(x)[:, ::-1])
    for actual, expected in zip(read(runner(provider, dtype), *results), centred(x[:, ::-1]), strict=True):
        assert_same(actual, expected)


def test_a_small_spread_about_a_large_mean_survives_a_layer_norm(provider):
    x = normal(6, 1000) + np.float32(1e6)
    expected = (wide(x) - wide(x).mean(1, keepdims=True)) / wide(x).std(1, keepdims=True)
    assert_within(read(provider, vf.nn.layer_norm(x, 1000, eps=0)), expected, 1e-5)


def test_softmax_at_the_ends_of_the_range(provider):
    inf, nan = np.inf, np.nan
    x = np.float32([[1e38, -1e38, 1e38], [-inf, 0, -inf], [-inf] * 3, [inf, 0, 0], [nan, 0, 0], [-1e4] * 3])
    expected = [[0.5, 0, 0.5], [0, 1, 0], [nan] * 3, [nan] * 3, [nan] * 3, [1 / 3] * 3]
    assert_within(read(provider, vf.nn.softmax(x, 1)), expected, 1e-7)


def test_a_failed_check_spares_a_reduction_that_does_not_depend_on_it(provider):
    x = vf.asarray(values := whole(4, 6))
    total = x.sum(1, keepdims=True)
    vf.eval(total, shares := x[:, vf.asarray([0, 1, 2, 3, 4, 6])] / total)
    assert_same(total, values.sum(1, keepdims=True))
    with pytest.raises(IndexError):
        shares.numpy()


def _random_program(rng):
    """Lines on `xp` that mostly keep to one kind of row, with the views and lookups that must not be fused."""
    shape = rng.choice([(6, 6), (3, 4, 4), (2, 1, 5, 5), (9, 9)])
    axes = [tuple(sorted(rng.sample(range(len(shape)), rng.randint(1, 2)))) for _ in range(2)]
    lines = []
    for number in range(2, rng.randint(5, 14)):
        a, b = (f"v[{rng.choice([number - 1, rng.randrange(number)])}]" for _ in range(2))
        axis, full = axes[rng.random() < 0.15], f"xp.broadcast_to({a}, {shape})"
        steps = [
            *(f"{full}.{name}({axis}, keepdims=True)" for name in ("sum", "sum", "sum", "max", "min")),
            f"{full}.argmax({axis[0]}, keepdims=True)",
            *[f"{a} {rng.choice('+-*^')} {b}"] * 5,
            *[f"({a} * 5 + 1) % 11 // 2 - {b}"] * 2,
            f"{a} + xp.arange({shape[-1]})",
            rng.choice([f"{a}.mT", f"{a}[..., ::-1]", f"{a}[:1]", f"({a}.ravel() * 3).reshape({a}.shape)"]),
            f"xp.take({b}.ravel(), {a}, mode='clip')",
        ]
        lines.append(rng.choice(steps))
    return shape, lines, {len(lines) + 1, *rng.sample(range(2, len(lines) + 2), rng.randint(0, 3))}


def _outputs(xp, inputs, lines, wanted):
    values = list(inputs)
    for line in lines:
        values.append(eval(line, {"xp": xp, "v": values}))
    return [values[number] for number in wanted]


def _run_here(provider, calls, buffers, scalars):
    for call in calls:
        task = provider.prepare(call.group)
        arrays = ([buffers[slot] for slot in slots] for slots in (call.inputs, call.outputs))
        for future in task(*arrays, [scalars[index] for index in call.scalars]):
            future.result()


def test_random_rows(provider, request):
    rng, found = random.Random(0), Counter()
    count = pick(quick=200, thorough=400) if provider == "cpu" else pick(quick=2, thorough=4)
    for _ in range(count * request.config.getoption("--examples-times")):
        shape, *program = _random_program(rng)
        inputs = whole(*shape, dtype=np.int64), whole(*shape, dtype=np.int64, seed=1)
        results = _outputs(vf, map(vf.asarray, inputs), *program)
        found.update(kinds(*results))
        vf.eval(*results)
        for actual, expected in zip(results, _outputs(np, inputs, *program), strict=True):
            assert_same(actual, expected)
    assert found["rowwise"] > found["reduction"] / 4


def test_the_lowering_gives_providers_that_decline_the_same_results():
    rng, provider, count = random.Random(1), CpuProvider(), 0
    for _ in range(300):
        shape, *program = _random_program(rng)
        plan = plan_of(*_outputs(vf, [lazy(*shape, dtype=np.int64) for _ in range(2)], *program))
        for call in (each for each in plan.calls if each.group.kind == "rowwise"):
            lowered, count = lowering.lower(call.group), count + 1
            assert {each.group.kind for each in lowered.calls} <= {"reduction", "elementwise"}
            slots = [plan.slots[slot] for slot in call.inputs + call.outputs] + lowered.temporaries
            joined, apart = ([whole(slot.size, dtype=slot.dtype).view(np.uint8) for slot in slots] for _ in range(2))
            scalars = [np.array(3, name).tobytes() for name in plan.scalars]
            own = range(len(call.inputs)), range(len(call.inputs), len(call.inputs) + len(call.outputs))
            _run_here(provider, [Call(call.group, *own, call.scalars)], joined, scalars)
            _run_here(provider, lowered.calls, apart, [scalars[index] for index in call.scalars])
            assert [joined[slot].tobytes() for slot in own[1]] == [apart[slot].tobytes() for slot in own[1]]
    provider.close()
    assert count > 50
