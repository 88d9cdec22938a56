"""No plan that the validator passes reaches outside its own arrays, whatever was done to it."""

import itertools
from collections import Counter

import msgpack
import numpy as np
import pytest
from msgspec.structs import replace
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_plan import graph, plan
from vkfuse_plan.describe import describe
from vkfuse_plan.errors import LimitExceeded, ProtocolError
from vkfuse_plan.expressions import indexed
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.validate import validate
from vkfuse_providers.cpu.provider import CpuProvider

X, INDEX = lazy(4, 3), lazy(5, dtype=np.int64)
PLANS = {
    "take": plan_of(indexed.take(X.node, INDEX.node)),
    "search": plan_of(vf.searchsorted(lazy(6), X)),
    "argmax": plan_of(X.argmax(axis=0)),
    "scan": plan_of(vf.cumsum(X, axis=1)),
    "scatter": plan_of(indexed.put(X.node, INDEX.node, lazy(5).node, "add")),
    "concat": plan_of(vf.concat([X, lazy(2, 3)])),
    "sort": plan_of(vf.sort(X)),
    "solve": plan_of(vf.linalg.solve(lazy(4, 4), X)),
    "fft": plan_of(vf.fft.rfft(X)),
    "check": plan_of(graph.check((INDEX.max() >= 4).node, "index", INDEX.max().node, 4)),
    "rowwise": plan_of(X - (most := X.max(axis=1, keepdims=True)), most),
    "convolution": plan_of(vf.nn.conv2d(lazy(2, 3, 4), lazy(3, 2, 2, 2), stride=2, padding=1)),
    "channels last": plan_of(vf.nn.conv2d(lazy(2, 3, 4, dtype="f2"), lazy(16, 2, 2, 2, dtype="f2")).max((1, 2))),
    "random": plan_of(vf.random.default_rng(0).standard_normal(6)),
}
_WORDS = ["float16", "int8", "int64", "complex64", "take", "search_left", "argmin", "var", "svd", "irfft", "nonsense"]


def mutations(value):
    """`value`, with one thing in it changed."""
    if isinstance(value, list):
        yield from (value[:-1], value + value[-1:])
        for index, part in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in mutations(part))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from {0, value - 1, value + 1, 2 * value, -value} - {value}
    elif isinstance(value, str):
        yield from _WORDS


def run(provider, checked):
    """NumPy refuses any view that does not lie within its buffer, so a stray access raises."""
    buffers = [np.random.default_rng(0).integers(0, 64, slot.nbytes, np.uint8) for slot in checked.slots]
    for call in checked.calls:
        assert describe(call.group)
        scalars = [bytes(np.dtype(checked.scalars[index]).itemsize) for index in call.scalars]
        task = provider.prepare(call.group)
        for future in task([buffers[i] for i in call.inputs], [buffers[i] for i in call.outputs], scalars):
            future.result()


@pytest.mark.parametrize("name", PLANS)
def test_a_changed_plan_is_refused_or_runs_within_its_arrays(name):
    provider, outcomes = CpuProvider(), Counter()
    for changed in mutations(msgpack.unpackb(messages.encode(PLANS[name]))):
        try:
            validate(checked := messages.decode_plan(msgpack.packb(changed)))
        except (ProtocolError, LimitExceeded):
            outcomes["refused"] += 1
            continue
        try:
            run(provider, checked)
        except (IndexError, np.linalg.LinAlgError) as error:
            assert "out of bounds for an axis" in str(error) or isinstance(error, np.linalg.LinAlgError)
        outcomes["ran"] += 1
    provider.close()
    assert outcomes["refused"] > outcomes["ran"] > 0


@pytest.mark.parametrize("changes", [{"size": 13}, {"table": plan.Load("float32", 1, 11, (-1,))}])
def test_a_table_lies_densely_within_its_array(changes):
    """The GPU reads a table by its size alone."""
    (call,) = PLANS["take"].calls
    *before, lookup = call.group.body.steps
    body = replace(call.group.body, steps=(*before, replace(lookup, **changes)))
    with pytest.raises(ProtocolError, match=r"outside an array|not dense"):
        validate(replace(PLANS["take"], calls=(replace(call, group=replace(call.group, body=body)),)))


def test_explain_describes_every_kind():
    lines = [describe(call.group) for call in itertools.chain.from_iterable(each.calls for each in PLANS.values())]
    assert {
        "axis 1 of (4, 3): sum -> float32",
        "(5,) into (4, 3): add -> float32",
        "2 parts along axis 0 of (6, 3) -> float32",
        "rows of (4, 3): ascending -> float32",
        "of (4, 4) and (4, 3): solve -> float32",
        "over (5,): take -> float32",
    } <= set(lines)
