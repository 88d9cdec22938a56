"""Operators that run a graph: branches and loops."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

import vkfuse as vf
from vkfuse.onnx._operators.declared import Declared
from vkfuse.onnx._operators.host import Host, Value, known, of_numbers, on_device
from vkfuse.onnx._operators.values import Known, Operators, Unmoved
from vkfuse_plan.dtypes import BOOL


class Body(Protocol):
    """A graph, with what it reads of those around it."""

    def __call__(self, *inputs: Value) -> list[Value]: ...

    @property
    def declared(self) -> Sequence[Declared]:
        """The types of its outputs."""


def if_(cond: Known, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if cond.item() else else_branch)())


def _stacked(body: Body, output: int, rounds: Sequence[Value], axis: int = 0) -> vf.Array:
    if rounds:
        return vf.stack(list(map(on_device, rounds)), axis=axis)
    if (declared := body.declared[output]).dtype is None:
        raise ValueError(f"a loop of no rounds needs the type of its body's output {output}, which the model lacks")
    shape = [n if isinstance(n, int) else 0 for n in declared.shape or ()]
    return vf.moveaxis(vf.zeros((0, *shape), declared.dtype), 0, axis)


def loop(trip_count: Known | None = None, cond: Unmoved = None, *carried: Unmoved, body: Body) -> tuple[Value, ...]:
    going = Host(np.asarray(True), BOOL) if cond is None else cond
    count, kept = len(carried), list[list[Value]]()
    for number in itertools.count() if trip_count is None else range(trip_count.item()):
        # The specification ignores the body's condition if the node has none. ONNX Runtime and exporters do not.
        if not known(going).item():
            break
        going, *results = body(of_numbers([number], ()), going, *carried)
        carried = tuple(results[:count])
        kept.append(results[count:])
    scanned = enumerate(range(1 + count, len(body.declared)))
    return *carried, *[_stacked(body, output, [each[at] for each in kept]) for at, output in scanned]


def scan(
    *inputs: vf.Array, body: Body, num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (), scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (), scan_output_directions: tuple[int, ...] = (),
) -> tuple[Value, ...]:  # fmt: skip
    count = len(inputs) - num_scan_inputs
    states: Sequence[Value] = inputs[:count]
    sources = [
        vf.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1]
        for x, axis, is_reversed in itertools.zip_longest(
            inputs[count:], scan_input_axes, scan_input_directions, fillvalue=0
        )
    ]
    if len(lengths := {len(each) for each in sources}) != 1:
        raise ValueError(f"Scan: the scanned inputs must have one length, not {sorted(lengths)}")
    kept = list[list[Value]]()
    for number in range(lengths.pop()):
        results = body(*states, *[each[number] for each in sources])
        states = results[:count]
        kept.append(results[count:])
    outputs = itertools.zip_longest(
        range(len(body.declared) - count), scan_output_axes, scan_output_directions, fillvalue=0
    )
    return *states, *[
        _stacked(body, count + at, [each[at] for each in (kept[::-1] if is_reversed else kept)], axis)
        for at, axis, is_reversed in outputs
    ]


def sequence_map(first: list[vf.Array], *others: Any, body: Body) -> tuple[Value, ...]:
    columns = [each if isinstance(each, list) else [each] * len(first) for each in (first, *others)]
    if any(len(each) != len(first) for each in columns):
        raise ValueError(f"SequenceMap: the sequences must have one length, not {list(map(len, columns))}")
    results = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([on_device(each[at]) for each in results] for at in range(len(body.declared)))


# A trace would unroll these, so their bodies are traced instead.
LOOPS = frozenset({"Loop", "Scan", "SequenceMap"})

OPERATORS: Operators = {"If": {1: if_}, "Loop": {1: loop}, "Scan": {9: scan}, "SequenceMap": {17: sequence_map}}
